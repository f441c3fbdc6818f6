"""Resolving a file, directory, URL or Hugging Face name to a local weights file."""

import hashlib
import re
import sys
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import torch
import torchvision
from mmengine.runner.checkpoint import (
    get_deprecated_model_names,
    get_external_models,
    get_mmcls_models,
)

from ..errors import InputError
from ..outputs import OutputType, atomic_write

HF_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".ckpt", ".pkl", ".tar", ".onnx")
_MAX_HUB_TIMEOUT_SECONDS = 24 * 60 * 60


def _resolve_url(source: str) -> str | None:
    scheme, _, name = source.partition("://")
    try:
        if scheme == "torchvision":
            return torchvision.models.get_model_weights(name)["IMAGENET1K_V1"].url
        if scheme in ("open-mmlab", "openmmlab"):
            return get_external_models()[get_deprecated_model_names().get(name, name)]
        if scheme == "mmcls":
            return get_mmcls_models()[name]
    except (KeyError, ValueError) as error:
        raise InputError(f"{scheme} has no weights named {name}.") from error
    return source if scheme in ("http", "https") else None


def get_download_path(source: str) -> Path | None:
    """Return the path of `source` in torch's cache, or None if it is not a URL.

    Each URL has its own directory, because many files have the same name.
    """
    url = _resolve_url(source)
    if url is None:
        return None
    url_hash = hashlib.sha256(url.encode()).hexdigest()[:16]
    file_name = Path(url.partition("?")[0]).name or "weights"
    return Path(torch.hub.get_dir(), "checkpoints", url_hash, file_name)


def resolve_weights_path(source: str) -> Path:
    """Return the local file of `source`, and download it first if it is remote and not cached."""
    path = Path(source).expanduser()
    for candidate in (path, *(path / name for name in HF_WEIGHT_FILES)):
        if candidate.is_file():
            return candidate
    download_path = get_download_path(source)
    if download_path is not None:
        if not download_path.is_file():
            _download_url(str(_resolve_url(source)), download_path)
        return download_path
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith(_WEIGHT_SUFFIXES):
        return _download_from_hub(source)
    raise InputError(f"No weights at {source}. Give a file, a URL or a Hugging Face name.")


def _download_url(url: str, path: Path) -> None:
    try:
        with atomic_write(path, OutputType.CACHE) as temporary_path:
            torch.hub.download_url_to_file(url, str(temporary_path), progress=sys.stderr.isatty())
    except (OSError, HTTPException) as error:
        raise InputError(f"Could not download {url}: {error}") from error


def _limit_hub_timeouts() -> None:
    """Cap the timeouts that huggingface_hub read from the environment, which override its arguments.

    Above 2**31 milliseconds, every connection raises OverflowError before the cache is consulted.
    """
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_HUB_TIMEOUT_SECONDS))


def _download_from_hub(repo_id: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import EntryNotFoundError

    _limit_hub_timeouts()
    try:
        hf_hub_download(repo_id, "config.json")
        with suppress(EntryNotFoundError):
            hf_hub_download(repo_id, "preprocessor_config.json")
        try:
            return Path(hf_hub_download(repo_id, HF_WEIGHT_FILES[0]))
        except EntryNotFoundError:
            return Path(hf_hub_download(repo_id, HF_WEIGHT_FILES[1]))
    except Exception as error:  # The hub client's errors share no base class.
        raise InputError(
            f"{repo_id} is not a local file, and Hugging Face did not supply it "
            f"({type(error).__name__}). Download the weights, and give the file's path."
        ) from error
