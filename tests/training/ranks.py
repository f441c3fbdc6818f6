"""Run under torchrun by test_runner_distributed.py. It exits with an error if a check fails."""

import sys
from pathlib import Path

import pytest
import torch
from mmengine.dist import all_gather_object, get_rank
from mmengine.hooks import EMAHook, Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import init_default_scope
from torch.testing import assert_close

from detr_plugins.acceleration import tuning_hook
from detr_plugins.acceleration.rewrites.compute_model import BACKBONE
from detr_plugins.acceleration.self_check.fallback import select_verified_plan
from detr_plugins.acceleration.tuned_step import TunedStep
from tests.support.mmdet_models import make_mmdet_runner_config
from tests.support.models import VARIANTS, disable_randomness, make_batch
from tests.support.runs import build_job, build_runner, make_run_config, reduce_startup_overhead
from tests.support.simulated_graphs import simulate_cuda_graphs


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def assert_equal_on_both_ranks(value):
    assert_close(*all_gather_object(value), rtol=0, atol=0)


class ScriptedBatchesHook(Hook):
    """Only rank 1 gets a batch without boxes, then one with a NaN, then another image size."""

    priority = "LOWEST"

    def __init__(self):
        self.weights = []
        self.losses = []

    def before_run(self, runner):
        disable_randomness(runner.model.module)

    def before_train_iter(self, runner, batch_idx, data_batch):
        rank = get_rank()
        step = runner.iter
        sizes = [(80, 64), (64, 64)] if rank == 1 and step >= 2 else [(64, 96), (64, 70)]
        box_counts = (0, 0) if rank == 1 and step == 0 else (3, 1 + rank)
        data_batch.update(make_batch(sizes, box_counts, seed=2 * step + rank))
        data_batch["inputs"] = [image.float() for image in data_batch["inputs"]]
        if rank == 1 and step == 1:
            data_batch["inputs"][0][:] = torch.nan

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        self.weights.append(flatten_parameters(runner.model))
        loss = outputs["loss"]
        self.losses.append(loss.item() if torch.is_tensor(loss) else loss)


def run_training(name, data_root, work_dir, **options):
    """Return the logged losses, and the changes of the weights and of their moving average."""
    config = make_run_config(
        name, data_root, work_dir, 2, launcher="pytorch", precision="fp32", **options
    )
    config.train_dataloader.batch_size = 2
    config.train_cfg.val_interval = 2
    config.default_hooks.checkpoint = None
    config.default_hooks.averaging = {"type": "EMAHook", "ema_type": "WarmAverage"}
    config.default_hooks.tuning.grid = 1
    config.optim_wrapper.optimizer.eps = 1e-4  # Rounding noise must not move weights.
    runner = build_runner(config)
    script = ScriptedBatchesHook()
    runner.register_hook(script)
    runner.train()
    assert is_model_wrapper(runner.model)
    first, skipped, third, last = script.weights
    assert first.equal(skipped), name
    assert not skipped.equal(third), name
    assert last.isfinite().all(), name
    assert_equal_on_both_ranks(last.cpu())
    # The running statistics are synchronized, and the NaN has not reached them.
    buffers = [buffer.flatten().float().cpu() for buffer in runner.model.buffers()]
    assert_equal_on_both_ranks(torch.cat(buffers))
    (ema_hook,) = [hook for hook in runner.hooks if isinstance(hook, EMAHook)]
    average = flatten_parameters(ema_hook.ema_model.module)
    return torch.tensor(script.losses), torch.stack([last - first, average - first])


def assert_logged_one_step_late(actual, expected, message):
    assert_close(actual, expected[[0, 0, 1, 2]], rtol=3e-3, atol=0, equal_nan=True, msg=message)


def check_graphs_equal_eager_steps(name, data_root, work_dir):
    """Return the eager losses."""
    eager_losses, expected_changes = run_training(name, data_root, work_dir, tuned=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        simulate_cuda_graphs(monkeypatch)
        monkeypatch.setattr(tuning_hook, "select_verified_plan", lambda plan, *_, **__: plan)
        losses, changes = run_training(name, data_root, work_dir)
    assert_logged_one_step_late(losses, eager_losses, name)
    errors = (changes - expected_changes).norm(dim=1) / expected_changes.norm(dim=1)
    assert errors.max() < 0.05, (name, errors)
    return eager_losses


def check_activation_checkpointing(name, data_root, work_dir, eager_losses):
    for find_unused in (False, True):
        options = {"activation_checkpointing": True, "find_unused_parameters": find_unused}
        losses, _ = run_training(name, data_root, work_dir, **options)
        assert_close(losses, eager_losses, equal_nan=True)


def check_overlapped_all_reduce(name, data_root, work_dir, eager_losses):
    def average_after_backward(step, bucket_index):
        for bucket in step.compute_model.gradient_buckets if bucket_index == BACKBONE else ():
            torch.distributed.all_reduce(bucket.div_(2))

    losses, changes = run_training(name, data_root, work_dir)  # Without graphs.
    assert_close(losses, eager_losses, rtol=3e-3, atol=0, equal_nan=True)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(TunedStep, "_average_bucket", average_after_backward)
        _, expected_changes = run_training(name, data_root, work_dir)
    assert changes.equal(expected_changes)


def check_fault_on_one_rank(name, data_root, work_dir, eager_losses):
    """Only rank 1 has a faulty attention kernel, and both ranks must fall back."""
    plans = []

    def select_and_record_plan(*arguments, **options):
        plans.append(select_verified_plan(*arguments, **options))
        return plans[-1]

    with pytest.MonkeyPatch.context() as monkeypatch:
        simulate_cuda_graphs(monkeypatch, "corrupt_attention_gradient" if get_rank() else None)
        monkeypatch.setenv("TORCH_HOME", str(work_dir / f"home_{get_rank()}"))
        monkeypatch.setattr(tuning_hook, "select_verified_plan", select_and_record_plan)
        losses, _ = run_training(name, data_root, work_dir)
    assert [(plan.step_graphs, plan.attention_backend) for plan in plans] == [(True, "reference")]
    assert_logged_one_step_late(losses, eager_losses, "after a failed check")


def check_accelerated_mmdet_model(data_root, work_dir):
    config_path = "configs/mix/accelerate_deformable_detr.py"
    config = make_mmdet_runner_config(config_path, data_root, work_dir / "mmdet")
    config.update(launcher="pytorch", runner_type="DetectionJob")
    assert_equal_on_both_ranks(flatten_parameters(build_job(config).train()))


def main(data_root, work_dir):
    init_default_scope("mmdet")
    reduce_startup_overhead()
    eager_losses = {
        name: check_graphs_equal_eager_steps(name, data_root, work_dir) for name in VARIANTS
    }
    for check, name in (
        (check_activation_checkpointing, "deformable_detr_r50"),
        (check_overlapped_all_reduce, "dino_r50"),
        (check_fault_on_one_rank, "deformable_detr_r50"),
    ):
        check(name, data_root, work_dir, eager_losses[name])
    check_accelerated_mmdet_model(data_root, work_dir)
    print(f"rank {get_rank()} passed")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
