"""The synthetic weights, images and targets behind tests/golden. Its README defines them."""

import json
import re
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch

from detr_plugins.acceleration.synthetic_batches import make_synthetic_sample

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"
SIZES = [(192, 256), (150, 203)]
ORIGINAL_SIZES = [(240, 320), (100, 135)]
LABELS = [[1, 18, 90], [3, 3]]
BOXES = [
    [[0.3, 0.4, 0.2, 0.3], [0.7, 0.6, 0.4, 0.5], [0.5, 0.2, 0.1, 0.15]],
    [[0.25, 0.7, 0.3, 0.4], [0.6, 0.45, 0.55, 0.6]],
]


def load_expected(case):
    arrays = np.load(GOLDEN_DIRECTORY / f"{case}.npz")
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def make_random_state(name):
    return np.random.RandomState(zlib.crc32(f"0:{name}".encode()))


def sample_normal(name, shape):
    return make_random_state(name).standard_normal(shape)


def sample_mask_points(shape, like):
    """Replace `MaskPointSampling.sample_points` with the points behind the golden mask losses."""
    point_count = shape[-1]
    points = make_random_state(f"points{point_count}").random_sample((point_count, 2))
    return torch.from_numpy(points).expand(*shape, 2)


def _sample_base_weight(key, shape):
    noise = sample_normal(key, shape)
    if re.search("pos_embed|position_embed|cls_token|query_embed|^query_feat|level_embed", key):
        return noise
    if key.endswith("lambda1"):
        return 0.5 + 0.1 * noise
    if re.search(r"enc_out_bbox_embed.*layers\.2\.bias$", key):
        return 1 + 0.1 * noise
    if key.endswith("wh_bias"):
        return 0.4 + 0.1 * noise
    if key.endswith("sampling_offsets.bias"):
        return 2 * noise
    if key.endswith("running_var"):
        return 1 + 0.1 * abs(noise)
    if noise.ndim > 1:
        gain = 1
        if "in_proj_weight" in key:
            gain = 2
        elif re.search(r"offset_predictor|linear2|self_attn\.out", key):
            gain = 0.3
        return gain * noise / np.sqrt(noise[0].size)
    return 1 + 0.1 * noise if key.endswith(".weight") else 0.1 * noise


@cache
def _make_weight(key, shape):
    weight = _sample_base_weight(key, shape)
    if key.endswith("predictor.enc_output.weight"):
        return 0.5 * weight
    if key.endswith("predictor.decoder.bbox_embed.0.layers.2.weight"):
        return 0.1 * weight
    return weight + 1 if key.endswith("mask_features.bias") else weight


def make_weights(case):
    """Return the state dict of `case`, with the authors' keys."""
    state_dict = {}
    for key, entry in json.loads((GOLDEN_DIRECTORY / "keys.json").read_text())[case].items():
        if entry.get("fixed"):
            state_dict[key] = torch.zeros(entry["shape"])
        else:
            weight = _make_weight(entry.get("same_as", key), tuple(entry["shape"]))
            state_dict[key] = torch.from_numpy(weight)
    return state_dict


def make_images(sizes=SIZES):
    images = torch.zeros(len(sizes), 3, *sizes[0], dtype=torch.float64)
    for index, (height, width) in enumerate(sizes):
        blocks = np.tile(sample_normal(f"blocks{index}", (3, 8, 8)), (2, 2))
        upsampled_blocks = blocks.repeat(32, 1).repeat(32, 2)[:, :height, :width]
        pixels = 0.5 * sample_normal(f"image{index}", (3, height, width)) + upsampled_blocks
        images[index, :, :height, :width] = torch.from_numpy(pixels)
    return images


def make_samples(logit_indices, sizes=SIZES):
    """Return the targets as data samples. `logit_indices` has each label's COCO category id."""
    samples = []
    for size, category_ids, boxes in zip(sizes, LABELS, BOXES, strict=True):
        labels = [logit_indices.index(category_id) for category_id in category_ids]
        samples.append(
            make_synthetic_sample(size, labels, torch.tensor(boxes, dtype=torch.float64))
        )
    return samples
