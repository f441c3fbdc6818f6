"""End to end: train, auto-label new images, correct the labels, and train again."""

import json

import numpy as np
import pytest

from detr_plugins import Predictor, evaluate
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.configuration.configs import load_config
from detr_plugins.configuration.image_sizes import rescale_lengths
from detr_plugins.data.splits import DataFolder
from detr_plugins.structures.boxes import compute_iou, xywh_to_xyxy
from tools import shapes
from tools.toys import shrink_pipeline

from ..support.labeled_data import get_objects_by_image

INITIAL_CLASSES = ("square", "triangle")
IMAGE_SIZES = [(64, 64)]
TRAIN_OPTIONS = ["--batch-size", 8, "--lr", 2e-4, "--seed", 0]
CONFIG_OVERRIDES = [
    "train_dataloader.num_workers=0",
    "val_dataloader.num_workers=0",
    "default_hooks.report=None",
]


def read_objects_by_name(data_path):
    """Return each image's class names and xywh boxes, by file name."""
    annotations = DataFolder(data_path).source("test").load()
    return {path.name: objects for path, objects in get_objects_by_image(annotations).items()}


def write_unlabeled_images(directory, image_count, seed):
    """Return a directory of images without label files, and their ground truth."""
    shapes.write_split(directory, "train", image_count, IMAGE_SIZES, seed)
    return directory / "train", read_objects_by_name(directory / "annotations/instances_train.json")


def has_match(name, xywh_box, objects):
    candidates = np.reshape([box for object_name, box in objects if object_name == name], (-1, 4))
    return (compute_iou(xywh_to_xyxy(np.array([xywh_box])), xywh_to_xyxy(candidates)) > 0.5).any()


def correct_labelme_files(directory, ground_truth):
    """Simulate an annotator: keep true positives, delete false positives, and add missed objects."""
    for image_name, predictions in read_objects_by_name(directory).items():
        path = (directory / image_name).with_suffix(".json")
        document = json.loads(path.read_text())
        true_positives = [
            shape
            for shape in document["shapes"]
            for (x1, y1), (x2, y2) in [shape["points"]]
            if has_match(shape["label"], (x1, y1, x2 - x1, y2 - y1), ground_truth[image_name])
        ]
        missed_objects = [
            {"label": name, "shape_type": "rectangle", "points": [[x, y], [x + w, y + h]]}
            for name, (x, y, w, h) in ground_truth[image_name]
            if not has_match(name, (x, y, w, h), predictions)
        ]
        document["shapes"] = true_positives + missed_objects
        path.write_text(json.dumps(document))


def write_resize_only_config(weights, path):
    config = load_config("deformable_detr_r50_two_stage")
    config.model = read_checkpoint(weights).metadata.model
    for split in ("train", "val", "test"):
        dataset = config[f"{split}_dataloader"].dataset
        dataset.pipeline = rescale_lengths(shrink_pipeline(dataset.pipeline), 64 / 96)
    config.dump(path)
    return path


@pytest.mark.slow
def test_retraining_on_corrected_labels_adds_a_class_and_retains_the_others(
    trained_model, tmp_path, run_command, monkeypatch
):
    def run_training(name, weights, epochs, data_directories, config_path=None):
        arguments = [config_path] if config_path else []
        arguments += ["--weights", weights, "--work-dir", tmp_path / name, "--epochs", epochs]
        for directory in data_directories:
            arguments += ["--data", directory]
        run_command("train", *arguments, *TRAIN_OPTIONS, "--cfg-options", *CONFIG_OVERRIDES)
        return tmp_path / name / "best.pth"

    initial_weights, holdout_data = trained_model
    with monkeypatch.context() as patch:  # These images have no discs.
        vertex_counts = {name: shapes.VERTEX_COUNTS[name] for name in INITIAL_CLASSES}
        patch.setattr(shapes, "VERTEX_COUNTS", vertex_counts)
        initial_data = shapes.write_shapes_dataset(tmp_path / "initial", 64, 32, IMAGE_SIZES)
        unlabeled = {
            "coco": write_unlabeled_images(tmp_path / "coco", 8, seed=4),
            "yolo": write_unlabeled_images(tmp_path / "yolo", 8, seed=5),
        }
    unlabeled["labelme"] = write_unlabeled_images(tmp_path / "labelme", 64, seed=9)
    # The second training gets no config, so the checkpoint must store this one's pipeline.
    config_path = write_resize_only_config(initial_weights, tmp_path / "my.py")
    first_weights = run_training("first", initial_weights, 2, [initial_data], config_path)
    first_metrics = evaluate(first_weights, initial_data)
    options = Predictor(first_weights).resolve_options()
    assert options.threshold == pytest.approx(first_metrics["best_threshold"], 1e-4)
    assert options.nms == pytest.approx(first_metrics["best_nms"], 1e-4)

    labeled = {label_format: tmp_path / f"round_{label_format}" for label_format in unlabeled}

    def run_auto_labeling(label_format, status=0):
        image_directory, _ = unlabeled[label_format]
        outputs = ["--labels", label_format, "--out", labeled[label_format]]
        run_command("predict", image_directory, "--weights", first_weights, *outputs, status=status)

    for label_format, (_, ground_truth) in unlabeled.items():
        run_auto_labeling(label_format)
        predictions = read_objects_by_name(labeled[label_format])
        assert predictions.keys() == ground_truth.keys()
        is_recalled = [
            has_match(name, box, predictions[image_name])
            for image_name, objects in ground_truth.items()
            for name, box in objects
            if name in INITIAL_CLASSES
        ]
        assert np.mean(is_recalled) > 0.7
    _, labelme_ground_truth = unlabeled["labelme"]
    correct_labelme_files(labeled["labelme"], labelme_ground_truth)
    corrected_labels = read_objects_by_name(labeled["labelme"])
    run_auto_labeling("labelme", status=2)
    assert read_objects_by_name(labeled["labelme"]) == corrected_labels

    second_weights = run_training("second", first_weights, 4, [initial_data, *labeled.values()])
    second_metrics = evaluate(second_weights, initial_data)
    holdout_metrics = evaluate(second_weights, holdout_data)
    assert Predictor(second_weights).classes == [*INITIAL_CLASSES, "disc"]
    for name in INITIAL_CLASSES:
        assert second_metrics["AP_by_class"][name] > first_metrics["AP_by_class"][name] - 0.07 > 0.5
    assert holdout_metrics["AP_by_class"]["disc"] > 0.5
