"""Writers that convert the generated COCO data set to other tools' formats and layouts."""

import base64
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .files import write_text
from .runs import CLASSES


class _Sample(NamedTuple):
    split: str
    path: Path
    width: int
    height: int
    records: list[dict]


def _iterate_samples(coco_root):
    for split in ("train", "val"):
        document = json.loads((coco_root / f"annotations/instances_{split}.json").read_text())
        for image in document["images"]:
            records = [
                record for record in document["annotations"] if record["image_id"] == image["id"]
            ]
            path = coco_root / split / image["file_name"]
            yield _Sample(split, path, image["width"], image["height"], records)


def _copy_image(sample, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(sample.path, destination)


def _append_line(path, line):
    with path.open("a") as file:
        print(line, file=file)


def _get_class_name(record):
    return CLASSES[record["category_id"] - 1]


def _get_polygon(record):
    return np.reshape(record["segmentation"][0], (-1, 2))


def _format_yolo_rows(sample):
    text = ""
    for record in sample.records:
        x, y, w, h = record["bbox"]
        center = f"{(x + w / 2) / sample.width} {(y + h / 2) / sample.height}"
        text += f"{record['category_id'] - 1} {center} {w / sample.width} {h / sample.height}\n"
    return text


def write_ultralytics(coco_root, root):
    for sample in _iterate_samples(coco_root):
        _copy_image(sample, root / "images" / sample.split / sample.path.name)
        label_path = root / "labels" / sample.split / f"{sample.path.stem}.txt"
        write_text(label_path, _format_yolo_rows(sample))
    names = "".join(f"  {index}: {name}\n" for index, name in enumerate(CLASSES))
    write_text(
        root / "my.yaml",
        f"path: ../datasets/elsewhere\ntrain: images/train\nval: images/val\nnames:\n{names}",
    )


def write_roboflow(coco_root, root):
    """Write each row twice, with a byte order mark and Windows line endings."""
    for sample in _iterate_samples(coco_root):
        directory = root / sample.split.replace("val", "valid")
        stem = f"{sample.path.stem}.rf.a b"
        _copy_image(sample, directory / "images" / f"{stem}.png")
        rows = _format_yolo_rows(sample).replace("\n", "\r\n")
        write_text(directory / "labels" / f"{stem}.txt", "\ufeff" + 2 * rows)
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write_text(root / "data.yaml", f"{paths}nc: 3\nnames: {list(CLASSES)}")


def write_darknet(coco_root, root):
    for sample in _iterate_samples(coco_root):
        directory = root / f"obj_{sample.split}_data"
        _copy_image(sample, directory / sample.path.name)
        write_text(directory / f"{sample.path.stem}.txt", _format_yolo_rows(sample))
        _append_line(root / f"{sample.split}.txt", f"data/{directory.name}/{sample.path.name}")
    write_text(root / "obj.names", "\n".join(CLASSES))


def _format_voc_object(record):
    x, y, w, h = record["bbox"]
    box = f"<xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax>"
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    name = f"<name>{_get_class_name(record)}</name>"
    return f"<object>{part}{name}<difficult/><bndbox>{box}</bndbox></object>"


def write_voc(coco_root, root):
    """Write files with a wrong <filename> and a zero <size>, which the reader must ignore."""
    header = "<filename>other.jpg</filename><size><width>0</width><height>0</height></size>"
    (root / "ImageSets/Main").mkdir(parents=True)
    for sample in _iterate_samples(coco_root):
        stem = f"{sample.split[0]}{sample.path.stem}"
        _copy_image(sample, root / f"JPEGImages/{stem}.png")
        objects = "".join(map(_format_voc_object, sample.records))
        write_text(root / f"Annotations/{stem}.xml", f"<annotation>{header}{objects}</annotation>")
        for list_name in (sample.split, "trainval", f"disc_{sample.split}"):
            _append_line(root / f"ImageSets/Main/{list_name}.txt", stem)


def write_labelme(coco_root, root):
    """Write rectangles, with the validation images embedded in their label files."""
    for sample in _iterate_samples(coco_root):
        shapes = [{"label": "disc", "shape_type": "point", "points": [[1, 1]]}]
        for record in sample.records:
            x, y, w, h = record["bbox"]
            label = _get_class_name(record)
            points = [[x + w, y], [x, y + h]]
            shapes.append({"label": label, "shape_type": "rectangle", "points": points})
        document = {"shapes": shapes, "imagePath": f"..\\photos\\{sample.path.name}"}
        if sample.split == "train":
            _copy_image(sample, root / sample.split / sample.path.name)
        else:
            document["imageData"] = base64.b64encode(sample.path.read_bytes()).decode()
        write_text(root / sample.split / f"{sample.path.stem}.json", json.dumps(document))


def write_yolo_polygons(coco_root, root):
    write_ultralytics(coco_root, root)
    for sample in _iterate_samples(coco_root):
        rows = []
        for record in sample.records:
            coordinates = (_get_polygon(record) / (sample.width, sample.height)).ravel().tolist()
            rows.append(" ".join(map(str, [record["category_id"] - 1, *coordinates])))
        write_text(root / "labels" / sample.split / f"{sample.path.stem}.txt", "\n".join(rows))


def write_labelme_polygons(coco_root, root):
    for sample in _iterate_samples(coco_root):
        _copy_image(sample, root / sample.split / sample.path.name)
        shapes = [
            {"label": _get_class_name(record), "points": _get_polygon(record).tolist()}
            for record in sample.records
        ]
        document = {"shapes": shapes, "imagePath": sample.path.name}
        write_text(root / sample.split / f"{sample.path.stem}.json", json.dumps(document))
