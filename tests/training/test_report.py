"""The HTML report and the plots of a run."""

import pytest

from detr_plugins.evaluation.metrics import DetectionMetric

from ..support.runs import build_job, make_run_config


@pytest.mark.slow
def test_report_and_plots_show_the_best_epoch(shapes, tmp_path, monkeypatch):
    compute_metrics = DetectionMetric.compute_metrics
    scores = iter([0.1, 0.5, 0.2])
    titles = []
    monkeypatch.setattr(
        DetectionMetric,
        "compute_metrics",
        lambda *arguments: {**compute_metrics(*arguments), "bbox_mAP": next(scores)},
    )
    monkeypatch.setattr(
        "detr_plugins.training.report.plot_bars", lambda values, title, path: titles.append(title)
    )
    options = {"default_hooks.report": {"type": "ReportHook"}}
    build_job(make_run_config("detr_r50", shapes, tmp_path, 3, **options)).train()
    assert titles[-1].startswith("Validation at epoch 2")
    assert "<h1>Validation at epoch 2</h1>" in (tmp_path / "report.html").read_text()
