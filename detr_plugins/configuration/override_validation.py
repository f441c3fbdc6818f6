"""Rejecting overrides that could not take effect."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmengine import Config
from mmengine.registry import build_functions
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, LogProcessor, Runner
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

from ..errors import InputError, format_suggestion
from .accessors import get_value
from .datasets import SPLIT_NAMES, get_pipeline_variables, get_pipelines
from .overrides import Overrides, flatten_keys, is_within

# The top-level keys that mmengine's runner, MMDetection's scripts or this package read.
_TOP_LEVEL_KEYS = frozenset(
    """
    model work_dir train_dataloader val_dataloader test_dataloader train_cfg val_cfg test_cfg
    auto_scale_lr optim_wrapper param_scheduler val_evaluator test_evaluator default_hooks custom_hooks
    data_preprocessor load_from resume launcher env_cfg log_processor log_level visualizer default_scope
    randomness experiment_name custom_imports runner_type model_wrapper_cfg find_unused_parameters
    detect_anomalous_params sync_bn compile activation_checkpointing efficient_conv_bn_eval tta_model
    tta_pipeline data_root classes tuned precision device pixel_range validation_loss recipe
    crowds_as_objects based_on fine_tuning fine_tuning_batch short_run logger
    """.split()  # noqa: SIM905
)
_PARAMWISE_KEYS = """
    custom_keys bypass_duplicate bias_lr_mult dcn_offset_lr_mult base_total_batch_size decay_rate
    decay_type num_layers bias_decay_mult norm_decay_mult flat_decay_mult dwconv_decay_mult
    """.split()  # noqa: SIM905
_UNCHECKED_SECTIONS = {  # Their consumers silently ignore unknown keys.
    "env_cfg.": ["cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"],
    "auto_scale_lr.": ["enable", "base_batch_size"],
    "optim_wrapper.paramwise_cfg.": _PARAMWISE_KEYS,
}
# The sections that mmengine passes on as keyword arguments without a registry, with their callees.
_DIRECT_CALLEES: dict[str, Callable] = {
    **{f"{split}_dataloader": DataLoader for split in SPLIT_NAMES},
    "randomness": Runner.set_randomness,
    "log_processor": LogProcessor,
    "optim_wrapper.clip_grad": clip_grad_norm_,
}


def _create_unknown_key_error(key: str, overrides: Overrides) -> InputError:
    known_keys = {*_TOP_LEVEL_KEYS, *(name for name, _ in flatten_keys(overrides.original))} - {key}
    same_suffix = sorted(name for name in known_keys if name.endswith(f".{key.rpartition('.')[2]}"))
    nearest = min(same_suffix, key=lambda name: ("train" not in name, len(name)), default=None)
    suggestion = f" Is it meant to be {nearest}?" if nearest else format_suggestion(key, known_keys)
    return InputError(f"{key} is not a setting.{suggestion}")


def _is_known_key(key: str, original_config: Mapping[str, Any]) -> bool:
    for prefix, names in _UNCHECKED_SECTIONS.items():
        if key.startswith(prefix):
            return is_within(key.removeprefix(prefix), names)
    return is_within(key, [*_TOP_LEVEL_KEYS, *original_config])


def check_override_keys(overrides: Overrides) -> None:
    """Raise `InputError` for an override that would be ignored without an error."""
    for key, _ in flatten_keys(overrides.values):
        if not _is_known_key(key, overrides.original):
            raise _create_unknown_key_error(key, overrides)


def describe_unused_variables(config: Config, overrides: Overrides) -> list[str]:
    """Return a note for each overridden variable of the config file that no setting follows."""
    variables = get_pipeline_variables(config)
    used_pipelines = get_pipelines(config, *SPLIT_NAMES)
    return [
        f"{name} is a variable of the config's. Settings that it was copied into have not changed."
        for name in overrides.original
        if name not in _TOP_LEVEL_KEYS
        and overrides.contains(name)
        and variables.get(name) not in used_pipelines
    ]


def _accepts_keyword(callee: Callable, name: str) -> bool:
    """Return whether `callee` takes the argument `name`. `**kwargs` are assumed to go to a base class."""
    functions = [callee]
    if isinstance(callee, type):
        constructors = (vars(base).get("__init__") for base in callee.__mro__)
        functions = list(filter(None, constructors))
    for function in functions:
        parameters = inspect.signature(function).parameters
        if name in parameters:
            return True
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
    return True


def _find_registry_arguments(error: TypeError) -> Iterator[str]:
    """Yield the unknown arguments of the classes that mmengine was building when it raised `error`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        variables = frame.f_locals if frame.f_globals is vars(build_functions) else {}
        if callee := variables.get("obj_cls") or variables.get("scheduler_cls"):
            yield from (name for name in variables["args"] if not _accepts_keyword(callee, name))


def _find_direct_keys(config: Config) -> Iterator[str]:
    """Yield the dotted keys of unknown arguments in the sections that have no `type`."""
    is_by_epoch = get_value(config, "train_cfg.by_epoch")
    loop = EpochBasedTrainLoop if is_by_epoch else IterBasedTrainLoop
    for key, callee in {**_DIRECT_CALLEES, "train_cfg": loop}.items():
        section = get_value(config, key) or {}
        if "type" not in section:
            names = section.keys() - {"by_epoch"}
            yield from (f"{key}.{name}" for name in names if not _accepts_keyword(callee, name))


def check_constructor_arguments(config: Config, overrides: Overrides, error: TypeError) -> None:
    """Raise `InputError` if `error` comes from an override that is not in its callee's signature.

    This cannot be decided before the build, because components choose their children's default types.
    """
    unknown_names = set(_find_registry_arguments(error))
    unknown_keys = list(_find_direct_keys(config))
    for key, _ in flatten_keys(overrides.values):
        if unknown_names.intersection(key.split(".")) or is_within(key, unknown_keys):
            raise _create_unknown_key_error(key, overrides) from error
