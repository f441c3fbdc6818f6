"""The `predict` command on directories, and the files that it may replace."""

import json
import re
from itertools import count

import cv2
import numpy as np
import PIL.Image

from detr_plugins.inference.result import Result

from ..support.runs import read_directory_files


def read_file_names(predictions_path):
    return {record["file_name"] for record in json.loads(predictions_path.read_text())}


def test_every_image_is_predicted_or_reported(trained_model, tmp_path, run_command):
    weights, data_directory = trained_model
    image = PIL.Image.open(data_directory / "val/00001.png")
    directory = tmp_path / "images"
    directory.mkdir()
    for name in ("a.jfif", "b.avif", "c.gif", "gate_detections_01.jpg", "c_detections.jpg"):
        image.save(directory / name)
    (directory / "linked").symlink_to(data_directory / "train")
    (directory / "loop").symlink_to(directory)
    (directory / "d.heic").write_bytes(b"\0\0\0\x18ftypheic")
    PIL.Image.new("L", (70_000, 100)).save(directory / "long.png")
    original_files = read_directory_files(directory)
    options = ["--weights", weights, "--out", directory / "out", "--threshold", 0]
    for _ in range(2):
        errors = run_command("predict", directory, *options, status=1)
    assert re.findall(r"d\.heic|long\.png", errors) == ["d.heic", "long.png"]
    assert len(read_file_names(directory / "out/predictions.json")) == 5 + 10
    assert read_directory_files(directory) == original_files


def test_missing_input_and_interrupt_preserve_earlier_predictions(
    trained_model, tmp_path, run_command, monkeypatch
):
    weights, data_directory = trained_model
    options = ["--weights", weights, "--out", tmp_path, "--threshold", 0, "--no-pictures"]
    run_command("predict", data_directory / "val", *options)
    complete_files = read_directory_files(tmp_path)
    assert "does not exist" in run_command("predict", data_directory / "vall", *options, status=2)
    assert read_directory_files(tmp_path) == complete_files

    original_records = Result.records
    call_indices = count()

    def interrupt_third_call(result):
        if next(call_indices) == 2:
            raise KeyboardInterrupt
        return original_records(result)

    monkeypatch.setattr(Result, "records", interrupt_third_call)
    run_command("predict", data_directory / "val", *options, status=130)
    assert (tmp_path / "predictions.json").read_bytes() == complete_files["predictions.json"]
    assert len(read_file_names(tmp_path / "predictions.partial.json")) == 2


def test_readable_inputs_are_predicted_and_never_overwritten(
    untrained_weights, tmp_path, run_command
):
    for name in ("a/x.png", "b/x.png", "a/x.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        PIL.Image.new("RGB", (90, 60), "red").save(tmp_path / name)
    original_jpeg = (tmp_path / "a/x.jpg").read_bytes()
    (tmp_path / "a/broken.jpg").write_bytes(original_jpeg[:-9])
    fourcc = cv2.VideoWriter.fourcc(*"MJPG")
    video_writer = cv2.VideoWriter(str(tmp_path / "b/clip.avi"), fourcc, 5, (64, 48))
    for frame_index in range(3):
        video_writer.write(np.full((48, 64, 3), 80 * frame_index, np.uint8))
    video_writer.release()
    output_directory = tmp_path / "a"
    options = ["--weights", untrained_weights, "--out", output_directory, "--threshold", 0]
    for _ in range(2):  # The outputs of the first run are not inputs of the second.
        errors = run_command("predict", tmp_path / "a", tmp_path / "b", *options, status=1)
    assert "broken.jpg" in errors
    records = json.loads((output_directory / "predictions.json").read_text())
    assert len({record["file_name"] for record in records}) == 4
    assert set(records[0]) == {"file_name", "label", "score", "bbox"}
    assert {record.get("frame") for record in records} == {None, 0, 1, 2}
    assert len(list(output_directory.glob("*_detections*.jpg"))) == 3
    assert (tmp_path / "a/x.jpg").read_bytes() == original_jpeg
    capture = cv2.VideoCapture(str(output_directory / "clip_detections.mp4"))
    assert capture.get(cv2.CAP_PROP_FRAME_COUNT) == 3
