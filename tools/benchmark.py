"""Time this package beside stock MMDetection, in one run. docs/performance.md explains the rows."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

ROOT = str(Path(__file__).resolve().parents[1])
SUITES = (
    "first",
    "train",
    "families",
    "steps",
    "real-time",
    "rf-detr",
    "masks",
    "inference",
    "short",
    "host",
    "loader",
    "runtimes",
    "epochs",
)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        help=f"of {', '.join(SUITES)}; by default all on a GPU, and steps on a CPU",
    )
    add("--only", nargs="+", default=[""], help="calls whose name has one of these words")
    add("--data", type=Path, help="real images for train and inference; by default, generated ones")
    add("--short-data", type=Path, help="a small data set for short")
    add(
        "--trained", nargs=2, default=[], metavar=("WEIGHTS", "IMAGE"), help="for attention offsets"
    )
    add("--minutes", type=float, help="stop then, and name what is left")
    add(
        "--toy",
        action="store_true",
        help="smoke-test the GPU's stages, with tiny models and images",
    )
    add("--profile", action="store_true", help="list our steps' kernels")
    add("--out", type=Path, help="write the figures here, as JSON")
    options = parser.parse_args()
    if not set(options.suites) <= set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}")
    if "host" in options.suites and len(options.suites) > 1:
        parser.error("host runs on the mock GPU, so it goes alone")
    return options


def main() -> None:
    start = time.monotonic()
    options = parse_options()
    sys.path.insert(0, ROOT)  # The package need not be installed.
    os.environ["PYTHONPATH"] = os.pathsep.join(
        [ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    )
    if options.suites == ["host"] and "MOCK_GPU_CAPABILITY" not in os.environ:
        os.execv(sys.executable, [sys.executable, "-m", "tests.mock_gpu", *sys.argv])
    from tools.benchmarks.runner import run_benchmark

    deadline = None if options.minutes is None else start + 60 * options.minutes
    with tempfile.TemporaryDirectory() as scratch:
        failures = run_benchmark(options, Path(scratch), deadline)
    print(f"That took {(time.monotonic() - start) / 60:.1f} minutes.")
    if failures:
        sys.exit("Unfinished: " + ", ".join(f"{name} ({why})" for name, why in failures.items()))


if __name__ == "__main__":
    main()
