"""Libraries that only some features need."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .errors import InputError


def is_installable(library: str) -> bool:
    """Return whether pip can install `library` for this Python version."""
    return library != "onnxruntime" or sys.version_info < (3, 15)


def import_optional(library: str, feature: str) -> Any:
    """Import `library`, or raise an `InputError` that names `feature` and says how to install it."""
    if find_spec(library) is not None:
        return import_module(library)
    if is_installable(library):
        raise InputError(f"{feature} needs {library}. Run: pip install {library}")
    raise InputError(
        f"{feature} needs {library}, which has no build for this Python. Use OpenVINO, or Python 3.14."
    )
