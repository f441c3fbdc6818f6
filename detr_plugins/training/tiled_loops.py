"""Validation and testing in tiles, with the tiling and preprocessing of `Predictor`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from mmdet.registry import LOOPS
from mmdet.structures import DetDataSample
from mmengine.runner import BaseLoop, Runner, TestLoop, ValLoop
from mmengine.runner.amp import autocast
from mmengine.structures import InstanceData

from ..configuration.accessors import get_type_name, is_processing_transform
from ..configuration.datasets import get_pipelines
from ..detectors.samples import extract_detections
from ..ops.resize import resize_on_host
from ..runtimes.batching import DEFAULT_GPU_BATCH_SIZE, group_into_batches
from ..runtimes.preprocessing import ImagePreprocessor
from ..runtimes.torch_engine import as_batch
from ..structures.detections import ImageDetections
from ..structures.tiles import count_grid_tiles, detect_in_tiles


def _split_preprocessing(loader_config: dict) -> tuple[dict, ImagePreprocessor]:
    """Return the config of a loader of unresized images, and the preprocessing that it omits."""
    config: Any = {"val_dataloader": deepcopy(loader_config)}
    pipelines = get_pipelines(config, "val")
    preprocessing = [dict(step) for step in pipelines[0] if is_processing_transform(step)]
    for pipeline in pipelines:
        # The metric reads the samples' `truth`, and dense masks of a large image would not fit.
        pipeline[:] = [
            step
            for step in pipeline
            if not is_processing_transform(step) and get_type_name(step) != "LoadAnnotations"
        ]
    return config["val_dataloader"], ImagePreprocessor(preprocessing, resize_on_host)


def _to_instances(detections: ImageDetections) -> InstanceData:
    instances = InstanceData(
        bboxes=torch.from_numpy(detections.boxes),
        labels=torch.from_numpy(detections.labels),
        scores=torch.from_numpy(detections.scores),
    )
    if detections.masks is not None:
        instances.masks = list(detections.masks)
    return instances


class _TiledLoop(BaseLoop):
    """Replaces the `run_iter` of mmengine's `ValLoop` or `TestLoop`."""

    mode: str  # 'val' or 'test', as in the names of the model's step and of the hooks' methods.
    evaluator: Any
    fp16: bool

    def __init__(self, runner: Runner, dataloader: dict, tile: int, **settings: Any) -> None:
        dataloader, self._preprocess = _split_preprocessing(dataloader)
        super().__init__(runner, dataloader, **settings)
        self.tile_size = tile

    @cached_property
    def tiles_per_image(self) -> float:
        """The mean number of tiles, from which a timed run estimates its first validation."""
        dataset: Any = self.dataloader.dataset
        infos = map(dataset.get_data_info, range(len(dataset)))
        sizes = [(info["height"], info["width"]) for info in infos]
        return float(np.mean([count_grid_tiles(size, self.tile_size) for size in sizes]))

    def _detect_in_crops(self, crops: Iterable[np.ndarray]) -> Iterator[ImageDetections]:
        model = self.runner.model
        step: Callable[[dict], Sequence[DetDataSample]] = getattr(model, f"{self.mode}_step")
        batch_size = DEFAULT_GPU_BATCH_SIZE if next(model.parameters()).is_cuda else 1
        tiles = (self._preprocess(crop, "A tile") for crop in crops)
        for batch in group_into_batches(tiles, lambda _: self.tile_size, batch_size):
            with autocast(enabled=self.fp16):
                samples = step(as_batch(batch))
            for sample in samples:
                yield extract_detections(sample).filter_by_score(0).encode_masks()

    def _detect_in_image(self, bgr: np.ndarray) -> ImageDetections:
        if max(bgr.shape[:2]) > self.tile_size:
            return detect_in_tiles(bgr, self.tile_size, self._detect_in_crops)
        return next(self._detect_in_crops([bgr]))

    @torch.no_grad()
    def run_iter(self, idx: int, data_batch: dict) -> None:
        arguments: dict[str, Any] = {"batch_idx": idx, "data_batch": data_batch}
        self.runner.call_hook(f"before_{self.mode}_iter", **arguments)
        samples = data_batch["data_samples"]
        for image, sample in zip(data_batch["inputs"], samples, strict=True):
            bgr = image.permute(1, 2, 0).numpy()
            sample.pred_instances = _to_instances(self._detect_in_image(bgr))
        self.evaluator.process(data_samples=samples, data_batch=data_batch)
        for sample in samples:
            sample.pred_instances.pop("masks", None)  # MMDetection's hooks cannot draw RLE.
        self.runner.call_hook(f"after_{self.mode}_iter", **arguments, outputs=samples)


@LOOPS.register_module()
class TiledValLoop(_TiledLoop, ValLoop):
    """Validates on whole images, whose detections are merged from overlapping tiles.

    Args:
        runner: The runner, which passes itself.
        dataloader: The loader's config, which the runner passes. Its resizing applies to each tile.
        tile: The tiles' width and height, in pixels.
        **settings: The other arguments of mmengine's `ValLoop`.
    """

    mode = "val"


@LOOPS.register_module()
class TiledTestLoop(_TiledLoop, TestLoop):
    """Tests on whole images, whose detections are merged from overlapping tiles.

    Args:
        runner: The runner, which passes itself.
        dataloader: The loader's config, which the runner passes. Its resizing applies to each tile.
        tile: The tiles' width and height, in pixels.
        **settings: The other arguments of mmengine's `TestLoop`.
    """

    mode = "test"
