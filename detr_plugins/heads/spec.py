"""The classes and queries of the head that a checkpoint was saved from. Every loader infers them here."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import InputError
from .coco_categories import COCO_CLASS_NAMES, COCO_LOGIT_LAYOUTS

CLASSIFIER_WEIGHT_KEY = "bbox_head.classifiers.0.weight"
QUERIES_KEY_PREFIX = "transformer.queries."


class HeadSpec(NamedTuple):
    logit_indices: list[int]  # One for each class.
    num_logits: int  # Without the no-object logit.
    class_names: list[str] | None
    num_queries: int | None
    test_cfg: dict[str, Any]
    spare_rows: int = 0  # Extra logits, included in `num_logits`.

    def update_head_config(self, head_config: dict[str, Any]) -> None:
        head_config["num_classes"] = len(self.logit_indices)
        head_config["coco_rows"] = len(self.logit_indices) + self.spare_rows != self.num_logits
        head_config.pop("spare_rows", None)
        if self.spare_rows:  # A user's head need not accept this argument.
            head_config["spare_rows"] = self.spare_rows


def to_first_copy_key(key: str) -> str:
    """Map the state-dict key of any classifier or regressor to the same key of copy 0."""
    return re.sub(r"^(bbox_head\.(?:classifiers|regressors))\.\d+\.", r"\1.0.", key)


def _infer_classes(
    num_logits: int, saved_class_count: int | None, saved_names: list[str]
) -> tuple[list[int], list[str]]:
    """Return each class's logit index, and the class names if they are known.

    `saved_class_count` takes precedence, then `saved_names`. Without either, COCO's number of
    logits means COCO's classes.
    """
    for class_count, (coco_num_logits, logit_indices) in COCO_LOGIT_LAYOUTS.items():
        if num_logits == coco_num_logits and saved_class_count != coco_num_logits:
            if len(saved_names) == class_count:
                return logit_indices, saved_names
            coco_names = COCO_CLASS_NAMES[class_count]
            # Hugging Face configs name every logit, including the unused logit 0.
            if not saved_names or saved_names[1:3] == coco_names[:2]:
                return logit_indices, coco_names
    names = saved_names or COCO_CLASS_NAMES.get(num_logits, [])
    return list(range(num_logits)), names if len(names) == num_logits else []


def check_activation(saved_head_config: Mapping[str, Any], head_config: Mapping[str, Any]) -> None:
    """Raise `InputError` if the activations differ. DEIM's and D-FINE's weights have equal shapes."""
    saved_activation = saved_head_config.get("activation", "relu")
    activation = head_config.get("activation", "relu")
    if saved_activation != activation:
        raise InputError(
            f"These weights were trained with activation={saved_activation!r} in their head, and "
            f"this config has bbox_head.activation={activation!r}."
        )


def infer_head_spec(
    state_dict: Mapping[str, Tensor],
    saved_model_config: Mapping[str, Any],
    saved_class_names: Sequence[str] | None,
    scoring: str,
    query_tables: Sequence[str] = (),
) -> HeadSpec:
    """Infer the head of a checkpoint.

    Args:
        state_dict: The weights, under this package's keys.
        saved_model_config: The model config that was saved with them, or an empty one.
        saved_class_names: The class names that were saved with them, if any.
        scoring: The `scoring` of the model that will load the weights.
        query_tables: The `query_tables` of that model's query source.
    """
    num_logits = len(state_dict[CLASSIFIER_WEIGHT_KEY]) - (1 if scoring == "softmax" else 0)
    saved_head_config = saved_model_config.get("bbox_head", {})
    spare_rows = saved_head_config.get("spare_rows", 0)
    logit_indices, class_names = _infer_classes(
        num_logits - spare_rows, saved_head_config.get("num_classes"), list(saved_class_names or ())
    )
    num_queries = saved_model_config.get("transformer", {}).get("num_queries")
    query_keys = [QUERIES_KEY_PREFIX + name for name in query_tables]
    if query_keys and all(key in state_dict for key in query_keys):
        num_queries = math.prod(len(state_dict[key]) for key in query_keys)
    test_cfg = dict(saved_model_config.get("test_cfg") or {})
    return HeadSpec(
        logit_indices, num_logits, class_names or None, num_queries, test_cfg, spare_rows
    )
