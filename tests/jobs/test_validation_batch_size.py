import pytest
from mmengine import Config

from detr_plugins.jobs.validation_batch_size import choose_validation_batch_size


@pytest.mark.parametrize(
    ("changes", "is_on_gpu", "expected"),
    [
        ({}, True, 4),
        ({}, False, 1),
        ({"train_dataloader": {"batch_size": 64}}, True, 8),
        ({"train_dataloader": None}, True, 1),
        ({"model": {"type": "RetinaNet"}}, True, 1),
        ({"val_cfg": {"type": "TiledValLoop", "tile": 640}}, True, 1),
    ],
)
def test_only_untiled_set_prediction_on_a_gpu_is_batched(changes, is_on_gpu, expected):
    values = {"model": {"type": "SetPredictionDetector"}, "train_dataloader": {"batch_size": 8}}
    assert choose_validation_batch_size(Config(values | changes), is_on_gpu) == expected
