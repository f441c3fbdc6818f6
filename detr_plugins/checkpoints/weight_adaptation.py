"""Adapting weights to a model with a different head, number of queries or patch embedding.

Each function modifies `state_dict` in place, and returns a log message if it changed anything.
"""

import math
import re

import torch
from torch import nn

from ..backbones.windowed_vit import WindowedViT, resize_position_embedding
from ..detectors.detector import SetPredictionDetector
from ..families.family_spec import StateDict
from ..heads.spec import QUERIES_KEY_PREFIX, to_first_copy_key
from ..layers.depatch import DePatch
from ..transformers.protocols import DeclaredQueries
from ..transformers.queries import LearnedQueries

_DECODER_AND_HEAD_PREFIXES = ("bbox_head.", "transformer.decoder.", "transformer.norm.")


def drop_incompatible_head(state_dict: StateDict, detector: SetPredictionDetector) -> str | None:
    """Drop the decoder and the head if only one of the two models has anchors.

    DETR's head predicts absolute boxes, and the others predict offsets from anchors. Trained decoder
    layers between new attention layers also collapse all queries to one, and they never diverge.
    """
    head_keys = [key for key in state_dict if key.startswith(_DECODER_AND_HEAD_PREFIXES)]
    query_parameters = {
        key.removeprefix(QUERIES_KEY_PREFIX)
        for key in state_dict
        if key.startswith(QUERIES_KEY_PREFIX)
    }
    if not head_keys or not query_parameters:
        return None
    queries = detector.transformer.queries
    is_model_anchor_free = isinstance(queries, DeclaredQueries) and queries.anchor_width == 0
    is_source_anchor_free = query_parameters == set(LearnedQueries.query_tables)
    if is_source_anchor_free == is_model_anchor_free:
        return None
    for key in head_keys:
        del state_dict[key]
    return "the decoder and the head are reinitialized, as only one of the two models has anchors"


def adapt_head_copies(state_dict: StateDict, model_state: StateDict) -> str | None:
    """Drop the per-layer duplicates of a shared head, or copy one head for box refinement."""
    for key in list(state_dict):
        first_key = to_first_copy_key(key)
        is_extra_copy = key not in model_state and key != first_key
        if is_extra_copy and torch.equal(state_dict[key], state_dict[first_key]):
            del state_dict[key]
    missing_keys = [
        key for key in model_state if key not in state_dict and to_first_copy_key(key) in state_dict
    ]
    for key in missing_keys:
        if re.fullmatch(r"bbox_head\.regressors\.\d+\.layers\.2\.\w+", key):
            # A later layer refines the previous layer's box, so it must not repeat the offset.
            state_dict[key] = torch.zeros_like(model_state[key])
        else:
            state_dict[key] = state_dict[to_first_copy_key(key)]
    return "the shared head was copied for each layer" if missing_keys else None


def adapt_query_count(state_dict: StateDict, detector: SetPredictionDetector) -> str | None:
    """Truncate or repeat the learned queries to the detector's number."""
    queries = detector.transformer.queries
    if not isinstance(queries, DeclaredQueries) or not queries.query_tables:
        return None
    key = QUERIES_KEY_PREFIX + queries.query_tables[0]
    table = state_dict.get(key)
    parameter = detector.get_parameter(key)
    if table is None or table.shape[1:] != parameter.shape[1:] or len(table) == len(parameter):
        return None
    state_dict[key] = table[torch.arange(len(parameter)) % len(table)]
    duplicates = state_dict[key][len(table) :]
    duplicates += 0.1 * table.std() * torch.randn_like(duplicates)  # Noise breaks the symmetry.
    return f"{len(table)} learned queries became {len(parameter)}"


def adapt_pvt_patch_embeddings(state_dict: StateDict, model: nn.Module) -> str | None:
    """Initialize DePatch projections from PVT's 2×2 convolutions.

    The corner samples of an untrained DePatch are the pixels of a 2×2 patch.
    """
    adapted_count = 0
    for name, module in model.named_modules():
        key = f"{name}.projection.weight"
        is_2x2_kernel = key in state_dict and state_dict[key].shape[2:] == (2, 2)
        if isinstance(module, DePatch) and is_2x2_kernel and module.points > 1:
            kernel = state_dict[key]
            out_channels, in_channels = kernel.shape[:2]
            weight = kernel.new_zeros(out_channels, module.points, module.points, in_channels)
            corner_step = module.points - 1
            weight[:, ::corner_step, ::corner_step] = kernel.permute(0, 3, 2, 1)
            state_dict[key] = weight.flatten(1)
            adapted_count += 1
    if not adapted_count:
        return None
    return f"{adapted_count} PVT patch embeddings initialize DePatch's projections"


def adapt_vit_patch_grid(state_dict: StateDict, model: nn.Module) -> str | None:
    """Resample a ViT's position embedding, and its patch kernel as in FlexiViT to preserve responses."""
    messages = []
    for name, module in model.named_modules():
        kernel_key = f"{name}.patches.weight".lstrip(".")
        position_key = f"{name}.position".lstrip(".")
        has_weights = kernel_key in state_dict and position_key in state_dict
        if not (isinstance(module, WindowedViT) and has_weights):
            continue
        stored_patch_size = state_dict[kernel_key].shape[-1]
        patch_size = module.strides[0]
        if stored_patch_size != patch_size:
            from timm.layers import resample_patch_embed  # timm is slow to import.

            kernel = state_dict[kernel_key]
            state_dict[kernel_key] = resample_patch_embed(kernel, [patch_size, patch_size])
            messages.append(f"patches of {stored_patch_size} pixels became {patch_size}")
        embedding = state_dict[position_key][0].float()  # The class token's comes first.
        grid_size = math.isqrt(module.position.shape[1] - 1)
        if len(embedding) != 1 + grid_size**2:
            grid = resize_position_embedding(embedding[1:], grid_size, grid_size)
            state_dict[position_key] = torch.cat([embedding[:1], grid.flatten(0, 1)])[None]
            messages.append(f"the position embedding was resized to {grid_size}×{grid_size}")
    return ", and ".join(messages) or None
