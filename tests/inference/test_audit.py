import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import detr_plugins
from detr_plugins.checkpoints.checkpoint_metadata import METADATA_KEY
from detr_plugins.errors import InputError
from detr_plugins.inference import audit as audit_module
from detr_plugins.structures.boxes import compute_iou, xywh_to_xyxy
from tools.shapes import write_shapes_dataset

from ..support import formats
from ..support.dependencies import require_library
from ..support.labeled_data import write_labeled_images
from ..support.runs import read_directory_files, run_process

RELEASED = Path(__file__).parents[1] / "released/0.3.0"
WEIGHTS = RELEASED / "best.pth"


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def edit_labels(data, split, edit):
    path = data / f"annotations/instances_{split}.json"
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))


def compute_bbox_iou(bbox, other_bbox):
    boxes = xywh_to_xyxy(np.array([bbox, other_bbox], float))
    return compute_iou(boxes[:1], boxes[1:]).item()


@pytest.fixture(scope="module")
def corrupted_data(tmp_path_factory):
    """A data set with one error of each kind, and the (split, file name, bbox) of each kind."""
    data = write_shapes_dataset(tmp_path_factory.mktemp("audit"), 12, 6, [(64, 64)], max_objects=2)
    errors = {}

    def get_record(document, image_id):
        return next(record for record in document["annotations"] if record["image_id"] == image_id)

    def corrupt_train(document):
        record = get_record(document, 4)
        document["annotations"].remove(record)
        errors["missing"] = ("train", "00004.png", record["bbox"])
        record = get_record(document, 2)
        record["category_id"] = record["category_id"] % 3 + 1
        errors["wrong_class"] = ("train", "00002.png", record["bbox"])

    def corrupt_val(document):
        record = get_record(document, 1)
        x, y, width, height = record["bbox"]
        left = max(x - 5, 0)
        top = max(y - 5, 0)
        record["bbox"] = [left, top, min(width + 12, 64 - left), min(height + 12, 64 - top)]
        errors["loose"] = ("val", "00001.png", record["bbox"])
        record = get_record(document, 2) | {"id": 999, "bbox": [0, 0, 12, 12]}
        document["annotations"].append(record)
        errors["spurious"] = ("val", "00002.png", record["bbox"])

    edit_labels(data, "train", corrupt_train)
    edit_labels(data, "val", corrupt_val)
    return data, errors


@pytest.fixture(scope="module")
def audit_result(corrupted_data):
    return detr_plugins.audit(WEIGHTS, corrupted_data[0], precision="fp32")


@pytest.fixture
def data(tmp_path):
    return write_shapes_dataset(tmp_path / "data", 3, 2, [(64, 64)])


def assert_errors_rank_first(findings, errors):
    assert {finding["kind"] for finding in findings[:4]} == set(errors)
    for finding in findings[:4]:
        split, file_name, bbox = errors[finding["kind"]]
        assert (finding["split"], finding["file_name"]) == (split, file_name)
        if finding["kind"] == "missing":
            assert compute_bbox_iou(finding["bbox"], bbox) > 0.5
        else:
            assert finding["bbox"] == bbox


def test_errors_of_every_kind_and_split_rank_first(corrupted_data, audit_result):
    assert_errors_rank_first(audit_result["findings"], corrupted_data[1])
    assert audit_result["images"] == 18


def test_command_prints_the_functions_result_and_changes_no_label(
    corrupted_data, audit_result, run_command, tmp_path, monkeypatch
):
    data, _ = corrupted_data
    files = read_directory_files(data)
    monkeypatch.chdir(tmp_path)
    output = run_command("audit", "--weights", WEIGHTS, "--data", data, "--json")
    assert json.loads(output) == audit_result
    assert read_directory_files(data) == files
    figures = PageParser(tmp_path / "audit/audit.html").find_all("figure")
    expected_kinds = [finding["kind"] for finding in audit_result["findings"]]
    assert [figure["data-kind"] for figure in figures] == expected_kinds


@pytest.mark.slow
def test_exported_file_finds_the_same_errors_without_torch(corrupted_data, tmp_path):
    require_library("openvino")
    data, errors = corrupted_data
    arguments = ["--weights", RELEASED / "model.onnx", "--data", data, "--out", tmp_path]
    output = run_process("detr-plugins", "audit", *arguments, "--json", PYTHONPROFILEIMPORTTIME="1")
    assert not re.search(r"\| +torch$", output.stdout, re.MULTILINE)
    result = json.loads(re.search(r"^\{.*^\}", output.stdout, re.MULTILINE | re.DOTALL)[0])
    assert_errors_rank_first(result["findings"], errors)


def test_crops_show_the_pixels_around_their_boxes(tmp_path):
    data = write_shapes_dataset(tmp_path / "data", 2, 1, [(100, 200)])
    page_path = tmp_path / "page.html"
    result = detr_plugins.audit(WEIGHTS, data, min_score=0, report=page_path, max_crops=5)
    page = PageParser(page_path)
    assert "This page has the first 5." in page.text
    for finding, element in zip(result["findings"][:5], page.find_all("image"), strict=True):
        x, y, width, height = (int(element[name]) for name in ("x", "y", "width", "height"))
        left, top, right, bottom = xywh_to_xyxy(np.array([finding["bbox"]]))[0].round()
        assert x <= left <= right <= x + width
        assert y <= top <= bottom <= y + height
        actual = PIL.Image.open(io.BytesIO(base64.b64decode(element["href"].split(",")[1])))
        expected = PIL.Image.open(finding["path"]).crop((x, y, x + width, y + height))
        assert abs(np.array(actual, float) - np.array(expected)).mean() < 6


def test_file_names_stay_text_in_the_page_and_the_terminal(data, run_command, tmp_path):
    file_name = "<img src=x onerror=alert(1)>\x1b.png"
    (data / "val/00001.png").rename(data / "val" / file_name)

    def rename_and_corrupt(document):
        document["images"][0]["file_name"] = file_name
        document["annotations"][0]["category_id"] %= 3
        document["annotations"][0]["category_id"] += 1

    edit_labels(data, "val", rename_and_corrupt)
    output = run_command("audit", "--weights", WEIGHTS, "--data", data, "--out", tmp_path)
    page = PageParser(tmp_path / "audit.html")
    assert repr(file_name) in output
    assert repr(file_name) in page.text
    assert not page.find_all("img")


def test_page_without_findings_says_so(data, tmp_path):
    detr_plugins.audit(WEIGHTS, data, min_score=1, report=tmp_path / "page.html")
    assert "0 findings" in PageParser(tmp_path / "page.html").text


@pytest.mark.parametrize("write_format", [formats.write_ultralytics, formats.write_labelme])
def test_label_formats_give_the_same_scores(data, write_format, tmp_path):
    def get_scores(data):
        return [
            finding["score"]
            for finding in detr_plugins.audit(WEIGHTS, data, min_score=0.001)["findings"]
        ]

    write_format(data, tmp_path / "converted")
    expected = get_scores(data)
    assert expected
    assert get_scores(tmp_path / "converted") == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "image_counts",
    [
        {"": 1},
        {"": 6},
        {"train": 5},
        {"val": 2},
        {"test": 2},
        {"train": 5, "test": 2},
        {"train": 2, "val": 3, "test": 1},
    ],
)
def test_every_image_is_loaded_once_in_its_split_on_disk(image_counts, tmp_path):
    expected = {}
    for split, count in image_counts.items():
        stems = [f"{split}_{index}" for index in range(count)]
        write_labeled_images(tmp_path / split, "voc", stems)
        expected |= dict.fromkeys(stems, split or "all")
    annotations, splits, _ = audit_module._load_all_splits(tmp_path, False)
    image_splits = [name for name, split in splits.items() for _ in split.images]
    stems = [Path(image.path).stem for image in annotations.images]
    assert sorted(zip(stems, image_splits, strict=True)) == sorted(expected.items())


def test_test_labels_without_images_are_skipped_and_reported(data):
    shutil.copy(data / "annotations/instances_val.json", data / "annotations/instances_test.json")

    def rename_images(document):
        for image in document["images"]:
            image["file_name"] = f"absent_{image['file_name']}"

    edit_labels(data, "test", rename_images)
    result = detr_plugins.audit(WEIGHTS, data)
    assert any("instances_test.json" in line for line in result["file_report"])
    assert result["images"] == 5


def test_stored_tile_size_applies(data, tmp_path):
    checkpoint = torch.load(WEIGHTS, weights_only=True)
    checkpoint["meta"][METADATA_KEY]["tile"] = 48
    torch.save(checkpoint, tmp_path / "tiled.pth")
    actual = detr_plugins.audit(tmp_path / "tiled.pth", data, min_score=0)
    assert actual == detr_plugins.audit(WEIGHTS, data, min_score=0, tile=48)
    assert actual != detr_plugins.audit(tmp_path / "tiled.pth", data, min_score=0, tile=0)


def test_classes_that_the_model_lacks_are_reported_and_not_audited(data):
    def move_to_new_class(document):
        document["categories"].append({"id": 9, "name": "star"})
        document["annotations"][0]["category_id"] = 9

    edit_labels(data, "train", move_to_new_class)
    result = detr_plugins.audit(WEIGHTS, data, min_score=0.2)
    assert result["classes_the_model_lacks"] == ["star"]
    assert result["findings"] == []


def test_a_model_without_any_of_the_classes_is_rejected(tmp_path):
    write_labeled_images(tmp_path, "voc", ["a", "b"])
    with pytest.raises(InputError, match="lacks every class"):
        detr_plugins.audit(WEIGHTS, tmp_path)


@pytest.mark.parametrize("options", [{"min_score": 2}, {"max_crops": 0}, {"tile": -1}, {"size": 1}])
def test_invalid_options_are_rejected(data, options):
    with pytest.raises(InputError, match=next(iter(options))):
        detr_plugins.audit(WEIGHTS, data, **options)
