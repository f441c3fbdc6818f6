"""The size, duration and timestamps that a video container declares.

They reveal a truncated file, whose end FFmpeg reports as a normal end of the stream.
"""

import os
import re
import struct
from typing import Any, BinaryIO

_HEADER_BYTES = 4096
_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_MP4_BOXES = (*_MP4_FIRST_BOXES, b"moof")
_MATROSKA_SEGMENT = re.compile(rb"\x1aE\xdf\xa3.*?\x18S\x80g(.{8})", re.DOTALL)
_ASF_FILE_SIZE = re.compile(rb"0&\xb2u.*?\xa1\xdc\xab\x8c.{36}(.{8})", re.DOTALL)
_FLV_FILE_SIZE = re.compile(rb"FLV.*?\x08filesize\0(.{8})", re.DOTALL)
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF
_UNKNOWN_AVI_FRAME_COUNT = 2**30  # FFmpeg writes this to a pipe.
_FORMATS_WITH_FRAME_INDEX = ("mov", "avi")
# In other formats, FFmpeg estimates the duration from the data that is present.
_FORMATS_WITH_DURATION = ("matroska", "flv", "mxf", "ivf", "asf")
_FORMATS_WITHOUT_PTS = ("avi", "asf")


def _read_at(file: BinaryIO, offset: int, byte_count: int) -> bytes:
    file.seek(offset)
    return file.read(byte_count).ljust(byte_count, b"\0")


def _find_mp4_end(file: BinaryIO) -> int:
    """Return the offset after the last top-level box."""
    offset = 0
    while True:
        size, box_type, large_size = struct.unpack(">I4sQ", _read_at(file, offset, 16))
        size = large_size if size == 1 else size
        if size == 0 or box_type not in _MP4_BOXES:
            return offset
        offset += size


def _find_avi_end(file: BinaryIO) -> int:
    """Return the offset after the last RIFF chunk. A file above 1 GiB has several."""
    offset = 0
    while True:
        chunk_type, size = struct.unpack("<4sI", _read_at(file, offset, 8))
        if chunk_type != b"RIFF" or size == _UNKNOWN_RIFF_SIZE:
            return offset
        offset += 8 + size


def _find_matroska_end(segment: re.Match[bytes]) -> int:
    """Decode the segment's size, whose leading zero bits give its byte count. All ones is unknown."""
    byte_count = 9 - segment[1][0].bit_length()
    mask = (1 << 7 * byte_count) - 1
    size = int.from_bytes(segment[1][:byte_count]) & mask
    return 0 if size == mask else segment.start(1) + byte_count + size


def _read_declared_size(file: BinaryIO) -> float:
    """Return the file size in bytes that the container declares, or 0 if it declares none."""
    header = _read_at(file, 0, _HEADER_BYTES)
    if header[4:8] in _MP4_FIRST_BOXES:
        return _find_mp4_end(file)
    if header.startswith(b"RIFF"):
        return _find_avi_end(file)
    if match := _MATROSKA_SEGMENT.match(header):
        return _find_matroska_end(match)
    if match := _ASF_FILE_SIZE.match(header):
        return int.from_bytes(match[1], "little")
    if match := _FLV_FILE_SIZE.match(header):
        return struct.unpack(">d", match[1])[0]
    return 0


def is_truncated(path: os.PathLike) -> bool:
    """Return whether the file has fewer bytes than its container declares."""
    with open(path, "rb") as file:
        return _read_declared_size(file) > os.path.getsize(path)


def count_indexed_frames(container: Any, stream: Any) -> int:
    """Count the visible frames in the index of a PyAV stream, or return 0 if it lists only some."""
    if not container.format.name.startswith(_FORMATS_WITH_FRAME_INDEX):
        return 0
    return sum(entry.size > 0 and not entry.is_discard for entry in stream.index_entries)


def has_pts_in_decoding_order(container: Any, stream: Any) -> bool:
    """Return whether FFmpeg derives a PyAV stream's `pts` without regard to reordered frames."""
    is_reordering_unknown = stream.codec_context.name in ("h264", "hevc")
    return is_reordering_unknown and container.format.name in _FORMATS_WITHOUT_PTS


def get_declared_duration(container: Any, stream: Any) -> float:
    """Return the seconds that the header of a PyAV container declares, or 0 if it declares none."""
    if container.format.name == "avi":  # FFmpeg scales its duration to the size of the file.
        is_known = stream.frames < _UNKNOWN_AVI_FRAME_COUNT
        return float(stream.frames * stream.time_base) if is_known else 0
    if container.format.name.startswith(_FORMATS_WITH_DURATION):
        return (container.duration or 0) / 1e6
    return 0
