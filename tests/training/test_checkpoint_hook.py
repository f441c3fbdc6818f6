"""A complete checkpoint exists whenever a run is interrupted."""

import pytest
import torch

from detr_plugins.checkpoints import serialization

from ..support.runs import build_job, load_state_dict, make_run_config, read_logged_values

CONFIG_NAME = "deformable_detr_r50"


@pytest.mark.slow
@pytest.mark.parametrize("failing_save_number", [3, 4, 5, 6])
def test_interrupted_save_keeps_a_complete_checkpoint(
    failing_save_number, shapes, tmp_path, monkeypatch
):
    saved_epochs = []
    original_save = torch.save

    def save_until_interrupted(content, file):
        saved_epochs.append(content["meta"]["epoch"])
        if len(saved_epochs) == failing_save_number:
            file.write(b"half")
            raise KeyboardInterrupt
        original_save(content, file)

    options = {
        "default_hooks.checkpoint.max_keep_ckpts": 1,
        "default_hooks.checkpoint.save_best": "val_loss",
        "validation_loss": True,
    }
    monkeypatch.setattr(serialization.torch, "save", save_until_interrupted)
    with pytest.raises(KeyboardInterrupt):
        build_job(make_run_config(CONFIG_NAME, shapes, tmp_path, 3, **options)).train()
    (tmp_path / "last_checkpoint").write_text("")  # mmengine does not write it atomically.
    assert all(load_state_dict(path) for path in tmp_path.glob("*.pth"))
    assert list(tmp_path.glob("best_*.pth"))
    initial_step_count = len(read_logged_values(tmp_path))
    build_job(make_run_config(CONFIG_NAME, shapes, tmp_path, 3, resume=True, **options)).train()
    assert len(read_logged_values(tmp_path)) - initial_step_count <= 4 * (
        3 - saved_epochs[failing_save_number - 2]
    )
    assert (tmp_path / "epoch_3.pth").exists()
