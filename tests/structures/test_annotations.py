import numpy as np
import pytest

from detr_plugins.data.formats.coco import read_annotations
from detr_plugins.errors import InputError

from ..support.label_files import read_repaired_records


def repair_boxes(directory, xywh_boxes):
    return read_repaired_records(directory, [{"bbox": box} for box in xywh_boxes])


def test_repairs_are_counted_in_real_cvat_export(real_data):
    repairs = read_annotations(real_data / "exports/cvat_1.json").repair_boxes().repairs
    assert repairs["empty boxes dropped"] == 1
    assert repairs["overhanging boxes clipped"] in (10, 11)


def test_boxes_without_area_or_iscrowd_are_clipped_flipped_and_dropped(tmp_path):
    boxes = [[0, 0, 10, 20], [90, 30, 20, 20], [30, 30, -10, -10], [5, 5, 0, 9], [200, 0, 5, 5]]
    annotations = repair_boxes(tmp_path, boxes)
    assert annotations.xywh_boxes.tolist() == [[0, 0, 10, 20], [90, 30, 10, 10], [20, 20, 10, 10]]
    assert annotations.areas.tolist() == [200, 100, 100]
    assert not annotations.crowd.any()
    assert sorted(annotations.repairs.values()) == [1, 1, 2]


@pytest.mark.parametrize("seed", range(5))
def test_repair_preserves_covered_pixels_and_is_idempotent(seed, tmp_path):
    boxes = np.random.default_rng(seed).integers(-30, 110, (40, 4)).tolist()
    expected = []
    for x, y, w, h in boxes:
        columns = [column for column in range(100) if min(x, x + w) <= column < max(x, x + w)]
        rows = [row for row in range(40) if min(y, y + h) <= row < max(y, y + h)]
        if columns and rows:
            expected.append([columns[0], rows[0], len(columns), len(rows)])
    annotations = repair_boxes(tmp_path, boxes)
    assert annotations.xywh_boxes.tolist() == expected
    assert annotations.repairs["empty boxes dropped"] == 40 - len(expected)
    assert annotations.repair_boxes().repairs == annotations.repairs


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0.1, 0.1, 0.5, 0.5]] * 3, "between 0 and 1"),
        ([[60, 20, 90, 35]] * 3, "x1, y1, x2, y2"),
        ([[5, y, 8, 20] for y in (30, 40, 50, 60)], "x and y swapped"),
    ],
)
def test_boxes_in_another_format_are_rejected(boxes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        repair_boxes(tmp_path, boxes)
