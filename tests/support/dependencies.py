"""Optional test dependencies. A missing one skips the test, but fails it in CI."""

import os
import shutil
from importlib import import_module
from importlib.util import find_spec

import pytest

from detr_plugins.optional import is_installable
from detr_plugins.runtimes.openvino_runtime import import_openvino


def skip_or_fail(dependency, is_available_to_install=True):
    if is_available_to_install and os.environ.get("CI"):
        pytest.fail(f"CI lacks {dependency}", pytrace=False)
    pytest.skip(f"needs {dependency}", allow_module_level=True)


def require_library(library):
    if find_spec(library) is None:
        skip_or_fail(library, is_installable(library))
    return import_openvino() if library == "openvino" else import_module(library)


def require_program(name):
    if shutil.which(name) is None:
        skip_or_fail(name)
