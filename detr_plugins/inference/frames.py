"""Iteration over the frames of an input, with an error that counts the unread frames."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2

from ..errors import InputError
from ..image.frames import FrameLayout, ImageSource, read_frame_layout, read_image_frames
from .inputs import is_bytes_like, is_path, is_video
from .prefetch import iterate_in_thread
from .videos import ALL_FRAMES, Frame, StreamEnd, cover_skipped_frames, read_frames

_VIDEO_PREFETCH_COUNT = 8  # One batch on a GPU.
_IMAGE_PREFETCH_COUNT = 2  # A page may be much larger than a video's frame.


def find_frame_layout(image: Any) -> FrameLayout | None:
    """Return the layout of an image file, or of its bytes, if it has more than one frame."""
    is_image_file = is_path(image) and os.path.isfile(image) and not is_video(image)
    if not (is_image_file or is_bytes_like(image)):
        return None
    with suppress(InputError):  # Decoding the image raises it again.
        layout = read_frame_layout(image if is_image_file else bytes(image))
        return layout if len(layout.image_indices) > 1 else None
    return None


def has_frames(path: Path) -> bool:
    """Return whether `path` is a video, an animation or a TIFF file with several pages."""
    return is_video(path) or find_frame_layout(path) is not None


def check_single_frame(image: Any) -> None:
    """Raise `InputError` if `image` has several frames, for callers that return one result."""
    if layout := find_frame_layout(image):
        raise InputError(
            f"{image if is_path(image) else 'The image'} has {len(layout.image_indices)} frames, "
            "which only `Predictor.stream` and `detr-plugins predict` read."
        )


def _list_decoded_indices(layout: FrameLayout, frame_indices: Sequence[int]) -> Sequence[int]:
    """Return the indices of the frames that must be decoded to get those at `frame_indices`."""
    all_indices = range(len(layout.image_indices))
    indices = all_indices[: frame_indices[-1] + 1]
    if layout.is_animation:  # A frame is drawn over the earlier ones, and has its own duration.
        return indices
    # If the file is truncated, the last page raises the error.
    return [index for index in indices if index in frame_indices or index == all_indices[-1]]


def _read_image_frames(
    source: ImageSource,
    layout: FrameLayout,
    pixel_range: Sequence[float] | None,
    frame_indices: Sequence[int],
) -> Iterator[Frame | StreamEnd]:
    path = None if isinstance(source, bytes) else os.fspath(source)
    decoded_indices = _list_decoded_indices(layout, frame_indices)
    image_indices = [layout.image_indices[index] for index in decoded_indices]
    images = read_image_frames(source, image_indices, pixel_range)
    time = Fraction(0)
    for frame_index in decoded_indices:
        try:
            bgr, duration = next(images)
        except InputError as error:
            yield StreamEnd(frame_index, time)
            total_count = len(layout.image_indices)
            raise InputError(
                f"{error}. At least {total_count - frame_index} of {total_count} frames were not read."
            ) from error
        if frame_index in frame_indices:
            yield Frame(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), time, duration, frame_index, path)
        time += duration
    yield StreamEnd(decoded_indices[-1] + 1, time)


def iterate_frames(
    image: Any, pixel_range: Sequence[float] | None, frame_indices: Sequence[int] = ALL_FRAMES
) -> Iterator[Any]:
    """Yield the `Frame`s at `frame_indices` of a video or multi-frame file, or else `image` itself.

    Frames are decoded in a background thread. An `InputError` is yielded and not raised, so that
    the frames that were prefetched before it are still predicted.
    """
    try:
        if is_video(image):
            frames = read_frames(Path(image), frame_indices)
            yield from iterate_in_thread(frames, _VIDEO_PREFETCH_COUNT)
        elif layout := find_frame_layout(image):
            image_source = image if is_path(image) else bytes(image)
            items = _read_image_frames(image_source, layout, pixel_range, frame_indices)
            yield from iterate_in_thread(cover_skipped_frames(items), _IMAGE_PREFETCH_COUNT)
        else:
            yield image
    except InputError as error:
        yield error
