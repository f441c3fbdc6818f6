"""The built-in configs with a DPT backbone."""

from detr_plugins.configuration.accessors import get_preprocessing
from detr_plugins.configuration.configs import load_config
from detr_plugins.configuration.datasets import get_pipelines


def test_dpt_configs_train_with_the_test_resize_type_and_no_crop():
    for name in ("detr_dpt_small", "retinanet_dpt_tiny", "mask_rcnn_dpt_tiny_3x"):
        config = load_config(name)
        pipeline = get_pipelines(config, "train")[0]
        (resize,) = [
            transform for transform in pipeline if transform in config.fine_tuning.replaces
        ]
        assert resize["resize_type"] == get_preprocessing(config)[0]["type"]
        assert {short_edge for _, short_edge in resize["scales"]} <= set(range(640, 801, 32))
