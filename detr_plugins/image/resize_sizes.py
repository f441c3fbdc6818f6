"""The output size of each resize transform. `size` and `scale` are (width, height) here."""

from collections.abc import Sequence

type WidthHeight = tuple[int, int]


def compute_short_edge_size(size: WidthHeight, scale: WidthHeight) -> WidthHeight:
    """Follow the official DETR code, which rounds the long edge down."""
    short_edge, long_edge = sorted(size)
    new_short_edge, max_long_edge = sorted(scale)
    if long_edge / short_edge * new_short_edge > max_long_edge:
        new_short_edge = max(round(max_long_edge * short_edge / long_edge), 1)
    new_long_edge = min(int(new_short_edge * long_edge / short_edge), max_long_edge)
    is_portrait = size[0] < size[1]
    return (new_short_edge, new_long_edge) if is_portrait else (new_long_edge, new_short_edge)


def compute_keep_ratio_size(size: WidthHeight, scale: WidthHeight) -> WidthHeight:
    """Follow mmcv's `Resize` with `keep_ratio=True`."""
    factor = min(max(scale) / max(size), min(scale) / min(size))
    return int(size[0] * factor + 0.5), int(size[1] * factor + 0.5)


def compute_fit_size(size: WidthHeight, scale: WidthHeight) -> WidthHeight:
    """Return the largest size with the same aspect ratio that fits inside `scale`."""
    factor = min(scale[0] / size[0], scale[1] / size[1])
    return max(round(size[0] * factor), 1), max(round(size[1] * factor), 1)


_SIZE_FUNCTIONS = {"ShortSideResize": compute_short_edge_size, "FitInside": compute_fit_size}
_SIMPLE_RESIZE_TYPES = (*_SIZE_FUNCTIONS, "Resize", "mmdet.Resize")
_SIMPLE_RESIZE_KEYS = {"type", "scale", "keep_ratio", "backend", "interpolation"}


def is_simple_resize(steps: Sequence[dict]) -> bool:
    """Return whether `steps` is one bilinear resize whose `scale` is two integers."""
    if len(steps) != 1 or not steps[0].keys() <= _SIMPLE_RESIZE_KEYS:
        return False
    step = steps[0]
    scale = step.get("scale")
    is_bilinear = step.get("interpolation", "bilinear") == "bilinear"
    is_integer_pair = isinstance(scale, (list, tuple)) and list(map(type, scale)) == [int, int]
    return step.get("type") in _SIMPLE_RESIZE_TYPES and is_bilinear and is_integer_pair


def is_antialiased(step: dict) -> bool:
    """Return whether the simple resize `step` uses Pillow's filter instead of OpenCV's."""
    return step["type"] in _SIZE_FUNCTIONS or step.get("backend") == "pillow"


def compute_resized_size(step: dict, size: WidthHeight) -> WidthHeight:
    """Return the output size of the simple resize `step`."""
    if step["type"] in _SIZE_FUNCTIONS:
        return _SIZE_FUNCTIONS[step["type"]](size, step["scale"])
    if step.get("keep_ratio"):
        return compute_keep_ratio_size(size, step["scale"])
    width, height = step["scale"]
    return width, height
