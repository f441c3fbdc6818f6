"""Regrouping images into batches of similar size."""

from itertools import islice

import numpy as np
import pytest
import torch

from detr_plugins.training.shape_grouping import regroup_batches

from ..support.padding import cases, padding_of


@pytest.mark.parametrize("seed", range(4))
def test_every_image_is_yielded_once_with_its_labels(seed):
    generator = np.random.default_rng(seed)
    batch_sizes = [int(generator.integers(1, 9))] * int(generator.integers(1, 80)) + [1]
    images = [
        torch.empty(3, *generator.integers(1, 99, 2), device="meta")
        for _ in range(sum(batch_sizes))
    ]
    indices = iter(range(len(images)))
    groups = [list(islice(indices, batch_size)) for batch_size in batch_sizes]
    batches = list(
        regroup_batches(
            {"inputs": [images[index] for index in group], "data_samples": group}
            for group in groups
        )
    )
    assert [len(batch["inputs"]) for batch in batches] == batch_sizes
    yielded_indices = [index for batch in batches for index in batch["data_samples"]]
    assert sorted(yielded_indices) == list(range(len(images)))
    assert all(
        image is images[index]
        for batch in batches
        for image, index in zip(*batch.values(), strict=True)
    )


@pytest.mark.slow
def test_regrouped_batches_have_little_padding():
    ratios = [padding_of(regroup_batches(batches), grid)[0] for _, batches, grid in cases(3000)]
    assert all(
        ratio <= max_ratio for ratio, max_ratio in zip(ratios, (1.15, 1.3, 1.1, 1.1), strict=True)
    ), ratios
