"""One call of the benchmark, in a process of its own."""

import json
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope

from .context import BenchmarkContext, Measurement
from .machine_lock import register_background_process


class Call(NamedTuple):
    function: Callable[..., Iterator[Measurement]]  # It takes a `BenchmarkContext` first.
    arguments: tuple = ()
    background: bool = False  # The next stages do not wait for it.

    def __str__(self) -> str:
        return " ".join([self.function.__name__.replace("_", " "), *map(str, self.arguments)])

    def run(self, context: BenchmarkContext) -> None:
        """Print each measurement at once, and append it to the results file."""
        init_default_scope("mmdet")
        MMLogger.get_current_instance().setLevel("WARNING")
        for measurement in self.function(context, *self.arguments):
            print(
                f"{measurement.row}: {measurement.contender} {measurement.value:.4g} {measurement.unit}",
                flush=True,
            )
            with (context.scratch_directory / "measurements.jsonl").open("a") as file:
                file.write(json.dumps(measurement) + "\n")

    def make_command(self, context: BenchmarkContext) -> list[str]:
        start = f"from {__name__} import main; main()"
        return [sys.executable, "-W", "ignore", "-c", start, pickle.dumps((self, context)).hex()]


def main() -> None:
    call, context = pickle.loads(bytes.fromhex(sys.argv[1]))
    if call.background:
        register_background_process(context.scratch_directory)
    call.run(context)


def read_measurements(context: BenchmarkContext) -> list[Measurement]:
    file = context.scratch_directory / "measurements.jsonl"
    lines = file.read_text().splitlines() if file.exists() else []
    return [Measurement(*json.loads(line)) for line in lines]
