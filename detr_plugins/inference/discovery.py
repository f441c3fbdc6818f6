"""Discovery of image and video files, and the naming of their output files."""

import os
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from ..errors import format_count, format_names
from ..files import is_hidden, read_header, walk_directory
from ..image.decode import IMAGE_SUFFIXES
from ..outputs import OutputType, is_package_output

MAX_NAME_BYTES = 255
VIDEO_SUFFIXES = frozenset(
    """.mp4 .m4v .mov .3gp .3g2 .f4v .avi .mkv .webm .wmv .asf .flv .ogv .mxf .nut .ivf .y4m .dv .dav
    .ts .mts .m2ts .mpg .mpeg .vob .m2v .h264 .264 .h265 .265 .hevc .mjpeg .mjpg""".split()  # noqa: SIM905
)
# Listed so that they are counted and reported, although they cannot be read.
_UNSUPPORTED_IMAGE_SUFFIXES = frozenset(".heic .heif .jxl .dng .cr2 .cr3 .nef .arw .dcm".split())  # noqa: SIM905

_IMAGE_SIGNATURE = re.compile(
    rb"""\xff\xd8\xff | \x89PNG | GIF8[79]a | II[*+]\0 | MM\0[*+] | RIFF.{4}WEBP
    | BM.{4}\0{4} | .{4}ftyp(avif|avis|heic|mif1)""",
    re.DOTALL | re.VERBOSE,
)
_VIDEO_SIGNATURE = re.compile(
    rb"""RIFF.{4}AVI | \x1aE\xdf\xa3 | FLV\x01
    | .{4}ftyp(?!M4[AB])  # MP4 and QuickTime, except audio
    | (G[\0\x1f\x40].{186}){2}  # MPEG transport stream
    | \0\0\x01[\xb3\xba] | \0{2,3}\x01[\x09\x27\x40\x46\x67]  # MPEG-2, H.264 and H.265
    """,
    re.DOTALL | re.VERBOSE,
)


class MediaType(Enum):
    IMAGE = auto()
    VIDEO = auto()


class DirectoryListing(NamedTuple):
    """Every entry below a directory is in one of the two lists."""

    media: list[Path]
    skipped: list[Path]  # other files, hidden entries, and earlier outputs


def detect_media_type(path: str | os.PathLike) -> MediaType | None:
    """Return the type that the suffix indicates or, if that is unknown, the file signature."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in VIDEO_SUFFIXES:
        return MediaType.VIDEO
    if suffix in IMAGE_SUFFIXES or suffix in _UNSUPPORTED_IMAGE_SUFFIXES:
        return MediaType.IMAGE
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    header = read_header(Path(path), 512)
    if _IMAGE_SIGNATURE.match(header):
        return MediaType.IMAGE
    return MediaType.VIDEO if _VIDEO_SIGNATURE.match(header) else None


def is_earlier_output(path: Path) -> bool:
    if "_detections" not in path.stem:
        return False
    return is_package_output(path, OutputType.VIDEO if path.suffix == ".mp4" else OutputType.IMAGE)


def _iterate_entries(directory: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file, hidden directory and unreadable directory, with whether it may be an input."""
    for parent, entries in walk_directory(os.fspath(directory), follow_links=True):
        if not entries.is_readable:
            yield Path(parent), False
        for path in map(Path, sorted([*entries.files, *entries.hidden])):
            yield path, not is_hidden(path.name)


def list_directory(directory: Path) -> DirectoryListing:
    """List `directory` recursively, in sorted order, following symbolic links."""
    listing = DirectoryListing([], [])
    for path, is_visible in _iterate_entries(directory):
        is_input = is_visible and detect_media_type(path) and not is_earlier_output(path)
        (listing.media if is_input else listing.skipped).append(path)
    return listing


def describe_skipped(paths: Sequence[Path]) -> str:
    return (
        f"Skipped {format_count(len(paths), 'path')} (not an image or video, hidden, unreadable, "
        f"or an earlier output): {format_names([path.name for path in paths], 5)}."
    )


def make_file_name(stem: str, ending: str) -> str:
    """Join `stem` and `ending`, and shorten `stem` until the name fits in `MAX_NAME_BYTES`."""
    while len(os.fsencode(stem + ending)) > MAX_NAME_BYTES:
        stem = stem[:-1]
    return stem + ending
