"""Operators and their kernels: attention, assignment, convolutions, norms and box geometry."""

from .attention import deformable_attention

__all__ = ["deformable_attention"]
