import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from detr_plugins.data.discovery.prelabel_record import find_unchanged_prelabels
from detr_plugins.data.prelabels import write_prelabel_record
from detr_plugins.data.splits import DataFolder
from detr_plugins.data.writing import WRITERS, write_data
from detr_plugins.errors import InputError

from ..support.labeled_data import (
    CAT,
    DOG,
    get_exclusion_reasons,
    make_labelme_text,
    read_objects_by_content,
    read_stems,
    write_labeled_images,
)


def load_all(directory):
    return DataFolder(directory).source("test").load()


@pytest.mark.slow
@pytest.mark.parametrize("label_format", WRITERS)
def test_only_corrected_predictions_are_held_out(
    label_format, trained_model, tmp_path, run_command
):
    weights, data = trained_model
    directory = tmp_path / "round2"
    options = ("--weights", weights, "--labels", label_format, "--out", directory)
    run_command("predict", data / "val", *options)
    assert get_exclusion_reasons(directory) == {}
    report = json.loads(
        run_command("check-data", directory, "--json", "--draw", tmp_path / "drawn")
    )
    assert [report["train"]["images"], report["val"]["images"]] == [12, 0]
    with pytest.raises(InputError, match="the labels are unchanged pre-labels"):
        DataFolder(directory).source("val").load()
    validation = DataFolder([data / "annotations/instances_train.json", directory]).source("val")
    assert not any(directory in Path(image.path).parents for image in validation.load().images)

    annotations = load_all(directory)
    corrected_indices = np.unique(annotations.image_indices)[:5]
    boxes = annotations.xywh_boxes.copy()
    boxes[np.isin(annotations.image_indices, corrected_indices), 2:] -= 3
    write_data(replace(annotations, xywh_boxes=boxes), tmp_path / "corrected", label_format)
    shutil.copy(directory / "prelabels.jsonl", tmp_path / "corrected")
    (held_out,) = read_stems(tmp_path / "corrected", "val")
    assert held_out in [Path(annotations.images[index].path).stem for index in corrected_indices]
    assert len(read_stems(tmp_path / "corrected", "train")) == 11


@pytest.mark.parametrize(
    ("objects", "is_unchanged"),
    [
        ([CAT, DOG], True),
        ([("Dog", (4.4, 7.6, 16, 12)), CAT], True),
        ([("dog", (6, 8, 16, 12)), CAT], False),
        ([("cat", DOG[1]), CAT], False),
        ([DOG], False),
        ([DOG, CAT, ("cat", (1, 1, 5, 5))], False),
    ],
    ids=["reordered", "rounded", "moved", "relabeled", "deleted", "added"],
)
def test_edits_beyond_rounding_change_a_prelabel(objects, is_unchanged, tmp_path):
    write_labeled_images(tmp_path, "labelme", ["a"], [DOG, CAT])
    write_prelabel_record(tmp_path)
    (tmp_path / "a.png").rename(tmp_path / "renamed.png")
    (tmp_path / "a.json").write_text(make_labelme_text("renamed.png", objects))
    assert find_unchanged_prelabels(load_all(tmp_path)).tolist() == [is_unchanged]


def test_unchanged_prelabels_replace_no_labels_of_an_earlier_directory(tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    write_labeled_images(first, "labelme", 10)
    shutil.copytree(first, second)
    for path in second.glob("*.json"):
        path.write_text(make_labelme_text(f"{path.stem}.png", [CAT]))
    write_prelabel_record(second)
    for split in ("train", "val"):
        expected = read_objects_by_content(first, split)
        assert read_objects_by_content([first, second], split) == expected


@pytest.mark.parametrize(
    "line", ["{", "[]", '{"content_hash": "0", "classes": ["a"], "xyxy_boxes": [[NaN, 0, 1, 1]]}']
)
def test_malformed_record_is_rejected_with_its_line_number(line, tmp_path):
    write_labeled_images(tmp_path, "labelme", 2)
    write_prelabel_record(tmp_path)
    with (tmp_path / "prelabels.jsonl").open("a") as file:
        file.write(line)
    with pytest.raises(InputError, match=r"prelabels\.jsonl, line 3"):
        read_stems(tmp_path, "train")


def test_empty_record_is_rejected(tmp_path):
    write_labeled_images(tmp_path, "labelme", 2)
    (tmp_path / "prelabels.jsonl").touch()
    with pytest.raises(InputError, match="jsonl is empty"):
        read_stems(tmp_path, "train")
