import shutil

import numpy as np
import pytest

from detr_plugins import text_files
from detr_plugins.data.formats.coco import read_annotations
from detr_plugins.data.splits import DataFolder, load_coco_file
from detr_plugins.errors import InputError
from detr_plugins.evaluation.scoring import evaluate_detections
from detr_plugins.image import decode
from detr_plugins.structures.detections import ImageDetections

from ...support.label_files import (
    load_first_sample,
    make_cat_record,
    make_coco_document,
    write_coco_file,
)


@pytest.mark.parametrize(
    ("file_template", "directory_template"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),
        ("{}/_annotations.coco.json", "{}"),
        ("annotations/instances_{}.json", "images/{}"),
        ("{}.json", "images"),
        ("{}/annotations/instances_default.json", "{}/images"),
        ("{}/labels.json", "{}/data"),
    ],
)
def test_splits_and_images_are_found_in_each_layout(file_template, directory_template, tmp_path):
    for split_name in ("train", "valid"):
        write_coco_file(
            tmp_path / file_template.format(split_name),
            make_coco_document([f"{split_name}.png", "same.png"]),
            tmp_path / directory_template.format(split_name),
        )
    write_coco_file(tmp_path / "annotations/captions_train2017.json", {"images": []})
    for split, split_name in (("train", "train"), ("val", "valid"), ("test", "valid")):
        paths = [image.path for image in DataFolder(tmp_path).source(split).load().images]
        expected_names = [f"{split_name}.png"]
        # In a directory that the splits share, same.png is one image, and a training image.
        if split == "train" or "{}" in directory_template:
            expected_names.append("same.png")
        directory = tmp_path / directory_template.format(split_name)
        assert paths == [str(directory / name) for name in expected_names]


def test_holdout_of_unsplit_file_is_independent_of_record_order(tmp_path):
    def load_file_names(ordered_names):
        document = make_coco_document(ordered_names)
        write_coco_file(tmp_path / "result.json", document, tmp_path / "images")
        data = DataFolder(tmp_path)
        return {
            split: {image.file_name for image in data.source(split).load().images}
            for split in ("train", "val", "test")
        }

    (tmp_path / "notes.json").write_text("[]")
    names = [f"{index}.png" for index in range(10)]
    splits = load_file_names(names)
    assert splits == load_file_names(names[::-1])
    assert len(splits["val"]) == 2
    assert splits["train"] == set(names) - splits["val"]
    assert splits["test"] == set(names)


def test_two_annotation_files_for_one_split_are_rejected(shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(shapes / "annotations/instances_train.json", tmp_path / "data/train_old.json")
    with pytest.raises(InputError, match="several annotation files for 'train'"):
        DataFolder(tmp_path / "data").source("train")


def test_labels_index_the_configured_classes_and_unknown_names_are_rejected(tmp_path):
    def load_labels(**dataset_options):
        sample = load_first_sample(tmp_path, **dataset_options)
        return sample["data_samples"].gt_instances.labels.tolist()

    write_coco_file(tmp_path / "labels.json", make_coco_document(), tmp_path)
    assert load_labels() == [1]
    assert load_labels(metainfo={"classes": ["dog", "cat"]}) == [0]
    with pytest.raises(InputError, match=r"'dgo' is not in .*\['cat', 'dog'\]"):
        load_labels(metainfo={"classes": ["cat", "dgo"]})


def test_ignored_object_is_excluded_from_training_and_from_nonstrict_evaluation(tmp_path):
    records = [
        make_cat_record(bbox=[0, 0, 9, 9], ignore=0),
        make_cat_record(bbox=[20, 0, 9, 9], ignore=1),
    ]
    document = make_coco_document(["a.png"], annotations=records)
    path = write_coco_file(tmp_path / "a.json", document, tmp_path / "dog_photos")
    instances = load_first_sample(tmp_path)["data_samples"].gt_instances
    assert instances.bboxes.tensor.tolist() == [[0, 0, 9, 9]]

    annotations = load_coco_file(path)
    detections = [ImageDetections(np.array([[0.0, 0, 9, 9]]), np.array([0]), np.array([1.0]))]
    assert evaluate_detections(annotations, detections, False).metrics["AP"] == pytest.approx(1)
    strict_evaluation = evaluate_detections(annotations.clear_ignored_flags(), detections, True)
    assert strict_evaluation.metrics["AP"] == pytest.approx(51 / 101)


def test_input_over_a_size_limit_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "deep.json").write_text("[" * 200_000)
    with pytest.raises(InputError, match="nested too deeply"):
        read_annotations(tmp_path / "deep.json")
    path = write_coco_file(tmp_path / "a.json", make_coco_document(), tmp_path)
    monkeypatch.setattr(decode, "MAX_PIXEL_COUNT", 3999)
    with pytest.raises(InputError, match="100×40 is over the limit"):
        load_coco_file(path)
    monkeypatch.setattr(text_files, "MAX_JSON_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        load_coco_file(path)
