"""Reading checkpoints without letting them run code.

Other projects store log histories and command lines beside their tensors. torch's
weights-only loader rejects those types unless they are registered as safe globals.
"""

import argparse
import collections
import pathlib
import pickle
import types
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer


def _get_history_statistic(owner: object, name: str) -> Any:
    """Replace `getattr` in pickles, where the built-in would give a file access to any object."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"getattr({owner!r}, {name!r}) is not allowed")
    return getattr(HistoryBuffer, name)


def _get_safe_globals() -> dict[str, Any]:
    """Return the objects that a pickle may reference, by their qualified names."""
    classes = [
        HistoryBuffer,
        argparse.Namespace,
        types.SimpleNamespace,
        collections.Counter,
        np.ndarray,
        np.dtype,
    ]
    classes += [type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8", "u1", "?")]
    safe_globals = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}
    safe_globals |= {
        "pathlib.PosixPath": pathlib.PosixPath,
        "builtins.getattr": _get_history_statistic,
    }
    for module_name in ("numpy.core.multiarray", "numpy._core.multiarray"):
        safe_globals[f"{module_name}._reconstruct"] = np.zeros(0).__reduce__()[0]
        safe_globals[f"{module_name}.scalar"] = np.float64(0).__reduce__()[0]
    return safe_globals


def register_safe_globals() -> None:
    """Let every weights-only `torch.load` in this process, mmengine's included, read such files."""
    torch.serialization.add_safe_globals(
        [(value, name) for name, value in _get_safe_globals().items()]
    )


def load_weights_only(path: pathlib.Path) -> Any:
    register_safe_globals()
    return torch.load(path, "cpu", weights_only=True)
