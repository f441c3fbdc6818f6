"""The `check-data` command."""

import json
from collections import Counter

from ..support.runs import copy_dataset, run_process


def test_check_data_counts_boxes_draws_images_and_rejects_a_missing_path(
    shapes, tmp_path, run_command
):
    annotation_path = tmp_path / "without_images.json"
    annotation_path.write_bytes((shapes / "annotations/instances_val.json").read_bytes())
    records = json.loads(annotation_path.read_text())["annotations"]
    counts = Counter(record["category_id"] for record in records)
    summary = json.loads(run_command("check-data", annotation_path, "--json"))
    assert summary["images"] == 4
    assert summary["boxes"] == {"square": counts[1], "triangle": counts[2], "disc": counts[3]}

    assert "train: 8 images" in run_command("check-data", shapes, "--draw", tmp_path)
    assert (tmp_path / "labels_val.jpg").exists()
    assert "Looked for" in run_command("check-data", tmp_path / "missing", status=2)


def test_class_name_outside_the_terminal_encoding_is_escaped(shapes, tmp_path):
    data = copy_dataset(
        shapes, tmp_path / "data", lambda content: content["categories"][0].update(name="猫")
    )
    output = run_process(
        "detr-plugins",
        "check-data",
        data / "annotations/instances_val.json",
        PYTHONIOENCODING="cp1252",
    ).stdout
    assert "\\u732b" in output
