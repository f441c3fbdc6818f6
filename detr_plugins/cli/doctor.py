"""The `doctor` command. It imports nothing that may be broken until it has checked it."""

import platform
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from .arguments import Subparsers, add_command

PACKAGES = (
    "detr-plugins",
    "torch",
    "torchvision",
    "triton",
    "numba",
    "numpy",
    "mmdet",
    "mmengine",
    "mmcv",
    "mmcv-lite",
    "onedl-mmdetection",
    "onedl-mmcv",
    "openmim",
    "setuptools",
    "opencv-python",
    "opencv-python-headless",
)
_REINSTALL_COMMAND = "pip install --force-reinstall --no-deps"


def add_doctor_parser(subparsers: Subparsers) -> None:
    summary = "check the installation, and say how to fix it"
    parser = add_command(subparsers, "doctor", run_doctor, summary)
    parser.add_argument(
        "--gpu", action="store_true", help="also run the self-check, and time a training step"
    )


def _get_installed_versions() -> dict[str, str]:
    from importlib.metadata import distributions

    versions = {
        (distribution.name or "").lower().replace("_", "-"): distribution.version
        for distribution in distributions()
    }
    return {name: versions[name] for name in PACKAGES if name in versions}


def find_version_problems(versions: Mapping[str, str]) -> Iterator[str]:
    """Yield a message for each conflict in `versions`, which maps package names to versions."""

    def get_major_minor(name: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", versions.get(name, "0"))[:2]))

    mmcv_builds = [name for name in ("mmcv", "mmcv-lite", "onedl-mmcv") if name in versions]
    if not mmcv_builds:
        yield "mmcv is missing. Without a compiler: pip install mmcv-lite==2.1.0"
    if len(mmcv_builds) > 1:
        names = " and ".join(mmcv_builds)
        yield f"{names} install the same files. Uninstall both, then install one."
    for name in {"mmcv", "mmcv-lite"} & set(mmcv_builds):
        if "mmdet" in versions and get_major_minor(name) >= (2, 2):
            yield (
                f"mmdet {versions['mmdet']} rejects {name} {versions[name]} on import; it needs one "
                f"below 2.2. Run: pip uninstall {name} && pip install mmcv-lite==2.1.0"
            )
    has_pkg_resources = (66,) <= get_major_minor("setuptools") < (82,)
    if {"openmim", "mmengine"} & set(versions) and not has_pkg_resources:
        yield "mim and `mmdet::` configs need pkg_resources. Run: pip install 'setuptools>=77,<82'"


def _find_import_problems() -> Iterator[str]:
    """Yield a message for the first module that fails to import. The later ones depend on it."""
    fixes = {
        "cv2": f"Without display libraries, run: {_REINSTALL_COMMAND} opencv-python-headless",
        "torchvision": "Install matching releases of torch and torchvision.",
        "mmdet.models": "Build mmcv for this torch or, with mmcv-lite, install detr-plugins by pip.",
        "detr_plugins.components": "Reinstall detr-plugins.",
    }
    for module_name, fix in fixes.items():
        try:
            import_module(module_name)
        except Exception as error:  # A broken installation can raise anything.
            yield f"import {module_name} fails with {type(error).__name__}: {error}. {fix}"
            return


def _print_backends() -> None:
    import torch
    from mmcv import _ext

    from ..ops.backends import BACKENDS_BY_SPEED, choose_backend, find_unsupported_reason

    has_gpu = torch.cuda.is_available()
    print(f"\nGPU: {torch.cuda.get_device_name() if has_gpu else 'none'}")
    print("mmcv's ops:", "shim" if getattr(_ext, "IS_SHIM", False) else "compiled")
    for device in ("cuda", "cpu") if has_gpu else ("cpu",):
        default_backend = choose_backend("auto", device)
        print(f"\nDeformable attention on {device}: 'auto' chooses {default_backend}")
        for name in BACKENDS_BY_SPEED:
            reason = find_unsupported_reason(name, device)
            availability = "available" if reason is None else f"not available: {reason}"
            print(f"  {name:10} {availability}")
    if has_gpu and find_unsupported_reason("triton", "cuda"):
        print("\nTriton builds a small launcher on first use: apt install gcc python3-dev")


def _check_gpu() -> Iterator[str]:
    """Print the results of the GPU diagnostics, and yield a message for each failure."""
    import torch

    from ..acceleration.gpu_diagnostics import run_gpu_diagnostics
    from ..checkpoints.builder import load_detector

    if not torch.cuda.is_available():
        yield "--gpu needs a CUDA device, but torch.cuda.is_available() is False."
        return
    print("\nDeformable DETR on this GPU:")
    detector: Any = load_detector("deformable_detr_r50")
    for name, result in run_gpu_diagnostics(detector):
        print(f"  {name:22} {result}", flush=True)
        if result.startswith("FAILED"):
            yield "The self-check failed. Training is safe, but slower. Please report all of this output."


def run_doctor(options: Namespace) -> int:
    versions = _get_installed_versions()
    for name, version in {"Python": platform.python_version(), **versions}.items():
        print(f"{name:24} {version}")
    runtime_problems = list(_find_import_problems())
    if not runtime_problems:
        _print_backends()
        if options.gpu:
            runtime_problems += _check_gpu()
    problems = [*find_version_problems(versions), *runtime_problems]
    print("", *(f"Problem: {problem}" for problem in problems), sep="\n")
    if not problems:
        print("No problems found.")
    return 1 if problems else 0
