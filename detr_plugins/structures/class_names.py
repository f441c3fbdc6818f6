"""The one rule that matches class names across weights, labels, splits and predictions."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any


def as_class_name(value: Any) -> str:
    """Return `value` as text, with normalized whitespace and in Unicode's NFC form."""
    if not isinstance(value, (str, int)) or not str(value).strip():
        raise ValueError(f"{value!r} is not a class name")
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def as_class_names(config_value: Any) -> list[str]:
    """Normalize a config's class names. `("cat")` is a string, and the command line parses `1` as int."""
    values = config_value if isinstance(config_value, (list, tuple)) else [config_value]
    return list(map(as_class_name, values))


def match_class_names(names: Iterable[str], known_names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` that has a match to its spelling in `known_names`.

    Equal names match. The remaining names match without regard to case, if that is one to one.
    """
    name_set = set(names)
    known_set = set(known_names)
    matches = {name: name for name in name_set & known_set}
    known_by_key = _group_by_casefold(known_set - name_set)
    for key, group in _group_by_casefold(name_set - known_set).items():
        if len(group) == len(known_by_key[key]) == 1:
            matches[group[0]] = known_by_key[key][0]
    return matches


def _group_by_casefold(names: Iterable[str]) -> defaultdict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[name.casefold()].append(name)
    return groups


def match_class_indices(names: Iterable[str], known_names: Iterable[str]) -> dict[str, int]:
    """Map each of `names` that has a match to its index in `known_names`."""
    indices = {name: index for index, name in enumerate(known_names)}
    return {name: indices[match] for name, match in match_class_names(names, indices).items()}


def find_unmatched_class_names(names: list[str], known_names: Iterable[str]) -> list[str]:
    matches = match_class_names(names, known_names)
    return [name for name in names if name not in matches]


def merge_class_names(name_lists: Iterable[list[str]]) -> list[str]:
    """Return the union of the lists. Each class keeps its first position and spelling."""
    merged: list[str] = []
    for names in name_lists:
        merged += find_unmatched_class_names(names, merged)
    return merged
