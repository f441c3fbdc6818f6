import numpy as np

from detr_plugins.data.near_duplicates import neighbors
from detr_plugins.image.near_duplicates import make_thumbnail

from ...support.near_duplicates import make_scene, shift


def test_forest_finds_shifted_copies_with_a_linear_number_of_comparisons(monkeypatch):
    rng = np.random.default_rng(0)
    scenes = [make_scene(rng, (48, 48)) for _ in range(256)]
    images = [*scenes, *(shift(rng, scene) for scene in scenes)]
    descriptors = neighbors.compute_luma_descriptors(list(map(make_thumbnail, images)))
    leaf_sizes = []
    search_leaf = neighbors._iterate_leaf_neighbors

    def record_leaf_size(descriptors, queries, leaf, groups):
        leaf_sizes.append(len(leaf))
        return search_leaf(descriptors, queries, leaf, groups)

    monkeypatch.setattr(neighbors, "_iterate_leaf_neighbors", record_leaf_size)
    monkeypatch.setattr(neighbors, "_MAX_LEAF_SIZE", 4)  # The depth for 130,000 images.
    is_copy = np.arange(len(images)) >= len(scenes)
    pairs = neighbors.find_neighbors(descriptors, is_copy, is_copy)
    assert (pairs[:, 0] - len(scenes) == pairs[:, 1]).sum() >= 0.98 * len(scenes)
    assert max(leaf_sizes) <= 4
    assert sum(leaf_sizes) == neighbors._TREE_COUNT * len(images)
