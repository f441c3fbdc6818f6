"""Near-duplicates in the splits that a user gave are counted, and AP is also given without them."""

import json
import shutil
from pathlib import Path

import cv2
import pytest
from mmengine import Config
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detr_plugins
from detr_plugins.data.formats.coco import read_annotations
from detr_plugins.data.near_duplicates import flags
from detr_plugins.data.run_data import build_training_data, load_splits
from detr_plugins.data.summary import inspect_data
from detr_plugins.evaluation.predictions_file import read_predictions
from detr_plugins.evaluation.scoring import evaluate_detections, load_ground_truth

from ..support.runs import build_job, copy_dataset, make_run_config, resolve_training
from .examples import write_random_coco_files


def write_leaky_dataset(source, directory):
    """Copy a data set of shapes, with brightened training images as validation images 1 and 2."""
    training = json.loads((source / "annotations/instances_train.json").read_text())

    def copy_labels(content):
        records = [record for record in training["annotations"] if record["image_id"] <= 2]
        records += [record for record in content["annotations"] if record["image_id"] > 2]
        content["annotations"] = [record | {"id": i} for i, record in enumerate(records, 1)]

    data = copy_dataset(source, directory, copy_labels)
    for name in ("00001.png", "00002.png"):
        cv2.imwrite(str(data / "val" / name), cv2.imread(str(data / "train" / name)) + 10)
    return data


@pytest.fixture
def leaky_data(trained_model, tmp_path):
    return write_leaky_dataset(trained_model[1], tmp_path / "data")


def test_both_aps_equal_those_of_pycocotools(tmp_path):
    annotations_path, results_path = write_random_coco_files(0, tmp_path)
    annotations = read_annotations(annotations_path)
    annotations.images[:3] = [
        image._replace(near_duplicate_of="train.jpg") for image in annotations.images[:3]
    ]
    detections = read_predictions(results_path, annotations)
    metrics = evaluate_detections(annotations, detections, strict=True).metrics
    assert metrics["near_duplicates"] == 3
    ground_truth = COCO(annotations_path)
    ground_truth.dataset["info"] = {}
    for name, first_id in (("AP", 1), ("AP_without_near_duplicates", 4)):
        reference = COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "bbox")
        reference.params.imgIds = list(range(first_id, 9))
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
        assert metrics[name] == pytest.approx(reference.stats[0])


def test_check_data_and_training_notes_give_the_count_and_a_pair(leaky_data, tmp_path, run_command):
    report = json.loads(run_command("check-data", leaky_data, "--json"))
    assert [split["near_duplicates"] for split in report.values()] == [2, 2]
    expected_note = (
        "2 of 12 images are near-duplicates of training images, such as "
        f"{leaky_data / 'val/00001.png'} and {leaky_data / 'train/00001.png'}"
    )
    assert expected_note in run_command("check-data", leaky_data)
    job = resolve_training(make_run_config("detr_r50", leaky_data, tmp_path / "run"))
    assert f"val: {expected_note}" in job.notes


@pytest.mark.slow
def test_metric_and_evaluate_give_the_ap_of_a_split_without_the_copies(
    trained_model, leaky_data, tmp_path
):
    weights = trained_model[0]
    report_path = tmp_path / "report.html"
    metrics = detr_plugins.evaluate(weights, leaky_data, precision="fp32", report=report_path)
    assert "with 2 near-duplicates of training images" in report_path.read_text()
    assert "AP_without_near_duplicates" in report_path.read_text()

    def drop_copies(content):
        content["images"] = content["images"][2:]
        content["annotations"] = [r for r in content["annotations"] if r["image_id"] > 2]

    clean_data = copy_dataset(leaky_data, tmp_path / "clean", drop_copies)
    expected = detr_plugins.evaluate(weights, clean_data, precision="fp32")
    assert "near_duplicates" not in expected
    assert metrics["AP_without_near_duplicates"] == expected["AP"] != metrics["AP"]

    def run_test_job(data):
        config = Config.fromfile(Path(__file__).parents[1] / "released/0.1.0/run/tiny.py")
        overrides = {"data_root": str(data), "work_dir": str(tmp_path / "run")}
        config.merge_from_dict({**overrides, "load_from": str(weights), "precision": "fp32"})
        return build_job(config).test()

    job_metrics = run_test_job(leaky_data)
    assert job_metrics["coco/near_duplicates"] == 2
    expected_ap = run_test_job(clean_data)["coco/bbox_mAP"]
    assert job_metrics["coco/bbox_mAP_without_near_duplicates"] == pytest.approx(expected_ap)


def test_run_searches_a_large_split_only_after_check_data_has_cached_it(leaky_data, monkeypatch):
    def load_data():
        splits = load_splits({split: [{"data_root": leaky_data}] for split in ("train", "val")})
        return build_training_data(splits, None, None, set())

    monkeypatch.setattr(flags, "MAX_UNCACHED_IMAGES", 9)
    assert flags.SKIPPED_SEARCH_NOTE in load_data().format_notes()
    with pytest.warns(UserWarning, match="Near-duplicates are not counted"):
        assert load_ground_truth(leaky_data, "val", strict=False).count_near_duplicates() == 0
    inspect_data(leaky_data)
    assert load_data().get_annotations("val")[0].count_near_duplicates() == 2
    assert load_ground_truth(leaky_data, "val", strict=False).count_near_duplicates() == 2


def test_split_is_scored_without_the_training_images(leaky_data):
    shutil.rmtree(leaky_data / "train")
    assert len(load_ground_truth(leaky_data, "val", strict=False).images) == 12
