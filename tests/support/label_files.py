"""Writing and loading minimal label files, for the tests of single formats."""

import json

import PIL.Image
from mmdet.registry import DATASETS

from detr_plugins.data.formats.coco import read_annotations
from detr_plugins.data.splits import DataFolder
from detr_plugins.structures.annotations import MaskMode

from .labeled_data import write_file, write_unique_image


def make_coco_document(file_names=("a.png", "b.png"), size=(40, 100), **overrides):
    """Return a document with one dog in each image. `size` is height and width, or None."""
    size_fields = {"height": size[0], "width": size[1]} if size else {}
    return {
        "images": [
            {"id": index, "file_name": name, **size_fields} for index, name in enumerate(file_names)
        ],
        "categories": [{"id": 5, "name": "dog"}, {"id": 2, "name": "cat"}],
        "annotations": [
            {"image_id": index, "category_id": 5, "bbox": [0, 0, 10, 20]}
            for index in range(len(file_names))
        ],
        **overrides,
    }


def make_cat_record(**fields):
    return {"image_id": 0, "category_id": 2, **fields}


def write_coco_file(path, document, image_directory=None):
    """Write `document`, and its images if `image_directory` is set."""
    if image_directory:
        for image in document["images"]:
            write_unique_image(image_directory / image["file_name"], (100, 40))
    return write_file(path, json.dumps(document))


def read_repaired_records(directory, record_fields, size=(40, 100)):
    """Write one cat for each of `record_fields`, and return the repaired annotations."""
    records = [make_cat_record(**fields) for fields in record_fields]
    path = write_coco_file(directory / "a.json", make_coco_document(size=size, annotations=records))
    return read_annotations(path).repair_boxes()


def load_first_sample(root, **dataset_options):
    transform_types = ("LoadImageFromFile", "LoadAnnotations", "PackDetInputs")
    config = {
        "type": "CocoFolderDataset",
        "data_root": str(root),
        "split": "test",
        "pipeline": [{"type": transform_type} for transform_type in transform_types],
        **dataset_options,
    }
    return DATASETS.build(config)[0]


def load_single_image(directory, texts_by_name, masks=MaskMode.SKIP):
    """Write a.png, 100 pixels wide and 50 high, and these text files. Return the annotations."""
    PIL.Image.new("RGB", (100, 50)).save(directory / "a.png")
    for name, text in texts_by_name.items():
        write_file(directory / name, text)
    return DataFolder(directory).source("test").load(masks)
