"""`predict --labels` on videos, animations and TIFF stacks."""

import errno
import os

import numpy as np
import PIL.Image
import pytest

from detr_plugins.data.splits import DataFolder
from detr_plugins.data.writing import WRITERS
from detr_plugins.errors import InputError
from detr_plugins.inference.auto_labeling import write_auto_labels

from ..support.labeled_data import read_objects
from ..support.oracle import OracleEngine, make_oracle_predictor
from ..support.videos import (
    decode_video,
    encode_lossless_video,
    encode_video,
    list_packet_ranges,
    make_frames,
    save_frames,
)


@pytest.fixture
def predictor(monkeypatch):
    return make_oracle_predictor(monkeypatch, masks=False)


def read_left_edges(directory):
    """Return the left edge of each image's only box, by the image's stem."""
    assert not list(directory.rglob(".*"))
    assert (directory / "prelabels.jsonl").exists()
    objects_by_path = read_objects(directory, "test")
    return {path.stem: round(box[0]) for path, ((_, box),) in objects_by_path.items()}


@pytest.mark.parametrize("label_format", WRITERS)
def test_frames_become_images_with_their_labels(label_format, predictor, tmp_path, run_command):
    (directory := tmp_path / "in").mkdir()
    video_path = encode_lossless_video(directory / "clip.avi", make_frames(7))
    pages = make_frames(12)[8:]
    save_frames(directory / "clip.tif", pages)
    save_frames(directory / "still.png", make_frames(2)[1:])
    output_directory = tmp_path / "out"
    options = ["--weights", "oracle", "--labels", label_format, "--frame-stride", 3]
    output = run_command("predict", directory, *options, "--out", output_directory)
    assert "took 5 of 11 frames" in output
    assert read_left_edges(output_directory) == {
        "still": 2,
        "clip_frame_000000": 0,
        "clip_frame_000003": 6,
        "clip_frame_000006": 12,
        "clip_2_frame_000000": 16,
        "clip_2_frame_000003": 22,
    }
    assert DataFolder(output_directory).get_file_report().excluded == {}
    (frame_path,) = output_directory.rglob("clip_frame_000003.jpg")
    _, expected_frames = decode_video(video_path)
    np.testing.assert_allclose(PIL.Image.open(frame_path), expected_frames[3], atol=12)
    (page_path,) = output_directory.rglob("clip_2_frame_000003.png")
    np.testing.assert_array_equal(PIL.Image.open(page_path), pages[3])


def test_frame_of_a_rotated_video_is_written_as_displayed(predictor, tmp_path):
    clockwise = [0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30]
    options = {"display_matrix": clockwise, "pix_fmt": "rgb24"}
    path = encode_video(tmp_path / "a.mov", make_frames(1), "png", **options)
    write_auto_labels(predictor, [path], tmp_path / "out", "labelme")
    ((image_path, ((_, box),)),) = read_objects(tmp_path / "out", "test").items()
    np.testing.assert_allclose(PIL.Image.open(image_path), np.rot90(make_frames(1)[0], -1), atol=12)
    np.testing.assert_allclose(box, [24, 0, 16, 16], atol=0.81)


def test_long_name_keeps_the_frame_index(predictor, tmp_path):
    path = save_frames(tmp_path / f"{'写' * 83}.gif", make_frames(2))
    write_auto_labels(predictor, [path], tmp_path / "out", "yolo")
    left_edges = {stem[-12:]: edge for stem, edge in read_left_edges(tmp_path / "out").items()}
    assert left_edges == {"frame_000000": 0, "frame_000001": 2}


def test_equal_frames_are_labeled_once(predictor, tmp_path, capsys):
    path = encode_lossless_video(tmp_path / "a.avi", make_frames(2)[[0, 0, 1, 0]])
    write_auto_labels(predictor, [path], tmp_path / "out", "coco")
    assert read_left_edges(tmp_path / "out") == {"a_frame_000000": 0, "a_frame_000002": 2}
    assert "Left out 2 duplicate frames" in capsys.readouterr().err


def test_truncated_video_is_labeled_up_to_the_truncation_and_reported(predictor, tmp_path):
    path = encode_lossless_video(tmp_path / "a.avi", make_frames(5))
    path.write_bytes(path.read_bytes()[: list_packet_ranges(path)[3][0]])
    (failure,) = write_auto_labels(predictor, [path], tmp_path / "out", "yolo")
    assert "2 of 5 frames were not read" in str(failure)
    assert sorted(read_left_edges(tmp_path / "out").values()) == [0, 2, 4]


@pytest.mark.parametrize(
    ("owner", "name", "error", "expected_error", "expected_count"),
    [
        (OracleEngine, "__call__", KeyboardInterrupt(), KeyboardInterrupt, 2),
        (os, "replace", KeyboardInterrupt(), KeyboardInterrupt, 5),
        (PIL.Image.Image, "save", OSError(errno.ENOSPC, "No space"), InputError, None),
    ],
    ids=["interrupted_model", "interrupted_move", "full_disk"],
)
def test_stopped_run_leaves_only_frames_with_their_labels(
    owner, name, error, expected_error, expected_count, predictor, monkeypatch, tmp_path
):
    path = encode_lossless_video(tmp_path / "a.avi", make_frames(5))
    original_function = getattr(owner, name)
    calls = []

    def fail_third_call(*arguments, **keywords):
        is_rename = name == "replace" and ".partial." in str(arguments[0])  # of `atomic_write`
        if not is_rename:
            calls.append(arguments)
            if len(calls) == 3:
                raise error
        return original_function(*arguments, **keywords)

    monkeypatch.setattr(owner, name, fail_third_call)
    with pytest.raises(expected_error):
        write_auto_labels(predictor, [path], tmp_path / "out", "yolo")
    left_edges = read_left_edges(tmp_path / "out")
    assert all(edge == 2 * int(stem[-6:]) for stem, edge in left_edges.items())
    # Frames are saved concurrently, so those after a failed one may have been saved too.
    assert len(left_edges) in ([expected_count] if expected_count else range(1, 5))
