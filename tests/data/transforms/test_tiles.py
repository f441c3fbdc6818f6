"""`LoadRandomTile`, and the order in which `TileSampler` requests its tiles."""

from collections import Counter
from itertools import batched

import cv2
import numpy as np
import pytest
from mmdet.datasets.transforms import LoadAnnotations

from detr_plugins.data import tile_sampler
from detr_plugins.data.transforms import tiles
from detr_plugins.data.transforms.tiles import LoadRandomTile, crop_instances
from detr_plugins.structures.rle import encode_dense_mask

TILE_SIZE = 32


class InfoDataset(list):
    get_data_info = list.__getitem__


def write_coordinate_image(path, size):
    """Write an image whose blue and green values are each pixel's x and y. Return its data info."""
    rows, columns = np.indices(size, np.uint8)
    cv2.imwrite(str(path), np.dstack([columns, rows, 0 * rows]))
    return {"img_path": str(path), "height": size[0], "width": size[1], "instances": []}


def make_instance(box, label=0, **fields):
    return {"bbox": list(box), "bbox_label": label, "ignore_flag": 0, **fields}


def get_origin(results):
    return results["img"][0, 0, :2].astype(int)


@pytest.fixture
def decoded_paths(monkeypatch):
    paths = []

    def read_image(path, pixel_range):
        paths.append(path)
        return cv2.imread(path)

    monkeypatch.setattr(tiles, "read_image", read_image)
    return paths


@pytest.mark.parametrize("seed", range(12))
def test_pixels_masks_and_boxes_equal_a_crop_of_the_dense_arrays(seed, tmp_path):
    np.random.seed(seed)
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(20, 120, 2).tolist())
    info = write_coordinate_image(tmp_path / "image.png", size)
    dense_masks = np.zeros((12, *size), np.uint8)
    for label, mask in enumerate(dense_masks):
        x, y = rng.integers(0, np.subtract(size[::-1], 8)).tolist()
        x2, y2 = np.minimum(rng.integers(4, 50, 2) + np.array([x, y]), size[::-1]).tolist()
        if label % 2:
            mask[y:y2, x:x2] = 1
            segmentation = [[x, y, x2, y, x2, y2, x, y2]]
        else:
            cv2.fillPoly(mask, [np.array([[x, y], [x2 - 1, y], [x, y2 - 1]])], 1)
            segmentation = encode_dense_mask(mask)
        info["instances"].append(make_instance((x, y, x2, y2), label, mask=segmentation))

    loader = LoadRandomTile(TILE_SIZE)
    object_count = 0
    for _ in range(8):
        results = LoadAnnotations(with_mask=True)(loader(dict(info)))
        left, top = get_origin(results)
        window = np.s_[top : top + TILE_SIZE, left : left + TILE_SIZE]
        assert results["img"].shape[:2] == tuple(np.minimum(size, TILE_SIZE))
        assert (results["img"] == cv2.imread(info["img_path"])[window]).all()
        labels = results["gt_bboxes_labels"]
        boxes = results["gt_bboxes"].numpy()
        for label, box, mask in zip(labels, boxes, results["gt_masks"], strict=True):
            assert (mask == dense_masks[label][window]).all()
            x, y, width, height = cv2.boundingRect(mask)
            assert box.tolist() == [x, y, x + width, y + height]
        for label, mask in enumerate(dense_masks):
            assert label in labels or mask[window].sum() < mask.sum()
        object_count += len(labels)
    assert object_count


@pytest.mark.parametrize(
    ("box", "expected_box"),
    [
        ((110, 110, 120, 120), [10, 10, 20, 20]),
        ((85, 110, 105, 120), [0, 10, 5, 20]),
        ((84, 110, 104, 120), None),  # A fifth of its width is visible.
        ((0, 0, 110, 900), [0, 0, 10, 40]),  # It covers a quarter of the tile.
        ((0, 0, 109, 900), None),
        ((150, 110, 160, 120), None),
    ],
)
def test_truncated_object_is_kept_if_a_quarter_is_visible(box, expected_box):
    instances = crop_instances([make_instance(box)], (900, 900), (100, 100, 140, 140))
    expected = [] if expected_box is None else [expected_box]
    assert [instance["bbox"] for instance in instances] == expected


def test_half_of_the_tiles_contain_a_rare_object_and_corners_are_covered(tmp_path):
    np.random.seed(0)
    info = write_coordinate_image(tmp_path / "image.png", (250, 250))
    info["instances"] = [make_instance((100, 60, 108, 68))]
    loader = LoadRandomTile(TILE_SIZE)
    samples = [loader(dict(info)) for _ in range(1600)]
    boxes = [sample["instances"][0]["bbox"] for sample in samples if sample["instances"]]
    assert len(boxes) / len(samples) == pytest.approx(0.5, abs=0.05)
    assert {box[0] for box in boxes} >= set(range(TILE_SIZE - 7))
    assert {(0, 0), (218, 218)} <= {tuple(get_origin(sample)) for sample in samples}


@pytest.mark.parametrize(("batch_size", "worker_count"), [(1, 1), (4, 1), (2, 3)])
def test_each_worker_decodes_an_image_once_for_many_tiles(
    batch_size, worker_count, tmp_path, decoded_paths, monkeypatch
):
    """The cache holds only the tiles of `batch_size` decodes."""
    monkeypatch.setattr(tiles, "_MAX_CACHE_BYTES", batch_size * 16 * 3 * TILE_SIZE**2)
    dataset = InfoDataset(
        write_coordinate_image(tmp_path / f"{index}.png", (256, 256)) for index in range(6)
    )
    sampler = tile_sampler.TileSampler(dataset, TILE_SIZE, batch_size * worker_count, seed=0)
    loaders = [LoadRandomTile(TILE_SIZE) for _ in range(worker_count)]
    for batch_index, indices in enumerate(batched(sampler, batch_size)):
        for index in indices:
            loader = loaders[batch_index % worker_count]
            loader(dict(dataset[index]))
            assert loader._cache_bytes <= tiles._MAX_CACHE_BYTES
    assert len(sampler) == 6 * 64
    assert len(decoded_paths) == 6 * 64 // 16


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_epoch_has_as_many_tiles_as_fit_in_each_image(world_size, monkeypatch):
    sizes = [(20, 20), (32, 32), (16, 96), (64, 96), (320, 330)]
    dataset = InfoDataset({"height": height, "width": width} for height, width in sizes)
    rank_indices = []
    for rank in range(world_size):
        monkeypatch.setattr(tile_sampler, "get_dist_info", lambda rank=rank: (rank, world_size))
        sampler = tile_sampler.TileSampler(dataset, TILE_SIZE, stride=4, seed=0)
        rank_indices.append(list(sampler))
        assert len(sampler) == len(rank_indices[-1]) == 114 // world_size
    counts = Counter(index for indices in rank_indices for index in indices)
    assert counts == {0: 1, 1: 1, 2: 3, 3: 6, 4: 103}
    assert list(sampler) == rank_indices[-1]
    sampler.set_epoch(1)
    assert list(sampler) != rank_indices[-1]
