"""The `new-config` command."""

from mmengine import Config

from detr_plugins.configuration.configs import load_config


def test_new_config_inherits_a_built_in_config_and_replaces_no_file(tmp_path, run_command):
    run_command("new-config", "dino_r50", tmp_path / "my.py")
    assert Config.fromfile(tmp_path / "my.py").model == load_config("dino_r50").model
    assert "exists already" in run_command("new-config", "detr_r50", tmp_path / "my.py", status=2)
