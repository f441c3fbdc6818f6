"""Batched indexing."""

from torch import Tensor


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select from (..., n, channels) `values` by (..., k) `indices`. Return (..., k, channels)."""
    return values.gather(-2, indices[..., None].expand(*indices.shape, values.shape[-1]))
