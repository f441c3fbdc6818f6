"""Storing a config in a checkpoint's metadata."""

import pytest

from detr_plugins.checkpoints import serialization
from detr_plugins.checkpoints.reading import Checkpoint
from detr_plugins.configuration.accessors import get_preprocessing
from detr_plugins.configuration.configs import list_built_in_configs, load_config
from detr_plugins.families.family_spec import StoredSettings


@pytest.mark.slow
def test_every_built_in_config_can_be_stored_and_rebuilt():
    for name in list_built_in_configs():
        config = load_config(name)
        meta = {"detr_plugins": serialization.serialize_metadata(config)}
        settings = StoredSettings(preprocessing=get_preprocessing(config))
        checkpoint = Checkpoint(name, None, {}, {"meta": meta}, settings)
        assert serialization.build_stored_config(checkpoint).model.type == config.model.type
        assert {"enable", "base_batch_size"} <= set(config.auto_scale_lr), name
