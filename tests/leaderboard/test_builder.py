import csv
import json

import numpy as np
import PIL.Image
import pytest
import yaml

from detr_plugins.cli import main
from tools.shapes import write_shapes_dataset

from ..support.forks import fork_leaderboard_processes
from ..support.runs import save_untrained_checkpoint

# It has spreadsheet, Markdown, HTML, Rich and Matplotlib syntax.
NAME_WITH_MARKUP = "=1+1 | <b>[x](y) [red]$\\frac$\n*"


def write_perfect_predictions(data, path):
    records = json.loads((data / "annotations/instances_val.json").read_text())["annotations"]
    path.write_text(json.dumps([record | {"score": 1} for record in records]))
    return str(path)


@pytest.mark.slow
def test_command_ranks_models_and_escapes_names(shapes, tmp_path, capsys):
    predictions_path = write_perfect_predictions(shapes, tmp_path / "p.json")
    models = [
        {"name": NAME_WITH_MARKUP, "weights": save_untrained_checkpoint("dino_r50", tmp_path).name},
        {"name": "missing", "weights": "missing.pth"},
        {"name": "perfect", "predictions": predictions_path, "published_ap": 0.5},
        {"name": "paper", "published_ap": 0.9},
    ]
    (tmp_path / "models.yaml").write_text(yaml.safe_dump(models))
    arguments = "leaderboard", tmp_path / "models.yaml", "--data", shapes, "--out", tmp_path
    assert main(list(map(str, arguments))) == 1

    content = json.loads((tmp_path / "leaderboard.json").read_text())
    assert content["format_version"] == 1
    perfect_row, model_row, missing_row, paper_row = content["rows"]
    assert perfect_row["AP"] == 1
    assert perfect_row["AP_interval"] == [1, 1]
    assert model_row["name"] == NAME_WITH_MARKUP
    assert model_row["p_value"] < 0.01
    assert model_row["attention"].startswith("detr-plugins")
    for key in ("GFLOPs", "latency_ms", "images_per_second", "peak_memory_MiB"):
        assert model_row[key] > 0
    assert "No weights at missing.pth" in missing_row["error"]
    assert "rank" not in paper_row

    with (tmp_path / "leaderboard.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file))[1]["name"] == f"'{NAME_WITH_MARKUP}"
    lines = (tmp_path / "leaderboard.md").read_text().splitlines()
    assert r"=1+1 \| &lt;b&gt;\[x\](y)" in lines[3]
    assert len({line.replace(r"\|", "").count("|") for line in lines[:6]}) == 1
    assert "[red]" in capsys.readouterr().out
    assert (tmp_path / "leaderboard.png").stat().st_size


@pytest.mark.slow
def test_ap_without_near_duplicates_is_added_to_a_cached_row(tmp_path, run_command, monkeypatch):
    fork_leaderboard_processes(monkeypatch)
    data = write_shapes_dataset(tmp_path / "data", 2, 2, [(96, 96)])
    records = json.loads((data / "annotations/instances_val.json").read_text())["annotations"]
    first_image_records = [record | {"score": 1} for record in records if record["image_id"] == 1]
    (tmp_path / "p.json").write_text(json.dumps(first_image_records))
    (tmp_path / "models.yaml").write_text("- {name: memorizer, predictions: p.json}")
    arguments = "leaderboard", tmp_path / "models.yaml", "--data", data, "--out", tmp_path
    assert "near-duplicates" not in run_command(*arguments).lower()

    pixels = np.array(PIL.Image.open(data / "val/00001.png"))
    pixels[0, 0] ^= 1
    PIL.Image.fromarray(pixels).save(data / "train/00001.png")
    run_command(*arguments)
    (row,) = json.loads((tmp_path / "leaderboard.json").read_text())["rows"]
    assert row["AP"] > 0
    assert row["AP_without_near_duplicates"] == 0
    markdown = (tmp_path / "leaderboard.md").read_text()
    assert "| AP | AP without near-duplicates |" in markdown
    assert f"| {row['AP']:.3f} | 0.000 |" in markdown
    assert "Near-duplicates of training images: 1 of 2." in markdown
