"""`predict --labels --select`, on scenes with planted scores and planted copies."""

import tracemalloc

import cv2
import numpy as np
import PIL.Image
import pytest

from detr_plugins.inference.auto_labeling import write_auto_labels
from detr_plugins.inference.selection import compute_uncertainty

from ..support.labeled_data import read_objects
from ..support.oracle import OracleEngine, make_oracle_predictor
from ..support.videos import encode_lossless_video, encode_video, list_packet_ranges

THRESHOLD = 0.5
CERTAIN = 0.98


@pytest.fixture
def predictor(monkeypatch):
    return make_oracle_predictor(monkeypatch, masks=False, metadata={"threshold": THRESHOLD})


def make_scene(seed, score, size=(64, 48)):
    """Return RGB: a texture that is too dark for the oracle, and a red square with `score`."""
    generator = np.random.default_rng(seed)
    texture = generator.integers(4, 25, (12, 16, 3), dtype=np.uint8)
    rgb = cv2.resize(texture, size)
    left, top = generator.integers(4, 32, 2)
    rgb[top : top + 12, left : left + 12, 0] = round(255 * score)
    return rgb


def add_noise(rgb, seed):
    return rgb + np.random.default_rng(seed).integers(2, size=rgb.shape, dtype=np.uint8)


def read_object_counts(directory):
    return {path.stem: len(objects) for path, objects in read_objects(directory, "test").items()}


def test_uncertainty_is_highest_at_the_threshold_and_adds_up():
    uncertainties = [
        compute_uncertainty(np.array([score]), 0.4) for score in (0.1, 0.3, 0.4, 0.7, 1)
    ]
    assert uncertainties == pytest.approx([0, 0.25, 1, 0.25, 0])
    assert compute_uncertainty(np.array([0.4, 0.7]), 0.4) == pytest.approx(1.25)
    assert compute_uncertainty(np.array([]), 0.4) == 0


@pytest.mark.parametrize("seed", range(5))
def test_one_frame_of_each_uncertain_scene_is_selected(seed, predictor, tmp_path, capsys):
    generator = np.random.default_rng(seed)
    scores = generator.permutation([0.45, 0.5, 0.6, *[CERTAIN] * 5])
    scenes = [make_scene([seed, index], score) for index, score in enumerate(scores)]
    scene_indices = generator.permutation(np.repeat(range(len(scenes)), 4))
    frames = [add_noise(scenes[scene], index) for index, scene in enumerate(scene_indices)]
    path = encode_lossless_video(tmp_path / "a.avi", frames)
    assert not write_auto_labels(predictor, [path], tmp_path / "out", "coco", select_count=3)
    counts_by_score = {
        scores[scene_indices[int(stem[-6:])]]: count
        for stem, count in read_object_counts(tmp_path / "out").items()
    }
    # A detection below the threshold makes its frame uncertain, but is not labeled.
    assert counts_by_score == {0.45: 0, 0.5: 1, 0.6: 1}
    assert "Selected 3 of 32 candidates" in capsys.readouterr().out


def test_selection_spans_images_and_strided_videos(predictor, tmp_path, run_command):
    (directory := tmp_path / "in").mkdir()
    scores = [CERTAIN, 0.5, 0.6, 0.5, 0.52]  # The stride skips the two at the threshold.
    frames = [make_scene(index, score) for index, score in enumerate(scores)]
    encode_lossless_video(directory / "clip.avi", frames)
    PIL.Image.fromarray(make_scene(4, 0.54)).save(directory / "copy_of_frame.png")
    PIL.Image.fromarray(make_scene(5, 0.55)).save(directory / "uncertain.png")
    PIL.Image.fromarray(make_scene(6, CERTAIN)).save(directory / "certain.png")
    options = ["--weights", "oracle", "--labels", "yolo", "--frame-stride", 2, "--select"]
    # The labels' threshold does not change which images are uncertain.
    output = run_command(
        "predict", directory, *options, 3, "--out", tmp_path / "a", "--threshold", 0.58
    )
    expected_counts = {"uncertain": 0, "clip_frame_000002": 1, "clip_frame_000004": 0}
    assert read_object_counts(tmp_path / "a") == expected_counts
    assert "took 3 of 5 frames" in output

    output = run_command("predict", directory, *options, 100, "--out", tmp_path / "b")
    assert "Selected 5 of 6 candidates by uncertainty, and left out 1 near-duplicate." in output
    assert set(read_object_counts(tmp_path / "b")) == {
        *expected_counts,
        "certain",
        "clip_frame_000000",
    }


def test_frames_without_detections_are_selected_across_the_video(predictor, tmp_path):
    path = encode_lossless_video(tmp_path / "a.avi", [make_scene(index, 0) for index in range(40)])
    write_auto_labels(predictor, [path], tmp_path / "out", "labelme", select_count=3)
    frame_indices = [int(file.stem[-6:]) for file in (tmp_path / "out").glob("*.jpg")]
    assert len(frame_indices) == 3
    assert np.diff(sorted(frame_indices)).min() > 5


def test_blank_frames_are_alike(predictor, tmp_path):
    frames = [*np.full((5, 48, 64, 3), 128, np.uint8), make_scene(0, CERTAIN)]
    path = encode_lossless_video(tmp_path / "a.avi", frames)
    write_auto_labels(predictor, [path], tmp_path / "out", "yolo", select_count=2)
    assert set(read_object_counts(tmp_path / "out")) == {"a_frame_000000", "a_frame_000005"}


def test_truncated_video_is_reported_once(predictor, tmp_path):
    frames = [make_scene(index, score) for index, score in enumerate([CERTAIN, 0.6, 0.5])]
    path = encode_lossless_video(tmp_path / "a.avi", frames)
    path.write_bytes(path.read_bytes()[: list_packet_ranges(path)[2][0]])
    (failure,) = write_auto_labels(predictor, [path], tmp_path / "out", "yolo", select_count=1)
    assert "1 of 3 frames were not read" in str(failure)
    assert read_object_counts(tmp_path / "out") == {"a_frame_000001": 1}


def test_interrupt_selects_among_the_completed_frames(predictor, monkeypatch, tmp_path):
    frames = [make_scene(index, score) for index, score in enumerate([CERTAIN, 0.6, 0.9, 0.5])]
    path = encode_lossless_video(tmp_path / "a.avi", frames)
    run_engine = OracleEngine.__call__

    def interrupt_fourth_call(engine, *arguments):
        detections = run_engine(engine, *arguments)
        if engine.calls == 4:
            raise KeyboardInterrupt
        return detections

    monkeypatch.setattr(OracleEngine, "__call__", interrupt_fourth_call)
    with pytest.raises(KeyboardInterrupt):
        write_auto_labels(predictor, [path], tmp_path / "out", "yolo", select_count=1)
    assert read_object_counts(tmp_path / "out") == {"a_frame_000001": 1}


def test_peak_memory_is_far_below_the_pixels_of_the_video(predictor, tmp_path):
    frames = [make_scene(index % 4, 0.5, (256, 192)) for index in range(200)]
    path = encode_video(tmp_path / "a.avi", frames, "ffv1", pix_fmt="bgr0")
    tracemalloc.start()
    try:
        write_auto_labels(predictor, [path], tmp_path / "out", "yolo", select_count=100)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(read_object_counts(tmp_path / "out")) == 4
    assert peak_bytes < sum(frame.nbytes for frame in frames) / 4
