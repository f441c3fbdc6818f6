"""Installs `patches.py` in any process that imports mim, mmcv or mmengine.

MMDetection imports those before it loads a plugin, and its own configs load none. So a copy of this
file is installed at the top of site-packages, and a .pth file imports it as Python starts. It must
stay fast to import.
"""

import sys


class ImportHook:
    """A meta path finder that only observes imports, and never returns a spec."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name not in ("mim", "mmcv", "mmengine") or "detr_plugins.compat.patches" in sys.modules:
            return
        from importlib.util import find_spec, module_from_spec, spec_from_file_location

        package = find_spec("detr_plugins")
        if package is None or package.origin is None:
            return
        # Load by path: importing the package would import MMDetection, whose import is in progress.
        path = package.origin.removesuffix("__init__.py") + "compat/patches.py"
        spec = spec_from_file_location("detr_plugins.compat.patches", path)
        assert spec is not None and spec.loader is not None
        patches = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(patches)
        patches.install()


sys.meta_path.insert(0, ImportHook)  # type: ignore[arg-type]
