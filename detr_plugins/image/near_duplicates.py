"""Comparing two thumbnails, up to recompression, scaling, brightness and a small displacement."""

import os
from typing import NamedTuple

import cv2
import numpy as np
import PIL.Image

from .decode import convert_to_bgr, decode_samples, open_image_file, read_header
from .exif import orient_pixels

THUMBNAIL_EDGE = 48
# A thumbnail is the rows of luma, followed by the two chroma channels at half the resolution.
THUMBNAIL_SHAPE = (THUMBNAIL_EDGE * 3 // 2, THUMBNAIL_EDGE)
MAX_DISPLACEMENT = 2  # In thumbnail pixels: 4% of the image.
# A displaced copy has other content in its border, so only this region is compared.
INTERIOR = np.s_[MAX_DISPLACEMENT:-MAX_DISPLACEMENT, MAX_DISPLACEMENT:-MAX_DISPLACEMENT]

_SIZE = (THUMBNAIL_EDGE, THUMBNAIL_EDGE)
_CHROMA_SIZE = (THUMBNAIL_EDGE // 2, THUMBNAIL_EDGE // 2)
_MAX_ALIGNMENT_STEPS = 4
_CONVERGED_STEP = 0.15  # In thumbnail pixels.
_DAMPING = 0.02  # Along an edge, the displacement is otherwise undetermined.
_MIN_TEXTURE_CORRELATION = 0.35
# For plain images, whose texture is too faint to survive JPEG compression. Alignment makes different
# objects alike, so the minimum rises with each thumbnail pixel of displacement.
_MIN_DETAIL_CORRELATION = 0.92
_DETAIL_CORRELATION_PER_PIXEL = 0.1

_COORDINATES = np.arange(MAX_DISPLACEMENT, THUMBNAIL_EDGE - MAX_DISPLACEMENT, dtype=float)
# The homogeneous (x, y, 1) coordinates of the interior's pixels and of its corners, in columns.
_POINTS = np.reshape(np.meshgrid(_COORDINATES, _COORDINATES, [1]), (3, -1))
_CORNERS = np.reshape(np.meshgrid(_COORDINATES[[0, -1]], _COORDINATES[[0, -1]], [1]), (3, -1))
_POINT_MOMENTS = np.kron(np.eye(2), _POINTS @ _POINTS.T / _POINTS.shape[1])
_IDENTITY = np.eye(2, 3)


class _Alignment(NamedTuple):
    transform: np.ndarray  # (2, 3), from the target's coordinates to the source's.
    displacement: float  # The largest of any corner, in thumbnail pixels.
    luma: np.ndarray  # The source's interior, with the target's geometry and tone curve.
    tone_change: np.ndarray  # How much the tone curve changed each of its pixels.


def _resize(bgr: np.ndarray, xyxy_box: tuple[float, float, float, float] | None) -> np.ndarray:
    """Resize with Pillow, whose triangle filter aliases less than OpenCV's area filter."""
    image = PIL.Image.fromarray(bgr)
    return np.asarray(image.resize(_SIZE, PIL.Image.Resampling.BILINEAR, xyxy_box, reducing_gap=3))


def make_thumbnail(bgr: np.ndarray) -> np.ndarray:
    """Return the uint8 thumbnail, of `THUMBNAIL_SHAPE`, of a uint8 BGR image."""
    ycrcb = cv2.cvtColor(_resize(bgr, None), cv2.COLOR_BGR2YCrCb)
    chroma = cv2.resize(ycrcb, _CHROMA_SIZE, interpolation=cv2.INTER_AREA)[..., 1:]
    return np.vstack([ycrcb[..., 0], chroma.reshape(-1, THUMBNAIL_EDGE)])


def read_thumbnail(path: str | os.PathLike | bytes) -> np.ndarray:
    """Return the thumbnail of an image file. A JPEG is decoded at as little as 1/8 of its size."""
    with open_image_file(path) as file:
        image = read_header(file)
        draft = image.draft(None, _SIZE) if image else None
        samples, orientation = decode_samples(file, image)
        # The last row and column of a reduced JPEG may extend beyond the image.
        resized = _resize(convert_to_bgr(samples, 1, None), draft[1] if draft else None)
    return make_thumbnail(orient_pixels(resized, orientation))


def _blur(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def _get_luma(thumbnail: np.ndarray) -> np.ndarray:
    return _blur(thumbnail[:THUMBNAIL_EDGE].astype(np.float32), 0.6)


def _get_chroma(thumbnail: np.ndarray) -> np.ndarray:
    chroma = thumbnail[THUMBNAIL_EDGE:].reshape(*_CHROMA_SIZE, 2)
    return cv2.resize(chroma.astype(np.float32), _SIZE)


def _warp(pixels: np.ndarray, transform: np.ndarray) -> np.ndarray:
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, transform, _SIZE, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _align(source: np.ndarray, target: np.ndarray) -> _Alignment | None:
    """Fit an affine transform and a quadratic tone curve by the Lucas-Kanade method.

    Return None if the transform exceeds `MAX_DISPLACEMENT`.
    """
    x_gradient = cv2.Sobel(target, -1, 1, 0, ksize=1, scale=0.5)[INTERIOR].ravel()
    y_gradient = cv2.Sobel(target, -1, 0, 1, ksize=1, scale=0.5)[INTERIOR].ravel()
    regressors = np.vstack([x_gradient * _POINTS, y_gradient * _POINTS, np.ones_like(_POINTS)])
    damping = 1e-6 * np.eye(len(regressors))
    gradient_energy = x_gradient @ x_gradient + y_gradient @ y_gradient
    damping[:6, :6] += _DAMPING * gradient_energy * _POINT_MOMENTS
    transform = _IDENTITY
    warped = source[INTERIOR]
    for step_count in range(1, _MAX_ALIGNMENT_STEPS + 1):
        regressors[7] = (warped - warped.mean()).ravel()
        regressors[8] = regressors[7] ** 2
        normal_matrix = regressors @ regressors.T + damping
        coefficients = np.linalg.solve(normal_matrix, regressors @ target[INTERIOR].ravel())
        step = coefficients[:6].reshape(2, 3)
        transform = transform + step
        displacement = abs((transform - _IDENTITY) @ _CORNERS).max()
        if displacement > MAX_DISPLACEMENT:
            return None
        if abs(step @ _CORNERS).max() < _CONVERGED_STEP or step_count == _MAX_ALIGNMENT_STEPS:
            break
        warped = _warp(source, transform)[INTERIOR]
    luma = (coefficients @ regressors).reshape(warped.shape).astype(np.float32)
    return _Alignment(transform, displacement, luma, abs(luma - warped))


def _correlate(first: np.ndarray, second: np.ndarray) -> float:
    return np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 0.01)


def _has_same_detail(alignment: _Alignment, target: np.ndarray) -> bool:
    """Compare the high frequencies. In the texture, faint regions count as much as strong edges.

    Two plain images with one object at the same position agree in everything but their texture.
    """
    details = [luma - _blur(luma, 1.5) for luma in (alignment.luma, target)]
    textures = [detail / np.sqrt(_blur(detail**2, 3) + 0.05) for detail in details]
    if _correlate(*textures) >= _MIN_TEXTURE_CORRELATION:
        return True
    penalty = _DETAIL_CORRELATION_PER_PIXEL * alignment.displacement
    return _correlate(*details) - penalty >= _MIN_DETAIL_CORRELATION


def _compute_local_contrast(luma: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(luma, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def compare_thumbnails(first: np.ndarray, second: np.ndarray) -> np.ndarray | None:
    """Return a mask of the pixels that are verified to be equal, or None for different images.

    One region that differs clearly, such as an object in front of a fixed camera, makes two images
    different. The mask has `THUMBNAIL_EDGE` rows and columns, and shows fainter differences.
    """
    # The brighter image is the target, because its highlights may be clipped.
    source, target = sorted([first, second], key=lambda pixels: pixels[:THUMBNAIL_EDGE].sum())
    target_luma = _get_luma(target)
    alignment = _align(_get_luma(source), target_luma)
    if alignment is None:
        return None
    target_luma = target_luma[INTERIOR]
    luma_residual = abs(alignment.luma - target_luma)
    chroma_difference = _warp(_get_chroma(source), alignment.transform) - _get_chroma(target)
    chroma_residual = np.hypot(*cv2.split(chroma_difference[INTERIOR]))
    residual = np.maximum(luma_residual, 0.5 * chroma_residual)
    # In intensity levels. Compression errors are everywhere, and resampling errors are at edges.
    noise_tolerance = 3 + 7 * np.median(residual)
    contrast = np.minimum(*map(_compute_local_contrast, (alignment.luma, target_luma)))
    edge_tolerance = (0.16 + 0.12 * alignment.displacement) * contrast
    if (residual > noise_tolerance + edge_tolerance + 0.5 * alignment.tone_change).any():
        return None
    if not _has_same_detail(alignment, target_luma):
        return None
    is_equal = np.zeros(_SIZE, bool)
    is_equal[INTERIOR] = residual <= noise_tolerance / 2
    return is_equal


def are_near_duplicates(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two thumbnails show the same image."""
    return compare_thumbnails(first, second) is not None
