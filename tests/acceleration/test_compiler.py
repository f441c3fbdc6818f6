from copy import deepcopy
from functools import partial

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from torch._dynamo.utils import counters
from torch.testing import assert_close

from detr_plugins.acceleration.compiler import Compiler
from detr_plugins.acceleration.execution_plan import ExecutionPlan
from detr_plugins.acceleration.tuned_step import TunedStep
from detr_plugins.backbones.depatch_pvt import Block
from tools.toys import make_tiny_config

from ..support.dependencies import require_program
from ..support.models import build_tiny_model, compute_losses, disable_randomness, make_batch


@pytest.fixture(autouse=True)
def _reset_dynamo():
    torch._dynamo.reset()
    counters.clear()


def set_compile_backend(monkeypatch, backend):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deformable_detr_r50", "mask_dino_r50", "dfine_s"])
def test_second_image_size_does_not_recompile(name, monkeypatch, log_messages):
    set_compile_backend(monkeypatch, "aot_eager" if name.startswith("deformable") else "eager")
    model = disable_randomness(build_tiny_model(name)).train()
    wrapper = build_optim_wrapper(model, make_tiny_config(name).optim_wrapper)
    step = TunedStep(model, ExecutionPlan(compiled=True), wrapper)
    graph_counts = []
    # Over 128 pixels, so that no level has a width of 1, for which Dynamo would specialize.
    for sizes in ([(136, 192), (80, 101)], [(264, 160), (90, 60)]):
        expected = sum(compute_losses(model, make_batch(sizes)).values()).item()
        assert step(make_batch(sizes))["loss"] == pytest.approx(expected, rel=1e-4)
        graph_counts.append(counters["stats"]["unique_graphs"])
    assert graph_counts[0] == graph_counts[1] > 0
    assert not counters["graph_break"]


@pytest.mark.slow
def test_inductor_compiles_a_dpt_block_once_for_two_sizes():
    def compute_input_gradient(layer, tokens, size):
        return torch.autograd.grad(layer(tokens, size).square().sum(), tokens)

    require_program("g++")  # For Inductor on a CPU.
    block = Block(stage=1, drop_path=0.0)
    eager_block = deepcopy(block)
    compiler = Compiler(block, enabled=True)
    for size in ((12, 20), (28, 16)):
        tokens = torch.randn(2, size[0] * size[1], 128, requires_grad=True)
        run_compiled = partial(compute_input_gradient, block, tokens, size)
        actual = compiler.run_with_fallback(run_compiled, size)
        expected = compute_input_gradient(eager_block, tokens, size)
        assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert counters["stats"]["unique_graphs"] == 1


def test_capture_that_runs_uncompiled_is_logged(monkeypatch, log_messages):
    set_compile_backend(monkeypatch, "eager")
    block = Block(stage=3, drop_path=0.0)
    compiler = Compiler(block, enabled=True)
    compiler.run_with_fallback(lambda: block(torch.randn(2, 12, 512), (3, 4)), (2, 3, 4))
    assert not log_messages
    with torch.compiler.set_stance("eager_on_recompile"):  # As during a capture.
        compiler.run_with_fallback(lambda: block(torch.randn(1, 12, 512), (3, 4)), (1, 3, 4))
    assert log_messages == [
        "Images of shape (1, 3, 4) do not fit the compiled Block, and run uncompiled."
    ]


@pytest.mark.slow
def test_compilation_error_during_a_run_falls_back_to_eager(monkeypatch, log_messages):
    is_disk_full = False

    def compile_graph(graph, inputs):
        if is_disk_full:
            raise OSError("no space left for the cache")
        return graph.forward

    set_compile_backend(monkeypatch, compile_graph)
    model = build_tiny_model("detr_r50").train()
    wrapper = build_optim_wrapper(model, make_tiny_config("detr_r50").optim_wrapper)
    step = TunedStep(model, ExecutionPlan(compiled=True), wrapper)
    step(make_batch())
    is_disk_full = True
    batch = make_batch([(64, 64)], [1])  # A batch size of 1 triggers a recompilation.
    expected = sum(compute_losses(model, batch).values()).item()
    assert step(batch)["loss"] == pytest.approx(expected, rel=1e-4)
    assert sum("Compilation failed" in line for line in log_messages) == 1
