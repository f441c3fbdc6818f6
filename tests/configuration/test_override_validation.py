"""An override that its constructor does not accept is named, and other errors stay as they are."""

import pytest

from detr_plugins.errors import InputError
from detr_plugins.jobs.request import Request
from detr_plugins.necks import hybrid_encoder
from detr_plugins.training.detection_job import build_training_runner

from ..support.runs import make_run_config

# Valid, though the constructors of their sections do not name them.
VALID_OPTIONS = {"model.loss.class_weight": 3, "default_hooks.logger.priority": "LOW"}


def train_with_overrides(name, data, work_dir, options):
    request = Request.from_config(make_run_config(name, data, work_dir, **VALID_OPTIONS))
    build_training_runner(request.with_overrides(options), start_time=0).train()


@pytest.mark.parametrize(
    "key",
    [
        "model.transformer.positions.temprature",  # Its type is a default.
        "model.loss.no_objet_weight",  # It is passed on to a loss term.
        "train_dataloader.dataset.indice",  # It is passed on to a base class.
        "train_dataloader.batchsize",
        "randomness.sead",
        "optim_wrapper.optimizer.weightdecay",
        "param_scheduler.0.milestone",
    ],
)
def test_unknown_argument_is_named(key, shapes, tmp_path):
    with pytest.raises(InputError, match=f"^{key} is not a setting"):
        train_with_overrides("detr_r50", shapes, tmp_path, {key: 1})


def test_unrelated_type_error_is_not_blamed_on_an_override(shapes, tmp_path, monkeypatch):
    def raise_type_error(self):
        raise TypeError("got an unexpected keyword argument 'class_weight'")

    monkeypatch.setattr(
        hybrid_encoder.HybridEncoder, "init_weights", raise_type_error, raising=False
    )
    with pytest.raises(TypeError, match="unexpected keyword"):
        train_with_overrides("rtdetr_v2_r18", shapes, tmp_path, {})
