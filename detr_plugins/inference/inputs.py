"""The types of image input that `Predictor` accepts, and their conversion to BGR pixels."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeGuard

import cv2
import numpy as np
import PIL.Image

from ..errors import InputError, format_count
from ..image.decode import convert_to_bgr, get_exif_orientation, get_samples, read_image
from ..image.decoded_image import DecodedImage
from ..image.pixel_range import resolve_array_range
from .discovery import MediaType, describe_skipped, detect_media_type, list_directory
from .videos import Frame

if TYPE_CHECKING:
    from torch import Tensor

type ImageInput = str | os.PathLike | bytes | IO[bytes] | np.ndarray | Tensor | PIL.Image.Image


def is_path(source: object) -> bool:
    return isinstance(source, (str, os.PathLike))


def is_bytes_like(source: object) -> bool:
    return isinstance(source, (bytes, bytearray, memoryview))


def is_video(source: Any) -> bool:
    return is_path(source) and detect_media_type(source) is MediaType.VIDEO


def is_directory(source: Any) -> TypeGuard[str | os.PathLike]:
    return is_path(source) and os.path.isdir(source)


def _is_tensor(source: object) -> bool:
    """Check without importing torch: a caller that has a tensor has imported it already."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].Tensor)


def is_gpu_tensor(source: Any) -> bool:
    return _is_tensor(source) and source.is_cuda


def is_single_image(source: Any) -> bool:
    """Return False for a directory, a batch or any other iterable of images."""
    if isinstance(source, np.ndarray) or _is_tensor(source):
        return source.ndim < 4
    is_encoded = is_path(source) or is_bytes_like(source) or hasattr(source, "read")
    return not is_directory(source) and (is_encoded or not isinstance(source, Iterable))


def list_media(directory: Path, with_videos: bool) -> list[Path]:
    """Return the inputs below `directory`, and warn with the count of everything else."""
    media, skipped = list_directory(directory)
    videos = [] if with_videos else list(filter(is_video, media))
    if videos:
        summary = f"{format_count(len(videos), 'video')} in {directory}, such as {videos[0].name}"
        warnings.warn(f"Left out {summary}. Predictor.stream reads videos.", stacklevel=2)
    if len(videos) == len(media):
        raise InputError(f"No images in {directory}.")
    if skipped:
        warnings.warn(f"{directory}: {describe_skipped(skipped)}", stacklevel=2)
    return media if with_videos else [path for path in media if not is_video(path)]


def _copy_image(image: Any) -> Any:
    """Copy the pixels, because an iterator may close the file or reuse the buffer for its next item."""
    if isinstance(image, np.ndarray):
        return image.copy()
    if isinstance(image, PIL.Image.Image):
        image_copy = image.copy()
        image_copy.format = image.format
        return image_copy
    return image.clone() if _is_tensor(image) else image


def _read_binary_file(file: IO) -> bytes:
    try:
        content = file.read()
    except UnicodeDecodeError:
        content = ""
    if isinstance(content, str):
        raise InputError("An image file must be opened with mode 'rb', not in text mode.")
    return content


def iterate_inputs(source: Any) -> Iterator[ImageInput]:
    """Yield the items of `source` in order. Each stays valid while later items are read."""
    is_single_item = is_single_image(source) or is_path(source)
    needs_copy = not (is_single_item or isinstance(source, Sequence))
    for item in [source] if is_single_item else source:
        if hasattr(item, "read") and not is_path(item):
            yield _read_binary_file(item)
        else:
            yield _copy_image(item) if needs_copy else item


def read_capture_frames(capture: cv2.VideoCapture) -> Iterator[np.ndarray]:
    """Yield BGR frames until the capture ends."""
    if not capture.isOpened():
        raise InputError("The cv2.VideoCapture is not open. Check its camera index or file path.")
    while True:
        has_frame, bgr = capture.read()
        if not has_frame:
            return
        yield bgr


def _to_channels_last(image: "Tensor") -> "Tensor":
    is_channels_first = image.ndim == 3 and len(image) <= 4
    return image.permute(1, 2, 0) if is_channels_first else image


def decode_in_place(image: Any, pixel_range: Sequence[float] | None, is_bgr: bool) -> DecodedImage:
    """Decode like `decode_input`, but copy no uint8 array, and leave a GPU tensor on its device."""
    if isinstance(image, Frame):
        return DecodedImage(image.rgb, is_bgr=False)
    is_uint8_array = type(image) is np.ndarray and image.dtype == np.uint8
    if is_uint8_array and image.shape[2:] == (3,) and image.size:
        return DecodedImage(image, is_bgr)
    if is_gpu_tensor(image):
        from .device_tensors import convert_tensor_to_uint8

        samples = image[..., None] if image.ndim == 2 else _to_channels_last(image)
        # The host composites an alpha channel, and rejects invalid shapes and dtypes.
        if samples.shape[2:] in ((1,), (3,)) and samples.numel() and not samples.is_complex():
            return DecodedImage(convert_tensor_to_uint8(samples, pixel_range), is_bgr=False)
    return DecodedImage(decode_input(image, pixel_range, is_bgr), is_bgr=True)


def decode_input(image: Any, pixel_range: Sequence[float] | None, is_bgr: bool) -> np.ndarray:
    """Return (height, width, 3) uint8 BGR pixels, with the EXIF orientation applied.

    `is_bgr` declares that a NumPy array is in BGR order. Every other type is RGB.
    """
    if isinstance(image, Frame):
        return convert_to_bgr(image.rgb, 1, None)
    if is_video(image):
        raise InputError(
            f"{image} is a video, which only `Predictor.stream` and `detr-plugins predict` read."
        )
    if is_path(image):
        return read_image(image, pixel_range)
    if is_bytes_like(image):
        return read_image(bytes(image), pixel_range)
    if hasattr(image, "read"):
        return read_image(_read_binary_file(image), pixel_range)
    if isinstance(image, PIL.Image.Image):
        samples = get_samples(image)
        if image.format is None:  # It was not opened from a file.
            pixel_range = resolve_array_range(samples, pixel_range)
        return convert_to_bgr(samples, get_exif_orientation(image), pixel_range)
    if _is_tensor(image):
        image = image.float() if image.is_floating_point() else image
        samples = _to_channels_last(image).numpy(force=True)
        return convert_to_bgr(samples, 1, resolve_array_range(samples, pixel_range))
    if image is None:
        raise InputError("The image is None, which cv2.imread returns for an unreadable file.")
    samples = np.asarray(image)
    reversed_channels = convert_to_bgr(samples, 1, resolve_array_range(samples, pixel_range))
    return cv2.cvtColor(reversed_channels, cv2.COLOR_BGR2RGB) if is_bgr else reversed_channels
