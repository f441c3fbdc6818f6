"""Which files count as earlier outputs."""

import json
import sys
from pathlib import Path

import pytest

from detr_plugins.errors import InputError
from detr_plugins.evaluation.predictions_file import write_coco_results
from detr_plugins.outputs import OutputType, atomic_write, is_package_output, write_text

from .support.dependencies import require_library
from .support.runs import run_process

RELEASED_DIRECTORY = Path(__file__).parent / "released"
RELEASED_TYPES = {
    "*/best.pth": OutputType.CHECKPOINT,
    "*/run/epoch_2.pth": OutputType.CHECKPOINT,
    "*/model.onnx": OutputType.ONNX,
    "*/*predictions.json": OutputType.PREDICTIONS,
    "*/leaderboard.json": OutputType.LEADERBOARD_JSON,
    "0.[23].0/run/tiny.py": OutputType.RESOLVED_CONFIG,
}
RECORD = {"file_name": "a.png", "label": "disc", "score": 0.5, "bbox": [1, 2, 3, 4]}


@pytest.mark.parametrize("pattern", RELEASED_TYPES)
def test_released_files_are_outputs_of_exactly_their_type(pattern):
    paths = list(RELEASED_DIRECTORY.glob(pattern))
    assert len(paths) >= 2
    for path in paths:
        matching_types = {
            output_type for output_type in OutputType if is_package_output(path, output_type)
        }
        assert matching_types == {RELEASED_TYPES[pattern], OutputType.CACHE}, path


@pytest.mark.parametrize(
    "records",
    [[RECORD, RECORD | {"verified": True}], [{"image_id": 1, "score": 0.5}], {"a": 1}, [1]],
)
def test_predictions_with_other_keys_are_foreign(records, tmp_path):
    path = tmp_path / "predictions.json"
    path.write_text(json.dumps(records))
    with pytest.raises(InputError, match="exists already"):
        write_text(path, "[]", OutputType.PREDICTIONS)
    assert json.loads(path.read_text()) == records


def test_coco_results_replace_only_earlier_coco_results(tmp_path):
    record = {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.9}
    for _ in range(2):
        write_coco_results([record, record], tmp_path / "results.json")
    assert json.loads((tmp_path / "results.json").read_text())[1] == record
    (tmp_path / "foreign.json").write_text(json.dumps([record]))
    with pytest.raises(InputError, match="exists already"):
        write_coco_results([record], tmp_path / "foreign.json")


def test_symbolic_link_is_never_replaced(tmp_path):
    (tmp_path / "link.json").symlink_to(tmp_path / "missing.json")
    with pytest.raises(InputError, match="exists already"):
        write_text(tmp_path / "link.json", "[]", OutputType.PREDICTIONS)


def test_file_that_appears_during_a_write_is_kept(tmp_path):
    path = tmp_path / "model.onnx"

    def write_beside_another_program():
        with atomic_write(path, OutputType.ONNX) as temporary_path:
            temporary_path.write_text("exported")
            path.write_text("foreign")

    with pytest.raises(InputError, match="exists already"):
        write_beside_another_program()
    assert [child.read_text() for child in tmp_path.iterdir()] == ["foreign"]


@pytest.mark.slow
def test_onnx_runtime_stores_no_device_id(tmp_path, monkeypatch):
    require_library("onnxruntime")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    for name in ("CI", "XDG_CACHE_HOME", "XDG_DATA_HOME"):  # It disables telemetry in CI anyway.
        monkeypatch.delenv(name, raising=False)
    code = (
        "import sys, numpy, detr_plugins;"
        "detr_plugins.Predictor(sys.argv[1], runtime='onnxruntime')(numpy.zeros((64, 64, 3), 'uint8'))"
    )
    run_process(
        sys.executable, "-c", code, RELEASED_DIRECTORY / "0.3.0/model.onnx", HOME=str(tmp_path)
    )
    assert [path for path in tmp_path.rglob("*") if "Microsoft" in path.parts] == []
