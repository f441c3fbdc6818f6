import base64
import io
import json

import numpy as np
import PIL.Image
import pytest

from detr_plugins.data.splits import DataFolder
from detr_plugins.structures.annotations import MaskMode

from ...support.label_files import load_single_image
from ...support.labeled_data import (
    HEIGHT,
    WIDTH,
    decode_mask,
    make_labelme_text,
    write_file,
    write_unique_image,
)

TRIANGLE = [[4, 8], [20, 8], [20, 20]]


def load_dog_shapes(directory, *shapes):
    records = [{"label": "dog", **shape} for shape in shapes]
    write_unique_image(directory / "a.png")
    write_file(directory / "a.json", make_labelme_text("a.png", [], records))
    return DataFolder(directory).source("test").load(MaskMode.REQUIRED)


def test_circles_and_grouped_polygons_without_shape_type_are_read(tmp_path):
    shapes = [
        {"label": "a", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "b", "group_id": 0, "points": [[40, 0], [50, 0], [50, 9]]},
        {"label": "b", "group_id": 0, "points": [[70, 5], [80, 5], [80, 30]]},
        {"label": "__ignore__", "points": [[0, 0], [5, 0], [5, 5]]},
    ]
    text = json.dumps({"shapes": shapes, "imagePath": "a.png"})
    annotations = load_single_image(tmp_path, {"a.json": text}, MaskMode.REQUIRED)
    assert annotations.xywh_boxes.round(6).tolist() == [[15, 15, 10, 10], [40, 0, 40, 30]]
    assert annotations.classes == ["a", "b"]
    assert len(annotations.masks[1]) == 2


@pytest.mark.parametrize("crop", [1 - np.pad(np.ones((3, 3)), 2), np.ones((8, 8)), np.ones((1, 9))])
def test_mask_shape_is_read_exactly(crop, tmp_path):
    height, width = crop.shape
    expected = np.zeros((HEIGHT, WIDTH), bool)
    expected[3 : 3 + height, 5 : 5 + width] = crop
    png = io.BytesIO()
    PIL.Image.fromarray(crop.astype(np.uint8)).save(png, "PNG")
    shape = {
        "shape_type": "mask",
        "points": [[5, 3], [4 + width, 2 + height]],
        "mask": base64.b64encode(png.getvalue()).decode(),
    }
    annotations = load_dog_shapes(tmp_path, shape)
    assert np.array_equal(decode_mask(annotations.masks[0], expected.shape), expected)
    assert annotations.xywh_boxes.tolist() == [[5, 3, width, height]]


@pytest.mark.parametrize("flag", [True, False, None])
def test_x_anylabeling_difficult_flag_ignores_the_object(flag, tmp_path):
    annotations = load_dog_shapes(tmp_path, {"points": TRIANGLE, "difficult": flag})
    assert annotations.ignored.tolist() == [bool(flag)]


def test_rotated_shapes_give_axis_aligned_bounding_boxes(tmp_path):
    points = [[10, 2], [18, 10], [12, 16], [4, 8]]
    shapes = ({"shape_type": name, "points": points} for name in ("rotation", "quadrilateral"))
    assert load_dog_shapes(tmp_path, *shapes).xywh_boxes.tolist() == [[4, 2, 14, 14]] * 2


def test_polygon_with_two_points_is_dropped_and_counted(tmp_path):
    annotations = load_dog_shapes(tmp_path, {"points": [[1, 1], [9, 9]]}, {"points": TRIANGLE})
    assert list(annotations.masks) == [[[4, 8, 20, 8, 20, 20]]]
    assert annotations.repairs == {"polygons of fewer than three points dropped": 1}
