import gc
import logging
import os
import random
from pathlib import Path

import pytest
import torch
from mmengine.logging import MMLogger

from detr_plugins.acceleration.self_check import check_runner
from detr_plugins.checkpoints import serialization
from detr_plugins.cli import main
from detr_plugins.data.near_duplicates import thumbnail_cache
from tools.shapes import write_shapes_dataset

from .support.process_state import ProcessState
from .support.runs import reduce_startup_overhead
from .support.simulated_graphs import simulate_cuda_graphs

SHARED_DATA_DIRECTORY = Path(
    os.environ.get("DETR_PLUGINS_DATA", Path(__file__).parents[2] / "shared/data")
)

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


INITIAL_STATE = pytest.StashKey[ProcessState]()


def pytest_addoption(parser):
    parser.addoption(
        "--shuffle", type=int, metavar="SEED", help="run modules, and their tests, in random order"
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Shuffle identically in every xdist worker. A module's tests stay together, to share its fixtures."""
    seed = config.getoption("shuffle")
    if seed is None:
        return

    def get_sort_key(item):
        names = item.nodeid.partition("::")[0], item.nodeid
        return [random.Random(f"{seed} {name}").random() for name in names]

    items.sort(key=get_sort_key)


def pytest_collection_finish(session):
    reduce_startup_overhead()
    session.config.stash[INITIAL_STATE] = ProcessState()


def pytest_unconfigure():
    gc.unfreeze()  # Triton would list its frozen objects as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    item.config.stash[INITIAL_STATE].restore()  # For the fixtures of a wider scope.


@pytest.fixture(scope="session", autouse=True)
def _temporary_thumbnail_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("thumbnails")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(thumbnail_cache, "get_cache_directory", lambda name: directory)
        yield


@pytest.fixture(autouse=True)
def _reset_process_state(monkeypatch, tmp_path, pytestconfig):
    pytestconfig.stash[INITIAL_STATE].restore()  # Those fixtures may have changed it.
    monkeypatch.setattr(check_runner, "_get_cache_directory", lambda: tmp_path / "self_check")
    if not torch.cuda.is_available():  # The default precision is then the same on every processor.
        monkeypatch.setattr(
            "detr_plugins.acceleration.execution_plan.has_native_bf16", lambda device: False
        )
    monkeypatch.setattr("detr_plugins.runtimes.openvino_runtime.has_bf16", lambda core: False)
    monkeypatch.setattr("detr_plugins.jobs.work_dir.LOCK_TIMEOUT_SECONDS", 0)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """8 training and 4 validation images, of two sizes."""
    return write_shapes_dataset(tmp_path_factory.mktemp("shapes"), 8, 4, [(64, 96), (80, 64)])


@pytest.fixture(scope="session")
def real_data():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip(f"needs the third-party data in {SHARED_DATA_DIRECTORY}; set DETR_PLUGINS_DATA")
    return SHARED_DATA_DIRECTORY


@pytest.fixture
def log_messages(monkeypatch):
    """The messages of every mmengine logger."""
    messages = []

    def record_message(self, record: logging.LogRecord):
        messages.append(record.getMessage())

    monkeypatch.setattr(MMLogger, "callHandlers", record_message)
    return messages


@pytest.fixture
def device(device_mode, monkeypatch):
    """The device for a `device_mode` of 'cpu', 'simulated' (CUDA graphs on a CPU) or 'cuda'."""
    if device_mode == "simulated":
        simulate_cuda_graphs(monkeypatch)
    return "cuda" if device_mode == "cuda" else "cpu"


@pytest.fixture(scope="session")
def trained_model(tmp_path_factory):
    """The path of weights that detect shapes in 64×64 images, and a data set of held-out images."""
    directory = tmp_path_factory.mktemp("trained")
    checkpoint = torch.load(Path(__file__).parent / "released/0.1.0/best.pth", weights_only=True)
    checkpoint["meta"]["dataset_meta"]["pixel_range"] = None  # As the current release stores it.
    serialization.save_checkpoint(checkpoint, directory / "w.pth")
    return directory / "w.pth", write_shapes_dataset(directory / "shapes", 10, 12, [(64, 64)])


@pytest.fixture
def run_command(capsys):
    """A function that runs `detr-plugins` in this process, and asserts the exit `status`.

    It returns stdout for status 0, and otherwise stderr.
    """

    def run_main(*arguments, status=0):
        capsys.readouterr()
        actual_status = main(list(map(str, arguments)))
        captured = capsys.readouterr()
        assert actual_status == status, captured.err
        return captured.err if status else captured.out

    return run_main
