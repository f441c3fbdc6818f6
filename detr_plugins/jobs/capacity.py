"""Raising a model's numbers of detections and queries for the image with the most objects.

An override of either number takes precedence.
"""

import math

from ..configuration.configs import uses_set_prediction_detector
from ..evaluation.average_precision import compute_max_detections
from .model_probes import build_module
from .request import Request

_QUERY_COUNT_KEY = "model.transformer.num_queries"


def raise_max_detections(request: Request, max_objects: int) -> tuple[Request, list[str]]:
    """Return a request whose `max_per_img` is at least `max_objects`, and notes for the log."""
    test_cfg = request.config.model.get("test_cfg") or {}
    key = "model.test_cfg.rcnn.max_per_img" if "rcnn" in test_cfg else "model.test_cfg.max_per_img"
    configured_count = test_cfg.get("rcnn", test_cfg).get("max_per_img", max_objects)
    if request.overrides.contains(key) or configured_count >= max_objects:
        return request, []
    max_detections = compute_max_detections(max_objects)
    note = f"An image has {max_objects} objects, so max_per_img is raised to {max_detections}."
    return request.with_defaults({key: max_detections}), [note]


def _get_query_count(transformer_config: dict) -> int:
    """Return `num_queries`, whose default depends on the transformer's type."""
    if "num_queries" in transformer_config:
        return transformer_config["num_queries"]
    return build_module(transformer_config).query_count


def raise_query_count(request: Request, max_objects: int) -> tuple[Request, list[str]]:
    """Return a request whose model has at least `max_objects` queries, and notes for the log."""
    config = request.config
    if request.overrides.contains(_QUERY_COUNT_KEY) or not uses_set_prediction_detector(config):
        return request, []
    query_count = _get_query_count(config.model.transformer)
    if query_count >= max_objects:
        return request, []
    raised_count = math.ceil(max_objects / query_count) * query_count
    note = f"Queries raised from {query_count} to {raised_count}, for {max_objects} objects."
    return request.with_defaults({_QUERY_COUNT_KEY: raised_count}), [note]
