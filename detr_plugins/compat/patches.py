"""Patches that let mmengine and mmcv run on current Python and torch, applied as each module loads.

This file is also loaded without its package, so it loads its sibling modules by path.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# The framework's warnings about its own code, which a user cannot fix.
IGNORED_WARNINGS = (
    "pkg_resources is deprecated",
    r"`torch\.jit\.\w+` is (deprecated|not supported)",
    "`TorchScript` support for functional optimizers is deprecated",
    "torch.meshgrid: in an upcoming release",
    r"Setting \w+_NUM_THREADS environment variable",
    r"In MMCV v1\.4\.4, we modified the default value",
)


def _make_sibling_spec(file_name: str, module_name: str) -> Any:
    return spec_from_file_location(module_name, Path(__file__).with_name(file_name))


def _replace_find_loader(module: Any) -> None:
    """Replace `pkgutil.find_loader`, which Python 3.14 removed. Callers only compare it with None."""
    module.pkgutil = SimpleNamespace(find_loader=find_spec)


def _provide_distutils(module: Any) -> None:
    """Provide distutils, which Python 3.12 removed. Importing setuptools enables its own copy."""
    if find_spec("distutils") is None:
        import_module("setuptools")


def _rename_broadcast_buffers(module: Any) -> None:
    """Rename DDP's `broadcast_buffers`, which mmengine always passes and recent torch deprecates."""
    if "forward_sync_buffers" not in inspect.signature(module.DistributedDataParallel).parameters:
        return
    wrapper_class = module.MMDistributedDataParallel
    original_init = wrapper_class.__init__

    @wraps(original_init)
    def init_with_renamed_argument(self: Any, *args: Any, **kwargs: Any) -> None:
        if "broadcast_buffers" in kwargs:
            kwargs["forward_sync_buffers"] = kwargs.pop("broadcast_buffers")
        original_init(self, *args, **kwargs)

    wrapper_class.__init__ = init_with_renamed_argument


def _allow_checkpoint_globals(module: Any) -> None:
    """Let torch's weights-only loader read the log history in mmengine's checkpoints."""
    spec = _make_sibling_spec("safe_globals.py", "detr_plugins.compat.safe_globals")
    safe_globals = module_from_spec(spec)
    spec.loader.exec_module(safe_globals)
    safe_globals.register_safe_globals()


def _silence_file_client(module: Any) -> None:
    """Drop `FileClient`'s only log message, a deprecation that mmengine's own hooks trigger."""
    module.print_log = lambda *_, **__: None


def _wrap_with_registration(function: Callable) -> Callable:
    """Wrap `function` to register our components first, if the program has imported the package."""

    @wraps(function)
    def register_and_call(*args: Any, **kwargs: Any) -> Any:
        if "detr_plugins" in sys.modules:
            import_module("detr_plugins.components")
        return function(*args, **kwargs)

    return register_and_call


def _register_on_registry_lookup(module: Any) -> None:
    registry = module.Registry
    registry.import_from_location = _wrap_with_registration(registry.import_from_location)
    registry.module_dict = property(_wrap_with_registration(registry.module_dict.fget))


def _register_on_config_creation(module: Any) -> None:
    module.Config.__new__ = _wrap_with_registration(lambda cls, *_, **__: object.__new__(cls))


def _resolve_built_in_bases(module: Any) -> None:
    """Accept `_base_ = "detr_plugins::NAME.py"`. mmengine allows only OpenMMLab's packages there."""
    get_path = module.Config._get_cfg_path

    def get_path_and_scope(base: str, filename: str) -> tuple[str, str | None]:
        if not base.startswith("detr_plugins::"):
            return get_path(base, filename)
        configs = import_module("detr_plugins.configuration.configs")
        return str(configs.find_base_config(base)), None

    module.Config._get_cfg_path = staticmethod(get_path_and_scope)


def _patch_config(module: Any) -> None:
    _register_on_config_creation(module)
    _resolve_built_in_bases(module)


PATCHES: dict[str, Callable[[Any], None]] = {
    "mmcv.utils.ext_loader": _replace_find_loader,
    "mmengine.config.config": _patch_config,
    "mmengine.fileio.file_client": _silence_file_client,
    "mmengine.model.wrappers.distributed": _rename_broadcast_buffers,
    "mmengine.registry.registry": _register_on_registry_lookup,
    "mmengine.runner.checkpoint": _allow_checkpoint_globals,
    "mmengine.utils.dl_utils.collect_env": _provide_distutils,
    "mmengine.utils.dl_utils.misc": _replace_find_loader,
}


class PatchingFinder:
    """A meta path finder that applies `PATCHES` on import, and provides `mmcv._ext`."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        if name == "mmcv._ext":  # The shim is used only if mmcv is not compiled.
            return PathFinder.find_spec(name, path) or _make_sibling_spec("mmcv_ext_shim.py", name)
        spec: Any = PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec is None:
            return None
        exec_module = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            exec_module(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def install() -> None:
    """Patch the modules that are loaded already, and the others as they load.

    The copy of `detr_plugins_startup.py` in site-packages calls this by name, and an editable
    installation does not update that copy.
    """
    finder: Any = PatchingFinder
    if finder in sys.meta_path:
        return
    sys.meta_path.insert(0, finder)
    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    for name in PATCHES.keys() & sys.modules.keys():
        PATCHES[name](sys.modules[name])
