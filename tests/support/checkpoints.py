"""Checkpoints without this package's metadata."""

import torch


def save_weights(model, path, classes=None, **extra_entries):
    """Save the state dict of `model` in MMDetection's format, and return `path`."""
    meta = {"dataset_meta": {"classes": classes}} if classes else {}
    torch.save({"state_dict": model.state_dict(), "meta": meta, **extra_entries}, path)
    return path
