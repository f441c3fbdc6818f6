import yaml

from detr_plugins.configuration.configs import list_built_in_configs

from .support.runs import ROOT


def test_model_index_lists_every_built_in_config():
    index = yaml.safe_load((ROOT / "model-index.yml").read_text())
    expected_configs = sorted(f"configs/{name}.py" for name in list_built_in_configs())
    assert sorted(model["Config"] for model in index["Models"]) == expected_configs
    collection_names = {collection["Name"] for collection in index["Collections"]}
    assert {model["In Collection"] for model in index["Models"]} == collection_names
