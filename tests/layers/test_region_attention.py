import torch
from mmdet.models.layers import DynamicConv
from torch.testing import assert_close
from torchvision.ops import roi_align
from torchvision.ops.poolers import LevelMapper

from detr_plugins.layers.region_attention import RegionAttention
from detr_plugins.ops.boxes import cxcywh_to_xyxy

from ..support.feature_pyramids import make_feature_pyramid


@torch.no_grad()
def test_output_matches_per_level_roi_align_and_mmdet_dynamic_conv():
    feature_maps, memory = make_feature_pyramid([(72, 56), (36, 28), (18, 14), (9, 7)], 16)
    boxes = torch.rand(2, 40, 4, dtype=torch.float64) * torch.tensor([1, 1, 1.3, 1.3])
    boxes[:, 0] = torch.tensor([0.5, 0.5, 1, 1])
    anchors = memory.scale(boxes)
    attention = RegionAttention(16, filters=16, finest_cells=7).double()

    pixel_boxes = list(cxcywh_to_xyxy(boxes).clamp(0, 1) * torch.tensor([56, 72, 56, 72]))
    level_indices = LevelMapper(0, 3, canonical_scale=7, canonical_level=0)(pixel_boxes)
    level_features = [
        roi_align(feature_map, pixel_boxes, 7, 2**-level, sampling_ratio=2, aligned=True)
        for level, feature_map in enumerate(feature_maps)
    ]
    roi_features = torch.stack(level_features)[level_indices, torch.arange(80)]
    assert set(level_indices.tolist()) == {0, 1, 2, 3}
    assert_close(attention.pool_regions(anchors, memory), roi_features)

    reference = DynamicConv(16, 16, 16).double()
    reference.load_state_dict(attention.filter.state_dict(), strict=False)
    reference.fc_layer, reference.fc_norm = attention.output[:2]
    content = torch.randn(2, 40, 16, dtype=torch.float64)
    actual = attention(content, 0, anchors, memory)
    assert_close(actual.flatten(0, 1), reference(content.flatten(0, 1), roi_features))
