"""The hooks that depend on a run's history of metrics."""

import sys

import pytest

import detr_plugins
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.evaluation.metrics import DetectionMetric

from ..support.runs import build_mim_job, read_logged_values, write_user_config


@pytest.mark.slow
def test_interrupted_validation_runs_on_resume(shapes, tmp_path, monkeypatch):
    config_path = write_user_config(tmp_path, shapes, epochs=2)
    scores = iter([0.1, None, 0.9])

    def compute_metrics(self, results):
        return {"bbox_mAP": next(scores) or sys.exit()}

    monkeypatch.setattr(DetectionMetric, "compute_metrics", compute_metrics)
    with pytest.raises(SystemExit):
        build_mim_job(config_path, tmp_path).train()
    build_mim_job(config_path, tmp_path, resume=True).train()
    assert read_checkpoint(tmp_path / "best.pth").meta["epoch"] == 2
    assert [path.name for path in tmp_path.glob("best_*")] == ["best_coco_bbox_mAP_epoch_2.pth"]


@pytest.mark.slow
def test_early_stopping_counts_validations_before_a_resume(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(DetectionMetric, "compute_metrics", lambda *_: {"bbox_mAP": 0.5})
    config_path = write_user_config(tmp_path, shapes)
    detr_plugins.train(config_path, work_dir=tmp_path, epochs=2, patience=2)
    detr_plugins.train(config_path, work_dir=tmp_path, epochs=9, resume=True)
    assert len(read_logged_values(tmp_path)) == 3 * 4
