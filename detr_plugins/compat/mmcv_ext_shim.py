"""A shim for `mmcv._ext`, used when mmcv has no compiled ops.

It implements the ops that the built-in configs use, with mmcv's signatures: results are written into
the output arguments. Any other op raises when called, not when looked up.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torchvision.ops
from torch import Tensor

IS_SHIM = True


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)
    return lambda *args, **kwargs: _raise_not_implemented(name)


def _raise_not_implemented(op_name: str) -> NoReturn:
    raise NotImplementedError(
        f"mmcv's compiled op {op_name} is not installed, and detr-plugins does not implement it. "
        "Replace mmcv-lite with a compiled mmcv: pip uninstall mmcv-lite && mim install mmcv==2.1.0"
    )


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    offset_boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1)
    return torchvision.ops.nms(offset_boxes.float(), scores.float(), iou_threshold)


def roi_align_forward(
    features: Tensor,
    rois: Tensor,
    output: Tensor,
    *argmax: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != 1:
        _raise_not_implemented("roi_align with pool_mode='max'")
    settings = spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned
    output.copy_(torch.ops.torchvision.roi_align(features.float(), rois.float(), *settings))


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_features: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    settings = (
        spatial_scale,
        aligned_height,
        aligned_width,
        *grad_features.shape,
        sampling_ratio,
        aligned,
    )
    grad_features.copy_(
        torch.ops.torchvision._roi_align_backward(grad.float(), rois.float(), *settings)
    )


def _compute_focal_loss(
    logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float
) -> Tensor:
    one_hot_labels = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    loss = torchvision.ops.sigmoid_focal_loss(logits.float(), one_hot_labels.float(), alpha, gamma)
    return loss * weight[labels, None] if len(weight) else loss


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, **settings: float
) -> None:
    output.copy_(_compute_focal_loss(logits, labels, weight, **settings))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_logits: Tensor, **settings: float
) -> None:
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        loss = _compute_focal_loss(logits, labels, weight, **settings).sum()
    grad_logits.copy_(torch.autograd.grad(loss, logits)[0])


def ms_deform_attn_forward(*inputs: Any, im2col_step: int) -> Tensor:
    # A module-level import would be circular, because the package imports mmcv.
    from detr_plugins.ops import deformable_attention

    return deformable_attention(*inputs)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_indices: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad: Tensor,
    *grad_inputs: Tensor,
    **settings: Any,
) -> None:
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in (value, locations, weights)]
        output = ms_deform_attn_forward(
            inputs[0], spatial_shapes, level_start_indices, *inputs[1:], **settings
        )
    for grad_input, gradient in zip(
        grad_inputs, torch.autograd.grad(output, inputs, grad), strict=True
    ):
        grad_input.copy_(gradient)
