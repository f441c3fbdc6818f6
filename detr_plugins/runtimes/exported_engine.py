"""Padding, box rescaling and mask post-processing around any `Runtime`, in NumPy."""

import json
from collections.abc import Sequence

import cv2
import numpy as np

from ..checkpoints.metadata import EXPORTED_FIELDS, ModelMetadata
from ..errors import InputError
from ..structures.detections import ImageDetections, OutputOptions, apply_mask_probability
from ..structures.rle import encode_dense_mask
from .engine import PreprocessedImage, Runtime

type GraphInputs = tuple[np.ndarray, np.ndarray]  # `images` and `sizes`.


class ExportedEngine:
    """An `Engine` for an ONNX file. It runs one image at a time."""

    on_gpu = False  # Even a `GpuRuntime` takes its inputs from the host.
    detector = None

    def __init__(self, runtime: Runtime, path: object) -> None:
        try:
            keys = EXPORTED_FIELDS & runtime.metadata.keys()
            fields = {key: json.loads(runtime.metadata[key]) for key in keys}
            for step in fields["preparation"]:
                if "scale" in step:
                    step["scale"] = tuple(step["scale"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} was not written by `detr-plugins export`.") from error
        self.runtime = runtime
        self.metadata = ModelMetadata(**fields)
        self.fixed_size = runtime.fixed_size

    def __call__(
        self, images: Sequence[PreprocessedImage], output: OutputOptions
    ) -> list[ImageDetections]:
        return [
            self._detect_objects(image, output).filter_by_score(output.min_score)
            for image in images
        ]

    def make_inputs(self, image: PreprocessedImage) -> GraphInputs:
        """Return a padded RGB batch of one image, and its size."""
        _, height, width = image.pixels.shape
        divisor = self.metadata.pad_to_multiple
        padded_size = self.fixed_size or (height + -height % divisor, width + -width % divisor)
        batch = np.zeros((1, 3, *padded_size), np.float32)
        batch[0, :, :height, :width] = image.pixels[::-1]
        return batch, np.array([[height, width]])

    def _detect_objects(self, image: PreprocessedImage, output: OutputOptions) -> ImageDetections:
        _, height, width = image.pixels.shape
        batch, sizes = self.make_inputs(image)
        padded_size = batch.shape[2:]
        outputs = self.runtime.run(batch, sizes)
        boxes = outputs["boxes"][0] / np.tile(image.scale_factor, 2)
        # The graph does not know the original size, so the mask weighting is recomputed below.
        scores = outputs.get("class_scores", outputs["scores"])[0]
        detections = ImageDetections(boxes, outputs["labels"][0], scores)
        if "masks" not in outputs:
            return detections

        detections = detections._replace(masks=list(outputs["masks"][0]))
        detections = detections.filter_by_score(output.min_score)
        if self.metadata.things is not None:
            is_thing = np.isin(detections.labels, self.metadata.things)
            detections = detections.select_by_index(np.flatnonzero(is_thing))
        masks = []
        for index, logits in enumerate(detections.masks or ()):
            logits = cv2.resize(logits, padded_size[::-1])[:height, :width]
            logits = cv2.resize(logits, image.original_size[::-1])
            mask = logits > 0
            if self.metadata.weighs_by_masks:
                probabilities = 1 / (1 + np.exp(-logits[mask]))
                detections.scores[index] = apply_mask_probability(
                    detections.scores[index], probabilities.sum(), len(probabilities)
                )
            masks.append(encode_dense_mask(mask) if output.use_rle else mask)
        order = np.argsort(-detections.scores, kind="stable")
        return detections._replace(masks=masks).select_by_index(order)
