"""Parsing the configs that other projects store with their weights, without executing them."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..configuration.precedence import get_input_settings
from ..families import FAMILIES
from ..families.family_spec import ModelSettings, StoredSettings
from ..heads.coco_categories import COCO_CLASS_NAMES
from ..text_files import read_json
from .migrations import migrate_model

_DEFAULT_LONG_EDGE = 1333  # For a preprocessor_config.json without `max_size`.
_MAX_LOGIT_COUNT = 10**5
_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
# Pascal VOC and some label files spell six of COCO's classes differently.
_VOC_TO_COCO_NAMES = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
}


def parse_arguments(arguments: Mapping[str, Any]) -> StoredSettings:
    """Parse an official implementation's command-line arguments, or Hugging Face's config.json."""
    settings = StoredSettings(dilation=arguments.get("dilation"))
    if arguments.get("two_stage"):
        num_queries = arguments.get("num_queries")
        settings.num_proposals = arguments.get("two_stage_num_proposals") or num_queries
    id2label = arguments.get("id2label") or {}
    num_logits = min(max(map(int, id2label), default=-1) + 1, _MAX_LOGIT_COUNT)
    names = [id2label.get(str(index), "N/A") for index in range(num_logits)]
    coco_spellings = [_VOC_TO_COCO_NAMES.get(name, name) for name in names]
    if not all(name.startswith("LABEL_") for name in names):
        settings.logit_names = coco_spellings if coco_spellings == COCO_CLASS_NAMES[80] else names
    return settings


def _parse_resizing(preprocessor_config: Mapping[str, Any]) -> list[dict] | None:
    if not preprocessor_config.get("do_resize", True):
        return [{"type": "Resize", "scale_factor": 1.0}]
    size = preprocessor_config.get("size")
    if not size:
        return None
    if not isinstance(size, dict):
        max_size = preprocessor_config.get("max_size", _DEFAULT_LONG_EDGE)
        size = {"shortest_edge": size, "longest_edge": max_size}
    if "shortest_edge" in size:
        short_edge = size["shortest_edge"]
        long_edge = size.get("longest_edge") or 4 * short_edge
        return [{"type": "ShortSideResize", "scale": (long_edge, short_edge)}]
    interpolation = _PILLOW_FILTERS[preprocessor_config.get("resample", 2)]
    resize = {"type": "Resize", "backend": "pillow", "interpolation": interpolation}
    if "max_height" in size:
        return [{**resize, "scale": (size["max_width"], size["max_height"]), "keep_ratio": True}]
    return [{**resize, "scale": (size["width"], size["height"])}]


def _parse_normalization(
    preprocessor_config: Mapping[str, Any], normalize_by_default: bool
) -> ModelSettings:
    """Return the mean and standard deviation, for pixel values from 0 to 255."""
    scale = 1
    if preprocessor_config.get("do_rescale", True):
        scale = 1 / preprocessor_config.get("rescale_factor", 1 / 255)
    do_normalize = preprocessor_config.get("do_normalize", normalize_by_default)
    settings = {}
    for name, identity in (("mean", 0), ("std", 1)):
        value = preprocessor_config.get(f"image_{name}") if do_normalize else identity
        if value is not None:
            channel_values = scale * np.broadcast_to(value, 3)
            settings[f"data_preprocessor.{name}"] = channel_values.round(6).tolist()
    return settings


def read_hf_directory(directory: Path) -> StoredSettings:
    """Read a Hugging Face model's config.json, and its preprocessor_config.json if it has one."""
    hf_config = read_json(directory / "config.json")
    settings = parse_arguments(hf_config)
    for family in FAMILIES:
        if parse_hf_config := family.hf_config_parsers.get(hf_config.get("model_type")):
            settings.config_name = family.example_config
            settings.architecture = parse_hf_config(hf_config)
    preprocessor_path = directory / "preprocessor_config.json"
    if preprocessor_path.is_file():
        preprocessor_config = read_json(preprocessor_path)
        settings.input_settings |= _parse_normalization(
            preprocessor_config, normalize_by_default=settings.config_name is None
        )
        settings.preprocessing = _parse_resizing(preprocessor_config)
    return settings


def _evaluate_literal(node: ast.expr) -> Any:
    """Return the value of a literal, which may contain `dict(...)` calls. Anything else is None."""
    if isinstance(node, ast.Call):
        return {keyword.arg: _evaluate_literal(keyword.value) for keyword in node.keywords}
    if isinstance(node, (ast.List, ast.Tuple)):
        return [_evaluate_literal(element) for element in node.elts]
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None


def parse_mmdet_config_text(text: str) -> StoredSettings:
    """Parse the resolved config that MMDetection stores as `meta["cfg"]`."""
    try:
        assignments = [node for node in ast.parse(text).body if isinstance(node, ast.Assign)]
    except (SyntaxError, ValueError, RecursionError):
        return StoredSettings()
    values = {ast.unparse(node.targets[0]): _evaluate_literal(node.value) for node in assignments}
    model = values.get("model") or {}
    return StoredSettings(
        # MMDetection's dilated ResNet differs from the official DC5 backbone.
        dilation=None if "dilations" in (model.get("backbone") or {}) else False,
        num_proposals=model.get("num_queries") if model.get("as_two_stage") else None,
        input_settings=get_input_settings(migrate_model(model)),
    )
