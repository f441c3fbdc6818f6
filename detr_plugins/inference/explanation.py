"""A model's attention maps, sampling points and patch boxes, in the original image's pixels."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.builder import load_detector
from ..detectors.detector import SetPredictionDetector
from ..detectors.samples import extract_detections, extract_segments, get_output_size
from ..layers.deformable_attention import Samples
from ..layers.depatch import DePatch
from ..runtimes.torch_engine import as_batch
from ..structures.detections import OutputOptions
from ..transformers.protocols import Explaining
from .frames import check_single_frame
from .inputs import ImageInput
from .predictor import Predictor
from .result import Result

_ALL_DETECTIONS = OutputOptions(use_rle=True)


@dataclass
class Explanation:
    """The last decoder layer's cross-attention for the n detections in `result`.

    Attributes:
        result: The detections.
        attention: (n, height, width) weights averaged over heads, for dense attention.
        references: (n, 2) points or (n, 4) cxcywh boxes, for deformable attention.
        points: (n, heads, levels, points, 2) sampling points as x and y.
        weights: (n, heads, levels, points) weights of `points`. Each head's sum to 1.
        patches: (rows, columns, 4) xyxy boxes of each DePatch stage, by stage number from 1.
    """

    result: Result
    attention: np.ndarray | None = None
    references: np.ndarray | None = None
    points: np.ndarray | None = None
    weights: np.ndarray | None = None
    patches: dict[int, np.ndarray] = field(default_factory=dict)


def _to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


def _find_depatch_modules(backbone: nn.Module) -> dict[int, DePatch]:
    """Return the DePatch embeddings by stage number, from 1."""
    embeddings = [getattr(stage, "embedding", None) for stage in getattr(backbone, "stages", [])]
    return {
        stage: module for stage, module in enumerate(embeddings, 1) if isinstance(module, DePatch)
    }


def _compute_patch_boxes(
    depatch: DePatch, feature_map: Tensor, stage: int, input_size: Tensor, padded_size: Tensor
) -> np.ndarray:
    """Return (rows, columns, 4) xyxy boxes in the original image's pixels.

    Args:
        feature_map: The input of `depatch`. It omits the pixels that do not fill a whole stride.
        input_size: The width and height of the padded network input.
        padded_size: The same extent in the original image's pixels.
    """
    stride = 2**stage if stage > 1 else 1
    covered_fraction = stride * input_size.new_tensor(feature_map.shape[:1:-1]) / input_size
    scale = (covered_fraction * padded_size).repeat(2)
    return _to_numpy(depatch.compute_boxes(feature_map)[0] * scale)


def _crop_best_tile(predictor: Predictor, bgr: np.ndarray) -> np.ndarray:
    """Return the tile around the best detection if the model runs in tiles, and else `bgr`."""
    tile = predictor.resolve_options().tile
    if not tile or max(bgr.shape[:2]) <= tile:
        return bgr
    boxes = predictor(bgr, threshold=0, bgr=True).boxes
    center = boxes[0].reshape(2, 2).mean(0) if len(boxes) else np.zeros(2)
    max_origin = np.maximum(np.array(bgr.shape[1::-1]) - tile, 0)
    left, top = (center - tile / 2).clip(0, max_origin).astype(int)
    return np.ascontiguousarray(bgr[top : top + tile, left : left + tile])


@torch.no_grad()
def explain(
    detector: Any, picture: ImageInput, threshold: float | None = None, most: int = 6
) -> Explanation:
    """Return the attention maps, sampling points and patch boxes behind an image's detections.

    For a model that was trained in tiles, the image is the tile around the best detection.

    Args:
        detector: A model that `load_detector` returned, or weights that it can load.
        picture: One image, in any form that `Predictor` accepts.
        threshold: The minimum score, as for `Predictor`. The best detection is always explained.
        most: The maximum number of detections to explain.
    """
    if not isinstance(detector, nn.Module):
        detector = load_detector(weights=detector)
    predictor = Predictor(detector, threshold=threshold, precision="fp32")
    check_single_frame(picture)
    bgr = _crop_best_tile(predictor, predictor.read_bgr(picture))
    batch = detector.data_preprocessor(as_batch([predictor.preprocess(bgr)]))
    images = batch["inputs"]
    (sample,) = batch["data_samples"]

    depatch_modules = _find_depatch_modules(detector.backbone)
    attention: Any = None
    predict_options = {}
    if isinstance(detector, SetPredictionDetector):
        last_layer: Any = detector.transformer.decoder[-1]
        attention = last_layer.cross_attention.branch
        predict_options = {"output": _ALL_DETECTIONS}
    module_inputs: dict[Any, Any] = {}
    with ExitStack() as hooks:
        for module in filter(None, [*depatch_modules.values(), attention]):
            hooks.enter_context(module.register_forward_pre_hook(module_inputs.__setitem__))
        detector.predict(images, [sample], **predict_options)

    detections = extract_detections(sample).encode_masks()
    detections = detections._replace(segments=extract_segments(sample, len(predictor.classes)))
    indices = detections.compute_nms_indices(predictor.resolve_options().nms)
    confident_count = (detections.scores[indices] >= predictor.threshold).sum()
    indices = indices[: min(max(confident_count, 1), most)]
    result = Result.from_detections(bgr, detections.select_by_index(indices), predictor.classes)
    explanation = Explanation(result)

    # Each size is a width and a height.
    original_size = images.new_tensor(get_output_size(sample, rescale=True)[::-1])
    input_size = images.new_tensor(images.shape[:1:-1])
    unpadded_fraction = images.new_tensor(sample.img_shape[1::-1]) / input_size
    padded_size = original_size / unpadded_fraction
    for stage, depatch in depatch_modules.items():
        feature_map = module_inputs[depatch][0]
        explanation.patches[stage] = _compute_patch_boxes(
            depatch, feature_map, stage, input_size, padded_size
        )
    if not isinstance(attention, Explaining):
        return explanation

    attended = attention.explain(*module_inputs[attention])
    query_indices = sample.pred_instances.queries[indices]
    if isinstance(attended, Samples):
        anchors, locations, weights = (tensor[0, query_indices] for tensor in attended)
        explanation.references = _to_numpy(anchors * original_size.repeat(anchors.shape[1] // 2))
        explanation.points = _to_numpy(locations * original_size)
        explanation.weights = _to_numpy(weights)
    else:
        memory = module_inputs[attention][-1]
        attention_maps = attended[0, :, query_indices].mean(0).unflatten(1, memory.sizes[0])
        upsampled_size = [round(length) for length in padded_size.tolist()[::-1]]
        upsampled = F.interpolate(attention_maps[None], upsampled_size, mode="bilinear")[0]
        explanation.attention = _to_numpy(upsampled[:, : bgr.shape[0], : bgr.shape[1]])
    return explanation
