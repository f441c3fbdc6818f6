"""The shim's ops against reference implementations."""

import pytest
import torch
import torchvision.ops
from mmcv import _ext, ops
from mmcv.ops.multi_scale_deform_attn import (
    MultiScaleDeformableAttnFunction,
    multi_scale_deformable_attn_pytorch,
)
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss
from torch.testing import assert_close

from detr_plugins.ops.backends import _probe_mmcv

pytestmark = pytest.mark.skipif(not getattr(_ext, "IS_SHIM", False), reason="mmcv is compiled")


def assert_same_outputs_and_gradients(function, reference, *inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = function(*inputs), reference(*inputs)
    actual, expected = (
        (output, torch.autograd.grad(output.square().sum(), inputs)) for output in outputs
    )
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_shim_ops_match_reference_outputs_and_gradients():
    rois = torch.tensor([[0, 1.5, 2, 9, 7], [1, 0, 0, 4, 11]])
    assert_same_outputs_and_gradients(
        lambda x: ops.roi_align(x, rois, 3, 0.5),
        lambda x: torchvision.ops.roi_align(x, rois, 3, 0.5, aligned=True),
        torch.randn(2, 3, 6, 6),
    )
    labels = torch.tensor([0, 3, 2, 1])
    one_hot_labels = torch.nn.functional.one_hot(labels)[:, :3]
    assert_same_outputs_and_gradients(
        lambda x: ops.sigmoid_focal_loss(x, labels, 2.0, 0.25, None, "none"),
        lambda x: py_sigmoid_focal_loss(x, one_hot_labels, reduction="none"),
        torch.randn(4, 3),
    )
    spatial_shapes = torch.tensor([[2, 3]])
    assert_same_outputs_and_gradients(
        lambda value, *sampling_inputs: MultiScaleDeformableAttnFunction.apply(
            value, spatial_shapes, torch.tensor([0]), *sampling_inputs, 64
        ),
        lambda value, *sampling_inputs: multi_scale_deformable_attn_pytorch(
            value, spatial_shapes, *sampling_inputs
        ),
        torch.randn(1, 6, 2, 4),
        torch.rand(1, 5, 2, 1, 3, 2),
        torch.rand(1, 5, 2, 1, 3),
    )
    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 30, 30]])
    assert ops.nms(boxes, torch.tensor([0.5, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]


def test_unimplemented_op_raises_and_the_shim_is_not_a_backend():
    with pytest.raises(NotImplementedError, match=r"box_iou_rotated .*mim install mmcv"):
        ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))
    assert "not installed" in _probe_mmcv()
