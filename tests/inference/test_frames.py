"""Every file of a directory, and every frame of a file, is predicted or counted by every entry point."""

import io
import json
import os
import pickle
import re

import cv2
import numpy as np
import PIL.Image
import pytest

from detr_plugins.errors import InputError
from detr_plugins.inference.explanation_plots import list_plot_paths
from detr_plugins.inference.videos import read_frames

from ..support.dependencies import require_library
from ..support.oracle import make_oracle_predictor
from ..support.videos import SAVE_OPTIONS, encode_video, make_frames, save_frames

FRAMES = make_frames(5)
LEFT_EDGES = [0, 2, 4, 6, 8]  # of the square in each frame


def run_predict(run_command, source, *options, status=0):
    """Return the console output, and the records that it wrote."""
    directory = source.parent / "out"
    arguments = ["predict", source, "--weights", "oracle", "--out", directory, *options]
    output = run_command(*arguments, status=status)
    return output, json.loads((directory / "predictions.json").read_text())


def list_left_edges(results):
    return [round(result.boxes.item(0)) for result in results]


@pytest.mark.parametrize("suffix", SAVE_OPTIONS)
def test_every_frame_of_an_image_file_is_predicted(suffix, monkeypatch, tmp_path, run_command):
    require_library("av")
    (directory := tmp_path / "in").mkdir()
    path = save_frames(directory / f"a.{suffix}", FRAMES)
    predictor = make_oracle_predictor(monkeypatch, batch_size=2)
    content = path.read_bytes()
    sources = [path, directory, [path], content, io.BytesIO(content), iter([path])]
    result_lists = [list(predictor.stream(source)) for source in sources]
    result_lists.append(pickle.loads(pickle.dumps(predictor(directory))))
    for results in result_lists:
        assert [result.frame for result in results] == list(range(5))
        assert list_left_edges(results) == LEFT_EDGES
        np.testing.assert_allclose([result.image for result in results], FRAMES, atol=3)

    for _ in range(2):  # The second run replaces the outputs of the first.
        _, records = run_predict(run_command, directory)
    assert [record["frame"] for record in records] == list(range(5))
    assert [round(record["bbox"][0]) for record in records] == LEFT_EDGES
    outputs = sorted((tmp_path / "out").glob("a_*"))
    if suffix == "tif":
        expected_names = [f"a_frame_{index}_detections.jpg" for index in range(5)]
        assert [path.name for path in outputs] == expected_names
    else:
        (output,) = outputs
        assert [1000 * frame.time for frame in read_frames(output)] == [0, 40, 80, 120, 160]


@pytest.mark.parametrize("suffix", ["gif", "tif"])
def test_single_result_entry_point_rejects_several_frames(suffix, monkeypatch, tmp_path):
    path = save_frames(tmp_path / f"a.{suffix}", FRAMES)
    predictor = make_oracle_predictor(monkeypatch)
    for source in (path, [path], path.read_bytes(), io.BytesIO(path.read_bytes())):
        with pytest.raises(InputError, match="has 5 frames"):
            predictor(source)
    with PIL.Image.open(path) as image:  # The caller has chosen its frame.
        image.seek(3)
        assert list_left_edges([predictor(image)]) == [6]


def test_explain_rejects_several_frames(trained_model, tmp_path, run_command):
    path = save_frames(tmp_path / "a.tif", FRAMES)
    weights, _ = trained_model
    arguments = ["--weights", weights, "--out", tmp_path]
    assert "has 5 frames" in run_command("explain", path, *arguments, status=2)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 65535), (np.float32, 1)])
@pytest.mark.parametrize("channels", [slice(None, None, -1), 0], ids=["color", "gray"])
def test_high_bit_depth_tiff_pages_are_read(dtype, white, channels, monkeypatch, tmp_path):
    pages = [(frame[..., channels] * (white / 255)).astype(dtype) for frame in FRAMES]
    path = tmp_path / "a.tif"
    cv2.imwritemulti(str(path), pages, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    predictor = make_oracle_predictor(monkeypatch)
    for source in (path, path.read_bytes()):
        actual = [result.image[..., 0] for result in predictor.stream(source)]
        np.testing.assert_array_equal(actual, FRAMES[..., 0])


def test_previews_and_overviews_are_not_frames(monkeypatch, tmp_path):
    image = PIL.Image.fromarray(FRAMES[0])
    overview = image.reduce(2)
    overview.encoderinfo = {"tiffinfo": {254: 1}}  # NewSubfileType
    mask = image.convert("1")
    mask.encoderinfo = {"tiffinfo": {254: 4}}
    image.save(tmp_path / "a.tif", save_all=True, append_images=[overview, mask])
    image.save(tmp_path / "b.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    predictor = make_oracle_predictor(monkeypatch)
    for path in tmp_path.iterdir():
        with PIL.Image.open(path) as stored:
            assert stored.n_frames > 1
        assert predictor(path).size == (48, 64)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF|Truncated File")
@pytest.mark.parametrize("suffix", SAVE_OPTIONS)
def test_truncated_image_file_never_loses_frames_silently(suffix, monkeypatch, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(5, 16, 16, 3), dtype=np.uint8)
    path = save_frames(tmp_path / f"a.{suffix}", noise)
    content = path.read_bytes()
    predictor = make_oracle_predictor(monkeypatch, masks=False)
    for size in np.random.default_rng(0).integers(len(content) - 100, size=40):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=path.name):
            list(predictor.stream(path))


def test_gif_truncated_between_frames_is_reported(monkeypatch, tmp_path):
    path = save_frames(tmp_path / "a.gif", FRAMES, loop=0)
    content = path.read_bytes()
    predictor = make_oracle_predictor(monkeypatch)
    _, *frame_offsets = (match.start() for match in re.finditer(b"!\xf9\x04", content))
    assert len(frame_offsets) == 4
    for frame_count, offset in enumerate(frame_offsets, 1):
        for size in range(offset, offset + 20):
            path.write_bytes(content[:size])
            results = []
            with pytest.raises(InputError, match="frames were not read"):
                results.extend(predictor.stream(path))
            assert len(results) == frame_count


def test_pages_that_are_not_predicted_are_counted(monkeypatch, tmp_path, run_command):
    make_oracle_predictor(
        monkeypatch,
        metadata={"preparation": [{"type": "Resize", "scale": (64, 48), "keep_ratio": True}]},
    )
    path = save_frames(
        tmp_path / "a.tif", [FRAMES[0], np.zeros((1, 900, 3), np.uint8), *FRAMES[2:]]
    )
    path.write_bytes(path.read_bytes()[:-100])
    errors, records = run_predict(run_command, path, status=1)
    assert "1 of 5 frames were not read" in errors
    assert "1 frame could not be resized" in errors
    assert [record["frame"] for record in records] == [0, 2, 3]


def test_every_file_of_a_directory_is_predicted_or_counted(monkeypatch, tmp_path, run_command):
    (directory := tmp_path / "in").mkdir()
    videos = {"a.ts": "mpegts", "b.h264": "h264", "c.recording": "mpegts", "d": "matroska"}
    for name, container_format in videos.items():
        encode_video(directory / name, FRAMES, container_format=container_format)
    save_frames(directory / "e.gif", FRAMES)
    PIL.Image.fromarray(FRAMES[0]).save(directory / "f_without_suffix", "PNG")
    for name in ("notes.txt", "weights.pth", ".hidden.png"):
        (directory / name).write_text("text")
    expected = [(name, frame) for name in [*videos, "e.gif"] for frame in range(5)]
    expected.append(("f_without_suffix", None))
    skipped_pattern = r"Skipped 3 paths .*: \.hidden\.png, notes\.txt, weights\.pth"
    predictor = make_oracle_predictor(monkeypatch, classes="red")

    output, records = run_predict(run_command, directory, "--classes", "red")
    assert re.search(skipped_pattern, output)
    assert "Read 6 of 6 inputs" in output
    assert {(record["file_name"], record.get("frame")) for record in records} == set(expected)

    with pytest.warns(UserWarning, match=skipped_pattern):
        results = list(predictor.stream(directory))
    assert [(os.path.basename(result.path), result.frame) for result in results] == expected

    with (
        pytest.warns(UserWarning, match=skipped_pattern),
        pytest.warns(UserWarning, match="out 4 videos"),
    ):
        results = predictor(directory)
    assert [(os.path.basename(result.path), result.frame) for result in results] == expected[20:]


def test_auto_labeling_reports_skipped_files(monkeypatch, tmp_path, run_command):
    (directory := tmp_path / "in").mkdir()
    save_frames(directory / "a.png", FRAMES[:1])
    (directory / "notes.txt").write_text("text")
    make_oracle_predictor(monkeypatch)
    arguments = ["predict", directory, "--weights", "oracle", "--labels", "yolo", "--out"]
    assert "Skipped 1 path" in run_command(*arguments, tmp_path / "first")


def test_file_names_of_the_maximum_length_are_predicted(monkeypatch, tmp_path, run_command):
    (directory := tmp_path / "in").mkdir()
    single_images = ["写" * 78 + ".png", "x" * 251 + ".png", "x" * 250 + "y.png"]
    for name in single_images:
        save_frames(directory / name, FRAMES[:1])
    save_frames(directory / ("写" * 83 + ".tif"), FRAMES[:2])
    encode_video(directory / ("x" * 251 + ".mp4"), FRAMES[:2])
    make_oracle_predictor(monkeypatch)
    for _ in range(2):
        _, records = run_predict(run_command, directory)
    assert {record["file_name"] for record in records} == set(os.listdir(directory))
    assert len(list((tmp_path / "out").glob("*_detections*"))) == 3 + 2 + 1
    for path in list_plot_paths(tmp_path, "写" * 83):
        path.touch(exist_ok=False)
