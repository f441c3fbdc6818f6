"""Every file is read into a split or excluded for a reason, or the directory is rejected."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest

from detr_plugins.data import scan
from detr_plugins.errors import InputError
from detr_plugins.image.decode import read_image
from detr_plugins.visualization.drawing import MASK_FILL_ALPHA, get_label_color, save_jpeg

from ..support.labeled_data import (
    CAT,
    DOG,
    HEIGHT,
    LABEL_FORMATS,
    WIDTH,
    assert_rejected,
    get_exclusion_reasons,
    make_coco_text,
    make_labelme_text,
    make_voc_text,
    make_yolo_text,
    read_objects,
    read_stems,
    write_file,
    write_labeled_images,
    write_unique_image,
    write_yolo_split,
)
from ..support.runs import make_run_config, resolve_training


@pytest.mark.parametrize("first_format", ["coco", "yolo"])
def test_two_formats_for_different_images_are_both_read(first_format, tmp_path):
    write_labeled_images(tmp_path, first_format, ["a", "b"], [CAT])
    write_labeled_images(tmp_path, "voc", 8)
    assert sorted(read_objects(tmp_path, "test").values()) == [[CAT]] * 2 + [[DOG]] * 8
    assert not get_exclusion_reasons(tmp_path)


def test_format_error_is_raised_only_if_an_image_needs_that_format(tmp_path):
    write_labeled_images(tmp_path, "voc", ["a", "b"])
    write_file(tmp_path / "a.txt", make_yolo_text())
    assert "another format" in get_exclusion_reasons(tmp_path)["a.txt"]
    write_unique_image(tmp_path / "c.png")
    write_file(tmp_path / "c.txt", make_yolo_text())
    assert_rejected(tmp_path, "nothing names its classes")


def test_yolo_labels_without_class_names_are_excluded_if_coco_is_complete(tmp_path):
    for split in ("train", "valid"):
        write_labeled_images(tmp_path / split, "coco", 2, [CAT])
        write_yolo_split(tmp_path / split, ["leftover"])
    assert list(read_objects(tmp_path, "train").values()) == [[CAT]] * 2
    assert (
        get_exclusion_reasons(tmp_path)["valid/labels/leftover.txt"]
        == "YOLO labels without class names"
    )
    (tmp_path / "valid/labels.json").unlink()
    assert_rejected(tmp_path, "nothing names its classes")


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_archive_is_rejected_with_the_advice_to_unpack_it(archive_format, tmp_path, run_command):
    write_labeled_images(tmp_path / "data", "coco", 2)
    archive = shutil.make_archive(tmp_path / "archive", archive_format, tmp_path / "data")
    assert "is an archive. Unpack it" in run_command("check-data", archive, status=2)


@pytest.mark.parametrize("objects", [[], [DOG]])
def test_coco_test_split_without_images_is_reported_and_not_rejected(
    objects, tmp_path, run_command
):
    write_labeled_images(tmp_path / "train", "coco", 2)
    write_labeled_images(tmp_path / "val", "coco", 2)
    write_file(tmp_path / "test.json", make_coco_text({"missing.png": objects}))
    assert "test.json" in run_command("check-data", tmp_path).splitlines()[-1]


@pytest.mark.parametrize("label_format", LABEL_FORMATS)
def test_package_output_is_excluded(label_format, tmp_path, run_command):
    write_labeled_images(tmp_path, label_format, 5)
    expected = read_objects(tmp_path, "test")
    write_file(tmp_path / "train/20260101_120000/vis_data/scalars.json", '{"loss": 1}\n{"loss": 2}')
    write_unique_image(tmp_path / "train/20260101_120000/vis_data/vis_image/a.png")
    write_file(tmp_path / "train/predictions.json", "[]")
    save_jpeg(PIL.Image.new("RGB", (9, 9)), tmp_path / "out/a_detections.jpg")
    run_command("check-data", tmp_path, "--draw", tmp_path)
    assert read_objects(tmp_path, "test") == expected
    assert sum("detr-plugins" in reason for reason in get_exclusion_reasons(tmp_path).values()) == 5


@pytest.mark.parametrize("label_format", ["yolo", "voc", "labelme"])
def test_holdout_does_not_depend_on_subdirectories(label_format, tmp_path):
    old_stems = [f"a{index}" for index in range(20)]
    new_stems = [f"b{index}" for index in range(5)]
    write_labeled_images(tmp_path / "one/photos", label_format, old_stems + new_stems)
    write_labeled_images(tmp_path / "two/photos", label_format, old_stems)
    write_labeled_images(tmp_path / "two/more", label_format, new_stems)
    assert read_stems(tmp_path / "two", "val") == read_stems(tmp_path / "one", "val")
    assert read_stems(tmp_path / "two/photos", "val") == ["a12", "a15", "a4", "a5"]  # As in 0.2.0.


def test_holdout_is_a_fifth_if_directories_repeat_a_file_name(tmp_path):
    for index in range(10):
        write_labeled_images(tmp_path / f"cam{index}", "voc", ["frame"])
    assert len(read_objects(tmp_path, "val")) == 2


def test_crowd_only_data_is_rejected_unless_crowds_as_objects_is_set(tmp_path, run_command):
    data = tmp_path / "data"
    write_labeled_images(data, "coco", ["a", "b"])
    file = write_file(
        data / "labels.json", make_coco_text({"a.png": [DOG], "b.png": [DOG]}, iscrowd=1)
    )
    for path in (data, file):
        assert "--crowds-as-objects" in run_command("check-data", path, status=2)
        assert "are crowds" not in run_command("check-data", path, "--crowds-as-objects")
    with pytest.raises(InputError, match=r"iscrowd: 1 .* crowds_as_objects=True"):
        resolve_training(make_run_config("detr_r50", data, tmp_path / "run"))
    job = resolve_training(
        make_run_config("detr_r50", data, tmp_path / "run", crowds_as_objects=True)
    )
    assert job.data.get_annotations("train")[0].has_objects()
    assert job.config.test_dataloader.dataset.crowds_as_objects
    predictions = [
        {"file_name": name, "label": "dog", "bbox": DOG[1], "score": 1}
        for name in ("a.png", "b.png")
    ]
    predictions_file = write_file(tmp_path / "p.json", json.dumps(predictions))
    arguments = ("evaluate", "--data", data, "--predictions", predictions_file)
    assert "--crowds-as-objects" in run_command(*arguments, status=2)
    metrics = json.loads(run_command(*arguments, "--crowds-as-objects", "--json"))
    assert metrics["AP"] == pytest.approx(1)


@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_is_read_only_if_just_the_end_marker_is_missing(progressive, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    path = tmp_path / "a.jpg"
    PIL.Image.fromarray(pixels).save(path, progressive=progressive)
    write_file(tmp_path / "a.xml", make_voc_text())
    content = path.read_bytes()
    expected = read_image(path)
    assert np.array_equal(read_image(write_file(path, content[:-2])), expected)
    assert read_objects(tmp_path, "test") == {path: [DOG]}
    for byte_count in (5, 20, 200):
        with pytest.raises(InputError, match="Cannot read the image"):
            read_image(write_file(path, content[:-byte_count]))


def test_check_data_draws_masks_and_rejects_what_training_rejects(tmp_path, run_command):
    data = tmp_path / "data"
    triangle = {"label": "dog", "points": [[0, 0], [WIDTH, 0], [0, HEIGHT]]}
    for split, gray in (("train", 0), ("val", 1)):
        write_file(data / split / "a.json", make_labelme_text("a.png", [], [triangle]))
        PIL.Image.new("L", (WIDTH, HEIGHT), gray).save(data / split / "a.png")
    run_command("check-data", data, "--draw", tmp_path)
    pixels = np.asarray(PIL.Image.open(tmp_path / "labels_train.jpg")).astype(int)
    assert abs(pixels[150, 150] - np.array(get_label_color(0)) * MASK_FILL_ALPHA / 255).max() < 9
    assert abs(pixels[246:258, 320] - get_label_color(0)).max(1).min() < 60  # The contour.
    assert pixels[400, 500].max() < 9
    write_file(data / "val/a.json", make_labelme_text("a.png", []))
    assert "no objects to score against" in run_command("check-data", data, status=2)
    shutil.copy(data / "train/a.png", data / "val")
    assert "two different sets of labels" in run_command("check-data", data, status=2)


def test_two_directories_with_one_image_each_are_rejected(tmp_path, run_command):
    for name in "ab":
        write_labeled_images(tmp_path / name, "yolo", 1)
    message = run_command("check-data", tmp_path / "a", tmp_path / "b", status=2)
    assert "too few distinct images for training and validation" in message


def test_large_coco_files_are_read_lazily_without_deduplication(tmp_path, monkeypatch, run_command):
    monkeypatch.setattr(scan, "_BENCHMARK_FILE_BYTES", 100)
    write_labeled_images(tmp_path / "train", "coco", "ab")
    write_labeled_images(tmp_path / "val", "coco", "cd", [CAT])
    shutil.copy(tmp_path / "train/a.png", tmp_path / "val/c.png")
    assert not get_exclusion_reasons(tmp_path)
    assert "1 images are also training images" in run_command("check-data", tmp_path)
    monkeypatch.setattr("detr_plugins.data.formats.coco.CocoFile.images", None)
    assert len(read_objects(tmp_path, "val")) == 2
