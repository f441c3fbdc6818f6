"""The tuned training step, against the model's own eager step."""

import platform
import sys
from copy import deepcopy

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch.testing import assert_close

from detr_plugins.acceleration.cuda_graphs import CudaGraphRunner
from detr_plugins.acceleration.tuned_step import TunedStep
from tools.toys import make_tiny_config

from ..support.models import (
    VARIANTS,
    build_model,
    compute_losses,
    disable_randomness,
    get_gradients,
    make_batch,
    perturb_weights,
)
from ..support.runs import run_process
from .plans import DEVICE_MODES, GRAPH_MODES, make_plan

pytestmark = pytest.mark.usefixtures("without_tf32")


class ModelPair:
    """Two equal models: one trains with its eager step, and one with the tuned step."""

    def __init__(self, name, device, dtype=torch.float32, grid=1, compiled=False, **settings):
        config = make_tiny_config(name)
        config.optim_wrapper.update(settings)
        model = disable_randomness(perturb_weights(build_model(config)))
        self.eager_model = model.to(device).train()
        self.tuned_model = deepcopy(self.eager_model)
        self.eager_wrapper = build_optim_wrapper(self.eager_model, config.optim_wrapper)
        self.tuned_wrapper = build_optim_wrapper(self.tuned_model, config.optim_wrapper)
        plan = make_plan(self.tuned_model, dtype, grid, compiled)
        self._tuned_step = TunedStep(self.tuned_model, plan, self.tuned_wrapper)

    def run_eager_step(self, batch):
        return self.eager_model.train_step(batch, self.eager_wrapper)

    def run_tuned_step(self, batch):
        return self._tuned_step.launch(batch).wait()


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", DEVICE_MODES)
@pytest.mark.parametrize("name", [*VARIANTS, "deformable_detr_dpt_tiny"])
def test_losses_and_gradients_equal_the_eager_step(name, device):
    pair = ModelPair(name, device, clip_grad=None)
    batch = make_batch(counts=(6, 0))
    eager_losses = compute_losses(pair.eager_model, batch)
    sum(eager_losses.values()).backward()
    losses = pair.run_tuned_step(batch)
    assert losses.pop("loss") == pytest.approx(sum(losses.values()), rel=1e-5)
    expected_losses = {key: loss.item() for key, loss in eager_losses.items()}
    assert losses == pytest.approx(expected_losses, rel=2e-4)

    eager_gradients = get_gradients(pair.eager_model)
    tuned_gradients = get_gradients(pair.tuned_model)
    parameters = pair.eager_model.named_parameters()
    assert set(eager_gradients) == {key for key, parameter in parameters if parameter.requires_grad}
    expected = flatten_tensors(eager_gradients.values())
    actual = flatten_tensors(tuned_gradients[key] for key in eager_gradients)
    # On a CPU, channels-last batch statistics are less precise, which flips a few ReLUs.
    tolerance = 2e-2 if name.startswith("dfine") else 5e-3
    assert (expected - actual).norm() < tolerance * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device_mode", "compiled", "accumulation"),
    [
        ("cpu", False, 1),
        ("simulated", False, 1),
        ("simulated", False, 3),
        pytest.param("cuda", False, 3, marks=pytest.mark.gpu),
        pytest.param("cuda", True, 1, marks=pytest.mark.gpu),
    ],
)
def test_training_follows_the_eager_step_over_varying_sizes_and_a_learning_rate_drop(
    device, compiled, accumulation
):
    pair = ModelPair(
        "deformable_detr_r50", device, grid=32, compiled=compiled, accumulative_counts=accumulation
    )
    pair.eager_model.data_preprocessor.pad_size_divisor = 32
    initial_weights = flatten_tensors(pair.eager_model.parameters())
    sizes = [
        [(96, 128), (70, 99)],
        [(128, 64), (90, 60)],
        [(60, 150), (50, 99)],
        [(33, 65), (70, 70)],
    ]
    for index in range(24):
        batch = make_batch(sizes[index % 4], (index % 5, 2), seed=index)
        loss = pair.run_tuned_step(batch)["loss"]
        assert loss == pytest.approx(pair.run_eager_step(batch)["loss"].item(), rel=3e-3)
        if index == 11:
            for group in (*pair.eager_wrapper.param_groups, *pair.tuned_wrapper.param_groups):
                group["lr"] *= 0.1
    expected_change = flatten_tensors(pair.eager_model.parameters()) - initial_weights
    actual_change = flatten_tensors(pair.tuned_model.parameters()) - initial_weights
    assert (actual_change - expected_change).norm() < 0.05 * expected_change.norm()


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", DEVICE_MODES)
@pytest.mark.parametrize(
    "name", ["deformable_detr_r50", "detr_r50", "anchor_detr_r50", "dn_detr_r50"]
)
def test_bf16_loss_and_gradients_are_close_to_fp32(name, device):
    pair = ModelPair(name, device, torch.bfloat16, clip_grad=None)
    expected_loss = sum(compute_losses(pair.eager_model, make_batch()).values())
    expected_loss.backward()
    loss = pair.run_tuned_step(make_batch())["loss"]
    assert loss == pytest.approx(expected_loss.item(), rel=0.03)
    for module_name in ("backbone", "transformer"):
        expected, actual = (
            flatten_tensors(get_gradients(model.get_submodule(module_name)).values())
            for model in (pair.eager_model, pair.tuned_model)
        )
        assert torch.cosine_similarity(expected, actual, 0) > 0.9


@pytest.mark.parametrize("device_mode", DEVICE_MODES)
def test_non_finite_step_changes_neither_weights_nor_optimizer_state(device):
    def get_state():
        return pair.tuned_model.state_dict(), pair.tuned_wrapper.optimizer.state_dict()["state"]

    pair = ModelPair("deformable_detr_r50_two_stage", device)
    finite_batch = make_batch()
    finite_batch["inputs"] = [image.float() for image in finite_batch["inputs"]]
    nan_batch = deepcopy(finite_batch)
    nan_batch["inputs"][0][:, 5, 5] = torch.nan
    pair.run_tuned_step(finite_batch)
    saved_state = deepcopy(get_state())
    pair.run_tuned_step(nan_batch)
    assert_close(get_state(), saved_state, rtol=0, atol=0)
    assert torch.tensor(pair.run_tuned_step(finite_batch)["loss"]).isfinite()
    assert pair.tuned_wrapper.consecutive_skip_count == 1
    saved_embedding = saved_state[0]["transformer.level_embedding"]
    assert not pair.tuned_model.transformer.level_embedding.equal(saved_embedding)


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", GRAPH_MODES)
def test_replays_draw_new_dropout_masks_and_the_capture_has_no_side_effects(device):
    config = make_tiny_config("deformable_detr_r50", dropout=0.3)
    config.model.backbone.update(norm_eval=False, frozen_stages=-1)
    config.optim_wrapper.optimizer.lr = 0.0
    model = perturb_weights(build_model(config)).to(device)
    wrapper = build_optim_wrapper(model, config.optim_wrapper)
    step = TunedStep(model, make_plan(model, torch.bfloat16), wrapper)
    assert len({step.launch(make_batch()).wait()["loss"] for _ in range(3)}) == 3
    assert model.backbone.norm1.num_batches_tracked == 3


@pytest.mark.parametrize("device_mode", GRAPH_MODES)
def test_model_that_synchronizes_with_the_host_trains_without_graphs(device, log_messages):
    def normalize_on_host(module, inputs, feature_maps):
        return [feature_map / feature_map.max().item() for feature_map in feature_maps]

    config = make_tiny_config("detr_r50")
    model = build_model(config).to(device)
    model.neck.register_forward_hook(normalize_on_host)
    wrapper = build_optim_wrapper(model, config.optim_wrapper)
    step = TunedStep(model, make_plan(model, torch.bfloat16), wrapper)
    losses = [step(make_batch())["loss"] for _ in range(5)]
    assert losses[-1] < losses[0]
    assert sum("without CUDA graphs" in line for line in log_messages) == 1


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", GRAPH_MODES)
def test_new_batch_size_or_slot_count_runs_nothing_outside_the_graph_pool(device, monkeypatch):
    pair = ModelPair("deformable_detr_r50", device)
    pair.run_tuned_step(make_batch())
    monkeypatch.setattr(CudaGraphRunner, "_warm_up", lambda *_: pytest.fail("It warmed up again."))
    for batch in (make_batch([(96, 128)], [2]), make_batch(counts=(130, 1))):
        loss = pair.run_tuned_step(batch)["loss"]
        expected = sum(compute_losses(pair.eager_model, batch).values()).item()
        assert loss == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("device_mode", GRAPH_MODES)
def test_fp16_scales_its_loss_on_the_device_and_follows_the_eager_step(device):
    pair = ModelPair("deformable_detr_r50", device, torch.float16)
    wrapper = pair.tuned_wrapper
    wrapper.dtype = torch.float16
    wrapper.loss_scale.fill_(64)
    initial_weights = flatten_tensors(pair.eager_model.parameters())
    batch = make_batch([(48, 64)] * 2)
    for _ in range(3):
        loss = pair.run_tuned_step(batch)["loss"]
        assert loss == pytest.approx(pair.run_eager_step(batch)["loss"].item(), rel=0.01)
    weights = flatten_tensors(pair.tuned_model.parameters())
    expected_change = flatten_tensors(pair.eager_model.parameters()) - initial_weights
    assert torch.cosine_similarity(weights - initial_weights, expected_change, 0) > 0.9
    logged_norm = wrapper.message_hub.get_scalar("train/grad_norm").current()
    assert wrapper.last_gradient_norm.wait().item() == pytest.approx(logged_norm, rel=0.3)
    assert wrapper.loss_scale.item() == pytest.approx(64 * 2 ** (3 / 2000))

    wrapper.loss_scale.fill_(2.0**40)  # The next replay overflows.
    pair.run_tuned_step(batch)
    assert flatten_tensors(pair.tuned_model.parameters()).equal(weights)
    assert wrapper.loss_scale == 65536


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="glibc's allocator is under test")
def test_resident_memory_plateaus_over_varying_sizes():
    command = [sys.executable, "-m", "tests.acceleration.train_on_varying_sizes"]
    output = run_process(*command, OMP_NUM_THREADS="1").stdout
    resident_mib = [int(line) for line in output.splitlines() if line.isdigit()]
    assert resident_mib[-1] - resident_mib[1] < 20, resident_mib
