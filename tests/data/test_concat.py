"""Several directories as one data set."""

import json

import pytest

import detr_plugins
from detr_plugins.data.splits import DataFolder

from ..support.labeled_data import (
    CAT,
    DOG,
    get_objects_by_image,
    read_objects,
    write_labeled_images,
    write_unique_image,
)
from ..support.runs import make_run_config


def test_directories_concatenate_by_class_name_and_keep_their_holdout(tmp_path):
    write_labeled_images(tmp_path / "a", "yolo", 10, classes=("dog", "cat"))
    write_labeled_images(tmp_path / "b", "coco", 10, [CAT, DOG], classes=("bird", "cat", "dog"))
    write_labeled_images(tmp_path / "c/train", "voc", 2, [CAT])
    write_labeled_images(tmp_path / "c/val", "voc", 1)
    write_labeled_images(tmp_path / "d", "labelme", 1)
    roots = [tmp_path / name for name in "abcd"]
    splits = {split: DataFolder(roots).source(split).load() for split in ("train", "val")}
    assert splits["train"].classes == ["dog", "cat", "bird"]
    for split, annotations in splits.items():
        expected = {}
        for root in roots[:3]:
            expected |= read_objects(root, split)
        if split == "train":  # A single image is not held out.
            expected |= read_objects(roots[3], "test")
        assert get_objects_by_image(annotations) == expected
        assert len({image.id for image in annotations.images}) == len(expected)
    assert read_objects([roots[0], roots[0]], "train") == read_objects(roots[0], "train")


@pytest.mark.slow
def test_train_resume_and_evaluate_accept_several_directories(
    shapes, tmp_path, run_command, capsys
):
    extra_data = tmp_path / "extra"
    work_dir = tmp_path / "run"
    write_labeled_images(extra_data, "yolo", 5)
    write_unique_image(extra_data / "notes/x.png").rename(extra_data / "notes/x.heic")
    config = make_run_config("detr_r50", "elsewhere", work_dir)
    trained = detr_plugins.train(config, [shapes, extra_data], work_dir=work_dir, epochs=1)
    output = capsys.readouterr().out
    assert "train: 12 images" in output
    assert "x.heic: neither images nor labels" in output
    (config_path,) = work_dir.glob("*.py")
    output = run_command("train", config_path, "--resume", "--epochs", 2, "--work-dir", work_dir)
    assert "val: 5 images" in output
    options = ["--data", shapes, "--data", extra_data, "--out", work_dir, "--json"]
    output = run_command("evaluate", "--weights", trained.weights, *options)
    assert json.loads(output)["images"] == 5
