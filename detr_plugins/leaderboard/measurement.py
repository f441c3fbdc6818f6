"""Measures one entry's accuracy, speed and memory."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mmcv.ops import MultiScaleDeformableAttention
from mmengine.logging import MMLogger

from ..acceleration.attention_backends import (
    describe_mmcv_attention,
    list_attention_backends,
    use_attention_backend,
)
from ..acceleration.mmdet_attention import accelerate
from ..checkpoints.builder import load_detector
from ..errors import InputError, format_count
from ..evaluation.predictions_file import infer_score_threshold, read_predictions
from ..evaluation.scoring import evaluate_detections
from ..inference.dataset_inference import PanopticReader, score_model
from ..inference.predictor import Predictor
from ..ops.devices import measure_median_seconds
from ..runtimes.exported_engine import ExportedEngine
from ..runtimes.torch_engine import TorchEngine, as_batch
from ..structures.annotations import Annotations
from ..structures.class_names import as_class_names
from ..structures.detections import DEFAULT_SCORE_THRESHOLD, OutputOptions
from ..structures.tiles import count_grid_tiles
from .entries import Entry, Row, add_note
from .flops import count_multiply_adds
from .protocol import BOOTSTRAP_SAMPLE_COUNT, THROUGHPUT_BATCH_SIZE


def measure_entry(
    entry: Entry,
    annotations: Annotations,
    precision: str,
    excluded_hashes: Collection[str] = (),
    read_panoptic: PanopticReader | None = None,
) -> Row:
    """Return the metrics on all images except those whose content hash is in `excluded_hashes`."""
    MMLogger.get_current_instance().setLevel("ERROR")
    scored_annotations = annotations.exclude_images(excluded_hashes)
    if entry.predictions:
        all_detections = read_predictions(Path(entry.predictions), annotations)
        detections = [
            image_detections
            for image, image_detections in zip(annotations.images, all_detections, strict=True)
            if image.content_hash not in excluded_hashes
        ]
        evaluation = evaluate_detections(scored_annotations, detections, strict=True)
        row: Row = {}
        if threshold := infer_score_threshold(detections):
            row["note"] = f"its predictions stop at a score of {threshold:.2f}, which lowers AP"
    else:
        predictor = _load_predictor(entry, precision)
        evaluation = score_model(predictor, scored_annotations, read_panoptic, strict=True)
        row = _benchmark_predictor(predictor, str(scored_annotations.images[0].path))
        if missing_classes := scored_annotations.find_unknown_classes(predictor.classes):
            row = add_note(row, f"scores 0 on classes that it lacks: {', '.join(missing_classes)}")
    bootstrap_ap = evaluation.box_evaluator.compute_bootstrap_ap(BOOTSTRAP_SAMPLE_COUNT)
    return {**evaluation.metrics, **row, "resampled_AP": bootstrap_ap.round(6).tolist()}


def _load_predictor(entry: Entry, precision: str) -> Predictor:
    if entry.accelerate:
        detector = load_detector(entry.config, entry.weights)
        accelerate(detector)
        predictor = Predictor(detector, threshold=0, precision=precision)
    else:
        predictor = Predictor(str(entry.weights), entry.config, threshold=0, precision=precision)
    if isinstance(predictor.engine, TorchEngine):
        predictor.engine.run_self_check()
    class_names = as_class_names(entry.classes or predictor.classes)
    if len(class_names) != len(predictor.classes):
        raise InputError(
            f"The model has {format_count(len(predictor.classes), 'class')}, "
            f"but the entry's classes list has {len(class_names)}."
        )
    predictor.classes = class_names
    return predictor


def _benchmark_predictor(predictor: Predictor, image_path: str) -> Row:
    """Measure the cost of one image. For a tiled model, it is one tile's times their number."""
    bgr = predictor.read_bgr(image_path)
    tile_size = predictor.resolve_options().tile
    if not tile_size:
        return _benchmark_image(predictor, bgr)
    row = _benchmark_image(predictor, bgr[:tile_size, :tile_size])
    tile_count = count_grid_tiles(bgr.shape[:2], tile_size)
    for key in row.keys() & {"latency_ms", "GFLOPs"}:
        row[key] *= tile_count
    row["images_per_second"] /= tile_count
    tiles = format_count(tile_count, "tile")
    return add_note(row, f"in tiles of {tile_size} pixels, so its speed is that of {tiles}")


def _benchmark_image(predictor: Predictor, bgr: np.ndarray) -> Row:
    """Measure the cost of one image, from its resized pixels to detections on the host."""
    engine = predictor.engine
    image = predictor.preprocess(bgr)
    # The threshold decides how many masks are upsampled.
    output = OutputOptions(DEFAULT_SCORE_THRESHOLD, use_rle=True)
    warmup_count = 5 if engine.on_gpu else 1
    repeat_count = 20 if engine.on_gpu else 2

    def measure_seconds(batch_size: int) -> float:
        run_batch = partial(engine, [image] * batch_size, output)
        return measure_median_seconds(run_batch, warmup_count, repeat_count)

    latency_seconds = measure_seconds(1)
    batch_seconds = measure_seconds(THROUGHPUT_BATCH_SIZE)
    peak_bytes = torch.cuda.max_memory_allocated() if engine.on_gpu else _read_peak_rss_bytes()
    row = {
        "input_size": list(image.pixels.shape[1:]),
        "latency_ms": 1e3 * latency_seconds,
        "images_per_second": THROUGHPUT_BATCH_SIZE / batch_seconds,
        "peak_memory_MiB": peak_bytes and peak_bytes / 2**20,
        "compiled": False,
    }
    if isinstance(engine, ExportedEngine):
        return {**row, "model": "ONNX", "attention": engine.runtime.name, "replayed": False}

    assert isinstance(engine, TorchEngine)
    detector = engine.detector
    with torch.no_grad():
        flops = count_multiply_adds(detector, partial(detector.test_step, as_batch([image])))
    return {
        **row,
        "parameters": sum(parameter.numel() for parameter in detector.parameters()),
        "GFLOPs": flops / 1e9,
        "model": type(detector).__name__,
        "attention": _describe_attention(engine),
        "replayed": engine.plan.prediction_graphs,
    }


def _describe_attention(engine: TorchEngine) -> str:
    """Return the deformable attention backends that `engine` runs."""
    detector = engine.detector
    with use_attention_backend(detector, engine.plan.attention_backend):
        backends = [f"detr-plugins {name}" for name in list_attention_backends(detector)]
    if any(type(module) is MultiScaleDeformableAttention for module in detector.modules()):
        backends.append(describe_mmcv_attention(engine.device.type))
    return " + ".join(backends) or "not deformable"


def _read_peak_rss_bytes() -> int | None:
    path = Path("/proc/self/status")  # getrusage would include the parent process.
    match = re.search(r"VmHWM:\s*(\d+) kB", path.read_text()) if path.exists() else None
    return int(match[1]) * 1024 if match else None
