"""Thumbnails of image files, cached by content hash in one file for each image directory."""

import hashlib
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL.Image

from ...errors import InputError
from ...files import get_cache_directory
from ...image.near_duplicates import THUMBNAIL_SHAPE, read_thumbnail
from ...outputs import OutputType, atomic_write
from ...structures.annotations import ImageRecord

_CACHE_VERSION = 1  # Increase it when `read_thumbnail` returns other values.
_ENTRY_DTYPE = np.dtype([("content_hash", "U16"), ("thumbnail", np.uint8, THUMBNAIL_SHAPE)])


def _get_cache_path(image_directory: str) -> Path:
    name = hashlib.sha256(os.fsencode(os.path.realpath(image_directory))).hexdigest()[:32]
    return get_cache_directory("thumbnails") / f"{name}_{_CACHE_VERSION}.npy"


def _read_entries(cache_path: Path) -> np.ndarray:
    """Map the cache file into memory. A missing or damaged one has no entries."""
    with suppress(OSError, ValueError, EOFError):
        entries = np.load(cache_path, mmap_mode="r")
        if entries.dtype == _ENTRY_DTYPE:
            return entries
    return np.empty(0, _ENTRY_DTYPE)


def _decode_entries(paths_by_hash: Mapping[str, str]) -> np.ndarray:
    entries = np.empty(len(paths_by_hash), _ENTRY_DTYPE)
    entries["content_hash"] = list(paths_by_hash)
    with warnings.catch_warnings(), ThreadPoolExecutor(os.cpu_count()) as executor:
        warnings.simplefilter("ignore", PIL.Image.DecompressionBombWarning)
        for index, thumbnail in enumerate(executor.map(read_thumbnail, paths_by_hash.values())):
            entries["thumbnail"][index] = thumbnail
    return entries


def _load_directory_thumbnails(directory: str, images: Sequence[ImageRecord]) -> np.ndarray:
    """Return the thumbnails of `images`, which are in `directory`, and cache the new ones."""
    cache_path = _get_cache_path(directory)
    entries = _read_entries(cache_path)
    cached_hashes = set(entries["content_hash"].tolist())
    uncached_paths = {
        str(image.content_hash): str(image.path)
        for image in images
        if image.content_hash not in cached_hashes
    }
    if uncached_paths:
        entries = np.concatenate([entries, _decode_entries(uncached_paths)])
        with (
            suppress(OSError, InputError),  # Without a writable cache, each run decodes again.
            atomic_write(cache_path, OutputType.CACHE) as temporary_path,
        ):
            np.save(temporary_path, entries)
    indices = {key: index for index, key in enumerate(entries["content_hash"].tolist())}
    return np.asarray(entries["thumbnail"][[indices[image.content_hash] for image in images]])


def load_thumbnails(images: Sequence[ImageRecord]) -> list[np.ndarray]:
    """Return the thumbnail of each of the validated `images`. Only new content is decoded."""
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[os.path.dirname(str(image.path))].append(image)
    thumbnails: dict[str | None, np.ndarray] = {}
    for directory, directory_images in images_by_directory.items():
        hashes = (image.content_hash for image in directory_images)
        directory_thumbnails = _load_directory_thumbnails(directory, directory_images)
        thumbnails.update(zip(hashes, directory_thumbnails, strict=True))
    return [thumbnails[image.content_hash] for image in images]


def estimate_uncached_count(image_paths: Iterable[str]) -> int:
    """Estimate how many images `load_thumbnails` would decode, without opening any of them."""
    image_counts = Counter(map(os.path.dirname, image_paths))
    return sum(
        max(image_count - len(_read_entries(_get_cache_path(directory))), 0)
        for directory, image_count in image_counts.items()
    )
