"""The registry of model families, one for each paper, and of their key layouts."""

from collections.abc import Sequence
from importlib import import_module

from .family_spec import Family, KeyLayout, KeyRules, StateDict

# The first match is used, so a paper precedes those that it builds on.
_FAMILY_MODULES = (
    *("rf_detr", "d_fine", "rt_detr", "mask_dino", "dynamic_detr", "anchor_detr"),
    *("dino", "dn_detr", "dab_detr", "deformable_detr", "detr"),
)
FAMILIES: list[Family] = [import_module(f".{name}", __name__).FAMILY for name in _FAMILY_MODULES]
_NATIVE_LAYOUT = KeyLayout(r"^bbox_head\.classifiers\.", [])
LAYOUTS = [_NATIVE_LAYOUT, *(layout for family in FAMILIES for layout in family.layouts)]


def register_family(config: str, keys: Sequence[str]) -> None:
    """Register the config of a model, so that its weights load without one.

    Args:
        config: A path, or the name of a built-in config.
        keys: State-dict keys, without the prefix `transformer.`. Weights that have all of them are
            for `config`.
    """
    signature_keys = [f"transformer.{key}" for key in keys]
    FAMILIES.insert(0, Family(config, signature_keys, lambda *_: config))


def register_layout(sign: str, rules: KeyRules) -> None:
    """Register how to convert the state-dict keys of another project's detector.

    Args:
        sign: A regular expression. The layout applies to a file if any of its keys matches.
        rules: Pairs of a regular expression and its replacement, which are applied to each key in
            order. A replacement of None drops the key.
    """
    LAYOUTS.insert(0, KeyLayout(sign, rules))


def detect_family(state_dict: StateDict) -> Family | None:
    matches = (family for family in FAMILIES if state_dict.keys() >= set(family.signature_keys))
    return next(matches, None)
