"""Importing MMDetection quickly, for the commands that need it."""

import gc
import sys
from importlib import import_module


def import_framework() -> None:
    """Import torch, MMDetection and our components. A handler calls this before its own imports."""
    if "detr_plugins.components" not in sys.modules:
        gc.disable()  # Garbage collection during the import would add a second.
        import_module("detr_plugins.components")
        gc.freeze()
        gc.enable()
