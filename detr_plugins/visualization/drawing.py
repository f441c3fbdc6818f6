"""Drawing boxes and masks on images."""

import colorsys
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..outputs import MARKER, OutputType, atomic_write
from ..structures.rle import MaskCrop
from .fonts import resolve_text_and_font

MASK_FILL_ALPHA = 96  # Out of 255, inside the opaque contour.
_MAX_JPEG_EDGE = 65_500  # In pixels.

type Color = tuple[int, int, int]  # RGB


def get_label_color(label: int) -> Color:
    """Return an RGB color. Hue steps of the golden angle keep consecutive labels distinct."""
    red, green, blue = colorsys.hsv_to_rgb((0.08 + label * 0.381966) % 1, 0.75, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _to_color(label: int | Color) -> Color:
    return label if isinstance(label, tuple) else get_label_color(label)


@lru_cache(maxsize=64)
def _load_font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


@lru_cache(maxsize=1024)
def _render_caption(caption: str, font_size: int) -> tuple[int, int, Image.Image]:
    """Return the width and height of the caption's background, and the alpha mask of its text.

    It is cached because FreeType takes most of the drawing time, and holds the GIL meanwhile.
    """
    text, font_path = resolve_text_and_font(caption)
    font = _load_font(font_path, font_size)
    width = math.ceil(font.getlength(text)) + 2
    height = round(1.25 * font_size)
    text_mask = Image.new("L", (width, 2 * height))  # Descenders may extend below the background.
    ImageDraw.Draw(text_mask).text((1, 0), text, fill=255, font=font)
    return width, height, text_mask


def _reserve_caption_area(
    xyxy: Sequence[float], width: int, height: int, occupied: np.ndarray
) -> tuple[int, int] | None:
    """Mark a free area at the box in `occupied`, and return its (x, y), or None if none is free."""
    left, top, right, bottom = map(round, xyxy)
    image_height, image_width = occupied.shape
    interior_ys = range(top + height, bottom, height)[:8]
    candidate_ys = [top - height, top, bottom - height, bottom, *interior_ys]
    for y, x in product(candidate_ys, (left, right - width)):
        x = max(min(x, image_width - width), 0)
        y = max(min(y, image_height - height), 0)
        area = occupied[y : y + height, x : x + width]
        if not area.any():
            area[:] = True
            return x, y
    return None


def _scale_image(image: Image.Image, factor: float) -> Image.Image:
    return image.resize([max(round(length * factor), 1) for length in image.size])


def _compute_style_scale(image: Image.Image, xyxy_boxes: np.ndarray) -> float:
    """Return the scale of lines and text. It grows with the image, but small boxes limit it."""
    scale = min(max(image.size), 3 * min(image.size)) / 640
    long_edges = (xyxy_boxes[:, 2:] - xyxy_boxes[:, :2]).max(1, initial=0)
    return min(scale, max(float(np.median(long_edges)) / 32, 1)) if len(long_edges) else scale


def _draw_mask(
    image: Image.Image, color: Color, mask_crop: MaskCrop, factor: float, contour_width: int
) -> None:
    """Draw a translucent fill and an opaque contour, which separates adjacent masks of a class."""
    left, top, pixels = mask_crop
    if not pixels.size:
        return
    x = round(left * factor)
    y = round(top * factor)
    width = max(round((left + pixels.shape[1]) * factor) - x, 1)
    height = max(round((top + pixels.shape[0]) * factor) - y, 1)
    mask = (cv2.resize(pixels * np.uint8(255), (width, height)) > 127).view(np.uint8)
    kernel = np.ones((2 * contour_width + 1,) * 2, np.uint8)
    interior = cv2.erode(mask, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=0)
    alpha = mask * np.uint8(255) - interior * np.uint8(255 - MASK_FILL_ALPHA)
    image.paste(color, (x, y), Image.fromarray(alpha))


def draw_boxes(
    rgb: np.ndarray,
    xyxy_boxes: np.ndarray,
    labels: Iterable[int | Color],
    captions: Sequence[str],
    long_edge: int | None = None,
    masks: Iterable[tuple[int | Color, MaskCrop]] = (),
) -> Image.Image:
    """Return a copy of `rgb` with boxes, captions and masks drawn on it.

    Args:
        rgb: A (height, width, 3) uint8 image.
        xyxy_boxes: (n, 4), in pixels. Earlier boxes are drawn on top, and get their captions first.
        labels: The class index of each box, which selects its color, or the color itself.
        captions: The text of each box. It is omitted if there is no free area for it.
        long_edge: If given, the image is first resized to this long edge, in pixels.
        masks: Pairs of a label and a mask, because panoptic segments need not have boxes.
    """
    image = Image.fromarray(np.ascontiguousarray(rgb))
    factor = 1.0
    if long_edge is not None:
        factor = long_edge / max(image.size)
        xyxy_boxes = xyxy_boxes * factor
        image = _scale_image(image, factor)
    draw = ImageDraw.Draw(image)
    style_scale = _compute_style_scale(image, xyxy_boxes)
    line_width = math.ceil(2 * style_scale)
    for label, mask_crop in masks:
        _draw_mask(image, _to_color(label), mask_crop, factor, math.ceil(1.5 * style_scale))
        line_width = math.ceil(style_scale)  # Boxes are thinner than mask contours.
    objects = list(zip(xyxy_boxes.tolist(), map(_to_color, labels), captions, strict=True))
    for (left, top, right, bottom), color, _ in reversed(objects):
        rectangle = (left, top, max(left, right), max(top, bottom))
        draw.rectangle(rectangle, outline=color, width=line_width)

    occupied = np.zeros(image.size[::-1], bool)
    font_size = max(round(13 * style_scale), 11 if long_edge else 9)
    for box, color, caption in objects:
        width, height, text_mask = _render_caption(caption, font_size)
        if not np.isfinite(box).all():
            continue
        if origin := _reserve_caption_area(box, width, height, occupied):
            x, y = origin
            draw.rectangle((x, y, x + width - 1, y + height - 1), fill=color)
            image.paste("black", origin, text_mask)
    return image


def format_captions(names: Iterable[str], scores: Iterable[float]) -> list[str]:
    return [f"{name} {score:.2f}" for name, score in zip(names, scores, strict=True)]


def make_contact_sheet(
    images: Sequence[Image.Image], column_count: int = 3, max_width: int = 1920, gap: int = 4
) -> Image.Image:
    """Arrange `images` in rows of at most `column_count`, and scale each row to the full width."""
    row_indices = np.array_split(np.arange(len(images)), math.ceil(len(images) / column_count))
    rows = [[images[index] for index in indices.tolist()] for indices in row_indices]
    width = min(max_width, max(sum(image.width + gap for image in row) for row in rows))
    tiles = []
    top = 0
    for row in rows:
        total_aspect_ratio = sum(image.width / image.height for image in row)
        row_height = min((width - gap * (len(row) - 1)) / total_aspect_ratio, 2 * width)
        left = 0
        for image in row:
            tile = _scale_image(image, row_height / image.height)
            tiles.append((tile, (left, top)))
            left += tile.width + gap
        top += round(row_height) + gap
    sheet = Image.new("RGB", (width, max(top - gap, 1)), "white")
    for tile, origin in tiles:
        sheet.paste(tile, origin)
    return sheet


def add_legend(image: Image.Image, colors: Mapping[str, Color]) -> Image.Image:
    """Return a copy of `image` below a row that has each name of `colors` on its color."""
    font_size = max(image.width // 80, 11)
    legend_height = 2 * font_size
    result = Image.new("RGB", (image.width, legend_height + image.height), "white")
    result.paste(image, (0, legend_height))
    draw = ImageDraw.Draw(result)
    left = 0.0
    for name, color in colors.items():
        text, font_path = resolve_text_and_font(name)
        font = _load_font(font_path, font_size)
        right = left + font.getlength(text) + font_size
        draw.rectangle((left, 0, right, 1.7 * font_size), fill=color, outline="gray")
        draw.text((left + font_size / 2, font_size / 4), text, fill="black", font=font)
        left = right + font_size / 2
    return result


def save_jpeg(image: Image.Image, path: Path) -> None:
    """Save `image`, downscaled if it exceeds the JPEG size limit."""
    if max(image.size) > _MAX_JPEG_EDGE:
        image = _scale_image(image, _MAX_JPEG_EDGE / max(image.size))
    with atomic_write(path, OutputType.IMAGE) as temporary_path:
        image.save(temporary_path, "JPEG", quality=90, comment=MARKER)
