"""Decoding pixels, with their orientation and range."""
