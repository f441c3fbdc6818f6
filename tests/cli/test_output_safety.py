"""No command changes a foreign file, and an interrupted command leaves no invalid output.

The commands and their options come from the parser, so a new command is tested without an entry here.
"""

import errno
import io
import json
import os
import random
import re
import shutil
import zipfile
from argparse import _SubParsersAction
from functools import cache
from pathlib import Path

import PIL.Image
import pytest
import torch

from detr_plugins.cli import main
from detr_plugins.cli.parser import make_parser
from detr_plugins.data.splits import DataFolder
from detr_plugins.errors import InputError
from detr_plugins.outputs import OutputType, is_package_output
from tools.shapes import write_shapes_dataset

from ..support.dependencies import require_library

pytestmark = pytest.mark.slow

WEIGHTS = Path(__file__).parents[1] / "released/0.3.0/best.pth"
(SUBPARSERS,) = (
    action.choices for action in make_parser()._actions if isinstance(action, _SubParsersAction)
)
# mmengine's own files: a new directory of logs for each run, and the name of the newest checkpoint.
LOG_FILE = re.compile(r".*/\d{8}_\d{6}/.*")
DIRECT_WRITES = ("last_checkpoint", ".lock")
MARKED_TYPES = set(OutputType) - {OutputType.CACHE}


def list_cases():
    """Yield each command, and again with each label format that it can write."""
    for name, parser in SUBPARSERS.items():
        yield pytest.param(name, {}, id=name)
        for action in parser._actions:
            for choice in action.choices if action.dest == "labels" else ():
                yield pytest.param(name, {"labels": choice}, id=f"{name}-{choice}")


@pytest.fixture(scope="module")
def argument_values(tmp_path_factory):
    """A value for each argument that any command needs, by its `dest`."""
    directory = tmp_path_factory.mktemp("inputs")
    data = write_shapes_dataset(directory / "data", 2, 2, [(64, 64)])
    record = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40], "score": 0.9}
    (directory / "results.json").write_text(json.dumps([record]))
    (directory / "models.yaml").write_text("- {name: A, predictions: results.json}")
    return {
        **dict.fromkeys(("data", "paths"), data),
        **dict.fromkeys(("inputs", "images"), data / "val"),
        **dict.fromkeys(("out", "draw", "work_dir"), "output"),
        "weights": WEIGHTS,
        "image": data / "val/00001.png",
        "image_info": data / "annotations/instances_val.json",
        "models": directory / "models.yaml",
        "name": "detr_r50",
        "file": "output.py",
        "epochs": 1,
        "most": 1,
    }


def build_arguments(name, values):
    arguments = [name]
    for action in SUBPARSERS[name]._actions:
        if action.dest in values:
            arguments += [*action.option_strings[:1], str(values[action.dest])]
        else:
            assert not action.required, f"Add a value for {action.dest} to argument_values."
    return arguments


@cache
def make_foreign_content(suffix):
    """Return a valid file of this type, as another program would write it."""
    content = io.BytesIO()
    if suffix in (".jpg", ".png"):
        PIL.Image.new("RGB", (8, 8)).save(content, "JPEG" if suffix == ".jpg" else "PNG")
    elif suffix == ".pth":
        torch.save({"meta": {}, "state_dict": {"weight": torch.ones(1)}}, content)
    elif suffix == ".json":
        content.write(b'[{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.9}]')
    elif suffix == ".zip":
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr("results.json", "[]")
    elif suffix == ".onnx":
        content.write(b"\x08\x0a\x12\x07pytorch")
    else:
        content.write(b"<!doctype html>written by the user\n")
    return content.getvalue()


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return sorted(path for path in paths if not LOG_FILE.match(str(path)))


def read_labels(directory):
    """Return the boxes of each image name, or nothing if the directory is rejected."""
    try:
        annotations = DataFolder(directory).source("test").load()
    except InputError:
        return {}
    return {
        Path(image.path).name: annotations.get_ground_truth(index).xywh_boxes.tolist()
        for index, image in enumerate(annotations.images)
    }


class CommandRunner:
    """Runs one command line in new directories, and observes each atomic write's final rename."""

    def __init__(self, arguments, root, monkeypatch):
        self.arguments = arguments
        self.root = root
        self.monkeypatch = monkeypatch

    def run(self, name, *extra_arguments, before_write=lambda index: None):
        """Return the exit status, the directory, and the paths that were written, in order."""
        directory = self.root / name
        directory.mkdir(exist_ok=True)
        written_paths = []
        replace = os.replace

        def observe_replace(source, destination):
            if Path(destination).absolute().is_relative_to(directory):
                before_write(len(written_paths))
                written_paths.append(Path(destination).absolute().relative_to(directory))
            replace(source, destination)

        with self.monkeypatch.context() as patch:
            patch.chdir(directory)
            patch.setattr(os, "replace", observe_replace)
            return main([*self.arguments, *extra_arguments]), directory, written_paths


def assert_valid_or_rejected(directory, complete_directory, writes_labels):
    if writes_labels:
        expected = read_labels(complete_directory / "output")
        assert read_labels(directory / "output").items() <= expected.items()
        return
    for path in list_files(directory):
        if not path.name.startswith("."):
            is_marked = any(
                is_package_output(directory / path, output_type) for output_type in MARKED_TYPES
            )
            expected_path = complete_directory / path
            assert is_marked or (directory / path).read_bytes() == expected_path.read_bytes()


@pytest.mark.parametrize(("name", "options"), list(list_cases()))
def test_command_keeps_foreign_files_and_survives_interruption(
    name, options, argument_values, tmp_path, monkeypatch
):
    values = argument_values | options
    if name == "export":
        require_library("onnxscript")
        values |= {"out": "output.onnx", "size": 64}
        del values["data"]  # It is only for INT8 calibration.
    values["out"] = {"convert": "output.pth", "submission": "output.zip"}.get(name, values["out"])
    runner = CommandRunner(build_arguments(name, values), tmp_path, monkeypatch)
    generator = random.Random(f"{name} {options}")

    def copy_state(index):  # kill -9 leaves exactly this state.
        shutil.copytree(tmp_path / "complete", tmp_path / f"killed_{index}")

    status, complete_directory, written_paths = runner.run("complete", before_write=copy_state)
    assert status == 0 or name == "doctor"
    created_paths = list_files(complete_directory)
    assert {path.name for path in set(created_paths) - set(written_paths)} <= set(DIRECT_WRITES)
    if not written_paths:
        return

    for index, path in enumerate(created_paths):
        planted_path = tmp_path / f"planted_{index}" / path
        planted_path.parent.mkdir(parents=True, exist_ok=True)
        planted_path.write_bytes(make_foreign_content(path.suffix))
        status, _, paths = runner.run(f"planted_{index}")
        assert planted_path.read_bytes() == make_foreign_content(path.suffix), path
        assert status != 0 or len(paths) == len(written_paths), f"{path} was silently skipped."
        if status == 2:  # The conflict is known before the work starts.
            assert all(path.suffix == ".py" for path in paths)

    for index in range(len(written_paths)):
        killed_directory = tmp_path / f"killed_{index}"
        assert_valid_or_rejected(killed_directory, complete_directory, "labels" in options)

    failing_index = generator.randrange(len(written_paths))
    errors = [generator.choice([KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])]

    def fail_once(index):
        if index == failing_index and errors:
            raise errors.pop()

    status, directory, _ = runner.run("interrupted", before_write=fail_once)
    assert status != 0
    assert not list(directory.rglob(".*.partial.*"))
    assert_valid_or_rejected(directory, complete_directory, "labels" in options)

    if name == "train":
        index = [path.suffix for path in written_paths].index(".pth")
        assert list((tmp_path / f"killed_{index}").rglob(".*.partial.*"))
        status, directory, _ = runner.run(f"killed_{index}", "--resume")
        assert status == 0
        assert not list(directory.rglob(".*.partial.*"))
