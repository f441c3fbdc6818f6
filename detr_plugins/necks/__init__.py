"""Modules between a backbone's feature maps and the transformer."""
