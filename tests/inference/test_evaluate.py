"""Mask AP and PQ from `evaluate`, against pycocotools and the other entry points."""

import json
from functools import partial

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detr_plugins import Predictor, evaluate
from detr_plugins.data.splits import DataFolder, load_panoptic_split
from detr_plugins.image.decode import read_image
from detr_plugins.leaderboard.entries import Entry
from detr_plugins.leaderboard.measurement import measure_entry
from detr_plugins.structures.rle import as_json_rle, encode_dense_mask
from detr_plugins.visualization.drawing import MASK_FILL_ALPHA, get_label_color

from ..support.files import write_text
from ..support.runs import CLASSES, build_job, copy_dataset, make_run_config, read_logged_values


@pytest.fixture(scope="module")
def self_labeled_data(mask_weights, shapes, tmp_path_factory):
    """The shapes, labeled with slightly cropped masks of the model itself, so that AP is above 0."""
    predictor = Predictor(mask_weights, threshold=0, precision="fp32")

    def replace_annotations(document):
        document["annotations"] = []
        for image in document["images"]:
            result = predictor(shapes / "val" / image["file_name"])
            for index in range(0, 20, 4):
                mask = result.masks[index] & (np.arange(image["width"]) >= index)
                if mask.any():
                    rle = encode_dense_mask(mask)
                    document["annotations"].append(
                        {
                            "id": len(document["annotations"]) + 1,
                            "image_id": image["id"],
                            "category_id": int(result.labels[index]) + 1,
                            "bbox": coco_mask.toBbox(rle).tolist(),
                            "area": int(mask.sum()),
                            "iscrowd": 0,
                            "segmentation": as_json_rle(rle),
                        }
                    )

    directory = tmp_path_factory.mktemp("self_labeled") / "data"
    return copy_dataset(shapes, directory, replace_annotations)


@pytest.mark.slow
def test_mask_ap_equals_pycocotools_from_every_entry_point(
    mask_weights, self_labeled_data, tmp_path, run_command
):
    options = ["--weights", mask_weights, "--out", tmp_path, "--threshold", 0]
    run_command("predict", self_labeled_data / "val", *options)
    predictions_path = tmp_path / "predictions.json"
    annotations_path = self_labeled_data / "annotations/instances_val.json"
    coco_results = [
        {
            "image_id": int(record["file_name"][:5]),
            "category_id": CLASSES.index(record["label"]) + 1,
            "score": record["score"],
            "segmentation": record["segmentation"],
        }
        for record in json.loads(predictions_path.read_text())
    ]
    write_text(tmp_path / "coco.json", json.dumps(coco_results))
    ground_truth = COCO(annotations_path)
    reference = COCOeval(ground_truth, ground_truth.loadRes(coco_results), "segm")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.02 < reference.stats[0] < reference.stats[1]

    annotations = DataFolder(self_labeled_data).source("val").load_with_any_masks(repair=False)
    all_metrics = [
        evaluate(mask_weights, self_labeled_data, strict=True, report=tmp_path / "report.html"),
        measure_entry(Entry("", str(mask_weights)), annotations, "fp32"),
        measure_entry(Entry("", predictions=str(predictions_path)), annotations, "fp32"),
    ]
    for path in (predictions_path, tmp_path / "coco.json"):
        arguments = ["--annotations", annotations_path, "--predictions", path, "--json", "--strict"]
        all_metrics.append(json.loads(run_command("evaluate", *arguments)))
    for metrics in all_metrics:
        actual = [metrics[f"mask_{name}"] for name in ("AP", "AP50", "AP75")]
        assert actual == pytest.approx(reference.stats[:3], abs=1e-9)
    assert f"<td>{reference.stats[0]:.3f}</td>" in (tmp_path / "report.html").read_text()


def test_incomplete_mask_labels_give_box_ap_only(mask_weights, shapes, tmp_path):
    def remove_last_mask(document):
        del document["annotations"][-1]["segmentation"]

    metrics = evaluate(mask_weights, copy_dataset(shapes, tmp_path / "data", remove_last_mask))
    assert metrics["AP"] == evaluate(mask_weights, shapes)["AP"]
    assert "mask_AP" not in metrics


@pytest.mark.slow
def test_pq_equals_the_validation_pq_of_training(shapes, tmp_path):
    config = make_run_config("mask_dino_r50_panoptic", shapes, tmp_path, 12)
    config.optim_wrapper.update(optimizer={"type": "AdamW", "lr": 2e-3}, clip_grad={"max_norm": 1})
    config.merge_from_dict({"model.test_cfg.mask_threshold": 0.1, "train_cfg.val_interval": 12})
    config.default_hooks.report = {"type": "ReportHook", "images": 1}
    build_job(config).train()
    weights = tmp_path / "best.pth"
    expected_pq = read_logged_values(tmp_path, "coco_panoptic/PQ")[-1]
    metrics = evaluate(weights, shapes)
    assert expected_pq > 0
    assert 100 * metrics["PQ"] == pytest.approx(expected_pq)
    assert f"<td>{metrics['PQ']:.3f}</td>" in (tmp_path / "report.html").read_text()

    # The sky is a stuff class, so it has no box, and is blended with its label color.
    sky_color = read_image(shapes / "val/00001.png")[:4].mean((0, 1))[::-1]
    legend_height = 22
    drawn_sky = read_image(tmp_path / "detections.jpg")[legend_height:][6:12, 20:300, ::-1]
    expected_color = sky_color + (get_label_color(3) - sky_color) * MASK_FILL_ALPHA / 255
    assert abs(np.median(drawn_sky, (0, 1)) - expected_color).max() < 9

    annotations = DataFolder(shapes).source("val").load()
    read_panoptic = partial(load_panoptic_split, shapes, "val")
    row = measure_entry(Entry("", str(weights)), annotations, "fp32", (), read_panoptic)
    assert row["PQ"] == metrics["PQ"]
    panoptic_file_metrics = evaluate(weights, shapes / "annotations/panoptic_val.json")
    assert panoptic_file_metrics["PQ"] == metrics["PQ"]
    assert panoptic_file_metrics["AP"] == pytest.approx(metrics["AP"])
    assert set(Predictor(weights, threshold=0)(shapes / "val/00001.png").names) <= set(CLASSES)
