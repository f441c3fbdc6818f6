"""The start of a run: its work directory, the checkpoint that it resumes, and that one's options."""

import os
from collections.abc import Mapping, Sequence
from itertools import accumulate, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..checkpoints.reading import Checkpoint
from ..configuration.accessors import RUN_SETTINGS, get_value
from ..configuration.allowlist import select_allowed_options
from ..configuration.overrides import flatten_keys
from ..errors import InputError
from .request import BATCH_SIZE_KEY, LR_KEY, Request
from .work_dir import find_latest_checkpoint, find_unused_work_dir, has_checkpoints

_LENGTH_KEYS = ("recipe.epochs", "recipe.minutes", "train_cfg.max_epochs")


class RunStart(NamedTuple):
    work_dir: Path
    checkpoint: Checkpoint | None  # The one that the run resumes.
    notes: list[str]


def _get_named_checkpoint(request: Request) -> str | None:
    """Return the `load_from` of a resuming request, unless it holds only initial weights."""
    source = request.config.get("load_from")
    if source and source == get_configured_weights(request):
        checkpoint = request.reader.read(source, request.config)
        return source if "optimizer" in checkpoint.content else None
    return source


def choose_run_start(request: Request) -> RunStart:
    """Choose the work directory and the checkpoint to resume. No run replaces another's checkpoints."""
    work_dir = Path(request.config.work_dir)
    latest_path = find_latest_checkpoint(work_dir)
    resume_source = None
    notes = []
    if request.config.get("resume"):
        resume_source = _get_named_checkpoint(request) or latest_path
        if resume_source is None:
            notes.append(f"Nothing to resume in {work_dir}; starting from the configured weights.")

    resumes_latest = (
        resume_source
        and latest_path
        and os.path.exists(resume_source)
        and latest_path.samefile(resume_source)
    )
    if has_checkpoints(work_dir) and not resumes_latest:
        if not request.allows_new_work_dir:
            advice = "Continue that run with --resume, or choose" if latest_path else "Choose"
            raise InputError(f"{work_dir} holds checkpoints. {advice} another --work-dir.")
        new_work_dir = find_unused_work_dir(work_dir)
        notes.append(
            f"{work_dir} holds an earlier run, which is not modified. This run uses {new_work_dir}."
        )
        work_dir = new_work_dir
    checkpoint = None if resume_source is None else request.reader.read(resume_source)
    return RunStart(work_dir, checkpoint, notes)


def get_configured_weights(request: Request) -> str | None:
    """Return the value that `load_from` had before --resume replaced it."""
    if not request.config.get("resume"):
        return request.config.get("load_from")
    overrides = request.overrides
    return overrides.values.get("load_from", overrides.original.get("load_from"))


def collect_options(request: Request) -> dict[str, Any]:
    """Return the options that resume a resolved `request`: the user's, and what the recipe chose."""
    if not request.saves_options:
        return {}
    config = request.config
    recipe = request.recipe
    options = recipe.to_options() | dict(flatten_keys(request.overrides.values))
    if recipe.fine_tune:
        options[BATCH_SIZE_KEY] = config.train_dataloader.batch_size
        options["recipe.epochs"] = None if recipe.minutes else config.train_cfg.get("max_epochs")
        options["recipe.size"] = recipe.size
    if recipe.short_run:
        keys = (BATCH_SIZE_KEY, LR_KEY, *(f"model.train_cfg.{name}" for name in RUN_SETTINGS))
        options |= {key: value for key in keys if (value := get_value(config, key)) is not None}
    options.update(data_root=config.get("data_root"), load_from=config.get("load_from"))
    return select_allowed_options(options)


def restore_saved_options(request: Request, resumed: Checkpoint | None) -> Request:
    """Return `request` with the checkpoint's options where it has no override. A resolved config has them."""
    if resumed is None or request.has_resolved_config:
        return request
    options = {
        key: value
        for key, value in (resumed.metadata.options or {}).items()
        if not request.overrides.contains(*(_LENGTH_KEYS if key in _LENGTH_KEYS else [key]))
    }
    return request.with_overrides(options)


def merge_saved_options(options: Mapping[str, Any], resumed: Checkpoint) -> dict[str, Any]:
    """Return the checkpoint's options, updated with `options`. A new length replaces any other."""
    has_length = any(options.get(key) for key in _LENGTH_KEYS)
    saved_options = {
        key: value
        for key, value in (resumed.metadata.options or {}).items()
        if not (has_length and key in _LENGTH_KEYS)
    }
    return {**saved_options, **options}


def match_optimizer_parameters(
    saved_optimizer: dict, param_groups: Sequence[dict]
) -> dict[int, int] | None:
    """Map each saved parameter's index to its index in `param_groups`, whose order may differ.

    Return None if the groups do not match. Shapes are compared because fused optimizers do not
    check them, and would write out of bounds.
    """

    def has_matching_shapes(saved_indices: Sequence[int], parameters: Sequence[Tensor]) -> bool:
        states = [saved_optimizer["state"].get(index, {}) for index in saved_indices]
        return len(saved_indices) == len(parameters) and all(
            np.shape(value) in ((), parameter.shape)
            for state, parameter in zip(states, parameters, strict=True)
            for value in state.values()
        )

    parameter_lists = [group["params"] for group in param_groups]
    offsets = accumulate(map(len, parameter_lists), initial=0)
    unmatched_groups = dict(zip(offsets, parameter_lists, strict=False))  # By their first index.
    index_map: dict[int, int] = {}
    for saved_group in saved_optimizer["param_groups"]:
        matching_offsets = (
            offset
            for offset, parameters in unmatched_groups.items()
            if has_matching_shapes(saved_group["params"], parameters)
        )
        offset = next(matching_offsets, None)
        if offset is None:
            return None
        index_map.update(zip(saved_group["params"], count(offset)))
        del unmatched_groups[offset]
    return None if unmatched_groups else index_map
