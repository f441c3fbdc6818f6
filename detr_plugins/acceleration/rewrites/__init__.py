"""Rewriting a copy of a model for speed."""
