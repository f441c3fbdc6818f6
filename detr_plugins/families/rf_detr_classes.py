"""Assigning class names to logits, in a checkpoint of the `rfdetr` package."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from ..heads.coco_categories import COCO_CLASS_NAMES, COCO_LOGIT_LAYOUTS
from ..heads.spec import CLASSIFIER_WEIGHT_KEY
from .family_spec import StateDict, StoredSettings

_RAW_ID_DATASETS = ("coco", "o365")  # Values of `dataset_file` whose labels are category ids.


def read_arguments(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the file's `args`, which are a dictionary or a namespace, depending on the release."""
    arguments = content.get("args") or {}
    return dict(getattr(arguments, "__dict__", arguments))


def _are_names_indexed_by_logit(content: Mapping[str, Any], names: list[str]) -> bool:
    """Return whether name i belongs to logit i.

    Releases up to 1.5, which store an `argparse.Namespace`, omit the name of a parent category that
    has a logit. From 1.6 the names include it, and from 1.9.2 it has neither a logit nor a name.
    """
    if "" in names:  # A placeholder for each unused category id keeps the names aligned.
        return True
    has_raw_ids = read_arguments(content).get("dataset_file") in _RAW_ID_DATASETS
    return not has_raw_ids and not isinstance(content.get("args"), Namespace)


def assign_class_logits(
    content: Mapping[str, Any], state_dict: StateDict, settings: StoredSettings
) -> None:
    """Store the class names in `settings`, and move the unnamed logits last in `state_dict`.

    Those logits are kept because they take part in ranking proposals.
    """
    stored_names = read_arguments(content).get("class_names") or ()
    names = list(stored_names.values() if isinstance(stored_names, Mapping) else stored_names)
    num_logits = len(state_dict[CLASSIFIER_WEIGHT_KEY])
    is_indexed = _are_names_indexed_by_logit(content, names)
    has_coco_names = names in ([], COCO_CLASS_NAMES[80]) or (len(names) == 80 and not is_indexed)
    if num_logits == COCO_LOGIT_LAYOUTS[80][0] and has_coco_names:
        settings.logit_names = names or None
        return
    if not any(names) or len(names) > num_logits or (len(names) < num_logits and not is_indexed):
        settings.ambiguous_class_names = names
        return

    class_indices = [index for index, name in enumerate(names) if name]
    unnamed_indices = sorted(set(range(num_logits)) - set(class_indices))
    for key in [key for key in state_dict if key.startswith("bbox_head.classifiers.")]:
        state_dict[key] = state_dict[key][class_indices + unnamed_indices]
    settings.logit_names = [names[index] for index in class_indices]
    settings.spare_rows = len(unnamed_indices)
