"""Reading what earlier releases stored. All other code sees only the current format."""

import ast
from collections.abc import Mapping
from typing import Any

from ..files import hash_files
from ..structures.annotations import Annotations
from ..structures.holdout import select_validation_images

_HYBRID_ENCODER_TYPES = ("HybridEncoder", "mmdet.HybridEncoder")
_LEGACY_PIXEL_RANGE = (0, 255 * 256)  # Equivalent to a division by 256.


def migrate_model(model: Mapping[str, Any]) -> dict[str, Any]:
    """Add `neck.by_rows` to a model's config. Releases up to 0.3.0 omit it, and trained with False."""
    neck = model.get("neck")
    if isinstance(neck, Mapping) and neck.get("type") in _HYBRID_ENCODER_TYPES:
        return {**model, "neck": {"by_rows": False, **neck}}
    return dict(model)


def _parse_transforms(text: str) -> list[dict] | None:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):  # The transforms held objects that have no literal.
        return None


def migrate_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return `meta["detr_plugins"]` as the current release would have stored it."""
    migrated = dict(metadata)
    if "model" in metadata:
        migrated["model"] = migrate_model(metadata["model"])
    if isinstance(metadata.get("replaced_preparation"), str):  # Release 0.2.0 stored its repr.
        migrated["replaced_preparation"] = _parse_transforms(metadata["replaced_preparation"])
    return migrated


def migrate_dataset_meta(dataset_meta: Mapping[str, Any], is_from_training: bool) -> dict[str, Any]:
    """Add the `pixel_range` that release 0.1.0 trained with, and did not store.

    Args:
        is_from_training: A training run of this package wrote the checkpoint.
    """
    defaults = {"pixel_range": _LEGACY_PIXEL_RANGE} if is_from_training else {}
    return {**defaults, **dataset_meta}


def recover_training_images(split_from: str, annotations: Annotations) -> set[str] | None:
    """Return the content hashes of the training images, or None if `annotations` is another file.

    Release 0.1.0 stored no hashes, only `split_from`: the content hash of the file that it split.
    """
    path = annotations.path
    if not (path and path.is_file() and hash_files(path) == split_from):
        return None
    return annotations.select_images(~select_validation_images(annotations)).get_content_hashes()
