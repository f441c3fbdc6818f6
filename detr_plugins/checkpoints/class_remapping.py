"""Remapping the logits of a checkpoint's classification head to another list of classes."""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from ..detectors.detector import SetPredictionDetector
from ..errors import format_count, format_names
from ..families.family_spec import StateDict
from ..heads.spec import CLASSIFIER_WEIGHT_KEY, HeadSpec
from ..structures.class_names import match_class_indices
from ..transformers.protocols import HasClassTables
from .reading import Checkpoint

_UNUSED_LOGIT_BIAS = -30  # A logit without a class must get no probability.


def _match_logits(
    logit_indices: Sequence[int], class_names: Sequence[str] | None, source: HeadSpec
) -> dict[int, int]:
    """Map the model's logit indices to those of `source`: by class name, or else by position."""
    if not (class_names and source.class_names):
        if len(logit_indices) != len(source.logit_indices):
            return {}
        return dict(zip(logit_indices, source.logit_indices, strict=True))
    source_labels = match_class_indices(class_names, source.class_names)
    return {
        index: source.logit_indices[source_labels[name]]
        for index, name in zip(logit_indices, class_names, strict=True)
        if name in source_labels
    }


def _init_from_class_mean(
    table: Tensor, source_table: Tensor, logit_indices: Sequence[int], source_indices: Sequence[int]
) -> None:
    """Set each class to the mean of the source classes, and copy the no-object logit.

    Under a softmax, that mean already separates objects from background.
    """
    table[logit_indices] = source_table[source_indices].mean(0)
    table[-1] = source_table[-1]
    if table.ndim == 1:  # This bias preserves the total probability of all classes.
        table[logit_indices] += math.log(len(source_indices) / len(logit_indices))


def _iter_class_table_keys(detector: SetPredictionDetector) -> Iterator[str]:
    for name, module in detector.named_modules():
        if isinstance(module, HasClassTables):
            yield from (f"{name}.{table}" for table in module.class_tables)


def _format_remapping(
    logit_indices: Sequence[int],
    class_names: Sequence[str] | None,
    source: HeadSpec,
    matches: Mapping[int, int],
) -> str:
    source_count = format_count(len(source.logit_indices), "class")
    summary = (
        f"the class head was replaced: {source_count} became {len(logit_indices)}, "
        f"of which {len(matches)} kept their weights"
    )
    model_names = dict(zip(logit_indices, class_names or (), strict=False))
    source_names = dict(zip(source.logit_indices, source.class_names or (), strict=False))
    matched_indices = set(matches.values())
    names_by_status = {
        "kept": [name for index, name in model_names.items() if index in matches],
        "new": [name for index, name in model_names.items() if index not in matches],
        "lost": [name for index, name in source_names.items() if index not in matched_indices],
    }
    details = [
        f"{status}: {format_names(names)}" for status, names in names_by_status.items() if names
    ]
    return "; ".join([summary, *details])


def remap_classes(
    state_dict: StateDict,
    detector: SetPredictionDetector,
    class_names: Sequence[str] | None,
    checkpoint: Checkpoint,
) -> str | None:
    """Update `state_dict` for the detector's classes, and return a log message if it changed.

    A class keeps its weights if the checkpoint has its name. The others are reinitialized.
    """
    if CLASSIFIER_WEIGHT_KEY not in state_dict:
        return None
    head = detector.bbox_head
    model_state = detector.state_dict()
    logit_indices = head.rows.tolist()
    source = checkpoint.get_head_spec(head.scoring)
    matches = _match_logits(logit_indices, class_names, source)
    is_same_size = len(state_dict[CLASSIFIER_WEIGHT_KEY]) == len(model_state[CLASSIFIER_WEIGHT_KEY])
    if is_same_size and all(matches.get(index) == index for index in logit_indices):
        return None

    proposer = detector.transformer.proposer
    has_objectness_logit = proposer is not None and proposer.class_agnostic
    proposal_head_prefix = f"bbox_head.classifiers.{detector.transformer.head_copy_count - 1}."
    unused_indices = sorted(set(range(head.num_logits)) - set(logit_indices))
    for key in _iter_class_table_keys(detector):
        if key not in state_dict or state_dict[key].shape[1:] != model_state[key].shape[1:]:
            continue
        table = model_state[key].cpu().clone()
        source_table = state_dict[key].to(table)
        if head.scoring == "softmax" and key.startswith("bbox_head."):
            _init_from_class_mean(table, source_table, logit_indices, source.logit_indices)
        if table.ndim == 1:
            table[unused_indices] = _UNUSED_LOGIT_BIAS
        table[list(matches)] = source_table[list(matches.values())]
        if has_objectness_logit and key.startswith(proposal_head_prefix):
            table[0] = source_table[0]
        state_dict[key] = table
    return _format_remapping(logit_indices, class_names, source, matches)
