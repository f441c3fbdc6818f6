from pathlib import Path

import cv2
import numpy as np
import pytest

from detr_plugins.data.near_duplicates.search import group_near_duplicates, load_search_images
from detr_plugins.data.splits import DataFolder, load_coco_file

from ...support.near_duplicates import ALTERATIONS, make_scene, recompress, shift, write_images


def find_groups(*annotation_sets):
    """Return the sorted file stems of each group of two or more images."""
    images = load_search_images(*annotation_sets)
    labels = group_near_duplicates(images).labels
    stems = np.array([Path(image.record.path).stem for image in images])
    groups = (sorted(stems[labels == label].tolist()) for label in set(labels))
    return sorted(group for group in groups if len(group) > 1)


@pytest.mark.parametrize(
    ("edge", "contrast"), [(60, 90), (30, 12), (5, 25)], ids=["large", "faint", "small"]
)
def test_fixed_camera_frames_are_grouped_only_with_their_own_copies(edge, contrast, tmp_path):
    rng = np.random.default_rng(0)
    background = cv2.resize(make_scene(rng), (480, 360))
    images = {}
    boxes = {}
    for index in range(20):
        x = 30 + index % 5 * 85
        y = 25 + index // 5 * 80
        frame = background.copy()
        frame[y : y + edge, x : x + edge] = cv2.add(
            frame[y : y + edge, x : x + edge], (contrast,) * 3
        )
        images[f"{index}"] = recompress(rng, frame)
        boxes[f"{index}"] = boxes[f"{index}_copy"] = (x, y, edge, edge)
        if index < 3:
            images[f"{index}_copy"] = recompress(rng, frame)
    annotations = load_coco_file(write_images(tmp_path / "all.json", images, boxes))
    assert find_groups(annotations) == [[f"{index}", f"{index}_copy"] for index in range(3)]


def test_copy_with_other_labels_is_a_near_duplicate(tmp_path):
    rng = np.random.default_rng(0)
    scene = make_scene(rng)
    images = {"a": scene, "b": recompress(rng, scene)}
    path = write_images(tmp_path / "all.json", images, {"b": (10, 10, 20, 20)})
    assert find_groups(load_coco_file(path)) == [["a", "b"]]


def test_two_bursts_of_one_scene_form_one_group(tmp_path):
    """The nearest neighbors of each frame are all in its own burst."""
    rng = np.random.default_rng(0)
    scene = make_scene(rng)
    views = [scene, shift(rng, scene)]
    images = {
        f"{index:02}": cv2.add(views[index % 2], rng.integers(3, size=scene.shape, dtype=np.uint8))
        for index in range(24)
    }
    assert find_groups(load_coco_file(write_images(tmp_path / "all.json", images))) == [[*images]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_groups"),
    [
        ("bccd", [["BloodImage_00037", "BloodImage_00038"]]),  # One field, at two focus settings.
        ("coco_val45", []),
        ("nuclei/whole", []),
        ("nuclei/tiles", []),
    ],
)
def test_real_data_has_no_false_groups(name, expected_groups, real_data):
    directory = DataFolder(real_data / name)
    splits = ["train", "val", "test"] if "test" in directory.splits else ["train", "val"]
    assert find_groups(*(directory.source(split).load() for split in splits)) == expected_groups


@pytest.mark.slow
def test_planted_copies_of_real_images_are_found(real_data, tmp_path):
    rng = np.random.default_rng(0)
    images = {}
    for pattern in (
        "bccd/images/*",
        "coco_val45/images/*",
        "nuclei/whole/val/*",
        "nuclei/tiles/val/*",
    ):
        for path in sorted(real_data.glob(pattern))[:16]:
            index = len(images) // 2
            images[f"{index}"] = cv2.imread(str(path))
            images[f"{index}_copy"] = ALTERATIONS[index % 4](rng, images[f"{index}"])
    groups = find_groups(load_coco_file(write_images(tmp_path / "all.json", images)))
    assert all(group == [group[0], f"{group[0]}_copy"] for group in groups)
    assert len(groups) >= 0.95 * len(images) / 2
