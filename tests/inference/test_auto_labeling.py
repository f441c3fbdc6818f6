"""`predict --labels`, which writes detections as a data set."""

import errno
import json
import shutil

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
import yaml
from pycocotools.coco import COCO

from detr_plugins.data.splits import DataFolder
from detr_plugins.data.writing import WRITERS
from detr_plugins.errors import InputError
from detr_plugins.inference.auto_labeling import write_auto_labels
from detr_plugins.structures.annotations import MaskMode

from ..support.dependencies import require_library
from ..support.labeled_data import decode_mask, get_objects_by_image, read_objects, write_file
from ..support.oracle import make_oracle_predictor, make_test_image

BOXES = {"blue": (40, 5, 20, 4), "green": (20, 20, 20, 20), "red": (0, 0, 12, 10)}


@pytest.fixture
def image_directory(tmp_path):
    """Two images with the same name, of which one has an EXIF rotation, and one without objects."""
    directory = tmp_path / "photos"
    (directory / "test").mkdir(parents=True)
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(make_test_image()).save(directory / "test/a.png")
    PIL.Image.fromarray(np.rot90(make_test_image())).save(directory / "a.png", exif=exif)
    PIL.Image.fromarray(0 * make_test_image()).save(directory / "blank.jpg")
    return directory


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_auto_labeling(image_directory, output_directory, run_command):
    def run_predict(label_format, *extra_options, status=0):
        options = ["--weights", "oracle", "--out", output_directory, "--labels", label_format]
        return run_command("predict", image_directory, *options, *extra_options, status=status)

    return run_predict


def read_files_recursively(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def count_objects_per_image(directory):
    return [len(objects) for objects in read_objects(directory, "test").values()]


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize("label_format", WRITERS)
def test_output_is_a_dataset_of_every_image(
    label_format, has_masks, image_directory, output_directory, run_auto_labeling, monkeypatch
):
    make_oracle_predictor(monkeypatch, has_masks)
    run_auto_labeling(label_format)
    data = DataFolder(output_directory)
    annotations = data.source("test").load(MaskMode.from_required(has_masks))
    assert data.get_file_report().excluded == {}
    assert data.splits == ["all"]
    assert "overhanging boxes clipped" not in annotations.repairs
    objects_by_name = {
        path.name: objects for path, objects in get_objects_by_image(annotations).items()
    }
    assert objects_by_name.pop("blank.jpg") == []
    assert sorted(objects_by_name) == ["a.png", "a_2.png"]
    for objects in objects_by_name.values():
        assert [name for name, _ in objects] == list(BOXES)
        np.testing.assert_allclose([box for _, box in objects], list(BOXES.values()), atol=0.81)
        assert objects[-1][1][:2] == (0, 0)  # The predicted box extends beyond the image.
    masks = annotations.masks if has_masks else ()
    for label, mask in zip(annotations.labels, masks, strict=has_masks):
        channel = ["red", "green", "blue"].index(annotations.classes[label])
        assert np.array_equal(decode_mask(mask, (48, 64)), make_test_image()[..., channel] > 0)
    input_contents = set(read_files_recursively(image_directory).values())
    assert input_contents < set(read_files_recursively(output_directory).values())


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_output_loads_in_supervision_and_pycocotools(
    label_format, image_directory, output_directory, run_auto_labeling, monkeypatch
):
    dataset_class = require_library("supervision").DetectionDataset
    (image_directory / "a.png").unlink()
    make_oracle_predictor(monkeypatch, masks=False)
    run_auto_labeling(label_format, "--classes", "blue", "green")
    if label_format == "coco":
        # Datumaro searches for instances_*.json.
        path = output_directory / "annotations/instances_default.json"
        dataset = dataset_class.from_coco(str(output_directory / "images"), str(path))
        record = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}
        assert COCO(path).loadRes([record]).anns
    else:
        paths = (str(output_directory / name) for name in ("images", "labels", "data.yaml"))
        dataset = dataset_class.from_yolo(*paths)
        assert (output_directory / "labels/classes.txt").read_text().split() == dataset.classes
    assert dataset.classes == ["green", "blue"]
    assert len(dataset) == 2
    (detections,) = filter(len, dataset.annotations.values())
    np.testing.assert_allclose(detections.xyxy, [[20, 20, 40, 40], [40, 5, 60, 9]], atol=0.41)


def test_data_yaml_has_the_keys_that_ultralytics_requires(
    output_directory, run_auto_labeling, monkeypatch
):
    make_oracle_predictor(monkeypatch)
    run_auto_labeling("yolo")
    path = output_directory / "data.yaml"
    names = {0: "red", 1: "green", 2: "blue"}
    assert yaml.safe_load(path.read_text()) == {"train": "images", "val": "images", "names": names}
    (output_directory / "prelabels.jsonl").unlink()  # Pre-labels are never held out.
    assert [len(read_objects(path, split)) for split in ("train", "val", "test")] == [2, 1, 3]


def test_mask_with_a_hole_is_written_as_a_polygon_for_x_anylabeling(
    output_directory, run_auto_labeling, monkeypatch
):
    make_oracle_predictor(monkeypatch, masks=True)
    run_auto_labeling("labelme")
    shapes = json.loads((output_directory / "a.json").read_text())["shapes"]
    assert not make_test_image()[30, 30].any()  # The hole in the green object.
    assert {shape["shape_type"] for shape in shapes} == {"polygon"}


@pytest.mark.parametrize("data_path", ["out", "out/data.yaml", "."])
def test_class_list_that_labelimg_rewrote_is_rejected(
    data_path, tmp_path, output_directory, run_auto_labeling, run_command, monkeypatch
):
    make_oracle_predictor(monkeypatch, masks=False)
    run_auto_labeling("yolo")
    # Started without a class file, labelImg gives a new class index 0, and saves that list.
    write_file(output_directory / "labels/blank.txt", "0 .5 .5 .2 .2\n")
    write_file(output_directory / "labels/classes.txt", "yellow\n")
    message = run_command("check-data", tmp_path / data_path, status=2)
    assert "Class 0 is 'red'" in message
    assert "'yellow'" in message
    assert "labelImg images labels/classes.txt labels" in message
    write_file(output_directory / "labels/blank.txt", "3 .5 .5 .2 .2\n")
    write_file(output_directory / "labels/classes.txt", "red\ngreen\nblue\nyellow\n")
    objects = read_objects(tmp_path / data_path, "test")[output_directory / "images/blank.jpg"]
    assert [name for name, _ in objects] == ["yellow"]


@pytest.mark.parametrize(
    "stem", ["left\\cam", ".hidden", "é" * 125], ids=["backslash", "dot", "long"]
)
@pytest.mark.parametrize("label_format", WRITERS)
def test_unusual_file_name_round_trips(
    label_format, stem, image_directory, output_directory, monkeypatch
):
    input_path = (image_directory / "test/a.png").rename(image_directory / f"{stem}.png")
    predictor = make_oracle_predictor(monkeypatch)
    assert not write_auto_labels(predictor, [input_path], output_directory, label_format)
    ((output_path, objects),) = read_objects(output_directory, "test").items()
    assert output_path.read_bytes() == input_path.read_bytes()
    assert [name for name, _ in objects] == list(BOXES)
    assert "\\" not in output_path.name  # Labeling tools parse it as a path separator.


def test_duplicate_images_are_labeled_once(image_directory, output_directory, monkeypatch, capsys):
    files = [image_directory / "a.png", image_directory / "b.png"]
    shutil.copy(*files)
    predictor = make_oracle_predictor(monkeypatch)
    assert not write_auto_labels(predictor, files, output_directory, "labelme")
    names = sorted(path.name for path in output_directory.glob("*"))
    assert names == ["a.json", "a.png", "prelabels.jsonl"]
    assert "Left out 1 duplicate file" in capsys.readouterr().err


@pytest.mark.parametrize("label_format", WRITERS)
def test_interrupt_during_writing_completes_the_dataset(
    label_format, image_directory, output_directory, monkeypatch
):
    copy_file = shutil.copyfile

    def interrupt_once(*paths):
        monkeypatch.setattr(shutil, "copyfile", copy_file)
        raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfile", interrupt_once)
    files = [image_directory / "a.png", image_directory / "blank.jpg"]
    with pytest.raises(KeyboardInterrupt):
        write_auto_labels(make_oracle_predictor(monkeypatch), files, output_directory, label_format)
    assert count_objects_per_image(output_directory) == [3, 0]


def test_full_disk_leaves_only_images_with_their_labels(
    image_directory, output_directory, monkeypatch
):
    copy_file = shutil.copyfile

    def copy_until_full(source, destination):
        if source.endswith("blank.jpg"):
            raise OSError(errno.ENOSPC, "No space left on device")
        copy_file(source, destination)

    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    files = [image_directory / name for name in ("a.png", "blank.jpg", "test/a.png")]
    with pytest.raises(InputError, match="disk is full"):
        write_auto_labels(make_oracle_predictor(monkeypatch), files, output_directory, "yolo")
    assert count_objects_per_image(output_directory) == [3]


@pytest.mark.parametrize("second_format", WRITERS)
def test_nonempty_output_directory_is_rejected_before_any_prediction(
    second_format, tmp_path, output_directory, run_auto_labeling, monkeypatch
):
    predictor = make_oracle_predictor(monkeypatch)
    run_auto_labeling("yolo")
    write_file(output_directory / "labels/a.txt", "0 .5 .5 .1 .1")
    expected_files = read_files_recursively(tmp_path)
    expected_call_count = predictor.engine.calls
    assert "may have been corrected" in run_auto_labeling(second_format, status=2)
    assert read_files_recursively(tmp_path) == expected_files
    assert predictor.engine.calls == expected_call_count


def test_unreadable_inputs_are_reported_and_the_others_are_labeled(
    image_directory, output_directory, run_auto_labeling, monkeypatch
):
    make_oracle_predictor(monkeypatch)
    write_file(image_directory / "broken.jpg", "no")
    write_file(image_directory / "clip.mp4")
    errors = run_auto_labeling("labelme", status=1)
    assert "broken.jpg" in errors
    assert "clip.mp4" in errors
    assert len(DataFolder(output_directory).source("test").load().images) == 3


@pytest.mark.parametrize("label_format", WRITERS)
def test_interrupt_during_prediction_writes_the_completed_images(
    label_format, image_directory, output_directory, monkeypatch
):
    def raise_interrupt():
        raise KeyboardInterrupt

    predictor = make_oracle_predictor(monkeypatch)
    files = [image_directory / "blank.jpg", image_directory / "a.png"]
    with pytest.raises(KeyboardInterrupt):
        write_auto_labels(predictor, files, output_directory, label_format, raise_interrupt)
    annotations = DataFolder(output_directory).source("test").load()
    assert list(get_objects_by_image(annotations).values()) == [[]]
