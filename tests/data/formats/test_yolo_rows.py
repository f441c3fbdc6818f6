import pytest

from detr_plugins.errors import InputError
from detr_plugins.structures.annotations import MaskMode

from ...support.label_files import load_single_image
from ...support.labeled_data import (
    DOG,
    HEIGHT,
    WIDTH,
    make_yolo_text,
    read_objects,
    write_file,
    write_labeled_images,
)


def test_rows_may_be_boxes_or_polygons_with_optional_confidence(tmp_path):
    rows = "1.0 .5 .5 .2 .2 0.9\n\n0 .1 .2 .3 .2 .3 .6\n0 .5 .2 .7 .2 .7 .6 0.8"
    annotations = load_single_image(
        tmp_path, {"d.yaml": "names: {'1': no, '0': 007}", "a.txt": rows}
    )
    expected_boxes = [[40, 20, 20, 10], [10, 10, 20, 20], [50, 10, 20, 20]]
    assert annotations.classes == ["007", "no"]
    assert annotations.xywh_boxes.round(6).tolist() == expected_boxes
    annotations = load_single_image(tmp_path, {"a.txt": "0 .1 .2 .3 .2 .3 .6"}, MaskMode.REQUIRED)
    assert annotations.masks[0] == [pytest.approx([10, 10, 30, 10, 30, 30])]


@pytest.mark.parametrize("keypoints", [" .45 .55 2" * 17, " .45 .55 1" * 17, " .4 .5 2.0 0 0 0"])
def test_keypoint_rows_give_their_boxes_without_kpt_shape(keypoints, tmp_path):
    write_labeled_images(tmp_path, "yolo", ["a", "b"])
    write_file(tmp_path / "a.txt", make_yolo_text().strip() + keypoints)
    write_file(tmp_path / "b.txt", make_yolo_text().strip() + " 0" * len(keypoints.split()))
    assert list(read_objects(tmp_path, "test").values()) == [[DOG]] * 2


def test_polygon_on_image_border_is_not_parsed_as_keypoints(tmp_path):
    write_labeled_images(tmp_path, "yolo", ["a"])
    write_file(tmp_path / "a.txt", "1 0 0 .5 0 .5 .5 0 .5 0 0")
    expected = [("dog", (0, 0, WIDTH / 2, HEIGHT / 2))]
    assert list(read_objects(tmp_path, "test").values()) == [expected]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0 .5 .5 .1 .1\n3 .5 .5 .1 .1", r"a\.txt, line 2: the class index 3 is invalid"),
        ("0 50 25 10 10", "from 0 to 1"),
        ("0 0,5 0,5 0,1 0,1", "line 1"),
    ],
)
def test_invalid_row_error_names_the_cause(rows, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_single_image(tmp_path, {"d.yaml": "names: [a]", "a.txt": rows})
