"""Loading a random tile of a large image, with its annotations, as if it were a whole image."""

import math
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
from mmdet.registry import TRANSFORMS

from ...image.decode import read_image
from ...image.exif import Size
from ...structures.rle import MaskCrop, as_json_rle, crop_mask, encode_mask_crop
from ...structures.tiles import Window, count_tiles_per_epoch
from ...validation import check_count, check_fraction
from .lazy_masks import decode_mask_source
from .loading import LoadLabelledImage

_MIN_VISIBLE_FRACTION = (
    0.25  # Of an object's width and height, or of the tile's if that is smaller.
)
_MAX_TILES_PER_DECODE = 16
_MIN_DECODES_PER_EPOCH = 4  # Of a large image, so that its tiles are spread over the epoch.
_MAX_CACHE_BYTES = 256 * 2**20


class _Tile(NamedTuple):
    window: Window
    pixels: np.ndarray


def count_tiles_per_decode(image_size: Size, tile_size: int) -> int:
    """Return the number of tiles that `LoadRandomTile` crops each time that it decodes an image."""
    tile_count = count_tiles_per_epoch(image_size, tile_size)
    return min(math.ceil(tile_count / _MIN_DECODES_PER_EPOCH), _MAX_TILES_PER_DECODE)


def _get_boxes(instances: list[dict]) -> np.ndarray:
    return np.reshape([instance["bbox"] for instance in instances], (-1, 4))


def _crop_mask_to_window(mask: Any, image_size: Size, window: Window) -> MaskCrop:
    """Return the part of a mask that is inside `window`, in the window's coordinates."""
    left, top, pixels = decode_mask_source(mask, image_size)
    x1, y1, x2, y2 = np.subtract(window, (left, top) * 2).clip(0).tolist()
    visible = crop_mask(pixels[y1:y2, x1:x2])
    return MaskCrop(
        int(left + x1 + visible.left - window[0]),
        int(top + y1 + visible.top - window[1]),
        visible.pixels.astype(bool),
    )


def _crop_masked_instance(
    instance: dict, is_truncated: bool, image_size: Size, window: Window
) -> dict | None:
    """Move the mask into `window`, and fit a truncated box to it. Return None if none is left."""
    left, top, right, bottom = window
    mask = instance["mask"]
    instance = dict(instance)
    if isinstance(mask, list):
        instance["mask"] = [
            (np.reshape(polygon, (-1, 2)) - (left, top)).ravel().tolist() for polygon in mask
        ]
        if not is_truncated:
            return instance
    visible = _crop_mask_to_window(mask, image_size, window)
    if not visible.pixels.size:
        return None
    if isinstance(mask, dict):
        instance["mask"] = as_json_rle(encode_mask_crop(visible, (bottom - top, right - left)))
    if is_truncated:
        rows, columns = visible.window
        instance["bbox"] = [columns.start, rows.start, columns.stop, rows.stop]
    return instance


def crop_instances(instances: list[dict], image_size: Size, window: Window) -> list[dict]:
    """Return the objects that `window` shows enough of, clipped to it and in its coordinates."""
    left, top, right, bottom = window
    tile_wh = (right - left, bottom - top)
    boxes = _get_boxes(instances) - (left, top) * 2
    clipped_boxes = boxes.clip(0, tile_wh * 2)
    visible_wh = clipped_boxes[:, 2:] - clipped_boxes[:, :2]
    min_wh = _MIN_VISIBLE_FRACTION * np.minimum(boxes[:, 2:] - boxes[:, :2], tile_wh)
    cropped_instances = []
    for index in np.flatnonzero(((visible_wh >= min_wh) & (visible_wh > 0)).all(1)):
        instance = {**instances[index], "bbox": clipped_boxes[index].tolist()}
        is_truncated = bool((clipped_boxes[index] != boxes[index]).any())
        if not instance.get("mask"):
            cropped_instances.append(instance)
        elif masked_instance := _crop_masked_instance(instance, is_truncated, image_size, window):
            cropped_instances.append(masked_instance)
    return cropped_instances


@TRANSFORMS.register_module()
class LoadRandomTile(LoadLabelledImage):
    """Loads a random square crop of the image at full resolution, with the objects in it.

    A truncated object is kept if a quarter of its width and of its height is visible. Each decode
    of a large image also caches its next crops, which `TileSampler` requests soon after.

    Args:
        tile: The crop's width and height, in pixels. A smaller image is not padded.
        object_prob: The probability of placing the crop over a random object instead of anywhere.
        **settings: Passed to `LoadLabelledImage`.
    """

    def __init__(self, tile: int, object_prob: float = 0.5, **settings: Any) -> None:
        super().__init__(**settings)
        check_count("tile", tile)
        check_fraction("object_prob", object_prob)
        self.tile_size = tile
        self.object_prob = object_prob
        self._tiles_by_path = OrderedDict[str, list[_Tile]]()  # The least recently used is first.
        self._cache_bytes = 0

    def _sample_window(self, image_size: Size, boxes: np.ndarray) -> Window:
        image_wh = np.array(image_size[::-1])
        tile_wh = np.minimum(image_wh, self.tile_size)
        if len(boxes) and np.random.rand() < self.object_prob:
            box = boxes[np.random.randint(len(boxes))]
            # Between these two origins, the tile contains the box, or lies inside a larger box.
            min_origin = box[2:] - tile_wh
            origin = min_origin + np.random.rand(2) * (box[:2] - min_origin)
        else:
            # A uniform origin, instead of a uniform center, would rarely cover the image's border.
            origin = np.random.rand(2) * image_wh - tile_wh / 2
        left, top = origin.round().clip(0, image_wh - tile_wh).astype(int).tolist()
        return left, top, left + int(tile_wh[0]), top + int(tile_wh[1])

    def _decode_tiles(self, results: dict) -> list[_Tile]:
        pixels = read_image(results["img_path"], results.get("pixel_range"))
        image_size = pixels.shape[0], pixels.shape[1]
        instances = results["instances"]
        boxes = _get_boxes([instance for instance in instances if not instance["ignore_flag"]])
        tiles = []
        for _ in range(count_tiles_per_decode(image_size, self.tile_size)):
            left, top, right, bottom = window = self._sample_window(image_size, boxes)
            tiles.append(_Tile(window, pixels[top:bottom, left:right].copy()))
        return tiles

    def _pop_tile(self, results: dict) -> _Tile:
        path = results["img_path"]
        tiles = self._tiles_by_path.pop(path, [])
        self._cache_bytes -= sum(tile.pixels.nbytes for tile in tiles)
        next_tile, *remaining_tiles = tiles or self._decode_tiles(results)
        if remaining_tiles:
            self._tiles_by_path[path] = remaining_tiles
            self._cache_bytes += sum(tile.pixels.nbytes for tile in remaining_tiles)
        while self._cache_bytes > _MAX_CACHE_BYTES:
            _, evicted_tiles = self._tiles_by_path.popitem(last=False)
            self._cache_bytes -= sum(tile.pixels.nbytes for tile in evicted_tiles)
        return next_tile

    def transform(self, results: dict) -> dict:
        window, pixels = self._pop_tile(results)
        image_size = results["height"], results["width"]
        height, width = pixels.shape[:2]
        results.update(
            img=pixels.astype(self.dtype, copy=False),
            img_shape=(height, width),
            ori_shape=(height, width),
            height=height,
            width=width,
            instances=crop_instances(results["instances"], image_size, window),
        )
        return results
