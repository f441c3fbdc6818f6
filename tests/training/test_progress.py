"""The formatting of metrics in the console and the summary."""

from pathlib import Path

from detr_plugins.training.api import Trained


def test_summary_shows_ap_without_near_duplicates_beside_ap():
    validation = {
        "coco/bbox_mAP": 0.612,
        "coco/bbox_mAP_50": 0.9,
        "coco/bbox_mAP_without_near_duplicates": 0.54,
        "coco/near_duplicates": 31.0,
    }
    test = {"coco/bbox_mAP": 0.7, "coco/near_duplicates": 1.0}
    summary = str(Trained(Path("absent.pth"), Path("absent"), 2, validation, test, seconds=1))
    assert summary.splitlines()[1:] == [
        "Best: epoch 2, AP 0.612 (0.540 without 31 near-duplicates of training images), AP50 0.900",
        "Test split: AP 0.700 (undefined without 1 near-duplicate of training images)",
    ]
