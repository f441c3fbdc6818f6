"""What a checkpoint stores about its model. It is migrated and validated once, on reading."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, get_args, get_origin

from ..configuration import allowlist
from ..configuration.configs import list_built_in_configs, strip_weight_initialization
from ..configuration.input_size import check_size
from ..configuration.overrides import flatten_keys
from ..configuration.precedence import get_input_settings
from ..errors import InputError
from ..structures.class_names import as_class_names
from .migrations import migrate_dataset_meta, migrate_metadata

FORMAT_VERSION = 1
METADATA_KEY = "detr_plugins"  # In a checkpoint's `meta`, and in its state dict's `_metadata`.


class DatasetMetadata(NamedTuple):
    """The training data set's `metainfo`, which mmengine stores as `meta["dataset_meta"]`."""

    classes: list[str] | None = None
    ignored_classes: Sequence[str] = ()
    pixel_range: Sequence[float] | None = None
    split_from: str | None = None  # See `migrations.recover_training_images`.


@dataclass(frozen=True)
class CheckpointMetadata:
    """Each field above `dataset` is a key of `meta["detr_plugins"]`, and is None in other projects' files.

    A new field of the form `name: type | None = None` is written, read and type-checked.
    """

    model: dict | None = None  # The model's config.
    preparation: Sequence[dict] | None = None  # Preprocessing: the test-time resize transforms.
    based_on: str | None = None  # The built-in config that the run's config inherits.
    augmentation: Sequence[dict] | None = None  # The training transforms, if the user chose them.
    replaced_preparation: Sequence[dict] | None = None  # The config's, before the recipe applied.
    trained_on: str | None = None  # The training images' content hashes, separated by spaces.
    threshold: float | int | None = None  # The score threshold with the best validation F1.
    nms: float | int | None = None  # The IoU threshold of NMS.
    tile: int | None = None  # The size in pixels of the tiles that the model trained on.
    options: dict[str, Any] | None = None  # By dotted key, for resuming.

    dataset: DatasetMetadata = field(default_factory=DatasetMetadata)
    allowlist_violations: Mapping[str, str] = field(default_factory=dict)  # By field name.

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `meta["detr_plugins"]`."""
        stored_fields = {name: getattr(self, name) for name in _STORED_TYPES}
        if self.options is None:
            del stored_fields["options"]
        return {"format_version": FORMAT_VERSION, **stored_fields}

    def check_allowlist(self, source: str, *field_names: str) -> None:
        """Raise `InputError` unless these fields are safe to build.

        Reading does not raise it, because the weights still load with the user's own config.
        """
        for name in field_names:
            if violation := self.allowlist_violations.get(name):
                raise InputError(f"{source} {violation}")


_STORED_TYPES = {
    stored_field.name: tuple(get_origin(member) or member for member in get_args(stored_field.type))
    for stored_field in fields(CheckpointMetadata)
    if stored_field.default is None
}


def get_model_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values in a stored `model` that apply with any config, by dotted key."""
    return get_input_settings(model) | dict(flatten_keys(model.get("test_cfg") or {}, "test_cfg."))


def _parse_stored_fields(stored_fields: Mapping[str, Any]) -> dict[str, Any]:
    if stored_fields.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(
            f"format_version={stored_fields['format_version']} is from a newer detr-plugins. "
            f"Upgrade to read it: this release reads versions up to {FORMAT_VERSION}."
        )
    stored_fields = migrate_metadata(stored_fields)
    values: dict[str, Any] = {name: stored_fields.get(name) for name in _STORED_TYPES}
    for name, value in values.items():
        if not isinstance(value, _STORED_TYPES[name]):
            raise InputError(f"meta.{METADATA_KEY}.{name} cannot be a {type(value).__name__}.")
    check_size(f"meta.{METADATA_KEY}.tile", values["tile"])
    if values["based_on"] not in list_built_in_configs():  # Any other file would be executed.
        values["based_on"] = None
    if values["options"]:
        values["options"] = allowlist.select_allowed_options(values["options"])
    if model := values["model"]:
        values["model"] = strip_weight_initialization(model)
        is_set_prediction_detector = model.get("type") == "SetPredictionDetector"
        test_cfg = model.get("test_cfg") if is_set_prediction_detector else None
        settings = [get_input_settings(model), test_cfg]
        allowlist.check_allowlist(settings, "The checkpoint")
    return values


def _parse_dataset_meta(meta: Mapping[str, Any], is_from_training: bool) -> DatasetMetadata:
    stored = {**meta, **(meta.get("dataset_meta") or {})}  # MMDetection 2 has `meta["CLASSES"]`.
    stored = {str(key).lower(): value for key, value in stored.items()}
    stored = migrate_dataset_meta(stored, is_from_training)
    stored["classes"] = as_class_names(stored["classes"]) if stored.get("classes") else None
    return DatasetMetadata(**{key: stored[key] for key in DatasetMetadata._fields if key in stored})


def parse_metadata(meta: Mapping[str, Any]) -> CheckpointMetadata:
    """Migrate and validate a checkpoint's `meta`, of any release or project."""
    values = _parse_stored_fields(meta.get(METADATA_KEY, {}))
    violations = {
        "model": allowlist.find_violation(values["model"]),
        "preparation": allowlist.find_violation(values["preparation"]),
        "augmentation": allowlist.find_violation(
            values["augmentation"], allowlist.ALLOWED_AUGMENTATIONS
        ),
    }
    return CheckpointMetadata(
        **values,
        dataset=_parse_dataset_meta(meta, values["model"] is not None and "epoch" in meta),
        allowlist_violations={name: text for name, text in violations.items() if text},
    )
