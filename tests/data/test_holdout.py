import hashlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from detr_plugins import audit
from detr_plugins.data.run_data import build_training_data, load_splits
from detr_plugins.data.splits import DataFolder, load_coco_file
from detr_plugins.data.summary import inspect_data
from detr_plugins.evaluation.scoring import load_ground_truth
from detr_plugins.files import hash_files

from ..support.near_duplicates import (
    ALTERATIONS,
    get_stems,
    make_pan,
    make_scene,
    recompress,
    write_images,
)
from ..support.runs import make_run_config, resolve_training


def load_stems(data):
    directory = DataFolder(data)
    return [get_stems(directory.source(split).load()) for split in ("train", "val")]


def get_scene_ids(stems):
    return {stem.partition("_")[0] for stem in stems}


def select_by_name(stems):
    """Return the validation images of releases up to 0.3.0."""
    ordered = sorted(stems, key=lambda stem: hashlib.sha256(f"{stem}.bmp".encode()).digest())
    return set(ordered[: round(len(ordered) / 5)])


def make_scenes_with_copies(rng, scene_count):
    """Return images named SCENE_VARIANT: each scene, and up to three altered copies of it."""
    images = {}
    for index in range(scene_count):
        images[f"{index}_original"] = scene = make_scene(rng)
        for alter in rng.choice(ALTERATIONS, rng.integers(4), replace=False):
            images[f"{index}_{alter.__name__}"] = alter(rng, scene)
    return images


@pytest.mark.parametrize("seed", range(3))
def test_planted_copies_are_found_and_none_straddles_the_holdout(seed, tmp_path):
    images = make_scenes_with_copies(np.random.default_rng(seed), 40)
    write_images(tmp_path / "unsplit/all.json", images)
    training, validation = load_stems(tmp_path / "unsplit")
    assert not get_scene_ids(training) & get_scene_ids(validation)
    assert training | validation == set(images)
    assert len(validation) == pytest.approx(len(images) / 5, abs=2)

    originals = {stem: images.pop(stem) for stem in list(images) if stem.endswith("original")}
    write_images(tmp_path / "split/train.json", originals)
    write_images(tmp_path / "split/val.json", images)
    flagged = load_ground_truth(tmp_path / "split", "val", strict=False)
    assert flagged.count_near_duplicates() >= 0.95 * len(images)
    for image in flagged.images:
        original = tmp_path / f"split/{image.file_name.partition('_')[0]}_original.bmp"
        assert image.near_duplicate_of in (None, str(original))


def test_holdout_without_near_duplicates_follows_the_file_names(tmp_path):
    rng = np.random.default_rng(0)
    images = {f"{index}": make_scene(rng) for index in range(23)}
    assert load_stems(write_images(tmp_path / "all.json", images))[1] == select_by_name(images)


def test_holdout_does_not_depend_on_the_order_of_the_records(tmp_path):
    rng = np.random.default_rng(0)
    images = make_scenes_with_copies(rng, 2)
    images |= {f"frame{index}": frame for index, frame in enumerate(make_pan(rng, 60))}
    forward = write_images(tmp_path / "forward/all.json", images)
    backward = write_images(tmp_path / "backward/all.json", dict(reversed(images.items())))
    assert load_stems(forward) == load_stems(backward)


@pytest.mark.parametrize("frame_count", [30, 100])
def test_chain_is_cut_once_with_a_gap(frame_count, tmp_path):
    rng = np.random.default_rng(0)
    frames = make_pan(rng, frame_count)
    times = {f"{name}": time for time, name in enumerate(rng.permutation(frame_count))}
    write_images(tmp_path / "all.json", dict(zip(times, frames, strict=True)))
    training, validation = (sorted(map(times.get, stems)) for stems in load_stems(tmp_path))
    assert len(training) >= 0.6 * frame_count
    assert len(validation) >= 0.1 * frame_count
    assert max(validation[0] - training[-1], training[0] - validation[-1]) > 2
    report = inspect_data(tmp_path)[0]["val"].to_dict()
    assert report["near_duplicates"] == 0
    gap = frame_count - len(training) - len(validation)
    assert any(note.startswith(f"{gap} held-out images left out") for note in report["notes"])


def test_one_of_three_videos_is_held_out_whole(tmp_path):
    rng = np.random.default_rng(0)
    images = {
        f"{video}_{index}": frame
        for video, frame_count in enumerate([14, 10, 12])
        for index, frame in enumerate(make_pan(rng, frame_count))
    }
    training, validation = load_stems(write_images(tmp_path / "all.json", images))
    assert validation == {f"1_{index}" for index in range(10)}
    assert training == set(images) - validation


def test_frames_of_a_static_scene_are_split_and_reported(tmp_path):
    rng = np.random.default_rng(0)
    scene = make_scene(rng)
    noise = rng.integers(3, size=(15, *scene.shape), dtype=np.uint8)
    write_images(tmp_path / "all.json", {f"{i}": cv2.add(scene, noise[i]) for i in range(15)})
    report = inspect_data(tmp_path)[0]["val"].to_dict()
    assert report["images"] == report["near_duplicates"] == 3


def test_copies_in_a_later_directory_join_the_side_of_their_originals(tmp_path):
    rng = np.random.default_rng(0)
    originals = {f"{index}_original": make_scene(rng) for index in range(20)}
    copies = {f"{stem}_copy": recompress(rng, scene) for stem, scene in originals.items()}
    first = write_images(tmp_path / "first/all.json", originals)
    second = write_images(tmp_path / "second/all.json", copies)
    expected = [stems | {f"{stem}_copy" for stem in stems} for stems in load_stems(first)]
    assert load_stems([first, second]) == expected


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    """A COCO file with near-duplicates, and the stems that an earlier release held out of it."""
    images = make_scenes_with_copies(np.random.default_rng(0), 15)
    path = write_images(tmp_path_factory.mktemp("earlier") / "all.json", images)
    assert load_stems(path)[1] - select_by_name(images)
    return path, select_by_name(images)


def test_weights_of_an_earlier_release_keep_their_holdout(earlier_run):
    path, expected = earlier_run
    images = load_coco_file(path).images
    trained_on = {image.content_hash for image in images if image.file_name[:-4] not in expected}
    splits = load_splits({split: [{"data_root": path}] for split in ("train", "val")})
    data = build_training_data(splits, None, None, trained_on)
    (validation,) = data.get_annotations("val")
    assert get_stems(validation) == expected
    assert data.get_content_hashes("train") == trained_on
    assert validation.count_near_duplicates() > 0
    assert "by file name alone" in "".join(data.format_notes())
    assert load_ground_truth(path, "val", False, trained_on=trained_on).images == validation.images


def save_weights_of_release_0_1_0(path, directory):
    """Save a checkpoint that held its validation images out of the COCO file at `path`."""
    checkpoint = torch.load(Path(__file__).parents[1] / "released/0.1.0/best.pth")
    checkpoint["meta"]["dataset_meta"]["split_from"] = hash_files(path)
    torch.save(checkpoint, directory / "weights.pth")
    return directory / "weights.pth"


def test_weights_of_release_0_1_0_keep_their_holdout(earlier_run, tmp_path):
    path, expected = earlier_run
    weights = save_weights_of_release_0_1_0(path, tmp_path)
    config = make_run_config("detr_r50", path, tmp_path / "run", load_from=str(weights))
    job = resolve_training(config)
    assert get_stems(job.data.get_annotations("val")[0]) == expected


def test_audit_recognizes_the_training_images_of_release_0_1_0(shapes, tmp_path):
    path = shapes / "annotations/instances_train.json"
    weights = save_weights_of_release_0_1_0(path, tmp_path)
    stems = get_stems(DataFolder(shapes).source("train").load())
    result = audit(weights, path)
    assert 0 < result["training_images"] == len(stems - select_by_name(stems))
