import torch
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torch.testing import assert_close

from detr_plugins.heads.delta_head import DeltaBoxHead
from detr_plugins.ops.boxes import cxcywh_to_xyxy


@torch.no_grad()
def test_boxes_match_the_sparse_rcnn_box_coder():
    torch.manual_seed(0)
    head = DeltaBoxHead(3, 16, size_bias=None)
    states = torch.randn(9, 16)
    anchors = torch.rand(9, 4)
    coder = DeltaXYWHBBoxCoder(target_stds=(0.5, 0.5, 1, 1), clip_border=False)
    expected = coder.decode(cxcywh_to_xyxy(anchors), head.regressors[0](states))
    assert_close(cxcywh_to_xyxy(head.locate(states, anchors, 0)), expected)
