"""The stages of `predict` run concurrently, in order, and a bounded number of frames apart."""

import errno
import json
import threading
from itertools import count

import numpy as np
import PIL.Image
import pytest

from detr_plugins.inference import file_inference, videos
from detr_plugins.inference.result import Result
from detr_plugins.inference.task_queue import TaskQueue

from ..support.oracle import OracleEngine, make_oracle_predictor
from ..support.videos import decode_video, encode_lossless_video, make_frames

TIMEOUT_SECONDS = 60  # It is reached only if a stage blocks another.
FRAME_COUNT = 24


@pytest.fixture
def run_predict(monkeypatch, tmp_path, run_command):
    make_oracle_predictor(monkeypatch, masks=False)
    options = ["--weights", "oracle", "--out", tmp_path / "out"]
    return lambda *inputs, status=0: run_command("predict", *inputs, *options, status=status)


@pytest.fixture
def video_path(tmp_path):
    return encode_lossless_video(tmp_path / "a.avi", make_frames(FRAME_COUNT))


def add_call_hook(monkeypatch, owner, name, hook):
    """Call `hook` with the index of each call of `owner.name`, before that call."""
    original_function = getattr(owner, name)
    call_indices = count()

    def call_with_hook(*arguments):
        hook(next(call_indices))
        return original_function(*arguments)

    monkeypatch.setattr(owner, name, call_with_hook)


def read_frame_indices(path):
    return [record["frame"] for record in json.loads(path.read_text())]


def test_video_stages_run_at_the_same_time(video_path, run_predict, monkeypatch, tmp_path):
    barrier = threading.Barrier(4, timeout=TIMEOUT_SECONDS)
    # One function of each stage, with the index of the frame at which it waits for the others.
    stages = [
        (videos, "_get_orientation", 10),
        (OracleEngine, "__call__", 4),
        (Result, "draw", 3),
        (file_inference, "open_video_writer", 0),
    ]
    for owner, name, index in stages:
        add_call_hook(
            monkeypatch, owner, name, lambda i, index=index: i == index and barrier.wait()
        )
    run_predict(video_path)
    assert read_frame_indices(tmp_path / "out/predictions.json") == list(range(FRAME_COUNT))


def test_directory_stages_run_at_the_same_time(run_predict, monkeypatch, tmp_path):
    (directory := tmp_path / "in").mkdir()
    for index, rgb in enumerate(make_frames(4)):
        PIL.Image.fromarray(rgb).save(directory / f"{index}.png")
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    add_call_hook(
        monkeypatch, OracleEngine, "__call__", lambda index: index == 2 and barrier.wait()
    )
    add_call_hook(monkeypatch, Result, "draw", lambda index: index == 0 and barrier.wait())
    run_predict(directory)
    records = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [record["file_name"] for record in records] == [f"{index}.png" for index in range(4)]


def test_frames_that_are_drawn_out_of_order_are_encoded_in_order(
    video_path, run_predict, monkeypatch, tmp_path
):
    later_frame_is_drawn = threading.Event()

    def draw_first_frame_last(result):
        if result.frame == 0:
            assert later_frame_is_drawn.wait(TIMEOUT_SECONDS)
        if result.frame == 5:
            later_frame_is_drawn.set()
        return PIL.Image.fromarray(result.image)

    monkeypatch.setattr(Result, "draw", draw_first_frame_last)
    run_predict(video_path)
    _, frames = decode_video(tmp_path / "out/a_detections.mp4")
    left_edges = [np.argmax(frame[16, :, 0] > 128) for frame in frames]
    assert left_edges == list(range(0, 2 * FRAME_COUNT, 2))


def test_interrupt_keeps_every_predicted_frame_and_no_partial_video(
    video_path, run_predict, monkeypatch, tmp_path
):
    def interrupt_sixth_call(index):
        if index == 5:
            raise KeyboardInterrupt

    add_call_hook(monkeypatch, OracleEngine, "__call__", interrupt_sixth_call)
    run_predict(video_path, status=130)
    (output_path,) = (tmp_path / "out").iterdir()
    assert output_path.name == "predictions.partial.json"
    assert read_frame_indices(output_path) == list(range(5))


@pytest.mark.parametrize("failing_index", [2, FRAME_COUNT - 1])
def test_encoding_error_fails_only_its_video(
    failing_index, video_path, run_predict, monkeypatch, tmp_path
):
    def fail_once(index):
        if index == failing_index:
            raise OSError(errno.ENOSPC, "No space left on device")

    other_path = encode_lossless_video(tmp_path / "b.avi", make_frames(2))
    add_call_hook(monkeypatch, np, "pad", fail_once)  # The encoding thread pads each frame.
    assert "a_detections.mp4: its disk is full" in run_predict(video_path, other_path, status=1)
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"b_detections.mp4", "predictions.json"}


def test_task_queue_bounds_the_pending_tasks():
    started_indices = []
    with TaskQueue(capacity=3, thread_count=1) as queue:
        for index in range(200):
            queue.submit(started_indices.append, index)
            assert len(started_indices) >= index + 1 - 3
    assert started_indices == list(range(200))


def test_task_queue_raises_the_first_error_and_skips_later_tasks():
    later_calls = []
    with pytest.raises(ZeroDivisionError), TaskQueue(capacity=3, thread_count=1) as queue:
        queue.submit(divmod, 1, 0)
        queue.submit(later_calls.append, 1)
    assert later_calls == []
