"""Writing files. A write replaces only an earlier output of the same type, and is atomic."""

import errno
import json
import mmap
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import TextIO

from .errors import InputError
from .files import is_onnx, read_header
from .optional import import_optional

MARKER = "drawn by detr-plugins"  # In the metadata of images, videos and HTML pages.
CONFIG_MARKER = "# The resolved config of a detr-plugins run. `mim train mmdet` can run it again.\n"
LATEX_MARKER = "% A detr-plugins leaderboard. It needs the booktabs package.\n"
LOG_MARKER = "The output of a detr-plugins run.\n"
COCO_RESULTS_MARKER = {"generator": "detr-plugins"}  # In the first record.
SUBMISSION_MEMBER = "detections_test-dev2017_detrplugins_results.json"

_PREDICTION_KEYS = {"file_name", "label", "score", "bbox"}
_OPTIONAL_PREDICTION_KEYS = {"frame", "segmentation"}
_ONNX_METADATA_KEYS = (b"classes", b"preparation", b"pad_to_multiple")
_TEMPORARY_NAME = re.compile(r"\.(\d+)\.partial\..+")


class OutputType(Enum):
    """What a write produces, which decides the files that it may replace."""

    NEW_FILE = auto()  # Replaces nothing, because users edit or rely on it: labels, configs.
    CACHE = auto()  # In a cache directory, under a name that is derived from its content.
    LOCK = auto()
    IMAGE = auto()
    VIDEO = auto()
    HTML = auto()
    ONNX = auto()
    CHECKPOINT = auto()
    CHECKPOINT_POINTER = auto()
    RESOLVED_CONFIG = auto()
    PREDICTIONS = auto()
    COCO_RESULTS = auto()
    SUBMISSION = auto()
    LEADERBOARD_JSON = auto()
    LEADERBOARD_MARKDOWN = auto()
    LEADERBOARD_CSV = auto()
    LEADERBOARD_LATEX = auto()
    LOG = auto()


def _header_matches(pattern: bytes, path: Path) -> bool:
    return re.match(pattern, read_header(path), re.DOTALL) is not None


def _is_marked_video(path: Path) -> bool:
    av = import_optional("av", "Reading a video")
    with suppress(av.FFmpegError), path.open("rb") as file, av.open(file, "r", "mp4") as container:
        return container.metadata.get("comment") == MARKER
    return False


def _has_export_metadata(path: Path) -> bool:
    """Search for the protobuf encoding of each key, which needs neither onnx nor the weights."""
    if not is_onnx(path):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        entries = (b"\n%c%b\x12" % (len(key), key) for key in _ONNX_METADATA_KEYS)
        return all(content.rfind(entry) >= 0 for entry in entries)


def _has_checkpoint_metadata(path: Path) -> bool:
    """Search the pickle, without loading it, for our metadata or for our hook in mmengine's config."""
    with zipfile.ZipFile(path) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
    pattern = re.compile(rb"detr_plugins.{1,32}format_version|'SafeCheckpointHook'", re.DOTALL)
    return any(map(pattern.search, pickles))


def _is_checkpoint_pointer(path: Path) -> bool:
    """mmengine's `last_checkpoint` can hold only a path, so the file that it names decides."""
    target = read_header(path).decode().strip()
    if not target:  # mmengine truncates the file before it writes the path.
        return True
    candidates = filter(Path.exists, (Path(target), path.with_name(Path(target).name)))
    is_checkpoint = partial(is_package_output, output_type=OutputType.CHECKPOINT)
    return target.endswith(".pth") and all(map(is_checkpoint, candidates))


def _has_prediction_keys(path: Path) -> bool:
    records = json.loads(path.read_bytes())
    return isinstance(records, list) and all(
        isinstance(record, dict) and record.keys() - _OPTIONAL_PREDICTION_KEYS == _PREDICTION_KEYS
        for record in records
    )


def _is_submission(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist() == [SUBMISSION_MEMBER]


def _has_leaderboard_caption(path: Path) -> bool:
    caption = rb"\n\n[^\n]* images, fingerprint [0-9a-f]{12}\. Strict COCO scoring[^\n]*\n\Z"
    return re.search(caption, path.read_bytes()) is not None


# Each check accepts the files of every release.
_CHECKS: dict[OutputType, Callable[[Path], bool]] = {
    OutputType.NEW_FILE: lambda path: False,
    OutputType.CACHE: lambda path: True,
    OutputType.LOCK: lambda path: path.stat().st_size == 0,
    OutputType.IMAGE: partial(_header_matches, rb"(\xff\xd8|\x89PNG).*" + MARKER.encode()),
    OutputType.VIDEO: _is_marked_video,
    OutputType.HTML: partial(_header_matches, rb'<!doctype html>.*content="%b"' % MARKER.encode()),
    OutputType.ONNX: _has_export_metadata,
    OutputType.CHECKPOINT: _has_checkpoint_metadata,
    OutputType.CHECKPOINT_POINTER: _is_checkpoint_pointer,
    OutputType.RESOLVED_CONFIG: partial(_header_matches, re.escape(CONFIG_MARKER.encode())),
    OutputType.PREDICTIONS: _has_prediction_keys,
    OutputType.COCO_RESULTS: partial(
        _header_matches, rb"\[\]\Z|\[" + re.escape(json.dumps(COCO_RESULTS_MARKER)[:-1].encode())
    ),
    OutputType.SUBMISSION: _is_submission,
    OutputType.LEADERBOARD_JSON: partial(
        _header_matches, rb'\{\s*"format_version": \d+,\s*"protocol": \{\s*"data": .*"fingerprint"'
    ),
    OutputType.LEADERBOARD_MARKDOWN: _has_leaderboard_caption,
    OutputType.LEADERBOARD_CSV: partial(
        _header_matches, rb"\xef\xbb\xbfrank,name,AP,[^\n]*,AP_low,AP_high"
    ),
    OutputType.LEADERBOARD_LATEX: partial(_header_matches, re.escape(LATEX_MARKER.encode())),
    OutputType.LOG: partial(_header_matches, re.escape(LOG_MARKER.encode())),
}


def is_package_output(path: Path, output_type: OutputType) -> bool:
    """Return whether the content of `path` proves that this package wrote it as `output_type`."""
    try:
        return path.is_file() and _CHECKS[output_type](path)
    except (OSError, ValueError, RecursionError, zipfile.BadZipFile):
        return False


def can_write(path: Path, output_type: OutputType) -> bool:
    """Return whether `path` is free, or is an earlier output. A symbolic link is the user's."""
    if not os.path.lexists(path):
        return True
    return not path.is_symlink() and is_package_output(path, output_type)


def check_output(
    path: Path,
    output_type: OutputType,
    inputs: Iterable[str | os.PathLike | None] = (),
    option: str = "--out",
) -> None:
    """Raise `InputError` unless `path` can be written. Commands call this before any long work.

    Args:
        inputs: Files that the command reads, which it must not replace.
        option: The setting that chooses `path`, for the message.
    """
    existing_inputs = (source for source in inputs if source and os.path.exists(source))
    if path.exists() and any(map(path.samefile, existing_inputs)):
        raise InputError(f"{path} is one of the inputs. Choose another {option}.")
    if not can_write(path, output_type):
        raise InputError(
            f"{path} exists already, and would be lost. Choose another {option}, or move it."
        )
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")


def _is_disk_full(error: BaseException | None) -> bool:
    """Search the chain of errors for `ENOSPC`, because torch 2.11 raises a `RuntimeError` on top."""
    while error is not None:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            return True
        error = error.__context__
    return False


@contextmanager
def atomic_write(path: Path, output_type: OutputType) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` on exit.

    Whenever the process dies, `path` holds its old content or all of the new content.
    """
    check_output(path, output_type)
    path.parent.mkdir(parents=True, exist_ok=True)
    name_hash = zlib.crc32(os.fsencode(path.name))  # The name itself may have the maximum length.
    temporary_path = path.with_name(f".{os.getpid()}.partial.{name_hash:08x}{path.suffix[:16]}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        check_output(path, output_type)  # Another program may have created it meanwhile.
        temporary_path.replace(path)
    except Exception as error:
        if _is_disk_full(error):
            raise InputError(f"Cannot write {path}: its disk is full.") from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str, output_type: OutputType, encoding: str = "utf-8") -> None:
    with atomic_write(path, output_type) as temporary_path:
        temporary_path.write_bytes(text.encode(encoding))


def open_log(path: Path) -> TextIO:
    """Open a new or an earlier log for appending. Each line is flushed."""
    check_output(path, OutputType.LOG)
    if not path.exists():
        write_text(path, LOG_MARKER, OutputType.LOG)
    return path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")


def remove_output(path: Path, output_type: OutputType) -> None:
    """Delete `path` if it is an earlier output, and otherwise leave it."""
    if can_write(path, output_type):
        path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete what killed writers left in `directory`. The caller must hold the directory's lock."""
    for path in directory.glob(".*.partial.*"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)
