"""The captured step's optimizer, moving average and running statistics, beside the eager step's."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from mmengine.optim import build_optim_wrapper

from detr_plugins.acceleration.execution_plan import make_training_plan
from detr_plugins.acceleration.tuned_step import TunedStep
from detr_plugins.training.ema import WarmAverage
from tools.toys import make_tiny_config

from ..support.models import VARIANTS, build_model, disable_randomness, make_batch, perturb_weights
from .plans import GRAPH_MODES

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("device_mode", GRAPH_MODES)]
TARGET_COUNTS = [(3, 2), (0, 4), (14, 1), (2, 2)]  # 14 targets outnumber the 12 queries.


def flatten_state(model):
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values() if tensor.ndim])


def compare_with_eager_steps(
    name, device, assignment_backend="triton", before_step=None, **settings
):
    """Train both models, and return the number of stages in each of the tuned step's captures."""
    config = make_tiny_config(name)
    config.optim_wrapper.update(settings)
    # Rounding noise must not move weights.
    config.optim_wrapper.optimizer.update(lr=1e-5, eps=1e-4)
    eager_model = disable_randomness(perturb_weights(build_model(config))).to(device).train()
    models = [eager_model, deepcopy(eager_model)]
    initial_state = flatten_state(eager_model)
    wrappers = [build_optim_wrapper(model, config.optim_wrapper) for model in models]
    averages = [WarmAverage(model) for model in models]
    plan = make_training_plan(models[1], "fp32", compiled=False, grid=1)
    plan = replace(plan, assignment_backend=assignment_backend)
    step = TunedStep(models[1], plan, wrappers[1], averages[1].moving_average)

    expected_losses = []
    logged_losses = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for index, counts in enumerate(TARGET_COUNTS):
            for wrapper in wrappers if before_step else ():
                before_step(index, wrapper)
            batch = make_batch([(64, 96), (60, 80)], counts, seed=index)
            expected_losses.append(eager_model.train_step(batch, wrappers[0])["loss"].item())
            averages[0].update_parameters(eager_model)
            logged_losses.append(step(batch)["loss"])
    assert logged_losses == pytest.approx([expected_losses[0], *expected_losses[:-1]], rel=2e-3)
    for expected, actual in (models, [average.module for average in averages]):
        change = flatten_state(expected) - initial_state
        assert (flatten_state(actual) - flatten_state(expected)).norm() < 0.03 * change.norm()
    return [len(capture.stages) for capture in step.runner._captures.values()]


@pytest.mark.parametrize("name", [*VARIANTS, "deim_dfine_s"])
def test_one_graph_gives_the_eager_losses_weights_and_average(name, device):
    assert compare_with_eager_steps(name, device) == [1]


def test_one_graph_serves_accumulation(device):
    assert compare_with_eager_steps("rf_detr_nano", device, accumulative_counts=2) == [1]


def test_scipy_assignment_cuts_the_graph_once(device):
    assert compare_with_eager_steps("dfine_s", device, assignment_backend="scipy") == [3]


@pytest.mark.parametrize("change", ["momentum", "state"])
def test_optimizer_leaves_the_graph_when_captured_values_change(change, device):
    def change_optimizer(index, wrapper):
        if index == 2 and change == "state":
            wrapper.load_state_dict(deepcopy(wrapper.state_dict()))
        for group in wrapper.param_groups if index == 2 and change == "momentum" else ():
            group["betas"] = (0.1, 0.999)

    assert compare_with_eager_steps("detr_r50", device, before_step=change_optimizer) == [1, 3]
