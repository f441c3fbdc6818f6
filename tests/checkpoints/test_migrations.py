"""`neck.by_rows` follows the weights on every code path, and new runs number positions by rows."""

import json

import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine.runner import load_checkpoint

from detr_plugins import Predictor, load_detector, load_weights, train
from detr_plugins.checkpoints.conversion import convert_model
from detr_plugins.checkpoints.reading import read_checkpoint
from detr_plugins.configuration.configs import list_built_in_configs, load_config
from detr_plugins.jobs.request import Request
from detr_plugins.necks.hybrid_encoder import FeatureMapAttention
from detr_plugins.training.detection_job import build_test_runner
from tools.shapes import write_shapes_dataset

from ..support.models import build_model
from ..support.runs import ROOT, build_job, make_run_config, save_untrained_checkpoint

RELEASED_DIRECTORY = ROOT / "tests/released"
CONFIG_NAME = "rtdetr_v2_r18"


def get_by_rows(detector):
    (attention,) = [
        module for module in detector.modules() if isinstance(module, FeatureMapAttention)
    ]
    return attention.by_rows


def get_released_path(version="0.3.0", name=CONFIG_NAME):
    return str(RELEASED_DIRECTORY / version / "families" / f"{name}.pth")


def make_config(weights, data, work_dir, name=CONFIG_NAME, **options):
    """Return the current built-in config, with the sizes of the small model in `weights`."""
    config = make_run_config(name, data, work_dir, precision="fp32", **options)
    stored_model = read_checkpoint(weights).metadata.model
    by_rows = config.model.neck.by_rows
    config.model = stored_model
    config.model.neck.by_rows = by_rows
    return config


@pytest.fixture(scope="module")
def wide_dataset(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("wide"), 4, 2, [(64, 96)])


def test_built_in_configs_number_positions_by_rows():
    names = [name for name in list_built_in_configs() if "dfine" in name or "rtdetr" in name]
    assert len(names) == 14
    assert all(load_config(name).model.neck.by_rows for name in names)


@pytest.mark.parametrize(("version", "name"), [("0.2.0", "dfine_s"), ("0.3.0", CONFIG_NAME)])
def test_released_checkpoint_predicts_as_stored_with_a_current_config(
    version, name, wide_dataset, tmp_path
):
    weights = get_released_path(version, name)
    config = make_config(weights, wide_dataset, tmp_path, name)
    image = wide_dataset / "val/00001.png"
    records = json.loads((RELEASED_DIRECTORY / version / "expected.json").read_text())["families"][
        name
    ]
    expected_scores = pytest.approx([record["score"] for record in records], abs=1e-6)

    predictor = Predictor(weights, config, threshold=0, precision="fp32")
    assert not get_by_rows(predictor.detector)
    assert predictor(image).scores.tolist() == expected_scores
    detector = init_detector(config, weights, device="cpu", palette="random")
    assert not get_by_rows(detector)
    assert (
        inference_detector(detector, str(image)).pred_instances.scores.tolist() == expected_scores
    )


def test_built_detector_takes_the_numbering_of_loaded_weights(wide_dataset, tmp_path):
    weights = get_released_path()
    config = make_config(weights, wide_dataset, tmp_path)
    detector = load_detector(config)
    assert get_by_rows(detector)
    load_weights(detector, weights)
    assert not get_by_rows(detector)
    assert detector.cfg.model.neck.by_rows is False

    detector = build_model(config)
    load_checkpoint(detector, weights)
    assert not get_by_rows(detector)


def test_conversion_and_testing_keep_the_stored_numbering(wide_dataset, tmp_path):
    weights = get_released_path()
    config = make_config(weights, wide_dataset, tmp_path / "test", load_from=weights)
    convert_model(weights, config, tmp_path / "converted.pth")
    assert not get_by_rows(load_detector(weights=tmp_path / "converted.pth"))
    runner = build_test_runner(Request.from_config(config))
    runner.test()
    assert not get_by_rows(runner.model)


def test_option_overrides_the_stored_numbering(wide_dataset, tmp_path):
    weights = get_released_path()
    config = make_config(weights, wide_dataset, tmp_path, **{"model.neck.by_rows": True})
    assert get_by_rows(load_detector(config, weights))
    assert get_by_rows(init_detector(config, weights, device="cpu", palette="random"))


def test_config_without_the_key_takes_the_numbering_of_new_weights(tmp_path):
    weights = str(save_untrained_checkpoint(CONFIG_NAME, tmp_path))
    config = make_run_config(CONFIG_NAME, "", tmp_path)
    del config.model.neck["by_rows"]
    assert get_by_rows(load_detector(config, weights))
    assert get_by_rows(init_detector(config, weights, device="cpu", palette="random"))


@pytest.mark.slow
def test_fine_tuning_and_resuming_keep_the_stored_numbering(wide_dataset, tmp_path):
    weights = get_released_path()
    run = train(
        None, wide_dataset, weights, work_dir=tmp_path / "without_config", epochs=1, size=64
    )
    assert not get_by_rows(load_detector(weights=run.weights))

    work_dir = tmp_path / "with_config"
    build_job(make_config(weights, wide_dataset, work_dir, load_from=weights)).train()
    content = torch.load(work_dir / "epoch_1.pth")
    assert content["meta"]["detr_plugins"]["model"]["neck"].pop("by_rows") is False
    torch.save(content, work_dir / "epoch_1.pth")  # As release 0.3.0 stored it.

    build_job(make_config(weights, wide_dataset, work_dir, epochs=2, resume=True)).train()
    assert not get_by_rows(load_detector(weights=work_dir / "epoch_2.pth"))
