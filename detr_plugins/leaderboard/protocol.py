"""The conditions that all rows share: images, classes, precision, hardware and versions."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ..checkpoints.metadata import ModelMetadata
from ..errors import InputError
from ..evaluation.scoring import restrict_to_classes
from ..files import hash_files
from ..ops.devices import choose_device, describe_hardware
from ..runtimes.factory import read_model_metadata
from ..structures.annotations import Annotations
from ..structures.class_names import as_class_names
from .entries import Entry

FORMAT_VERSION = 1
BOOTSTRAP_SAMPLE_COUNT = 1000
THROUGHPUT_BATCH_SIZE = 8


def _hash_dataset(annotations: Annotations) -> str:
    image_paths = [Path(image.path) for image in annotations.images if image.path]
    if annotations.path.suffix == ".json":
        return hash_files(annotations.path, *image_paths)
    # The other formats have a label file for each image, so the parsed labels are hashed.
    columns = annotations.image_indices, annotations.labels, annotations.xywh_boxes
    masks = [] if annotations.masks is None else annotations.masks.tolist()
    objects = (annotations.classes, *(column.tolist() for column in columns), *masks)
    return hashlib.sha256(repr([objects, hash_files(*image_paths)]).encode()).hexdigest()


def select_common_ground_truth(
    entries: Sequence[Entry], annotations: Annotations
) -> tuple[Annotations, set[str], list[str]]:
    """Select the ground truth that all `entries` are evaluated on.

    Returns:
        `annotations` without the classes that no entry has, the content hashes of its images that
        any entry trained on, and the names of the removed classes.
    """
    training_hashes = set[str]()
    model_classes = set[str]()
    for entry in entries:
        if not (entry.weights or entry.predictions):
            continue
        with suppress(InputError):  # The entry's row reports the error.
            metadata = ModelMetadata()
            if entry.weights:
                metadata = read_model_metadata(entry.weights, entry.config)
            model_hashes = metadata.get_training_image_hashes(annotations)
            training_hashes |= model_hashes & annotations.get_content_hashes()
            class_names = entry.classes or metadata.classes or annotations.classes
            model_classes.update(as_class_names(class_names))
    with suppress(InputError):
        restricted, unknown_classes = restrict_to_classes(annotations, model_classes)
        return restricted, training_hashes, unknown_classes
    return annotations, training_hashes, []


def describe_protocol(annotations: Annotations, precision: str) -> dict[str, Any]:
    """Return the "protocol" object of leaderboard.json."""
    packages = ("detr_plugins", "torch", "mmdet", "mmcv", "mmengine")
    return {
        "data": {
            "file": annotations.path.name,
            "images": len(annotations.images),
            "objects": len(annotations.labels),
            "fingerprint": _hash_dataset(annotations),
        },
        "near_duplicates": annotations.count_near_duplicates(),
        "precision": precision,
        "hardware": describe_hardware(choose_device()),
        "versions": {name: str(import_module(name).__version__) for name in packages},
        "resamples": BOOTSTRAP_SAMPLE_COUNT,
        "throughput_batch": THROUGHPUT_BATCH_SIZE,
    }
