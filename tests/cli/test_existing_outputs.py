"""A command whose output path holds a file that it did not write fails, and changes nothing."""

import shutil

from ..support.runs import read_directory_files

OUTPUT_NAMES = (
    "leaderboard.json",
    "predictions.json",
    "report.html",
    "00001_sampling.png",
    "labels_train.jpg",
)


def test_no_command_replaces_weights_or_an_input(trained_model, tmp_path, run_command):
    original_weights, data_directory = trained_model
    image = data_directory / "val/00001.png"
    weights = shutil.copy(original_weights, tmp_path / "a.pth")
    shutil.copy(weights, tmp_path / "b.pth")
    for name in OUTPUT_NAMES:
        (tmp_path / name).write_text('[{"name": "a", "published_ap": 0.5}]')
    original_files = read_directory_files(tmp_path)
    image_options = ["--image-info", "none.json", "--images", "none"]
    for arguments in (
        ["export", "--weights", weights, "--out", weights],
        ["export", "--weights", weights, "--out", tmp_path / "b.pth"],
        ["submission", *image_options, "--weights", weights, "--out", weights],
        ["convert", weights, "--out", weights],
        ["predict", image, "--weights", weights, "--out", tmp_path],
        ["explain", image, "--weights", weights, "--out", tmp_path],
        ["evaluate", "--weights", weights, "--data", data_directory, "--out", tmp_path],
        ["check-data", data_directory, "--draw", tmp_path],
        ["leaderboard", tmp_path / "leaderboard.json", "--data", data_directory, "--out", tmp_path],
    ):
        assert "Choose another" in run_command(*arguments, status=2)
    assert read_directory_files(tmp_path) == original_files
