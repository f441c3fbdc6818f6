"""Videos are decoded completely, with their display metadata, and encoded with the same appearance."""

import json
import re
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from detr_plugins.errors import InputError
from detr_plugins.inference.videos import read_frames

from ..support.dependencies import require_library
from ..support.oracle import make_oracle_predictor
from ..support.runs import read_directory_files
from ..support.videos import (
    FRAME_COUNT,
    encode_timed_video,
    encode_video,
    list_packet_ranges,
    make_frames,
)

av = require_library("av")

FASTSTART = {"container_options": {"movflags": "+faststart"}}
CONTAINERS = {
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "h264.avi": {},
    "h264.mp4": FASTSTART,
    "h264.mov": FASTSTART,
    "h264.mkv": {},
    "vp8.webm": {"codec": "libvpx"},
    "h264.flv": {},
}
GREEN = (29, 179, 58)
# ITU-T H.273: the code point of a matrix, and its weights of red and blue in luma.
BT709, UNSPECIFIED, BT601, BT2020 = 1, 2, 6, 9
LUMA_WEIGHTS = {
    BT709: (0.2126, 0.0722),
    UNSPECIFIED: (0.299, 0.114),
    BT601: (0.299, 0.114),
    BT2020: (0.2627, 0.0593),
}


def run_predict(run_command, path, status=0):
    """Return the console output, and the path of the drawn video."""
    directory = path.parent / "out"
    output = run_command("predict", path, "--weights", "oracle", "--out", directory, status=status)
    return output, directory / f"{path.stem}_detections.mp4"


def read_until_error(path):
    """Return the number of frames that are yielded, and the error that follows them."""
    frames = []
    with pytest.raises(InputError, match=re.escape(path.name)) as error:
        frames.extend(read_frames(path))
    return len(frames), str(error.value)


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("name", CONTAINERS)
def test_truncated_video_is_predicted_up_to_the_truncation_and_reported(
    name, batch_size, monkeypatch, tmp_path, run_command
):
    path = encode_video(tmp_path / name, make_frames(), max_b_frames=0, **CONTAINERS[name])
    path.write_bytes(path.read_bytes()[: list_packet_ranges(path)[6][0]])
    predictor = make_oracle_predictor(monkeypatch, batch_size=batch_size)
    results = []
    with pytest.raises(InputError, match="6 of 12 frames were not read"):
        results.extend(predictor.stream(path))
    assert [result.frame for result in results] == list(range(6))

    errors, drawn_path = run_predict(run_command, path, status=1)
    assert re.search(f"{name}.* 6 of 12 frames", errors)
    records = json.loads((tmp_path / "out/predictions.json").read_text())
    assert {record["frame"] for record in records} == set(range(6))
    assert len(list(read_frames(drawn_path))) == 6


@pytest.mark.parametrize("name", [*CONTAINERS, "wmv2.wmv"])
def test_truncation_at_any_byte_is_reported_and_complete_video_is_not(name, tmp_path):
    path = encode_video(tmp_path / name, make_frames(), **CONTAINERS.get(name, {"codec": "wmv2"}))
    assert len(list(read_frames(path))) == FRAME_COUNT
    content = path.read_bytes()
    for size in np.random.default_rng(0).integers(len(content), size=25):
        path.write_bytes(content[:size])
        read_until_error(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("longer_audio.mkv", {"audio_seconds": 3}),
        ("longer_audio.mp4", {"audio_seconds": 3}),
        ("longer_audio.flv", {"audio_seconds": 3}),
        ("longer_audio.avi", {"audio_seconds": 3}),
        ("longer_audio.wmv", {"audio_seconds": 3, "codec": "wmv2"}),
        ("live.mkv", {"container_options": {"live": "1"}}),
        ("fragmented.mp4", {"container_options": {"movflags": "frag_every_frame+empty_moov"}}),
    ],
)
def test_complete_video_with_unusual_header_is_not_reported(name, options, tmp_path):
    path = encode_video(tmp_path / name, make_frames(), **options)
    assert len(list(read_frames(path))) == FRAME_COUNT


def test_raw_stream_that_ends_within_a_frame_is_reported(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(6, 48, 64, 3), dtype=np.uint8)
    path = encode_video(tmp_path / "a.m2v", noise, "mpeg2video")
    offset, size = list_packet_ranges(path)[3]
    path.write_bytes(path.read_bytes()[: offset + size // 2])
    assert "truncated after 4 frames" in read_until_error(path)[1]


def test_frames_after_a_damaged_packet_are_read(tmp_path):
    path = encode_video(tmp_path / "a.mov", make_frames(), "mjpeg", pix_fmt="yuvj420p")
    offset, size = list_packet_ranges(path)[3]
    content = bytearray(path.read_bytes())
    content[offset : offset + size] = bytes(size)
    path.write_bytes(content)
    frame_count, message = read_until_error(path)
    assert frame_count == FRAME_COUNT - 1
    assert "1 of 12 frames" in message


def test_frames_of_a_second_video_stream_are_counted(tmp_path):
    path = encode_video(tmp_path / "a.mkv", make_frames(), stream_count=2)
    frame_count, message = read_until_error(path)
    assert frame_count == FRAME_COUNT
    assert "12 frames of the others" in message


def apply_display_matrix(pixels, a, b, c, d):
    """Move the pixel (x, y) to (ax + cy, bx + dy), as ISO/IEC 14496-12 defines the matrix."""
    y, x = np.indices(pixels.shape[:2])
    columns = a * x + c * y
    rows = b * x + d * y
    displayed = np.zeros((np.ptp(rows) + 1, np.ptp(columns) + 1, 3), np.uint8)
    displayed[rows - rows.min(), columns - columns.min()] = pixels
    return displayed


@pytest.mark.parametrize(
    ("swaps_axes", "x_sign", "y_sign"), list(product([0, 1], [1, -1], [1, -1]))
)
def test_display_matrix_and_pixel_aspect_ratio_apply(
    swaps_axes, x_sign, y_sign, monkeypatch, tmp_path, run_command
):
    a, b, c, d = (0, y_sign, x_sign, 0) if swaps_axes else (x_sign, 0, 0, y_sign)
    path = encode_video(
        tmp_path / "a.mp4",
        make_frames(2),
        display_matrix=[a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30],
        sample_aspect_ratio=Fraction(4, 3),
    )
    with av.open(str(path)) as container:
        stored = next(container.decode(video=0)).to_ndarray(format="rgb24")
    result = next(make_oracle_predictor(monkeypatch).stream(path))
    np.testing.assert_array_equal(result.image, apply_display_matrix(stored, a, b, c, d))

    _, drawn_path = run_predict(run_command, path)
    with av.open(str(drawn_path)) as container:
        actual = container.streams.video[0].display_aspect_ratio
    assert actual == (Fraction(9, 16) if swaps_axes else Fraction(16, 9))


def to_yuv(rgb, matrix, is_full_range):
    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    red, green, blue = np.divide(rgb, 255)
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    chroma = np.array([(blue - luma) / (1 - blue_weight), (red - luma) / (1 - red_weight)]) / 2
    if is_full_range:
        return np.round([255 * luma, *(128 + 255 * chroma)])
    return np.round([16 + 219 * luma, *(128 + 224 * chroma)])


def read_first_yuv(path):
    """Return the first frame, and the stored Y, U and V of its first pixel."""
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    return frame, [bytes(plane)[0] for plane in frame.planes]


@pytest.mark.parametrize("is_full_range", [False, True])
@pytest.mark.parametrize("matrix", LUMA_WEIGHTS)
def test_input_colors_are_preserved_for_the_model_and_the_output(
    matrix, is_full_range, monkeypatch, tmp_path, run_command
):
    source = av.VideoFrame(64, 48, "yuv420p")
    for plane, value in zip(source.planes, to_yuv(GREEN, matrix, is_full_range), strict=True):
        plane.update(bytes([int(value)]) * plane.buffer_size)
    tags = {"colorspace": matrix, "color_primaries": matrix, "color_trc": BT709}
    path = encode_video(tmp_path / "a.mkv", [source], "ffv1", color_range=1 + is_full_range, **tags)
    predictor = make_oracle_predictor(monkeypatch, metadata={"threshold": 1})
    np.testing.assert_allclose(next(predictor.stream(path)).image[0, 0], GREEN, atol=3)

    frame, yuv = read_first_yuv(run_predict(run_command, path)[1])
    assert {name: getattr(frame, name) for name in tags} == tags
    np.testing.assert_allclose(yuv, to_yuv(GREEN, matrix, is_full_range=False), atol=3)


def test_rgb_video_is_written_as_tagged_bt709(monkeypatch, tmp_path, run_command):
    frames = np.full((1, 48, 64, 3), GREEN, np.uint8)
    path = encode_video(tmp_path / "a.avi", frames, "ffv1", pix_fmt="bgr0")
    make_oracle_predictor(monkeypatch, metadata={"threshold": 1})
    frame, yuv = read_first_yuv(run_predict(run_command, path)[1])
    assert frame.colorspace == BT709
    np.testing.assert_allclose(yuv, to_yuv(GREEN, BT709, is_full_range=False), atol=2)


@pytest.mark.parametrize(
    ("name", "timestamps_ms", "audio_seconds"),
    [
        ("fast.mp4", range(0, 90, 15), 0),
        ("variable.mkv", [0, 10, 20, 500, 2000], 0),
        ("audio.mkv", range(0, 200, 40), 9),
        ("trimmed.mp4", range(-120, 160, 40), 3),
    ],
)
def test_output_is_h264_with_the_input_timestamps(
    name, timestamps_ms, audio_seconds, trained_model, tmp_path, run_command
):
    weights, _ = trained_model
    encode_timed_video(tmp_path / name, timestamps_ms, audio_seconds)
    for _ in range(2):
        run_command("predict", tmp_path, "--weights", weights, "--out", tmp_path)
    (output_path,) = tmp_path.glob("*_detections*")
    with av.open(str(output_path)) as container:
        assert container.streams.video[0].codec_context.name == "h264"
        actual = [round(1000 * frame.time) for frame in container.decode(video=0)]
    assert actual == [timestamp for timestamp in timestamps_ms if timestamp >= 0]


def test_undecodable_video_is_reported_and_leaves_no_output(trained_model, tmp_path, run_command):
    weights, _ = trained_model
    path = encode_timed_video(tmp_path / "a.mp4", range(0, 400, 40))
    path.write_bytes(path.read_bytes()[:900])
    errors = run_command("predict", tmp_path, "--weights", weights, "--out", tmp_path, status=1)
    assert "a.mp4" in errors
    assert list(read_directory_files(tmp_path)) == ["a.mp4"]
