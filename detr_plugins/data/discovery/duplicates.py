"""Identifying images by their content."""

import base64
import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import BinaryIO

from ...text_files import read_json

_SAMPLE_BYTES = 4096
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError)


def _is_embedded(image: str) -> bool:
    """Return whether `image` is a LabelMe file, whose `imageData` embeds the image."""
    return image.endswith(".json")


def _open_content(image: str) -> BinaryIO:
    if _is_embedded(image):
        return io.BytesIO(base64.b64decode(read_json(Path(image))["imageData"]))
    return open(image, "rb", buffering=0)


def _get_size(image: str) -> int:
    return len(_open_content(image).read()) if _is_embedded(image) else os.path.getsize(image)


def _hash_sample(image: str) -> int:
    """Hash the middle of the content, because uncompressed images share their size and header."""
    with _open_content(image) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0) // 2)
        return hash(file.read(_SAMPLE_BYTES))


def _hash_content(image: str) -> bytes:
    with _open_content(image) as file:
        return hashlib.sha256(file.read()).digest()


def _group_by_key(images: Iterable[str], get_key: Callable[[str], Hashable]) -> list[list[str]]:
    """Return the groups of two or more. An empty or unreadable file is left to the decoder."""
    groups = defaultdict(list)
    for image in images:
        try:
            key = get_key(image)
        except _READ_ERRORS:
            continue
        if key:
            groups[key].append(image)
    return [group for group in groups.values() if len(group) > 1]


def find_originals(images: Iterable[str]) -> dict[str, str]:
    """Map each image that has the bytes of an earlier one to the first such image.

    A file is opened only if another has its size, and read whole only if a sample is equal too.
    """
    groups = [list(dict.fromkeys(images))]
    for get_key in (_get_size, _hash_sample, _hash_content):
        groups = [subgroup for group in groups for subgroup in _group_by_key(group, get_key)]
    return {image: original for original, *copies in groups for image in copies}
