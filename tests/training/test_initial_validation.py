"""The validation of the initial weights, and its isolation from the run."""

import re
import shutil

import pytest
import torch

import detr_plugins
from detr_plugins.checkpoints.loading import load_weights
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.evaluation.metrics import DetectionMetric
from detr_plugins.training.initial_validation import has_weights_for_classes
from tools.shapes import write_split

from ..support.models import build_model
from ..support.runs import (
    CLASSES,
    build_job,
    load_state_dict,
    make_run_config,
    read_logged_values,
    save_untrained_checkpoint,
    write_user_config,
)


@pytest.mark.slow
def test_initial_score_is_in_the_result_log_summary_and_report(trained_model, tmp_path, capsys):
    weights, data = trained_model
    data = shutil.copytree(data, tmp_path / "a&b")
    write_split(data, "test", 3, [(64, 64)], seed=2, max_objects=4)
    expected = detr_plugins.evaluate(weights, data, split="val")
    assert expected["AP"] > 0.1

    run = detr_plugins.train(
        data=data, weights=weights, work_dir=tmp_path / "run", epochs=1, size=64, lr=0.02, seed=7
    )
    assert run.initial_validation["coco/bbox_mAP"] == pytest.approx(expected["AP"], abs=1e-3)
    assert run.validation["coco/bbox_mAP"] < expected["AP"]
    assert run.best_epoch == read_checkpoint(run.weights).meta["epoch"] == 1
    assert run.notes[-1].startswith("The initial weights score higher than every epoch.")
    scores = f"AP {run.initial_validation['coco/bbox_mAP']:.3f}"
    (log_path,) = sorted(run.folder.glob("*/*.log"))[:1]
    for text in (str(run), log_path.read_text()):
        assert f"Initial weights: {scores}" in text
    assert capsys.readouterr().out.count(f"Initial weights: {scores}") == 2

    page = (run.folder / "report.html").read_text()
    details = dict(re.findall("<dt>(.*)</dt><dd>(.*)</dd>", page))
    assert details.pop("Validation before training").startswith(scores)
    assert details.pop("Test split").startswith(f"AP {run.test['coco/bbox_mAP']:.3f}")
    assert "detr" in details.pop("Model")
    assert details == {
        "Initial weights": str(weights),
        "Data": str(tmp_path / "a&amp;b"),
        "Image size": "resized to a long side of 64 pixels",
        "Seed": "7",
    }


@pytest.mark.slow
@pytest.mark.parametrize(("config_name", "worker_count"), [("dfine_n", 0), ("detr_r50", 1)])
def test_seeded_run_is_equal_with_and_without_it(
    config_name, worker_count, shapes, tmp_path, monkeypatch
):
    """D-FINE has BatchNorm in training mode and an EMA, and DETR has dropout."""
    options = {
        "load_from": str(save_untrained_checkpoint(config_name, tmp_path)),
        "val_dataloader.num_workers": worker_count,
        "train_dataloader.batch_size": 4,
        "validation_loss": True,
    }

    def train(name):
        build_job(make_run_config(config_name, shapes, tmp_path / name, 2, **options)).train()
        return torch.load(tmp_path / name / "epoch_1.pth", weights_only=True)["message_hub"]

    assert "initial_metrics" in train("with")["runtime_info"]
    monkeypatch.setattr("detr_plugins.training.runner.has_weights_for_classes", lambda *_: False)
    assert "initial_metrics" not in train("without")["runtime_info"]
    actual, expected = (
        load_state_dict(tmp_path / name / "epoch_2.pth") for name in ("with", "without")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    for key in ("val_loss", "coco/bbox_mAP"):
        actual, expected = (
            read_logged_values(tmp_path / name, key) for name in ("with", "without")
        )
        assert len(actual) == 2
        assert actual == expected


@pytest.mark.slow
def test_it_neither_repeats_on_resume_nor_counts_for_early_stopping(shapes, tmp_path, monkeypatch):
    scores = [0.9, 0.1, 0.2, 0.3]
    monkeypatch.setattr(DetectionMetric, "compute_metrics", lambda *_: {"bbox_mAP": scores.pop(0)})
    config = write_user_config(tmp_path, shapes)
    weights = save_untrained_checkpoint("detr_r50", tmp_path)
    work_dir = tmp_path / "run"
    detr_plugins.train(config, weights=weights, work_dir=work_dir, epochs=2, patience=1, size=64)
    run = detr_plugins.train(work_dir=work_dir, resume=True, epochs=3)
    assert scores == []
    assert run.initial_validation["coco/bbox_mAP"] == 0.9
    assert (run.best_epoch, run.validation["coco/bbox_mAP"]) == (3, 0.3)


def test_weights_must_have_every_class_and_every_layer(tmp_path):
    checkpoint = read_checkpoint(save_untrained_checkpoint("detr_r50", tmp_path))
    detector = build_model(make_run_config("detr_r50", "", tmp_path))

    def is_known(classes):
        report = load_weights(detector, checkpoint, classes)
        return has_weights_for_classes(detector, checkpoint, report, classes)

    assert is_known([name.upper() for name in reversed(CLASSES)])
    assert not is_known([*CLASSES[:2], "helmet"])
    del checkpoint.converted_state["bbox_head.classifiers.0.bias"]
    assert not is_known(CLASSES)
