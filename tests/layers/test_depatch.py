import pytest
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch.testing import assert_close

from ..support.models import perturb_weights


@pytest.mark.parametrize(("patch_size", "points"), [(2, 3), (4, 2), (3, 5), (2, 1)])
def test_depatch_samples_its_boxes_like_grid_sample(patch_size, points):
    config = {"type": "DePatch", "in_channels": 3, "embed_dims": 8}
    layer = MODELS.build({**config, "patch_size": patch_size, "points": points})
    perturb_weights(layer, 0.1)
    feature_map = torch.randn(2, 3, 13, 18)
    tokens, size = layer(feature_map)
    assert size == (13 // patch_size, 18 // patch_size)

    left, top, right, bottom = layer.compute_boxes(feature_map).unbind(-1)
    steps = torch.linspace(0, 1, points) if points > 1 else [0.5]
    grids = [
        torch.stack([left + x * (right - left), top + y * (bottom - top)], -1)
        for x in steps
        for y in steps
    ]
    samples = [F.grid_sample(feature_map, 2 * grid - 1, align_corners=False) for grid in grids]
    patches = torch.cat(samples, 1).flatten(2).transpose(1, 2)
    assert_close(tokens, layer.norm(layer.projection(patches)), atol=1e-4, rtol=0)
