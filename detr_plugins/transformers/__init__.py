"""Transformer encoders, decoders and query sources."""
