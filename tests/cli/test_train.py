"""Training, fine-tuning, prediction and evaluation, end to end."""

import json
import os

import pytest

from tools.shapes import write_shapes_dataset

from ..support.runs import ROOT, assert_no_warnings, read_logged_values, run_process


@pytest.mark.slow
def test_trained_and_fine_tuned_detectors_reach_high_ap(tmp_path, run_command):
    """Train a short demo, then fine-tune it on a few dozen images with other class names."""
    config_path = ROOT / "tools/demo_config.py"
    demo_dir = tmp_path / "demo"
    demo_data = write_shapes_dataset(tmp_path / "shapes", 320, 16, [(128, 128)])
    options = "--cfg-options", f"data_root={demo_data}", "train_cfg.max_epochs=4"
    process = run_process("mim", "train", "mmdet", config_path, "--work-dir", demo_dir, *options)
    assert_no_warnings(process.stdout)
    assert read_logged_values(demo_dir, "coco/bbox_mAP_50")[-1] >= 0.5

    data = write_shapes_dataset(tmp_path / "small", 36, 12, [(96, 128)])
    for path in data.glob("annotations/instances_*.json"):
        renamed = path.read_text().replace('"square"', '"box"').replace('"disc"', '"café ball"')
        path.write_text(renamed)
    work_dir = tmp_path / "fine_tuned"
    arguments = "--data", data, "--weights", demo_dir / "best.pth", "--work-dir", work_dir
    output = run_command("train", *arguments, "--epochs", 4, "--patience", 9)
    assert "kept: triangle; new: box, café ball; lost: square, disc" in output
    image_names = {"curves.png", "ap_by_class.png", "detections.jpg"}
    assert {*image_names, "deformable_detr_r50_two_stage.py"} <= set(os.listdir(work_dir))
    assert len(read_logged_values(work_dir, "val_loss")) == 4
    assert "holds checkpoints" in run_command("train", *arguments, status=2)

    arguments = "--weights", work_dir / "best.pth", "--out", tmp_path, "--threshold", 0
    run_command("predict", data / "val", *arguments)
    annotation_path = data / "annotations/instances_val.json"
    arguments = "--annotations", annotation_path, "--predictions", tmp_path / "predictions.json"
    metrics = json.loads(run_command("evaluate", *arguments, "--json"))
    assert metrics["AP50"] >= 0.5
    best_validation_ap = max(read_logged_values(work_dir, "coco/bbox_mAP"))
    assert metrics["AP"] == pytest.approx(best_validation_ap, abs=1e-6)
