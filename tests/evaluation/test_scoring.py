"""Validation, `evaluate`, prediction files and the leaderboard report the same metrics."""

import json

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest

import detr_plugins
from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError
from detr_plugins.evaluation.scoring import load_ground_truth
from detr_plugins.leaderboard.entries import Entry
from detr_plugins.leaderboard.measurement import measure_entry
from detr_plugins.leaderboard.protocol import select_common_ground_truth

from ..support.models import compute_losses
from ..support.runs import (
    ROOT,
    build_job,
    build_mim_job,
    build_runner,
    copy_dataset,
    make_run_config,
    read_logged_values,
)

RELEASED_CONFIG = ROOT / "tests/released/0.1.0/run/tiny.py"
# By EXIF orientation: the transposition from the displayed pixels to the stored pixels.
INVERSE_TRANSPOSES = {3: PIL.Image.ROTATE_180, 6: PIL.Image.ROTATE_90, 7: PIL.Image.TRANSVERSE}


def run_evaluate(run_command, *arguments):
    return json.loads(run_command("evaluate", *arguments, "--json"))


@pytest.mark.slow
def test_class_names_match_case_insensitively_at_every_entry_point(
    trained_model, tmp_path, run_command
):
    def capitalize_names(content):
        for category in content["categories"]:
            category["name"] = category["name"].title()

    weights, original_data = trained_model
    data = copy_dataset(original_data, tmp_path / "data", capitalize_names)
    expected = pytest.approx(detr_plugins.evaluate(weights, original_data)["AP"])
    assert detr_plugins.evaluate(weights, data)["AP"] == expected
    options = "--weights", weights, "--out", tmp_path, "--threshold", 0, "--no-pictures"
    run_command("predict", data / "val", *options)
    predictions_path = tmp_path / "predictions.json"
    metrics = run_evaluate(run_command, "--data", data, "--predictions", predictions_path)
    assert metrics["AP"] == expected
    assert list(metrics["AP_by_class"]) == ["Square", "Triangle", "Disc"]
    runner = build_runner(make_run_config("detr_r50", data, tmp_path / "run"))
    dataset = runner.val_dataloader.dataset
    labels = [label for index in range(len(dataset)) for label in dataset.get_cat_ids(index)]
    assert labels == DataFolder(original_data).source("val").load().labels.tolist()


def test_validation_split_without_objects_is_rejected(shapes, tmp_path):
    data = copy_dataset(shapes, tmp_path / "data", lambda content: content["annotations"].clear())
    with pytest.raises(InputError, match="no objects to score against"):
        build_job(make_run_config("detr_r50", data, tmp_path / "run")).train()


def test_logged_validation_loss_is_not_smoothed_across_epochs(shapes, tmp_path):
    options = {"validation_loss": True, "log_processor.window_size": 50}
    runner = build_runner(make_run_config("detr_r50", shapes, tmp_path, 2, **options))
    model = runner.train().eval()
    losses = [sum(compute_losses(model, batch).values()).item() for batch in runner.val_dataloader]
    assert read_logged_values(tmp_path, "val_loss")[-1] == pytest.approx(np.mean(losses), rel=1e-5)


def test_thresholded_predictions_are_reported_and_two_splits_are_rejected(
    trained_model, tmp_path, run_command
):
    weights, data = trained_model
    predict_options = "--weights", weights, "--out", tmp_path, "--no-pictures"
    evaluate_options = "--data", data, "--predictions", tmp_path / "predictions.json"
    expected = run_evaluate(run_command, "--weights", weights, "--data", data, "--out", tmp_path)
    run_command("predict", data / "val", *predict_options, "--threshold", 0)
    actual = run_evaluate(run_command, *evaluate_options)
    assert actual["AP"] == pytest.approx(expected["AP"])
    assert actual["cut_at"] is None
    run_command("predict", data / "val", *predict_options)
    assert run_evaluate(run_command, *evaluate_options)["cut_at"] == pytest.approx(0.3, abs=0.05)
    run_command("predict", data / "val", data / "train", *predict_options, "--threshold", 0)
    assert "ambiguous" in run_command("evaluate", *evaluate_options, status=2)


def copy_with_wider_images(source, destination):
    """Pad the validation images to 66×64, as only a non-square size reveals the labels' orientation."""
    data = copy_dataset(source, destination)
    labels_path = data / "annotations/instances_val.json"
    content = json.loads(labels_path.read_text())
    for record in content["images"]:
        image_path = data / "val" / record["file_name"]
        PIL.Image.open(image_path).crop((0, 0, 66, 64)).save(image_path)
        record["width"] = 66
    labels_path.write_text(json.dumps(content))
    return data


def copy_with_exif_orientation(source, destination, orientation):
    """Write the validation images with an EXIF tag, and label them in their stored orientation.

    Image 1 always has orientation 6, which swaps its width and height.
    """
    content = json.loads((source / "annotations/instances_val.json").read_text())
    orientations = {record["id"]: orientation for record in content["images"]} | {1: 6}
    (destination / "images").mkdir(parents=True)
    for record in content["images"]:
        exif = PIL.Image.Exif()
        exif[PIL.ExifTags.Base.Orientation] = orientations[record["id"]]
        image = PIL.Image.open(source / "val" / record["file_name"])
        image = image.transpose(INVERSE_TRANSPOSES[orientations[record["id"]]])
        image.save(destination / "images" / record["file_name"], exif=exif)
        record["width"], record["height"] = image.size
    for record in content["annotations"]:
        x, y, width, height = record["bbox"]
        mask = PIL.Image.new("1", (66, 64))
        mask.paste(1, (x, y, x + width, y + height))
        mask = mask.transpose(INVERSE_TRANSPOSES[orientations[record["image_id"]]])
        left, top, right, bottom = mask.getbbox()
        record["bbox"] = [left, top, right - left, bottom - top]
    (destination / "all.json").write_text(json.dumps(content))
    return destination


@pytest.mark.parametrize("orientation", INVERSE_TRANSPOSES)
def test_exif_orientation_does_not_change_ap_at_any_entry_point(
    orientation, trained_model, tmp_path, run_command
):
    weights, square_data = trained_model
    reference_data = copy_with_wider_images(square_data, tmp_path / "reference")
    data = copy_with_exif_orientation(reference_data, tmp_path / "data", orientation)
    reference_ap = detr_plugins.evaluate(weights, reference_data)["AP"]
    assert reference_ap > 0.2
    expected = pytest.approx(reference_ap, abs=2e-3)

    overrides = {
        "data_root": str(data),
        "load_from": str(weights),
        "test_evaluator.outfile_prefix": str(tmp_path / "r"),
        "test_dataloader.dataset.pipeline.2.scale": (64, 64),
    }
    assert build_mim_job(RELEASED_CONFIG, tmp_path, **overrides).test()["coco/bbox_mAP"] == expected
    options = "--weights", weights, "--out", tmp_path, "--threshold", 0, "--no-pictures"
    run_command("predict", data / "images", *options)
    for file_name in ("predictions.json", "r.bbox.json"):
        options = "--annotations", data / "all.json", "--predictions", tmp_path / file_name
        assert run_evaluate(run_command, *options)["AP"] == expected


@pytest.mark.slow
def test_model_of_class_subset_has_same_ap_at_every_entry_point(trained_model, tmp_path):
    weights, data = trained_model
    options = {"classes": ["disc"]}
    run = detr_plugins.train(
        RELEASED_CONFIG, data, weights, work_dir=tmp_path, epochs=1, size=64, options=options
    )
    expected_ap = run.validation["coco/bbox_mAP"]
    metrics = detr_plugins.evaluate(run.weights, data)
    assert 0.1 < metrics["AP"] == pytest.approx(expected_ap)
    assert metrics["classes_the_model_lacks"] == ["square", "triangle"]

    annotations = load_ground_truth(data, "val", strict=True)
    entry = Entry("disc", str(run.weights))
    common_annotations, _, unknown_classes = select_common_ground_truth([entry], annotations)
    assert measure_entry(entry, common_annotations, "fp32")["AP"] == pytest.approx(expected_ap)
    assert unknown_classes == ["square", "triangle"]
    # Next to a model that has all classes, it must not rank higher for having fewer.
    entries = [entry, Entry("all", str(weights))]
    common_annotations, _, unknown_classes = select_common_ground_truth(entries, annotations)
    row = measure_entry(entry, common_annotations, "fp32")
    assert row["AP"] == pytest.approx(expected_ap / 3)
    assert unknown_classes == []
    assert "square, triangle" in row["note"]


def test_perfect_boxes_have_ap_of_one_against_panoptic_file(shapes, tmp_path, run_command):
    things = json.loads((shapes / "annotations/instances_val.json").read_text())["annotations"]
    keys = "image_id", "category_id", "bbox"
    records = [{key: thing[key] for key in keys} | {"score": 1} for thing in things]
    (tmp_path / "p.json").write_text(json.dumps(records))
    labels_path = shapes / "annotations/panoptic_val.json"
    metrics = run_evaluate(run_command, "--data", labels_path, "--predictions", tmp_path / "p.json")
    assert metrics["AP"] == 1
