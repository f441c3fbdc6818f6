"""ONNX export, with standard operators only."""

import json
import logging
import os
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..acceleration.preprocessing import normalize_images, round_up_size
from ..acceleration.rewrites.conv_bn_fusion import merge_conv_bn_branches
from ..checkpoints.builder import get_model_metadata
from ..checkpoints.metadata import EXPORTED_FIELDS, ModelMetadata
from ..checkpoints.serialization import to_builtin_types
from ..configuration.input_size import MAX_SIZE
from ..detectors.detector import SetPredictionDetector
from ..errors import InputError
from ..layers.tokens import make_padding_mask
from ..ops.precision import autocast
from ..optional import import_optional
from ..outputs import OutputType, atomic_write, check_output
from ..structures.detections import apply_mask_probability
from ..transformers.protocols import HasBackend
from .comparison import TOLERANCES
from .export_check import check_export, find_fp16_layers, make_example_batch
from .export_ties import open_with_topk_recorder
from .file_precision import PRECISION_KEY

OPSET_VERSION = 18
MIN_SIZE = 64
_TRACED_IMAGE_SIZES = [(352, 416), (300, 330)]


class ExportWrapper(nn.Module):
    """The traced module: normalization, the detector and post-processing."""

    def __init__(self, detector: SetPredictionDetector, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.detector = detector
        self.dtype = dtype
        # (num_classes,): False for the stuff classes of a panoptic model.
        self.is_instance = detector.get_thing_mask() | (not detector.test_cfg["panoptic"])

    def forward(self, images: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        is_fp32 = self.dtype == torch.float32
        with nullcontext() if is_fp32 else autocast(images.device, self.dtype, cache=False):
            inputs = normalize_images(self.detector.data_preprocessor, images, sizes, rgb=True)
            detections, head_output = self.detector.detect(inputs, sizes)
        boxes = detections.xyxy_boxes * sizes.flip(1).repeat(1, 2)[:, None]
        outputs = {"boxes": boxes, "scores": detections.scores, "labels": detections.labels}
        if head_output.main.masks is None:
            return outputs

        mask_logits = head_output.main.masks.compute_logits(detections.queries).float()
        scores = detections.scores * self.is_instance.float()[detections.labels]
        if self.detector.bbox_head.weighs_by_masks:
            upsampled_logits = F.interpolate(mask_logits, images.shape[2:], mode="bilinear")
            padding_mask = make_padding_mask((images.shape[2], images.shape[3]), sizes)[:, None]
            foreground = ((upsampled_logits > 0) & ~padding_mask).float()
            probability_sums = (upsampled_logits.sigmoid() * foreground).sum((2, 3))
            scores = apply_mask_probability(scores, probability_sums, foreground.sum((2, 3)))
        outputs |= {"scores": scores, "masks": mask_logits, "class_scores": detections.scores}
        batch_indices = torch.arange(images.shape[0])[:, None]
        order = scores.topk(scores.shape[1]).indices
        return {name: tensor[batch_indices, order] for name, tensor in outputs.items()}


def _make_exportable_copy(detector: SetPredictionDetector, dtype: torch.dtype) -> ExportWrapper:
    """Return a copy that uses no custom operator, with its weights in `dtype`."""
    exportable = deepcopy(detector)
    merge_conv_bn_branches(exportable)
    for module in exportable.modules():
        if isinstance(module, HasBackend):
            module.backend = "reference"
    for layer in find_fp16_layers(exportable).values():
        layer.to(dtype)
    return ExportWrapper(exportable, dtype).eval()


def _simplify_graph(model: Any) -> None:
    """Fold constants, fuse conv-BN pairs, and replace sequence operators, which TensorRT lacks.

    onnxscript's other rewrite rules break consecutive Clip nodes.
    """
    from onnx_ir.passes import common
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules.common import fuse_batchnorm_into_conv_rule

    optimizer.inline(model)
    optimizer.fold_constants(model)
    rewriter.rewrite(model, [fuse_batchnorm_into_conv_rule])
    common.CommonSubexpressionEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with local paths.


def _trace_model(model: ExportWrapper, size: tuple[int, int] | None) -> Any:
    """Return the `ONNXProgram` of `model`, with dynamic shapes if `size` is None."""
    for library in ("torch.onnx", "onnxscript"):
        logging.getLogger(library).setLevel(logging.ERROR)
    mask_output_names = ["masks", "class_scores"] if model.detector.has_instance_masks else []
    divisor = model.detector.data_preprocessor.pad_size_divisor
    padded_size = size or round_up_size(_TRACED_IMAGE_SIZES[0], divisor)
    dynamic = torch.export.Dim.DYNAMIC
    program: Any = torch.onnx.export(
        model,
        make_example_batch([size] if size else _TRACED_IMAGE_SIZES, padded_size),
        dynamo=True,
        opset_version=OPSET_VERSION,
        verbose=False,
        optimize=False,
        input_names=["images", "sizes"],
        output_names=["boxes", "scores", "labels", *mask_output_names],
        dynamic_shapes=None if size else ({0: dynamic, 2: dynamic, 3: dynamic}, {0: dynamic}),
    )
    if size is None:
        batch, _, height, width = program.model.graph.inputs[0].shape
        program.rename_axes({batch.value: "batch", height.value: "height", width.value: "width"})
    _simplify_graph(program.model)
    return program


def _make_export_metadata(detector: Any, size: tuple[int, int] | None) -> ModelMetadata:
    """Return the metadata, with preprocessing that resizes to a fixed `size`.

    The aspect ratio is kept, unless the model was trained on stretched images.
    """
    metadata = get_model_metadata(detector)
    if size is None:
        return metadata
    resizes = [step for step in metadata.preparation if step["type"] in ("Resize", "mmdet.Resize")]
    stretches = [step for step in resizes if step.get("scale") and not step.get("keep_ratio")]
    step = stretches[-1] if stretches else {"type": "FitInside"}
    return replace(metadata, preparation=[{**step, "scale": size[::-1]}])


def _select_check_runtime() -> str:
    """Prefer ONNX Runtime, which follows the specification most strictly. Some Pythons lack it."""
    return "openvino" if find_spec("openvino") and not find_spec("onnxruntime") else "onnxruntime"


@torch.no_grad()
def export_onnx(
    detector: nn.Module,
    path: str | os.PathLike,
    size: tuple[int, int] | None = None,
    precision: str = "fp32",
) -> dict[str, float]:
    """Write an ONNX file, if its outputs match PyTorch's, and return the largest differences.

    The inputs are `images`, (batch, 3, height, width) RGB from 0 to 255, and `sizes`, (batch, 2),
    each image's height and width within the padded batch. The outputs are `boxes` (xyxy, in input
    pixels), `scores` and `labels`, by descending score. A mask model adds `masks`, as logits at a
    quarter of the input resolution, and `class_scores`, which are not weighted by the masks.

    Args:
        detector: A model from `load_detector`. It is not modified.
        path: The output file. Only an earlier export is replaced.
        size: A fixed input height and width in pixels, with a batch size of 1. By default, the
            batch size, height and width are dynamic.
        precision: 'fp32' or 'fp16'. Inputs, coordinates and outputs are fp32 in both. For INT8, see
            `export_int8`.
    """
    if not isinstance(detector, SetPredictionDetector) or detector.mask_head is not None:
        raise InputError("MMDetection's models and DETR's panoptic head cannot be exported.")
    for library in ("onnx", "onnxscript"):
        import_optional(library, "Export")
    if precision == "int8":
        raise InputError("precision='int8' needs labeled images. Call export_int8 instead.")
    if precision not in TOLERANCES:
        raise InputError(f"precision must be one of {list(TOLERANCES)}, not {precision!r}.")
    divisor = detector.data_preprocessor.pad_size_divisor
    if any(length % divisor or not MIN_SIZE <= length <= MAX_SIZE for length in size or ()):
        raise InputError(
            f"size={size} is not supported: the height and the width must each be a multiple of "
            f"{divisor} from {MIN_SIZE} to {MAX_SIZE:,}."
        )
    check_output(Path(path), OutputType.ONNX)

    reference = deepcopy(detector).cpu().float()
    dtype = torch.float16 if precision == "fp16" else torch.float32
    program = _trace_model(_make_exportable_copy(reference, dtype), size)
    metadata = _make_export_metadata(detector, size)
    for key in sorted(EXPORTED_FIELDS):
        program.model.metadata_props[key] = json.dumps(to_builtin_types(getattr(metadata, key)))
    program.model.metadata_props[PRECISION_KEY] = json.dumps(precision)
    with atomic_write(Path(path), OutputType.ONNX) as temporary_path:
        program.save(temporary_path, external_data=False)
        engine = open_with_topk_recorder(temporary_path, _select_check_runtime())
        return check_export(ExportWrapper(reference).eval(), engine, precision)
