"""Reusable layers: attention, positional encodings, convolutional blocks and DePatch."""
