import itertools
import math
import re
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from detr_plugins.acceleration.attention_backends import describe_mmcv_attention
from tools.benchmarks import commands as jobs
from tools.benchmarks import contenders, gpu_checks, suites, timing
from tools.benchmarks.context import BenchmarkContext, Measurement
from tools.benchmarks.processes import run_concurrently
from tools.benchmarks.runner import print_ratios
from tools.benchmarks.worker import read_measurements

from ..support.forks import run_python
from ..support.runs import ROOT, run_process
from ..support.simulated_graphs import simulate_cuda_graphs


def make_python_command(code):
    return [sys.executable, "-c", code]


def test_failed_command_does_not_stop_the_others(capfd):
    commands = {
        "bad": make_python_command("exit(3)"),
        "good": make_python_command("import time; time.sleep(0.3); print(2)"),
    }
    assert run_concurrently(commands, None) == {"bad": "failed"}
    assert capfd.readouterr().out == "2\n"


def test_timeout_keeps_the_output_and_kills_child_processes(capfd):
    deadline = time.monotonic() + 1
    assert run_concurrently({"slow": ["sh", "-c", "sleep 600 & echo $!; wait"]}, deadline) == {
        "slow": "timed out"
    }
    assert run_concurrently({"next": make_python_command("")}, deadline) == {"next": "not started"}
    child = int(capfd.readouterr().out)
    live_pids = [p.pid for p in psutil.process_iter(["status"]) if p.info["status"] != "zombie"]
    assert child not in live_pids


def test_stock_model_on_our_kernel_is_flagged(monkeypatch):
    assert contenders.get_contender_label("stock") == "stock"
    monkeypatch.setattr(contenders, "DEVICE", torch.device("cuda"))
    monkeypatch.setattr(
        "detr_plugins.acceleration.attention_backends.find_unsupported_reason", lambda *_: "lite"
    )
    monkeypatch.setattr(
        "detr_plugins.acceleration.attention_backends.choose_backend", lambda *_: "triton"
    )
    assert contenders.get_contender_label("stock") == "stock ON OUR KERNEL"
    assert contenders.get_contender_label("stock", deformable=False) == "stock"
    assert (
        describe_mmcv_attention("cuda") == "detr-plugins triton (stand-in)"
    )  # as the leaderboard says


def select_distinct_calls(lines):
    """Calls that differ only by their case, or by which of our models they take, run the same code."""
    calls_by_key = {}
    for call in (call for _, calls in lines for call in calls):
        contender_name, name, *_ = (*call.arguments, None, None)
        peers = contender_name in ("stock", "hooked", "transformers")
        key = (
            call.function,
            contender_name if peers or contender_name == "ours" else None,
            name if peers else None,
        )
        calls_by_key.setdefault(key, call)
    return list(calls_by_key.values())


@pytest.mark.slow
@pytest.mark.parametrize("call", select_distinct_calls(suites.list_gpu_stages(brief=True)), ids=str)
def test_gpu_stage_runs_with_tiny_models(call, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(jobs, "subprocess", SimpleNamespace(run=run_python))
    if call.function in (gpu_checks.run_self_check_in_ddp, gpu_checks.check_full_graph_cache):
        simulate_cuda_graphs(monkeypatch)
    context = BenchmarkContext(tmp_path, is_smoke_test=True)
    call.run(context)
    assert read_measurements(context)
    assert all(0 <= measurement.value < math.inf for measurement in read_measurements(context))
    durations = [
        measurement
        for measurement in read_measurements(context)
        if measurement.unit in ("s", "ms", "CPU ms")
    ]
    assert all(measurement.value > 0 for measurement in durations), durations


def test_timer_reports_the_median_duration_of_one_call(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    durations = itertools.chain([2.0, 9.0], itertools.repeat(0.25))  # a cold call, then an outlier

    def advance_clock():
        clock.seconds += next(durations)

    monkeypatch.setattr(time, "perf_counter", lambda: clock.seconds)
    monkeypatch.setattr(timing, "ON_GPU", False)
    assert timing.measure_ms(advance_clock, seconds=10) == pytest.approx(250)


@pytest.mark.slow
def test_make_gpu_needs_no_install_and_prints_ratios(capsys):
    assert "pip" not in run_process("make", "--dry-run", "--always-make", "gpu").stdout
    output = run_process(
        sys.executable, "tools/benchmark.py", "--toy", "steps", "--only", "time prediction ours"
    ).stdout
    assert float(re.search(r"^Prediction: .*: ours ([\d.]+) ms$", output, re.M)[1]) > 0
    print_ratios(
        [Measurement("A step", "ours", 2, "ms"), Measurement("A step", "stock", 9, "ms")],
        ["A step"],
    )
    assert capsys.readouterr().out == "== A step: ours 2 ms, stock 9 (4.50×)\n"
