"""Small labeled data directories, written independently of the package's writers."""

import io
import json
import os
from itertools import count
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from pycocotools.mask import decode

from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError
from detr_plugins.structures.polygons import as_segmentation
from detr_plugins.structures.rle import encode_mask

WIDTH, HEIGHT = 40, 32
CLASSES = ("cat", "dog")
# "no" is a boolean in YAML 1.1.
RANDOM_CLASSES = ["cat", "dog", "no", "crème brûlée"]
YAML_NAMES = "names: [cat, dog]\n"
LABEL_FORMATS = ("coco", "yolo", "voc", "labelme")
DOG = ("dog", (4, 8, 16, 12))  # x, y, w, h
CAT = ("cat", (20, 2, 10, 6))
_seeds = count()


def write_file(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_unique_image(path, size=(WIDTH, HEIGHT)):
    """Write an image whose content differs from that of every other call."""
    pixels = np.random.default_rng(next(_seeds)).integers(256, size=(4, 4), dtype=np.uint8)
    content = io.BytesIO()
    PIL.Image.fromarray(pixels).resize(size, 0).save(
        content, "PNG" if path.suffix == ".png" else "JPEG"
    )
    return write_file(path, content.getvalue())


def make_random_objects(rng, min_count=0):
    """Return up to three distinct (class name, xywh box) pairs, sorted."""

    def make_box():
        return tuple(rng.randint(2, 14) for _ in range(4))

    object_count = rng.randint(min_count, 3)
    return sorted({(rng.choice(RANDOM_CLASSES), make_box()) for _ in range(object_count)})


def make_yolo_text(objects=(DOG,), classes=CLASSES):
    return "".join(
        f"{classes.index(name)} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}\n"
        for name, (x, y, w, h) in objects
    )


def make_voc_text(objects=(DOG,), size=(WIDTH, HEIGHT), extra=""):
    elements = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox>{extra}</object>"
        for name, (x, y, w, h) in objects
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{elements}</annotation>"


def make_labelme_text(image, objects=(DOG,), shapes=()):
    boxes = [
        {"label": name, "shape_type": "rectangle", "points": [[x, y], [x + w, y + h]]}
        for name, (x, y, w, h) in objects
    ]
    return json.dumps({"shapes": [*boxes, *shapes], "imagePath": image})


def make_coco_text(objects_by_name, classes=CLASSES, **fields):
    return json.dumps(
        {
            "images": [{"id": i, "file_name": name} for i, name in enumerate(objects_by_name)],
            "categories": [{"id": i, "name": name} for i, name in enumerate(classes)],
            "annotations": [
                {"image_id": image_id, "category_id": classes.index(name), "bbox": box, **fields}
                for image_id, objects in enumerate(objects_by_name.values())
                for name, box in objects
            ],
        }
    )


def write_labeled_images(directory, label_format, stems, objects=(DOG,), classes=CLASSES):
    """Write images with their label files beside them. `stems` may be a count."""
    if isinstance(stems, int):
        stems = [f"{directory.name}{index}" for index in range(stems)]
    for stem in stems:
        write_unique_image(directory / f"{stem}.png")
        if label_format == "yolo":
            write_file(directory / f"{stem}.txt", make_yolo_text(objects, classes))
        elif label_format == "voc":
            write_file(directory / f"{stem}.xml", make_voc_text(objects))
        elif label_format == "labelme":
            write_file(directory / f"{stem}.json", make_labelme_text(f"{stem}.png", objects))
    if label_format == "yolo":
        write_file(directory / "classes.txt", "\n".join(classes))
    if label_format == "coco":
        objects_by_name = {f"{stem}.png": objects for stem in stems}
        write_file(directory / "labels.json", make_coco_text(objects_by_name, classes))


def write_yolo_split(directory, stems):
    """Write `images/` and `labels/` as in a Roboflow split, without class names."""
    for stem in stems:
        write_unique_image(directory / f"images/{stem}.png")
        write_file(directory / f"labels/{stem}.txt", make_yolo_text())


def list_files(root):
    return {os.path.join(parent, name) for parent, _, names in os.walk(root) for name in names}


def decode_mask(mask, size):
    return decode(encode_mask(as_segmentation(mask), size)).astype(bool)


def get_objects_by_image(annotations):
    """Return the sorted (class name, xywh box) pairs by image path."""
    objects_by_image = {}
    for index, image in enumerate(annotations.images):
        ground_truth = annotations.get_ground_truth(index)
        names = [annotations.classes[label] for label in ground_truth.labels]
        boxes = map(tuple, ground_truth.xywh_boxes.round(4).tolist())
        objects_by_image[Path(image.path)] = sorted(zip(names, boxes, strict=True))
    return objects_by_image


def read_objects(data, split):
    return get_objects_by_image(DataFolder(data).source(split).load())


def read_stems(data, split):
    return sorted(path.stem for path in read_objects(data, split))


def read_objects_by_content(data, split):
    return {path.read_bytes(): objects for path, objects in read_objects(data, split).items()}


def assert_rejected(data, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        read_objects(data, "train")


def get_exclusion_reasons(root):
    """Return the reasons by path relative to `root`. Assert that the report has every file once."""
    report = DataFolder(root).get_file_report()
    assert sorted([*report.read, *report.excluded]) == sorted(list_files(root))
    return {
        Path(file).relative_to(root).as_posix(): reason for file, reason in report.excluded.items()
    }
