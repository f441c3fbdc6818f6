"""A written dataset reads back the same, and is valid after every single write."""

import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import yaml

from detr_plugins.data.formats.per_image import LabeledImage, Shape, build_annotations
from detr_plugins.data.splits import DataFolder
from detr_plugins.data.writing import WRITERS, plan_writes, write_data
from detr_plugins.errors import InputError
from detr_plugins.image.decode import probe_image
from detr_plugins.structures.annotations import MaskMode
from detr_plugins.structures.rle import encode_dense_mask

from ..support.labeled_data import (
    DOG,
    HEIGHT,
    RANDOM_CLASSES,
    WIDTH,
    decode_mask,
    make_coco_text,
    make_random_objects,
    read_objects,
    write_file,
    write_labeled_images,
    write_unique_image,
)


def load_source(directory, splits):
    for split in splits:
        write_labeled_images(directory / split, "voc", 3)
    return {split: DataFolder(directory / split).source("test").load() for split in splits}


@pytest.mark.parametrize("splits", [["all"], ["train", "val"]])
@pytest.mark.parametrize("label_format", WRITERS)
def test_every_prefix_of_the_writes_is_valid_or_rejected(label_format, splits, tmp_path):
    """Each write is atomic, so these are all the states that a killed process can leave."""
    source = load_source(tmp_path / "source", splits)
    output_directory = tmp_path / "out"
    for run_write in plan_writes(source, output_directory, label_format).values():
        run_write()
        objects = {}
        with suppress(InputError):
            objects = {split: read_objects(output_directory, split) for split in ("train", "val")}
        for split, objects_by_image in objects.items():
            assert all(actual == [DOG] for actual in objects_by_image.values())
            assert all(image.stem.startswith(("all", split)) for image in objects_by_image)
    assert sum(map(len, objects.values())) == 3 * len(splits)


def test_images_in_the_output_directory_never_become_background(tmp_path):
    source = load_source(tmp_path, ["images"])["images"]
    for label_file in tmp_path.glob("images/*.xml"):
        label_file.unlink()
    states = []
    for run_write in plan_writes(source, tmp_path, "yolo").values():
        run_write()
        with suppress(InputError):
            states.append(list(read_objects(tmp_path, "test").values()))
    assert states == [[[DOG]] * 3] * 2


def test_splits_have_the_paths_that_ultralytics_and_datumaro_require(tmp_path):
    source = load_source(tmp_path / "source", ["train", "test"])
    for label_format in ("yolo", "coco"):
        write_data(source, tmp_path / label_format, label_format)
    dataset_yaml = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())
    assert (dataset_yaml["train"], dataset_yaml["val"]) == ("train/images", None)
    for split in source:
        assert (tmp_path / f"coco/{split}/annotations/instances_{split}.json").is_file()
        assert len(list(tmp_path.glob(f"coco/{split}/images/*.png"))) == 3


def generate_random_shapes(rng, with_masks):
    """Yield boxes, or with masks: polygons, multi-part polygons and RLEs with holes and islands."""
    for name, (x, y, w, h) in make_random_objects(rng):
        if not with_masks:
            yield Shape(name, (x + 0.25, y + 0.5, w, h))
        elif rng.random() < 0.3:
            yield Shape(name, (x, y, w, h), [[x, y, x + w, y, x, y + h]])
        elif rng.random() < 0.3:
            rectangles = [[x1, y, x1 + 2, y, x1 + 2, y + h, x1, y + h] for x1 in (x, x + w + 3)]
            yield Shape(name, (x, y, w + 5, h), rectangles)
        else:
            mask = np.zeros((HEIGHT, WIDTH), bool)
            crop = mask[y : y + h, x : x + w]
            crop[:] = np.random.default_rng(rng.getrandbits(32)).random((h, w)) < 0.7
            crop[0, 0] = crop[-1, -1] = True
            yield Shape(name, (x, y, w, h), encode_dense_mask(mask))


def get_objects_by_content_hash(annotations):
    objects_by_hash = {}
    for index, image in enumerate(annotations.images):
        ground_truth = annotations.get_ground_truth(index)
        boxes = ground_truth.xywh_boxes.round(4).tolist()
        masks = ground_truth.masks or [None] * len(boxes)
        objects_by_hash[image.content_hash] = [
            (annotations.classes[label], box, mask and decode_mask(mask, image.size).tobytes())
            for label, box, mask in zip(ground_truth.labels, boxes, masks, strict=True)
        ]
    return objects_by_hash


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("label_format", WRITERS)
def test_round_trip_preserves_the_objects(label_format, seed, tmp_path):
    rng = random.Random(seed)
    with_masks = bool(seed % 2)
    mask_mode = MaskMode.from_required(with_masks)
    names = ["a.png", "a.jpg", "test/A.png", "classes.png", "a_2.png", "train.png", "é 1.png"]
    splits = {}
    for split in ["train", "val"] if seed % 4 < 2 else ["all"]:
        images = [str(write_unique_image(tmp_path / "in" / split / name)) for name in names]
        shapes = [[], *(list(generate_random_shapes(rng, with_masks)) for _ in images[1:])]
        labeled_images = [
            LabeledImage(image, probe_image(image), image_shapes, None)
            for image, image_shapes in zip(images, shapes, strict=True)
        ]
        classes = rng.sample(RANDOM_CLASSES, len(RANDOM_CLASSES))
        splits[split] = build_annotations(tmp_path, labeled_images, mask_mode, classes)
    write_data(splits.get("all", splits), tmp_path / "out", label_format)
    data = DataFolder(tmp_path / "out")
    for split, expected in splits.items():
        actual = data.source(split.replace("all", "test")).load(mask_mode)
        assert get_objects_by_content_hash(actual) == get_objects_by_content_hash(expected)
    assert not data.get_file_report().excluded


@pytest.mark.parametrize("label_format", WRITERS)
def test_round_trip_preserves_real_masks_and_embedded_images(label_format, real_data, tmp_path):
    for name in ("coco_val45", "formats/labelme_rectangles"):
        source = DataFolder(real_data / name).source("test").load(MaskMode.REQUIRED)
        source = source.clear_crowd_flags().select_images(np.arange(len(source.images)) < 4)
        write_data(source, tmp_path / name, label_format)
        reloaded = DataFolder(tmp_path / name).source("test").load(MaskMode.REQUIRED)
        source_indices = sorted(range(4), key=lambda index: Path(source.images[index].path).stem)
        for index, source_index in enumerate(source_indices):
            actual = reloaded.get_ground_truth(index)
            expected = source.get_ground_truth(source_index)
            for masks in zip(actual.masks, expected.masks, strict=True):
                actual_mask, expected_mask = (decode_mask(mask, actual.size) for mask in masks)
                # A vertex exactly between two of pycocotools' steps may round the other way.
                assert (actual_mask != expected_mask).sum() <= 8


def test_write_data_replaces_no_file_and_loses_no_flags(tmp_path):
    write_labeled_images(tmp_path / "in", "coco", ["a"])
    text = make_coco_text({"a.png": [("dog", (1, 1, 5, 5))]}, iscrowd=1, ignore=1)
    write_file(tmp_path / "in/labels.json", text)
    source = DataFolder(tmp_path / "in").source("test").load()
    with pytest.raises(InputError, match="format='yolo' cannot store"):
        write_data(source, tmp_path / "out", "yolo")
    write_data(source, tmp_path / "out", "coco")
    reloaded = DataFolder(tmp_path / "out").source("test").load()
    assert reloaded.crowd.tolist() == [True]
    assert reloaded.ignored.tolist() == [True]
    with pytest.raises(InputError, match="exists already"):
        write_data(source, tmp_path / "out", "coco")
