"""Inferring the config of the model that a checkpoint was saved from."""

from typing import Any

from mmdet.registry import MODELS
from mmengine import Config

from ..configuration.accessors import get_preprocessing
from ..configuration.allowlist import check_allowlist
from ..configuration.configs import (
    load_config,
    set_num_classes,
    strip_weight_initialization,
    uses_set_prediction_detector,
)
from ..configuration.image_sizes import set_preprocessing
from ..configuration.overrides import Overrides, apply_defaults, replace_values
from ..configuration.precedence import has_hybrid_encoder, select_checkpoint_settings
from ..errors import InputError
from ..families import detect_family
from ..families.family_spec import DEFAULT_POSITIONS_TYPE, raise_unidentified
from ..families.zoo import find_closest_builtin_config
from ..heads.spec import CLASSIFIER_WEIGHT_KEY, check_activation
from ..structures.class_names import as_class_names
from .reading import Checkpoint
from .serialization import build_stored_config
from .stored_settings import apply_stored_preprocessing


def get_expected_settings(
    checkpoint: Checkpoint, config: Config, overrides: Overrides
) -> dict[str, Any]:
    """Return the input normalization and positional encoding that the weights need, by dotted key."""
    state_dict = checkpoint.converted_state if uses_set_prediction_detector(config) else {}
    family = detect_family(state_dict)
    stored_type = family.positions_type if family else DEFAULT_POSITIONS_TYPE
    positions = config.model.get("transformer", {}).get("positions", {})
    is_same_encoding = stored_type == positions.get("type", DEFAULT_POSITIONS_TYPE)
    is_applicable = {
        "transformer": CLASSIFIER_WEIGHT_KEY in state_dict and is_same_encoding,
        "data_preprocessor": "data_preprocessor" in config.model,
        "neck": has_hybrid_encoder(config.model),
    }
    settings = {
        key: value
        for key, value in checkpoint.settings.input_settings.items()
        if is_applicable[key.split(".")[0]]
    }
    return select_checkpoint_settings(config, overrides, settings)


def _infer_config(checkpoint: Checkpoint) -> Config:
    if checkpoint.metadata.model is not None:
        return build_stored_config(checkpoint)
    updates = {f"model.{key}": value for key, value in checkpoint.settings.architecture.items()}
    return replace_values(load_config(identify_config(checkpoint)), updates)


def _check_head(checkpoint: Checkpoint, config: Config) -> None:
    if CLASSIFIER_WEIGHT_KEY not in checkpoint.converted_state:
        raise InputError(f"{checkpoint.name} has no detection head that this config could use.")
    head_config = config.model.bbox_head
    if checkpoint.metadata.model is not None:
        check_activation(checkpoint.metadata.model["bbox_head"], head_config)
    elif architecture := checkpoint.settings.architecture:
        activation = architecture.get("bbox_head.activation", "relu")
        check_activation({"activation": activation}, head_config)


def _get_query_tables(transformer_config: dict[str, Any]) -> tuple[str, ...]:
    is_deformable = transformer_config["type"] == "DeformableTransformer"
    default_type = "PointQueries" if is_deformable else "LearnedQueries"
    query_class = MODELS.get(transformer_config.get("queries", {}).get("type", default_type))
    return getattr(query_class, "query_tables", ())


def resolve_checkpoint_config(
    checkpoint: Checkpoint, config: Config | None, overrides: Overrides
) -> tuple[Config, list[str] | None]:
    """Return the config of exactly the saved model, and its class names if they are known.

    Args:
        config: The user's config, or None to infer one from `checkpoint`.
        overrides: The user's values, which take precedence over the checkpoint's.
    """
    settings = checkpoint.settings
    if config is None:
        config = _infer_config(checkpoint)
    config = apply_defaults(config, overrides, get_expected_settings(checkpoint, config, overrides))
    config.model = strip_weight_initialization(config.model)
    apply_stored_preprocessing(
        config, overrides, settings.preprocessing, checkpoint.metadata, checkpoint.name
    )
    if not uses_set_prediction_detector(config):
        if checkpoint.class_names:
            set_num_classes(config.model, len(checkpoint.class_names))
        return config, checkpoint.class_names

    _check_head(checkpoint, config)
    head_config = config.model.bbox_head
    query_tables = _get_query_tables(config.model.transformer)
    head_spec = checkpoint.get_head_spec(head_config.get("scoring", "sigmoid"), query_tables)
    head_spec.update_head_config(head_config)
    # Training may have raised the numbers of queries and detections to suit its data.
    test_settings = {f"test_cfg.{key}": value for key, value in head_spec.test_cfg.items()}
    updates = select_checkpoint_settings(config, overrides, test_settings)
    if num_queries := head_spec.num_queries or settings.num_proposals:
        # It is a product of tensor shapes, so a small file can imply a huge value.
        check_allowlist({"num_queries": num_queries}, checkpoint.name)
        updates["model.transformer.num_queries"] = num_queries
    if "transformer.positions.rows" in checkpoint.converted_state:
        updates["model.transformer.positions"] = {"type": "LearnedPositions"}
    class_names = head_spec.class_names
    if settings.ambiguous_class_names is not None:
        class_names = _require_logit_names(checkpoint, config, head_spec.num_logits)
    return apply_defaults(config, overrides, updates), class_names


def _require_logit_names(checkpoint: Checkpoint, config: Config, num_logits: int) -> list[str]:
    """Return `config.classes`, which must have one name for each logit."""
    class_names = as_class_names(config.get("classes") or ())
    if len(class_names) == num_logits:
        return class_names
    message = (
        f"{checkpoint.name} does not specify the class of each of its {num_logits} logits. "
        "Give a config whose `classes` names every logit; `detr-plugins new-config` creates one."
    )
    stored_names = checkpoint.settings.ambiguous_class_names or []
    if len(stored_names) + 1 == num_logits:
        message += (
            " The unused logit is the first or the last: "
            f"{['unused', *stored_names]} or {[*stored_names, 'unused']}."
        )
    raise InputError(message)


def build_training_config(checkpoint: Checkpoint) -> Config:
    """Combine the checkpoint's model and augmentation with the closest built-in config's recipe."""
    saved_config, _ = resolve_checkpoint_config(checkpoint, None, Overrides())
    name = find_closest_builtin_config(saved_config, allow_other_sizes=True)
    if name is None:
        raise InputError(f"No built-in recipe matches {checkpoint.name}. Give its config as well.")
    config = replace_values(load_config(name), {"model": saved_config.model})
    # A short run does not recover from an augmentation that the model has never seen.
    if (augmentation := checkpoint.metadata.augmentation) is not None:
        checkpoint.metadata.check_allowlist(checkpoint.name, "augmentation")
        set_preprocessing(config, augmentation, "train")
        for split in ("val", "test"):
            set_preprocessing(config, get_preprocessing(saved_config), split)
    return config


def identify_config(checkpoint: Checkpoint) -> str:
    """Return the name of the config for another project's weights."""
    state_dict = checkpoint.converted_state
    family = detect_family(state_dict)
    identify = family.identify_config if family else raise_unidentified
    try:
        return checkpoint.settings.config_name or identify(state_dict, checkpoint.settings)
    except InputError as error:
        raise InputError(f"{checkpoint.name}: {error}") from error
