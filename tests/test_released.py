"""Files of earlier releases load, resume and evaluate with unchanged results."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pycocotools.mask
import pytest
from mmengine import Config

from detr_plugins.cli import main
from detr_plugins.configuration.configs import load_config, strip_weight_initialization
from detr_plugins.data.splits import DataFolder
from detr_plugins.inference.predictor import Predictor
from tools.shapes import write_shapes_dataset

from .support.dependencies import require_library
from .support.forks import fork_leaderboard_processes
from .support.models import build_model
from .support.runs import build_job, copy_dataset, read_logged_values

RELEASED_DIRECTORY = Path(__file__).parent / "released"
VERSIONS = ("0.1.0", "0.2.0", "0.3.0")


def read_json(path):
    return json.loads(Path(path).read_text())


EXPECTED = {
    version: read_json(RELEASED_DIRECTORY / version / "expected.json") for version in VERSIONS
}
MODELS = {
    name: model for expected in EXPECTED.values() for name, model in expected["models"].items()
}


@pytest.fixture(params=VERSIONS)
def release_directory(request, tmp_path, monkeypatch):
    """The working directory, with a copy of one release's files and of their data set."""
    shutil.copytree(RELEASED_DIRECTORY / request.param, tmp_path, dirs_exist_ok=True)
    write_shapes_dataset(tmp_path / "shapes", 10, 12, [(64, 64)])
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def wide_dataset(tmp_path_factory):
    return write_shapes_dataset(tmp_path_factory.mktemp("wide"), 4, 2, [(64, 96)])


def assert_predictions_match(weights, image, expected_records):
    records = Predictor(weights, threshold=0, precision="fp32")(image).records()
    for actual, expected in zip(records, expected_records, strict=True):
        assert actual["label"] == expected["label"]
        assert actual["score"] == pytest.approx(expected["score"], abs=1e-5)
        assert actual["bbox"] == pytest.approx(expected["bbox"], abs=1e-2)
        assert actual.get("segmentation") == expected.get("segmentation")


def read_stored_predictions(file_name):
    return [record for record in read_json("predictions.json") if record["file_name"] == file_name]


def test_checkpoint_reproduces_stored_predictions(release_directory):
    assert_predictions_match(
        "best.pth", "shapes/val/00003.png", read_stored_predictions("00003.png")
    )


@pytest.mark.slow
@pytest.mark.parametrize("release_directory", VERSIONS[1:], indirect=True)
def test_onnx_model_reproduces_stored_predictions(release_directory):
    require_library("openvino")
    assert_predictions_match(
        "model.onnx", "shapes/val/00003.png", read_stored_predictions("00003.png")
    )


@pytest.mark.parametrize(
    ("version", "name"),
    [(version, name) for version in VERSIONS[1:] for name in EXPECTED[version]["families"]],
)
def test_family_checkpoint_reproduces_stored_predictions(version, name, wide_dataset):
    weights = RELEASED_DIRECTORY / version / "families" / f"{name}.pth"
    assert_predictions_match(
        weights, wide_dataset / "val/00001.png", EXPECTED[version]["families"][name]
    )


@pytest.mark.parametrize("label_format", ["coco", "yolo", "labelme"])
def test_stored_prelabels_match_their_source_detections(label_format):
    annotations = (
        DataFolder(RELEASED_DIRECTORY / "0.3.0/prelabels" / label_format).source("test").load()
    )
    expected = EXPECTED["0.3.0"]["prelabels"]
    assert sorted(Path(image.path).name for image in annotations.images) == sorted(expected)
    for index, image in enumerate(annotations.images):
        ground_truth = annotations.get_ground_truth(index)
        records = expected[Path(image.path).name]
        names = [annotations.classes[label] for label in ground_truth.labels]
        assert names == [record["label"] for record in records]
        xywh = np.array([record["bbox"] for record in records])
        xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]]).clip(0, 64)
        clipped_xywh = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])
        assert ground_truth.xywh_boxes == pytest.approx(clipped_xywh, abs=0.02)


def test_stored_mask_prelabels_keep_every_object(run_command):
    directory = RELEASED_DIRECTORY / "0.3.0/prelabels/labelme_masks"
    objects = {
        (path, f"shape {index}" if shape["group_id"] is None else shape["group_id"])
        for path in directory.glob("*.json")
        for index, shape in enumerate(read_json(path)["shapes"])
    }
    splits = json.loads(run_command("check-data", directory, "--json")).values()
    assert sum(sum(split["boxes"].values()) for split in splits) == len(objects) == 10


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_stored_masks_are_read_without_loss(version, wide_dataset, tmp_path, run_command):
    """With the same masks as ground truth, the mask AP must be 1."""
    path = RELEASED_DIRECTORY / version / "mask_predictions.json"

    def set_annotations_to_predictions(content):
        image_ids = {image["file_name"]: image["id"] for image in content["images"]}
        category_ids = {category["name"]: category["id"] for category in content["categories"]}
        content["annotations"] = [
            {
                **record,
                "id": annotation_id,
                "image_id": image_ids[record["file_name"]],
                "category_id": category_ids[record["label"]],
            }
            for annotation_id, record in enumerate(read_json(path), 1)
            if pycocotools.mask.area(record["segmentation"])
        ]

    data = copy_dataset(wide_dataset, tmp_path / "data", set_annotations_to_predictions)
    scores = json.loads(run_command("evaluate", "--predictions", path, "--data", data, "--json"))
    assert scores["mask_AP"] == 1


@pytest.mark.slow
def test_leaderboard_is_reproduced_from_its_weights_and_predictions(release_directory, monkeypatch):
    fork_leaderboard_processes(monkeypatch)
    stored = read_json("leaderboard.json")
    assert main(["leaderboard", "models.yaml", "--data", "shapes", "--out", "."]) == 0
    reproduced = read_json("leaderboard.json")
    assert reproduced["protocol"]["data"] == stored["protocol"]["data"]
    rows = {row["name"]: row for row in reproduced["rows"]}
    for expected_row in stored["rows"]:
        assert set(expected_row) - {"p_value"} <= set(rows[expected_row["name"]])
        for key in ("AP", "AP50", "AP_interval", "AP_by_class"):
            assert rows[expected_row["name"]][key] == pytest.approx(expected_row[key], abs=1e-4)


@pytest.mark.slow
def test_run_resumes_from_its_resolved_config(release_directory):
    config = Config.fromfile("run/tiny.py")
    config.resume = True  # As --resume does.
    config.load_from = None
    if Path(config.work_dir).is_absolute():  # From 0.2.0, a moved run needs its new paths.
        config.merge_from_dict({"data_root": "shapes", "work_dir": "run"})
    build_job(config).train()
    expected = read_json("expected.json")["resumed"]
    assert read_logged_values("run", "base_lr") == pytest.approx(expected["base_lr"])
    assert read_logged_values("run") == pytest.approx(expected["loss"], rel=2e-3)
    assert read_logged_values("run", "coco/bbox_mAP") == pytest.approx(
        expected["coco/bbox_mAP"], abs=5e-3
    )


@pytest.mark.parametrize("name", MODELS)
def test_stored_and_built_in_configs_keep_their_state_dict_keys(name):
    stored = MODELS[name]
    for model in (
        stored["description"]["model"],
        strip_weight_initialization(load_config(name).model),
    ):
        state_dict = build_model(Config({"model": model})).state_dict()
        shapes = sorted((key, tuple(value.shape)) for key, value in state_dict.items())
        assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:16] == stored["keys"]
