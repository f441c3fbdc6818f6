import pytest
import torch

from detr_plugins import Predictor
from detr_plugins.data.splits import DataFolder
from detr_plugins.leaderboard.entries import Entry
from detr_plugins.leaderboard.measurement import _benchmark_predictor, measure_entry
from tools.toys import make_tiny_mmdet_config

from ..support.models import build_model, perturb_weights
from ..support.runs import CLASSES


@pytest.mark.slow
def test_accelerated_mmdet_model_reports_its_attention_backend(shapes, tmp_path):
    config_path = str(tmp_path / "config.py")
    weights_path = str(tmp_path / "w.pth")
    config = make_tiny_mmdet_config("deformable")
    config.test_dataloader.dataset.pipeline[1].scale = (96, 96)
    config.dump(config_path)
    model = build_model(config)
    model.init_weights()
    torch.save(perturb_weights(model).state_dict(), weights_path)
    annotations = DataFolder(shapes).source("val").load()

    def measure_row(accelerate):
        entry = Entry("", weights_path, config_path, classes=list(CLASSES), accelerate=accelerate)
        return measure_entry(entry, annotations, "fp32")

    mmcv_row = measure_row(accelerate=False)
    accelerated_row = measure_row(accelerate=True)
    assert mmcv_row["attention"].startswith("mmcv")
    assert accelerated_row["attention"].startswith("detr-plugins")
    assert mmcv_row["GFLOPs"] == accelerated_row["GFLOPs"]
    assert mmcv_row["AP"] == pytest.approx(accelerated_row["AP"], abs=1e-4)


def test_cost_of_a_tiled_model_counts_every_tile(trained_model, monkeypatch):
    weights, data = trained_model
    monkeypatch.setattr("detr_plugins.leaderboard.measurement.measure_median_seconds", lambda *_: 1)
    whole_row, tiled_row = (
        _benchmark_predictor(Predictor(weights, tile=tile), str(data / "val/00001.png"))
        for tile in (0, 48)
    )
    assert tiled_row["note"].endswith("that of 4 tiles")
    assert tiled_row["GFLOPs"] == pytest.approx(4 * whole_row["GFLOPs"])
    assert tiled_row["latency_ms"] == 4 * whole_row["latency_ms"]
    assert tiled_row["images_per_second"] == whole_row["images_per_second"] / 4
