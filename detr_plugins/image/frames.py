"""Image files with several frames: animations, and the pages of a TIFF file."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import BinaryIO, NamedTuple

import numpy as np
import PIL.Image
from PIL.TiffImagePlugin import PREFIXES, ImageFileDirectory_v2

from .decode import (
    DECODING_ERRORS,
    check_pixel_count,
    convert_to_bgr,
    decode_samples,
    open_image_file,
    read_header,
)

type ImageSource = str | os.PathLike | bytes

# The additional images of a JPEG (MPO) are previews, gain maps and depth maps, and not frames.
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_NEW_SUBFILE_TYPE_TAG = 254
_OVERVIEW_OR_MASK = 0b101  # Bits of that TIFF tag.
_GIF_IMAGE = b","
_GIF_EXTENSION = b"!"
_GIF_TRAILER = b";"
_DEFAULT_FRAME_MILLISECONDS = 100  # Browsers use it for a duration of 0.


class FrameLayout(NamedTuple):
    image_indices: Sequence[int]  # Of the frames, among all images in the file.
    is_animation: bool


def _find_tiff_pages(file: BinaryIO) -> list[int]:
    """Follow the chain of directories, which also works for sample types that Pillow lacks."""
    header = file.read(16)
    directory = ImageFileDirectory_v2(header if header[2] == ord("+") else header[:8])
    image_indices: list[int] = []
    offsets: set[int] = set()
    while directory.next and directory.next not in offsets:
        image_index = len(offsets)
        offsets.add(directory.next)
        try:
            file.seek(directory.next)
            directory.load(file)
            is_page = not directory.get(_NEW_SUBFILE_TYPE_TAG, 0) & _OVERVIEW_OR_MASK
        except DECODING_ERRORS:
            return [*image_indices, image_index]
        if is_page or image_index == 0:
            image_indices.append(image_index)
    return image_indices


def _skip_gif_palette(file: BinaryIO, flags: int) -> None:
    if flags & 0x80:
        file.seek(3 << (flags & 7) + 1, os.SEEK_CUR)


def _count_gif_frames(file: BinaryIO, is_looping: bool) -> int:
    """Walk the blocks up to the trailer. Pillow cannot detect a truncated animation."""
    file.seek(0)
    _skip_gif_palette(file, file.read(13)[10])
    frame_count = 0
    with suppress(IndexError):  # The file ends within a block.
        while introducer := file.read(1):
            if introducer == _GIF_TRAILER:
                return frame_count
            if introducer not in (_GIF_IMAGE, _GIF_EXTENSION):
                continue
            if introducer == _GIF_IMAGE:
                _skip_gif_palette(file, file.read(9)[8])
            file.seek(1, os.SEEK_CUR)  # The LZW code size, or the extension label.
            while block_size := file.read(1)[0]:
                file.seek(block_size, os.SEEK_CUR)
            frame_count += introducer == _GIF_IMAGE
        if frame_count == 1 and not is_looping:  # A still image may lack its trailer.
            return 1
    return frame_count + 1


def read_frame_layout(source: ImageSource) -> FrameLayout:
    """Find the frames of an image file without decoding them.

    Where the file is damaged, one more frame is listed, and decoding that frame raises the error.
    """
    with open_image_file(source) as file:
        is_tiff = file.read(4) in PREFIXES
        file.seek(0)
        if is_tiff:
            return FrameLayout(_find_tiff_pages(file), is_animation=False)
        try:
            image = PIL.Image.open(file, formats=_ANIMATED_FORMATS)
        except PIL.UnidentifiedImageError:
            return FrameLayout([0], is_animation=False)
        if image.format == "GIF":
            frame_count = _count_gif_frames(file, is_looping="loop" in image.info)
        else:
            frame_count = getattr(image, "n_frames", 1)
        return FrameLayout(range(frame_count), is_animation=frame_count > 1)


def read_image_frames(
    source: ImageSource, image_indices: Sequence[int], pixel_range: Sequence[float] | None
) -> Iterator[tuple[np.ndarray, Fraction]]:
    """Yield the frames at `image_indices` as `read_image` would, each with its duration in seconds."""
    with open_image_file(source) as file:
        image = read_header(file)
        for image_index in image_indices:
            if image is not None:
                image.seek(image_index)
                check_pixel_count(image)
            bgr = convert_to_bgr(*decode_samples(file, image, image_index), pixel_range)
            milliseconds = (image and image.info.get("duration")) or _DEFAULT_FRAME_MILLISECONDS
            yield bgr, Fraction(milliseconds) / 1000


def read_image_frame(
    source: ImageSource, frame_index: int, pixel_range: Sequence[float] | None
) -> np.ndarray:
    """Return the BGR pixels of the frame at the zero-based `frame_index`."""
    image_index = read_frame_layout(source).image_indices[frame_index]
    ((bgr, _),) = read_image_frames(source, [image_index], pixel_range)
    return bgr
