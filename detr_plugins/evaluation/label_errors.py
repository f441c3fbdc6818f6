"""Ranks probable label errors from a model's detections. It needs neither a model nor images.

The method is probabilistic data association. A label either belongs to one detection, as a correct
label, a wrong class or a loose box, or to none. A detection without a label is a false positive or
a missing object. The model's reliability is estimated from the data itself, for each class: its
score calibration, its localization error and its miss rate. The last two also depend on how
occluded or truncated a label is. The hypotheses then compete, so that a
loose box is not also reported as a missing object and a spurious box.
"""

from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from ..structures.annotations import Annotations, GroundTruth
from ..structures.detections import ImageDetections
from .calibration import UNLABELED_RATE, calibrate_log_odds

_MIN_DETECTION_SCORE = 0.01
_NMS_IOU = 0.7
_MATCH_IOU = 0.5
_MIN_PAIR_IOU = 0.1
_DUPLICATE_COVERAGE = 0.9
_OCCLUSION_BIN_EDGES = (0.1, 0.3, 0.6)  # The fraction of a label that other labels cover.
_BORDER_MARGIN = 2  # In pixels.
_STRATUM_COUNT = 2 * (len(_OCCLUSION_BIN_EDGES) + 1)
_ITERATION_COUNT = 12  # Of belief propagation.

# The priors. `tools.benchmarks.label_audit` measures the effect of changing one.
_ERROR_RATE = 0.03  # That a label has a wrong class, is loose, or is spurious: for each.
_CONFUSION_PROBABILITY = 0.5  # That a wrong class is the label's class, among all the others.
_NOVELTY_EXPONENT = 3
_DEFAULT_UNMATCHED_RATE = 0.2  # The fraction of labels without a detection at `_MATCH_IOU`.
_MISSED_FRACTION = 0.25  # Of those labels. The others belong to a less accurate detection.
_PRIOR_COUNT = 5  # The weight of a default or pooled estimate, in observations.

# A label's distance from a detection is -log(IoU). It approximates the L1 norm of the four edge
# offsets, relative to the box's size. These scales and densities are in the same units.
_EDGE_COUNT = 4
_DEFAULT_SCALE = 0.06
_SCALE_RANGE = (0.02, 0.12)
_LOOSE_SCALE = 0.3
_TAIL_INDEX = 20
_BACKGROUND_DENSITY = 0.1  # Of a label that is independent of every detection.


class ErrorKind(StrEnum):
    MISSING = auto()  # An object has no label.
    WRONG_CLASS = auto()
    LOOSE = auto()  # A box does not fit its object.
    SPURIOUS = auto()  # A box has no object of its own.


class Suggestion(NamedTuple):
    box: np.ndarray  # xyxy
    label: int


class LabelError(NamedTuple):
    kind: ErrorKind
    score: float  # An estimate of the probability that this is an error.
    image_index: int
    object_index: int | None  # In the annotations. None for a missing object.
    suggestion: Suggestion | None  # The detection that indicates it. None for a spurious box.


class _Candidates(NamedTuple):
    """The detections that may be objects."""

    image_indices: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    is_matched: np.ndarray  # Whether it is the best detection of a label of its class.
    # From 0 to 1: how far it is from every label, or 0 if a higher score suppresses it.
    novelty: np.ndarray


class _Pairs(NamedTuple):
    """The labels and candidates that overlap, sorted by label."""

    object_indices: np.ndarray
    candidate_indices: np.ndarray
    ious: np.ndarray
    is_match: np.ndarray  # Whether the candidate is the label's best detection of its class.


class _Reliability(NamedTuple):
    """The estimates of how well the model agrees with correct labels."""

    odds: np.ndarray  # For each candidate: that it is a real object of its class.
    scales: np.ndarray  # For each pair: of the distance, if the label is correct.
    miss_rates: np.ndarray  # For each label: the probability that its object is not detected.


class _Posterior(NamedTuple):
    """The probability of each kind of error."""

    missing: np.ndarray  # For each candidate.
    wrong_class: np.ndarray  # For each pair.
    loose: np.ndarray  # For each pair.
    spurious: np.ndarray  # For each label.


def _get_max_xy(ground_truth: GroundTruth) -> np.ndarray:
    return np.array(ground_truth.size or (np.inf, np.inf), float)[::-1]


def _select_candidates(detections: ImageDetections, ground_truth: GroundTruth) -> ImageDetections:
    """Return the valid detections, clipped, after NMS within each class, by descending score."""
    boxes = detections.boxes.clip(0, np.tile(_get_max_xy(ground_truth), 2))
    is_valid = np.isfinite(boxes).all(1) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    indices = np.flatnonzero(is_valid & (detections.scores >= _MIN_DETECTION_SCORE))
    order = np.argsort(-detections.scores[indices], kind="stable")
    max_count = 3 * len(ground_truth.labels) + 100  # NMS takes quadratic time.
    indices = indices[order[:max_count]]
    candidates = ImageDetections(boxes, detections.labels, detections.scores)
    candidates = candidates.select_by_index(indices)
    class_offsets = candidates.labels[:, None] * candidates.boxes.max(initial=0)
    separated = candidates._replace(boxes=candidates.boxes + class_offsets)
    return candidates.select_by_index(separated.compute_nms_indices(_NMS_IOU))


def _is_audited(objects: Annotations | GroundTruth) -> np.ndarray:
    return ~(objects.crowd | objects.ignored)


def _compare_image(
    ground_truth: GroundTruth, detections: ImageDetections, image_index: int
) -> tuple[_Candidates, _Pairs]:
    """Return one image's candidates and pairs. The pairs' indices are relative to the image."""
    candidates = _select_candidates(detections, ground_truth)
    # For a crowd, this is the fraction of the detection that is inside it, as in COCO's protocol.
    ious = mask_utils.iou(candidates.xywh_boxes, ground_truth.xywh_boxes, ground_truth.crowd)
    ious = np.reshape(ious, (len(candidates.scores), len(ground_truth.labels)))
    is_audited = _is_audited(ground_truth)
    if not is_audited.all():  # Drop the detections that are only on crowds or ignored labels.
        is_on_object = ious >= _MATCH_IOU
        is_kept = is_on_object[:, is_audited].any(1) | ~is_on_object.any(1)
        candidates = candidates.select_by_index(np.flatnonzero(is_kept))
        ious = ious[is_kept] * is_audited

    is_match = (ious >= _MATCH_IOU) & (candidates.labels[:, None] == ground_truth.labels)
    is_match &= is_match.cumsum(0) == 1
    novelty = np.zeros(len(ious), np.float32)
    kept_indices = candidates.compute_nms_indices(_MATCH_IOU)
    novelty[kept_indices] = (1 - ious[kept_indices].max(1, initial=0)) ** _NOVELTY_EXPONENT

    object_indices, candidate_indices = np.nonzero(ious.T >= _MIN_PAIR_IOU)
    pair_indices = (candidate_indices, object_indices)
    return (
        _Candidates(
            image_indices=np.full(len(ious), image_index, np.int32),
            boxes=candidates.boxes,
            labels=candidates.labels.astype(np.int32),
            scores=candidates.scores,
            is_matched=is_match.any(1),
            novelty=novelty,
        ),
        _Pairs(object_indices, candidate_indices, ious[pair_indices], is_match[pair_indices]),
    )


def _compare_images(
    annotations: Annotations, detections: Iterable[ImageDetections]
) -> tuple[_Candidates, _Pairs]:
    image_candidates = []
    image_pairs = []
    candidate_count = 0
    image_indices = range(len(annotations.images))
    for image_index, image_detections in zip(image_indices, detections, strict=True):
        ground_truth = annotations.get_ground_truth(image_index)
        candidates, pairs = _compare_image(ground_truth, image_detections, image_index)
        pairs.object_indices[:] += annotations.get_object_slice(image_index).start
        pairs.candidate_indices[:] += candidate_count
        candidate_count += len(candidates.scores)
        image_candidates.append(candidates)
        image_pairs.append(pairs)
    return (
        _Candidates(*map(np.concatenate, zip(*image_candidates, strict=True))),
        _Pairs(*map(np.concatenate, zip(*image_pairs, strict=True))),
    )


def _compute_strata(ground_truth: GroundTruth) -> np.ndarray:
    """Return each label's stratum of difficulty, by occlusion and by truncation at the border."""
    boxes = ground_truth.xywh_boxes
    if not len(boxes):
        return np.zeros(0, int)
    coverage = mask_utils.iou(boxes, boxes, [True] * len(boxes))
    is_duplicate = (
        np.minimum(coverage, coverage.T) > _DUPLICATE_COVERAGE
    )  # It includes the diagonal.
    occlusion_bins = np.searchsorted(_OCCLUSION_BIN_EDGES, (coverage * ~is_duplicate).sum(1))
    margins = np.minimum(boxes[:, :2], _get_max_xy(ground_truth) - boxes[:, :2] - boxes[:, 2:])
    return 2 * occlusion_bins + (margins.min(1) < _BORDER_MARGIN)


def _estimate_means(
    values: np.ndarray, groups: np.ndarray, strata: np.ndarray, group_count: int, default: float
) -> np.ndarray:
    """Return (groups, strata) means. Each is shrunk toward its group's, and that toward the pooled."""
    shape = (group_count, _STRATUM_COUNT)
    cells = np.ravel_multi_index((groups, strata), shape)
    sums = np.bincount(cells, values, np.prod(shape)).reshape(shape)
    counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
    means = np.array(default)
    for axes in ((0, 1), (1,), ()):
        total = sums.sum(axes, keepdims=True) + _PRIOR_COUNT * means
        means = total / (counts.sum(axes, keepdims=True) + _PRIOR_COUNT)
    return means


def _compute_box_density(distances: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """Return the density of four edge offsets, under a Laplace distribution with a heavy tail."""
    decay = (1 + distances / (_TAIL_INDEX * scale)) ** -(_TAIL_INDEX + _EDGE_COUNT)
    return decay / (2 * scale) ** _EDGE_COUNT


def _compute_association_probabilities(
    pairs: _Pairs, weights: np.ndarray, object_count: int, candidate_count: int
) -> np.ndarray:
    """Return each pair's marginal probability in a one-to-one matching, by belief propagation.

    `weights` has the likelihood of each pair, relative to that of leaving both sides unmatched.
    """

    def sum_competitors(values: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
        return (np.bincount(indices, values, count)[indices] - values).clip(0)

    availability = np.ones(len(weights))
    for _ in range(_ITERATION_COUNT):
        competition = sum_competitors(weights * availability, pairs.object_indices, object_count)
        demand = weights / (1 + competition)
        availability = 1 / (1 + sum_competitors(demand, pairs.candidate_indices, candidate_count))
    beliefs = weights * availability
    return beliefs / (1 + np.bincount(pairs.object_indices, beliefs))[pairs.object_indices]


def _estimate_reliability(
    annotations: Annotations, candidates: _Candidates, pairs: _Pairs, is_training_image: np.ndarray
) -> _Reliability:
    """Estimate for each class, and separately for training images, which the model fits better."""
    group_count = 2 * len(annotations.classes)
    object_groups = 2 * annotations.labels + is_training_image[annotations.image_indices]
    candidate_groups = 2 * candidates.labels + is_training_image[candidates.image_indices]
    log_odds = calibrate_log_odds(candidates.scores, candidates.is_matched, candidate_groups)

    ground_truths = map(annotations.get_ground_truth, range(len(annotations.images)))
    strata = np.concatenate(list(map(_compute_strata, ground_truths)))
    matched_objects = pairs.object_indices[pairs.is_match]
    scales = _estimate_means(
        -np.log(pairs.ious[pairs.is_match]) / _EDGE_COUNT,
        object_groups[matched_objects],
        strata[matched_objects],
        group_count,
        _DEFAULT_SCALE,
    ).clip(*_SCALE_RANGE)
    is_unmatched = np.bincount(matched_objects, minlength=len(object_groups)) == 0
    is_audited = _is_audited(annotations)
    unmatched_rates = _estimate_means(
        is_unmatched[is_audited],
        object_groups[is_audited],
        strata[is_audited],
        group_count,
        _DEFAULT_UNMATCHED_RATE,
    )
    return _Reliability(
        odds=np.exp(log_odds),
        scales=scales[candidate_groups[pairs.candidate_indices], strata[pairs.object_indices]],
        miss_rates=_MISSED_FRACTION * unmatched_rates[object_groups, strata],
    )


def _compute_posterior(
    annotations: Annotations, candidates: _Candidates, pairs: _Pairs, reliability: _Reliability
) -> _Posterior:
    object_count = len(annotations.labels)
    candidate_count = len(candidates.scores)
    object_indices = pairs.object_indices
    candidate_indices = pairs.candidate_indices

    # The likelihoods of a pair's label, if it belongs to the pair's candidate.
    distances = -np.log(pairs.ious)
    is_same_class = annotations.labels[object_indices] == candidates.labels[candidate_indices]
    tight_density = _compute_box_density(distances, reliability.scales)
    wrong_class = _CONFUSION_PROBABILITY * _ERROR_RATE * tight_density * ~is_same_class
    loose = _ERROR_RATE * _compute_box_density(distances, _LOOSE_SCALE) * is_same_class
    likelihoods = tight_density * is_same_class + wrong_class + loose

    missing_odds = UNLABELED_RATE * reliability.odds * candidates.novelty
    background_rates = _ERROR_RATE + reliability.miss_rates
    weights = likelihoods * (reliability.odds / (1 + missing_odds))[candidate_indices]
    weights /= _BACKGROUND_DENSITY * background_rates[object_indices]
    associations = _compute_association_probabilities(pairs, weights, object_count, candidate_count)

    unmatched_candidates = 1 - np.bincount(candidate_indices, associations, candidate_count)
    unmatched_objects = 1 - np.bincount(object_indices, associations, object_count)
    return _Posterior(
        missing=unmatched_candidates * missing_odds / (1 + missing_odds),
        wrong_class=associations * wrong_class / likelihoods,
        loose=associations * loose / likelihoods,
        spurious=unmatched_objects * _ERROR_RATE / background_rates,
    )


def _iterate_errors(
    annotations: Annotations,
    candidates: _Candidates,
    pairs: _Pairs,
    posterior: _Posterior,
    min_score: float,
) -> Iterator[LabelError]:
    """Yield at most one error for each label: its most probable kind, with the sum of all three."""

    def get_suggestion(candidate_index: int) -> Suggestion:
        return Suggestion(
            candidates.boxes[candidate_index], int(candidates.labels[candidate_index])
        )

    for index in np.flatnonzero(
        (posterior.missing >= min_score) & (candidates.novelty > 0)
    ).tolist():
        score = float(posterior.missing[index])
        image_index = int(candidates.image_indices[index])
        yield LabelError(ErrorKind.MISSING, score, image_index, None, get_suggestion(index))

    object_count = len(annotations.labels)
    by_pair = {ErrorKind.WRONG_CLASS: posterior.wrong_class, ErrorKind.LOOSE: posterior.loose}
    by_label = {ErrorKind.SPURIOUS: posterior.spurious} | {
        kind: np.bincount(pairs.object_indices, probabilities, object_count)
        for kind, probabilities in by_pair.items()
    }
    scores = np.sum(list(by_label.values()), 0).clip(0, 1)
    for index in np.flatnonzero((scores >= min_score) & _is_audited(annotations)).tolist():
        kind = max(by_label, key=lambda kind: by_label[kind][index])
        suggestion = None
        if kind in by_pair:
            start, stop = np.searchsorted(pairs.object_indices, [index, index + 1])
            best_pair = start + by_pair[kind][start:stop].argmax()
            suggestion = get_suggestion(pairs.candidate_indices[best_pair])
        image_index = int(annotations.image_indices[index])
        yield LabelError(kind, float(scores[index]), image_index, index, suggestion)


def rank_label_errors(
    annotations: Annotations,
    detections: Iterable[ImageDetections],
    is_training_image: np.ndarray,
    min_score: float,
) -> list[LabelError]:
    """Return the probable errors by descending score. Crowds and ignored labels have none.

    Args:
        annotations: The labels to audit.
        detections: For each image, without a score threshold or NMS. They are read once.
        is_training_image: For each image, whether the model trained on it.
        min_score: The lowest score to return.
    """
    candidates, pairs = _compare_images(annotations, detections)
    reliability = _estimate_reliability(annotations, candidates, pairs, is_training_image)
    posterior = _compute_posterior(annotations, candidates, pairs, reliability)
    errors = _iterate_errors(annotations, candidates, pairs, posterior, min_score)
    return sorted(errors, key=lambda error: -error.score)
