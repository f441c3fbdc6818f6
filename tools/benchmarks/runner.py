"""Run the selected stages, and print the speed ratios after each."""

import json
from argparse import Namespace
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from detr_plugins.acceleration.self_check.check_runner import describe_device

from .context import DEVICE, ON_GPU, BenchmarkContext, Measurement
from .processes import run_concurrently
from .suites import list_cpu_stages, list_gpu_stages, list_mock_gpu_stages
from .worker import read_measurements


def print_ratios(measurements: Sequence[Measurement], rows: Iterable[str]) -> None:
    for row in dict.fromkeys(rows):
        by_contender = {
            measurement.contender: measurement
            for measurement in measurements
            if measurement.row == row
        }
        baseline = by_contender.pop("ours", None)
        if baseline and baseline.value and by_contender:
            cells = [
                f"{contender_name} {peer.value:.4g} ({peer.value / baseline.value:.2f}×)"
                for contender_name, peer in by_contender.items()
            ]
            print(
                f"== {row}: ours {baseline.value:.4g} {baseline.unit}, {', '.join(cells)}",
                flush=True,
            )


def run_benchmark(options: Namespace, scratch: Path, deadline: float | None) -> dict[str, str]:
    """Return the reason for each unfinished call, by the call's name."""
    context = BenchmarkContext(
        scratch, options.toy, options.profile, options.data, options.short_data, options.trained
    )
    for name, value in describe_device(DEVICE).items():
        print(f"{name}: {value}", flush=True)
    if options.suites == ["host"]:
        stages, suites = list_mock_gpu_stages(), options.suites
    elif ON_GPU or options.toy:
        stages, suites = list_gpu_stages(brief=not options.suites), options.suites
    else:
        stages, suites = list_cpu_stages(), options.suites or ["steps"]

    failures: dict[str, str] = {}
    reported_count = 0

    def report_new_measurements() -> None:
        nonlocal reported_count
        measurements = read_measurements(context)
        print_ratios(
            measurements, [measurement.row for measurement in measurements[reported_count:]]
        )
        reported_count = len(measurements)
        if options.out:
            options.out.write_text(
                json.dumps([measurement._asdict() for measurement in measurements], indent=1)
            )

    with ThreadPoolExecutor() as executor:
        background_stages = []
        for suite, calls in stages:
            selected_calls = [
                call for call in calls if any(word in str(call) for word in options.only)
            ]
            if not selected_calls or (suites and suite not in suites):
                continue
            commands = {str(call): call.make_command(context) for call in selected_calls}
            if selected_calls[0].background:
                background_stages.append(executor.submit(run_concurrently, commands, deadline))
            else:
                failures |= run_concurrently(commands, deadline)
                report_new_measurements()
        for stage in background_stages:
            failures |= stage.result()
    report_new_measurements()
    return failures
