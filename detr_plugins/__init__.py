"""DETR and its family for MMDetection 3. Importing this package registers its components.

In a program that has not imported MMDetection, registration is deferred until a registry or a config
is used. So predicting from an exported file imports neither MMDetection nor torch.
"""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .compat import patches

if TYPE_CHECKING:
    from .acceleration.mmdet_attention import accelerate as accelerate
    from .checkpoints.builder import load_detector as load_detector
    from .checkpoints.loading import load_weights as load_weights
    from .detectors.samples import pack_targets as pack_targets
    from .families import register_family as register_family
    from .families import register_layout as register_layout
    from .inference.audit import audit as audit
    from .inference.evaluate import evaluate as evaluate
    from .inference.explanation import explain as explain
    from .inference.int8_export import export_int8 as export_int8
    from .inference.predictor import Predictor as Predictor
    from .inference.result import Result as Result
    from .runtimes.export import export_onnx as export_onnx
    from .training.api import train as train

__version__ = "0.4.0"
# The module that defines each public name. It is imported on first access.
_PUBLIC_MODULES = {
    "Predictor": "inference.predictor",
    "Result": "inference.result",
    "accelerate": "acceleration.mmdet_attention",
    "audit": "inference.audit",
    "evaluate": "inference.evaluate",
    "explain": "inference.explanation",
    "export_int8": "inference.int8_export",
    "export_onnx": "runtimes.export",
    "load_detector": "checkpoints.builder",
    "load_weights": "checkpoints.loading",
    "pack_targets": "detectors.samples",
    "register_family": "families",
    "register_layout": "families",
    "train": "training.api",
}
__all__ = list(_PUBLIC_MODULES)


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return getattr(import_module(f"{__name__}.{_PUBLIC_MODULES[name]}"), name)
    if name.isidentifier() and find_spec(f"{__name__}.{name}") is not None:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_PUBLIC_MODULES]


# ONNX Runtime reads this once, on import. Otherwise it stores a device id and sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
patches.install()
if "mmengine" in sys.modules:
    import_module(f"{__name__}.components")
