"""Metrics for mmengine's loops. Each sample carries its ground truth, so they load no label file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric
from mmengine.logging import MessageHub, print_log

from ..detectors.samples import extract_detections, extract_segments
from ..errors import InputError
from ..outputs import OutputType, check_output
from ..structures.annotations import GroundTruth
from ..structures.detections import ImageDetections
from ..structures.polygons import pair_labels_with_masks
from .average_precision import COCO_MAX_DETECTIONS
from .error_analysis import ErrorAnalysis
from .panoptic_quality import compute_image_pq_statistics, compute_panoptic_quality
from .predictions_file import to_coco_results, write_coco_results
from .scoring import DatasetEvaluation, ImageEvaluation, evaluate_image, summarize_evaluations

# The keys of the score and NMS thresholds with the best F1, in the message hub and in checkpoints.
THRESHOLD_KEY = "threshold"
NMS_KEY = "nms"

_PREFIXES = {"bbox": "", "segm": "mask_"}  # Of the names in `DatasetEvaluation.metrics`.
_MMDET_NAMES = {
    "AP": "mAP",
    "AP50": "mAP_50",
    "AP75": "mAP_75",
    "AP_small": "mAP_s",
    "AP_medium": "mAP_m",
    "AP_large": "mAP_l",
}


def _get_ground_truth(sample: dict) -> GroundTruth:
    if "truth" not in sample:
        raise InputError("This metric needs CocoFolderDataset. With another, use CocoMetric.")
    return sample["truth"]


def _extract_for_scoring(sample: dict, with_masks: bool) -> ImageDetections:
    """Return RLE masks, and float64 scores, from which the stored threshold is computed."""
    detections = extract_detections(sample, with_masks).encode_masks()
    return detections._replace(scores=detections.scores.astype(float))


def _publish_thresholds(analysis: ErrorAnalysis) -> None:
    """Put the best thresholds in the message hub, from which the next checkpoint stores them."""
    thresholds = {THRESHOLD_KEY: analysis.best_threshold, NMS_KEY: analysis.best_nms}
    MessageHub.get_current_instance().update_info_dict(thresholds)


@METRICS.register_module()
class DetectionMetric(BaseMetric):
    """COCO AP, with the metric names and the common arguments of `CocoMetric`.

    Args:
        metric: The IoU type: 'bbox', 'segm' or a list of both.
        strict: Keep COCO's limit of 100 detections per image, even if an image has more objects.
        ann_file: Accepted because MMDetection's tutorials set it. The data set's file is used.
        classwise: Also return each class's AP, as NAME_precision.
        outfile_prefix: Write the results to PREFIX.bbox.json and PREFIX.segm.json.
        format_only: Write the results without evaluating them. It needs `outfile_prefix`.
        backend_args: Accepted because MMDetection's configs set it. No file is read.
        **settings: Passed to mmengine's `BaseMetric`: `prefix`, `collect_device`, `collect_dir`.
    """

    default_prefix = "coco"
    error_analysis: ErrorAnalysis  # Of the latest evaluation, on rank 0.

    def __init__(
        self,
        metric: str | Sequence[str] = "bbox",
        strict: bool = False,
        ann_file: str | None = None,
        classwise: bool = False,
        outfile_prefix: str | None = None,
        format_only: bool = False,
        backend_args: None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.iou_types = [metric] if isinstance(metric, str) else list(metric)
        self.strict = strict
        self.classwise = classwise
        self.format_only = format_only
        if not self.iou_types or not set(self.iou_types) <= {"bbox", "segm"}:
            raise InputError(f"metric must be 'bbox', 'segm' or both, not {metric!r}.")
        if format_only and not outfile_prefix:
            raise InputError("format_only=True needs an outfile_prefix to write to.")
        self.output_paths = {
            iou_type: Path(f"{outfile_prefix}.{iou_type}.json")
            for iou_type in (self.iou_types if outfile_prefix else ())
        }
        for path in self.output_paths.values():
            check_output(path, OutputType.COCO_RESULTS, option="outfile_prefix")

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        with_masks = "segm" in self.iou_types
        for sample in data_samples:
            ground_truth = _get_ground_truth(sample)
            detections = _extract_for_scoring(sample, with_masks)
            image = evaluate_image(ground_truth, detections, sample["img_path"])
            masks = detections.masks if self.format_only else image.mask_matches
            if with_masks and masks is None:
                raise InputError("metric='segm' needs a model and labels with instance masks.")
            detections_by_type = {"bbox": detections._replace(masks=None), "segm": detections}
            records = {
                iou_type: to_coco_results(
                    sample["img_id"],
                    ground_truth,
                    detections_by_type[iou_type],
                    sample["category_ids"],
                )
                for iou_type in self.output_paths
            }
            self.results.append((image, records))

    def compute_metrics(self, results: list[tuple[ImageEvaluation, dict]]) -> dict[str, float]:
        for iou_type, path in self.output_paths.items():
            all_records = [record for _, records in results for record in records[iou_type]]
            write_coco_results(all_records, path)
        if self.format_only:
            return {}
        images = [image for image, _ in results]
        evaluation = summarize_evaluations(images, self.dataset_meta["classes"], self.strict)
        self.error_analysis = ErrorAnalysis(evaluation, self.dataset_meta.get("pixel_range"))
        _publish_thresholds(self.error_analysis)
        metrics: dict[str, float] = {}
        for iou_type in self.iou_types:
            metrics |= self._report_metrics(evaluation, iou_type)
        metrics |= self._get_near_duplicate_metrics(evaluation)
        max_detections = evaluation.box_evaluator.max_detections
        if max_detections != COCO_MAX_DETECTIONS:
            message = f"Crowded images: AP counts {max_detections} detections, not COCO's 100."
            print_log(message, "current")
        return metrics

    def _get_near_duplicate_metrics(self, evaluation: DatasetEvaluation) -> dict[str, float]:
        """Return the number of near-duplicates of training images, if any, and AP without them."""
        metrics = {
            f"{iou_type}_mAP_without_near_duplicates": evaluation.metrics.get(
                f"{_PREFIXES[iou_type]}AP_without_near_duplicates"
            )
            for iou_type in self.iou_types
        }
        metrics["near_duplicates"] = evaluation.metrics.get("near_duplicates")
        return {name: value for name, value in metrics.items() if value is not None}

    def _report_metrics(self, evaluation: DatasetEvaluation, iou_type: str) -> dict[str, float]:
        """Log each class's AP, and return the metrics under `CocoMetric`'s names."""
        prefix = _PREFIXES[iou_type]
        metrics = {}
        for name, mmdet_name in _MMDET_NAMES.items():
            value = evaluation.metrics[prefix + name]
            metrics[f"{iou_type}_{mmdet_name}"] = -1.0 if value is None else value
        class_aps = evaluation.metrics[f"{prefix}AP_by_class"]
        class_aps = {name: ap for name, ap in class_aps.items() if ap is not None}
        if self.classwise:
            metrics |= {f"{name}_precision": ap for name, ap in class_aps.items()}
        summary = ", ".join(f"{name} {ap:.3f}" for name, ap in class_aps.items())
        print_log(f"{iou_type} AP by class: {summary}", "current")
        return metrics


@METRICS.register_module()
class PanopticMetric(BaseMetric):
    """Panoptic quality, from 0 to 100 as in MMDetection."""

    default_prefix = "coco_panoptic"
    error_analysis: ErrorAnalysis  # Of the things' boxes, with the segments to draw.

    @property
    def _thing_labels(self) -> Sequence[int]:
        return self.dataset_meta.get("things", range(80))

    def _find_thing_indices(self, labels: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.isin(labels, self._thing_labels))

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        num_classes = len(self.dataset_meta["classes"])
        for sample in data_samples:
            segment_map = extract_segments(sample, num_classes)
            if segment_map is None:
                raise InputError("PanopticMetric needs a model that predicts panoptic segments.")
            ground_truth = _get_ground_truth(sample)
            detections = _extract_for_scoring(sample, with_masks=False)
            detections = detections._replace(segments=segment_map)
            things = detections.select_by_index(self._find_thing_indices(detections.labels))
            gt_things = ground_truth.select_by_index(self._find_thing_indices(ground_truth.labels))
            image = evaluate_image(gt_things, things, sample["img_path"])
            image.true_segments = pair_labels_with_masks(ground_truth.labels, ground_truth.masks)
            statistics = compute_image_pq_statistics(
                ground_truth, segment_map, np.arange(num_classes), num_classes
            )
            self.results.append((image, statistics))

    def compute_metrics(
        self, results: list[tuple[ImageEvaluation, np.ndarray]]
    ) -> dict[str, float]:
        images, statistics = zip(*results, strict=True)
        metrics = compute_panoptic_quality(np.sum(statistics, 0), self._thing_labels)
        evaluation = summarize_evaluations(images, self.dataset_meta["classes"], strict=False)
        evaluation.metrics.update(metrics)
        self.error_analysis = ErrorAnalysis(evaluation, self.dataset_meta.get("pixel_range"))
        _publish_thresholds(self.error_analysis)
        return {name: 100 * value for name, value in metrics.items()}
