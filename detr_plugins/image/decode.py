"""The image decoder that training, data validation and prediction share."""

import base64
import hashlib
import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np
import PIL.Image

from ..errors import InputError, format_count
from ..text_files import read_json
from .exif import ORIENTATIONS, Size, orient_pixels, orient_size, orient_xywh_boxes
from .pixel_range import PixelRange, convert_to_uint8

MAX_PIXEL_COUNT = 150_000_000
IMAGE_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".tif",
        ".tiff",
        ".webp",
        ".avif",
        ".gif",
        ".jp2",
        ".ppm",
        ".pgm",
    ]
)
DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    KeyError,
    TypeError,
    IndexError,
    OverflowError,
    struct.error,
    cv2.error,
    PIL.Image.DecompressionBombError,
)
_EXIF_ORIENTATION_TAG = 0x0112
_JPEG_FORMATS = ("JPEG", "MPO")
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_HASH_CHUNK_BYTES = 4096
_UNCONVERTED_MODES = ("L", "LA", "RGB", "RGBA", "I", "F", "I;16", "I;16B", "I;16L")


class ImageInfo(NamedTuple):
    size: Size  # As stored, before the EXIF orientation is applied.
    orientation: int
    content_hash: str
    pixel_range: PixelRange | None  # None for an 8-bit image.


class ReducedImage(NamedTuple):
    """An image that may have been decoded at a lower resolution."""

    pixels: np.ndarray
    reduction: float = 1  # The full resolution divided by that of `pixels`.
    origin: tuple[float, float] = (0, 0)  # The image's top-left corner, as (x, y) in `pixels`.


def _open_source(path: str | os.PathLike | bytes) -> BinaryIO:
    if isinstance(path, bytes):
        return io.BytesIO(path)
    if os.fspath(path).endswith(".json"):  # LabelMe embeds the image in its label file.
        return io.BytesIO(base64.b64decode(read_json(Path(path))["imageData"]))
    return open(path, "rb")


@contextmanager
def open_image_file(path: str | os.PathLike | bytes) -> Iterator[BinaryIO]:
    """Open a file or its content, and convert decoding errors in the block to `InputError`."""
    try:
        with _open_source(path) as file:
            yield file
    except DECODING_ERRORS as error:
        name = f"of {format_count(len(path), 'byte')}" if isinstance(path, bytes) else path
        raise InputError(f"Cannot read the image {name}: {error}") from error


def get_exif_orientation(image: PIL.Image.Image) -> int:
    """Return the orientation from EXIF or XMP. Pillow applies that of a TIFF while decoding."""
    orientation = 1 if image.format == "TIFF" else image.getexif().get(_EXIF_ORIENTATION_TAG, 1)
    return int(orientation) if orientation in ORIENTATIONS else 1


def get_samples(image: PIL.Image.Image) -> np.ndarray:
    """Return the grayscale or RGB samples, with an alpha channel if the image has transparency."""
    has_color_key = "transparency" in image.info and image.mode in ("P", "L", "RGB")
    if has_color_key or image.mode in ("PA", "RGBa"):
        return np.asarray(image.convert("RGBA"))
    return np.asarray(image if image.mode in _UNCONVERTED_MODES else image.convert("RGB"))


def _ensure_jpeg_end_marker(file: BinaryIO, image: PIL.Image.Image) -> PIL.Image.Image:
    """Append the end marker, which some cameras omit.

    The scan is complete if extra bytes before the marker do not change the pixels.
    """
    scan_offset = file.tell()  # An embedded thumbnail before this offset has its own marker.
    file.seek(-2, os.SEEK_END)
    if file.read() == _JPEG_END_MARKER:
        return image
    file.seek(0)
    content = file.read()
    if content.find(_JPEG_END_MARKER, scan_offset) >= 0:
        return image
    terminated = content + _JPEG_END_MARKER
    padded = content + b"\xaa" * 64 + _JPEG_END_MARKER
    terminated_pixels = PIL.Image.open(io.BytesIO(terminated)).tobytes()
    if terminated_pixels != PIL.Image.open(io.BytesIO(padded)).tobytes():
        raise ValueError("it is truncated")
    return PIL.Image.open(io.BytesIO(terminated))


def check_pixel_count(image: PIL.Image.Image) -> None:
    if image.width * image.height > MAX_PIXEL_COUNT:
        raise ValueError(
            f"{image.width}×{image.height} is over the limit of {MAX_PIXEL_COUNT:,} pixels"
        )


def read_header(file: BinaryIO) -> PIL.Image.Image | None:
    """Return the undecoded image, or None if Pillow does not recognize the format."""
    try:
        image = PIL.Image.open(file)
    except PIL.UnidentifiedImageError:
        return None
    check_pixel_count(image)
    return _ensure_jpeg_end_marker(file, image) if image.format == "JPEG" else image


def _decode_with_opencv(file: BinaryIO, image_index: int) -> np.ndarray | None:
    if image_index == 0:
        file.seek(0)
        content = np.frombuffer(file.read(), np.uint8)
        return cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if len(content) else None
    if isinstance(file, io.BytesIO):
        content = np.frombuffer(file.getvalue(), np.uint8)
    else:  # Reading the whole file for each page would take quadratic time.
        content = np.memmap(file, np.uint8, "r")
    page_range = (image_index, image_index + 1)
    _, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, None, page_range)
    return pages[0] if pages else None


def decode_samples(
    file: BinaryIO, image: PIL.Image.Image | None, image_index: int = 0
) -> tuple[np.ndarray, int]:
    """Return the RGB or grayscale samples as stored, and their EXIF orientation.

    In a file with several images, the caller must first seek `image` to `image_index`.
    """
    orientation = 1
    if image is not None:
        is_16_bit_color = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
        samples = get_samples(image)
        orientation = get_exif_orientation(image)
        if not (is_16_bit_color and image.format in ("PNG", "TIFF")):
            return samples, orientation
    # Pillow supports only 8-bit color, so OpenCV decodes higher bit depths.
    opencv_samples = _decode_with_opencv(file, image_index)
    if opencv_samples is None:
        raise ValueError("it is damaged, or in a format that Pillow cannot open")
    if opencv_samples.ndim == 3 and opencv_samples.shape[2] >= 3:
        rgba_order = [2, 1, 0, 3][: opencv_samples.shape[2]]
        opencv_samples = opencv_samples[..., rgba_order]
    return opencv_samples, orientation


def convert_to_bgr(
    samples: np.ndarray, orientation: int, pixel_range: Sequence[float] | None
) -> np.ndarray:
    """Convert stored samples to a (height, width, 3) uint8 BGR image, and apply `orientation`."""
    rgb = orient_pixels(convert_to_uint8(samples, pixel_range), orientation)
    return cv2.cvtColor(np.ascontiguousarray(rgb), cv2.COLOR_RGB2BGR)


def read_image(
    path: str | os.PathLike | bytes, pixel_range: Sequence[float] | None = None
) -> np.ndarray:
    """Decode a file or its content to (height, width, 3) uint8 BGR, with its EXIF orientation."""
    with open_image_file(path) as file:
        samples, orientation = decode_samples(file, read_header(file))
        return convert_to_bgr(samples, orientation, pixel_range)


def read_jpeg_size(path: str | os.PathLike) -> Size | None:
    """Return the EXIF-oriented size from the header, or None if the file is not a JPEG."""
    with open_image_file(path) as file:
        image = read_header(file)
        if image is None or image.format not in _JPEG_FORMATS:
            return None
        return orient_size((image.height, image.width), get_exif_orientation(image))


def read_reduced_image(path: str | os.PathLike, max_reduction: float) -> ReducedImage:
    """Decode like `read_image`, but a JPEG up to `max_reduction` times smaller, which is faster."""
    with open_image_file(path) as file:
        image = read_header(file)
        if image is None or max_reduction < 2:
            return ReducedImage(convert_to_bgr(*decode_samples(file, image), None))
        width, height = image.size
        min_width = max(width // int(max_reduction), 1)
        min_height = max(height // int(max_reduction), 1)
        draft = image.draft(None, (min_width, min_height))
        samples, orientation = decode_samples(file, image)
    pixels = convert_to_bgr(samples, orientation, None)
    # The last row and column may extend beyond the image, and the orientation can move them first.
    image_xywh = np.array([draft[1] if draft else (0, 0, width, height)], float)
    oriented_size = (pixels.shape[0], pixels.shape[1])
    left, top = orient_xywh_boxes(image_xywh, orientation, oriented_size)[0, :2]
    return ReducedImage(pixels, width / image_xywh[0, 2], (left, top))


def _compute_content_hash(file: BinaryIO, is_jpeg: bool) -> str:
    """Hash the file. Its length, middle and end identify a JPEG, so the rest is not read."""
    file_size = file.seek(0, os.SEEK_END)
    if is_jpeg:
        chunk_size = _JPEG_HASH_CHUNK_BYTES
        offsets = [file_size // 2, max(file_size - chunk_size, 0)]
    else:
        chunk_size = file_size
        offsets = [0]
    digest = hashlib.sha256(str(file_size).encode())
    for offset in offsets:
        file.seek(offset)
        digest.update(file.read(chunk_size))
    return digest.hexdigest()[:16]


def probe_image(path: str | os.PathLike, skip_jpeg_decoding: bool = False) -> ImageInfo:
    """Validate an image by decoding it, and return its metadata.

    With `skip_jpeg_decoding`, a JPEG that has a valid header and end marker is not decoded.
    """
    with open_image_file(path) as file:
        image = read_header(file)
        if image is None or image.format not in _JPEG_FORMATS:
            samples, orientation = decode_samples(file, image)
            colors = samples[..., :3] if samples.ndim == 3 else samples
            pixel_range = None if samples.dtype == np.uint8 else PixelRange.from_samples(colors)
            content_hash = _compute_content_hash(file, is_jpeg=False)
            size = (samples.shape[0], samples.shape[1])
            return ImageInfo(size, orientation, content_hash, pixel_range)
        info = ImageInfo(
            size=(image.height, image.width),
            orientation=get_exif_orientation(image),
            content_hash=_compute_content_hash(file, is_jpeg=True),
            pixel_range=None,
        )
        file.seek(-2, os.SEEK_END)
        if not skip_jpeg_decoding or file.read() != _JPEG_END_MARKER:
            image.draft("L", (8, 8))  # All of the data is parsed, at the lowest resolution.
            image.load()
        return info


def read_segment_ids(path: str, orientation: int = 1) -> np.ndarray:
    """Return the (height, width) segment ids of a panoptic PNG."""
    if not os.path.isfile(path):
        raise InputError(f"The panoptic mask {path} is missing.")
    rgba = cv2.cvtColor(read_image(path), cv2.COLOR_BGR2RGBA)
    segment_ids = rgba.view("<i4")[..., 0] & 0xFFFFFF  # R + 256 G + 256² B
    return orient_pixels(segment_ids, orientation)
