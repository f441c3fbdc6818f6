"""`--frame-stride`: the frames that it takes equal those of a full decode, with their timing."""

import json

import numpy as np
import PIL.Image
import pytest

from detr_plugins.errors import InputError
from detr_plugins.inference.packet_filter import build_packet_filter
from detr_plugins.inference.videos import ALL_FRAMES, read_frames

from ..support.dependencies import require_library
from ..support.oracle import make_oracle_predictor
from ..support.videos import (
    SAVE_OPTIONS,
    decode_video,
    encode_timed_video,
    encode_video,
    list_packet_ranges,
    make_frames,
    save_frames,
)

av = require_library("av")

FRAME_COUNT = 24
MJPEG = {"codec": "mjpeg", "pix_fmt": "yuvj420p"}
X264 = "keyint=8:scenecut=0:b-adapt=0"
X265 = "keyint=8:scenecut=0:log-level=none:pools=none:frame-threads=1"
ENCODINGS = {
    "b_frames.mp4": {"options": {"x264-params": X264}, "audio_seconds": 1},
    "p_frames.mkv": {"options": {"x264-params": f"{X264}:bframes=0"}},
    "open_gop.mp4": {"options": {"x264-params": f"{X264}:open-gop=1"}},
    "intra_refresh.mp4": {"options": {"x264-params": f"{X264}:intra-refresh=1"}},
    "repeated_headers.mp4": {"options": {"x264-params": f"{X264}:repeat-headers=1"}},
    "interlaced.mp4": {"options": {"x264-params": f"{X264}:interlaced=1"}},
    "hevc_open_gop.mp4": {"codec": "libx265", "options": {"x265-params": X265}},
    "hevc.mkv": {"codec": "libx265", "options": {"x265-params": f"{X265}:open-gop=0"}},
    "h264.avi": {},
    "h264.wmv": {},
    "h264.ts": {},
    "vp8.webm": {"codec": "libvpx"},
    "mjpeg.avi": MJPEG,
    "prores.mov": {"codec": "prores", "pix_fmt": "yuv422p10le"},
}


def run_predict(run_command, source, frame_stride, status=0):
    """Return the console output, and the frame index of each record."""
    directory = source.parent / "out"
    options = ["--weights", "oracle", "--out", directory, "--frame-stride", frame_stride]
    output = run_command("predict", source, *options, "--classes", "red", status=status)
    records = json.loads((directory / "predictions.json").read_text())
    return output, [record.get("frame") for record in records]


def read_milliseconds(path):
    """Return the time of each frame, and the duration of the video."""
    with av.open(str(path)) as container:
        times = [round(1000 * frame.time) for frame in container.decode(video=0)]
        return times, container.duration / 1000


@pytest.mark.parametrize("name", ENCODINGS)
def test_requested_frames_equal_those_that_pyav_decodes(name, tmp_path):
    path = encode_video(tmp_path / name, make_frames(FRAME_COUNT), **ENCODINGS[name])
    _, expected_frames = decode_video(path)
    generator = np.random.default_rng(0)
    strided_requests = [ALL_FRAMES[::stride] for stride in (2, 5, 8, 17, 100)]
    random_requests = [
        sorted(generator.choice(FRAME_COUNT, count, replace=False).tolist()) for count in (1, 2, 5)
    ]
    for frame_indices in [*strided_requests, *random_requests]:
        frames = list(read_frames(path, frame_indices))
        expected_indices = [index for index in range(FRAME_COUNT) if index in frame_indices]
        assert [frame.frame_index for frame in frames] == expected_indices
        for frame in frames:
            np.testing.assert_array_equal(frame.rgb, expected_frames[frame.frame_index])
        if frame_indices in strided_requests:
            times = [float(frame.time - frames[0].time) for frame in frames]
            assert times == pytest.approx([index / 25 for index in expected_indices])
            assert sum(1 + frame.skipped_count for frame in frames) == FRAME_COUNT
            assert float(sum(frame.duration for frame in frames)) == pytest.approx(0.96, abs=0.05)


@pytest.mark.parametrize(
    ("name", "frame_indices", "expected_count"),
    [
        ("mjpeg.avi", [0, 7, 14], 3),
        ("p_frames.mkv", [0, 18], 1 + 3),  # The keyframe 16, and the frames 17 and 18.
        ("hevc.mkv", [0, 8, 16], 3),
        ("b_frames.mp4", [0, 7], 4),  # The reference frames 0, 2, 4 and 7.
    ],
)
def test_only_the_packets_that_requested_frames_depend_on_are_decoded(
    name, frame_indices, expected_count, tmp_path
):
    path = encode_video(tmp_path / name, make_frames(FRAME_COUNT), **ENCODINGS[name])
    with av.open(str(path)) as container:
        packet_filter = build_packet_filter(container, container.streams.video[0], frame_indices)
    assert len(packet_filter.required_timestamps) == expected_count


@pytest.mark.parametrize(
    ("name", "timestamps_ms"),
    [("variable.mp4", [0, 10, 20, 500, 700, 2000, 2040]), ("trimmed.mp4", range(-120, 320, 40))],
)
def test_drawn_video_keeps_the_input_timing(
    name, timestamps_ms, monkeypatch, tmp_path, run_command
):
    path = encode_timed_video(tmp_path / name, timestamps_ms)
    times = [timestamp for timestamp in timestamps_ms if timestamp >= 0]
    make_oracle_predictor(monkeypatch)
    drawn_path = tmp_path / f"out/{path.stem}_detections.mp4"
    run_predict(run_command, path, 1)
    _, expected_duration = read_milliseconds(drawn_path)
    output, _ = run_predict(run_command, path, 4)
    assert read_milliseconds(drawn_path) == (times[::4], expected_duration)
    assert f"--frame-stride 4 took 2 of {len(times)} frames" in output


@pytest.mark.parametrize("suffix", ["mp4", *SAVE_OPTIONS])
def test_records_keep_their_frame_indices_and_single_images_are_all_read(
    suffix, monkeypatch, tmp_path, run_command
):
    (directory := tmp_path / "in").mkdir()
    write_frames = encode_video if suffix == "mp4" else save_frames
    write_frames(directory / f"a.{suffix}", make_frames(8))
    for name in ("b.png", "c.png"):
        save_frames(directory / name, make_frames(1))
    make_oracle_predictor(monkeypatch, metadata={"threshold": 0.8})
    output, frame_indices = run_predict(run_command, directory, 3)
    assert frame_indices == [None, None, 0, 3, 6]
    assert "took 3 of 8 frames" in output
    records = json.loads((tmp_path / "out/predictions.json").read_text())
    np.testing.assert_allclose([record["bbox"][0] for record in records[2:]], [0, 6, 12], atol=1.5)
    outputs = sorted((tmp_path / "out").glob("a_*"))
    if suffix == "tif":
        assert [path.name for path in outputs] == [f"a_frame_{i}_detections.jpg" for i in (0, 3, 6)]
    else:
        assert read_milliseconds(*outputs) == ([0, 120, 240], 320)


@pytest.mark.parametrize("name", ["a.avi", "a.tif"])
def test_truncation_within_the_skipped_frames_is_reported(name, monkeypatch, tmp_path, run_command):
    path = tmp_path / name
    if name == "a.tif":
        size = save_frames(path, make_frames(6)).stat().st_size - 100
    else:
        size, _ = list_packet_ranges(encode_video(path, make_frames(6), **MJPEG))[5]
    path.write_bytes(path.read_bytes()[:size])
    make_oracle_predictor(monkeypatch, metadata={"threshold": 0.8})
    errors, frame_indices = run_predict(run_command, path, 4, status=1)
    assert "1 of 6 frames were not read" in errors
    assert frame_indices == [0, 4]


@pytest.mark.parametrize("frame_stride", [1, 3])
def test_frames_after_a_damaged_packet_keep_their_indices(frame_stride, tmp_path):
    path = encode_video(tmp_path / "a.mov", make_frames(), **MJPEG)
    _, expected_frames = decode_video(path)
    offset, size = list_packet_ranges(path)[3]
    content = bytearray(path.read_bytes())
    content[offset : offset + size] = bytes(size)
    path.write_bytes(content)
    frames = []
    with pytest.raises(InputError, match="1 of 12 frames"):
        frames.extend(read_frames(path, ALL_FRAMES[::frame_stride]))
    expected_indices = [index for index in range(0, 12, frame_stride) if index != 3]
    assert [frame.frame_index for frame in frames] == expected_indices
    for frame in frames:
        np.testing.assert_array_equal(frame.rgb, expected_frames[frame.frame_index])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--frame-stride", 2], "every input is a single image"),
        (["--select", 2], "needs --labels"),
        (["--labels", "yolo", "--no-pictures"], "Omit --no-pictures"),
    ],
)
def test_option_without_an_effect_is_rejected(options, expected_message, tmp_path, run_command):
    PIL.Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    arguments = [tmp_path / "a.png", "--weights", "a.onnx", "--out", tmp_path / "out", *options]
    assert expected_message in run_command("predict", *arguments, status=2)
    assert not (tmp_path / "out").exists()
