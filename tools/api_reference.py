"""Writes docs/api.md from the docstrings. A test fails if the two differ, or an argument has no text."""

import inspect
import re
from pathlib import Path
from typing import Any

from mmdet import registry

import detr_plugins
from detr_plugins.checkpoints.loading import load_weights
from detr_plugins.ops import deformable_attention
from detr_plugins.training.api import train

PAGE = Path(__file__).parents[1] / "docs/api.md"
REGISTRIES = {
    "Models and their modules": registry.MODELS,
    "Assigners, match costs and loss terms": registry.TASK_UTILS,
    "Data sets": registry.DATASETS,
    "Transforms": registry.TRANSFORMS,
    "Metrics": registry.METRICS,
    "Hooks": registry.HOOKS,
    "Loops": registry.LOOPS,
    "Optimizer wrappers": registry.OPTIM_WRAPPERS,
    "Optimizer wrapper constructors": registry.OPTIM_WRAPPER_CONSTRUCTORS,
}
_SECTION = re.compile(r"^(Args|Attributes):\n((?:(?: {4}.*)?\n)*)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}\**(\w+): (.*(?:\n {5,}.*)*)", re.MULTILINE)


def _is_defined_here(item: Any) -> bool:
    return item.__module__.startswith("detr_plugins.")


def _get_docstring(item: Any) -> str:
    """Return the item's own docstring, and neither an inherited nor a generated one."""
    docstring = item.__doc__ or ""
    if docstring.startswith(f"{item.__name__}("):
        return ""
    return inspect.cleandoc(docstring) + "\n"


def _parse_entries(item: Any) -> dict[str, str]:
    """Return the text of each argument or attribute. A subclass inherits those of its bases."""
    owners = filter(_is_defined_here, reversed(item.__mro__)) if inspect.isclass(item) else [item]
    sections = (body for owner in owners for _, body in _SECTION.findall(_get_docstring(owner)))
    return {
        name: " ".join(text.split()) for body in sections for name, text in _ENTRY.findall(body)
    }


def _list_parameters(item: Any) -> list[inspect.Parameter]:
    """Return none for a class whose constructor is wholly the framework's."""
    if inspect.isclass(item):
        owners = filter(_is_defined_here, item.__mro__)
        if not any(vars(owner).keys() & {"__init__", "__new__"} for owner in owners):
            return []
    return list(inspect.signature(item).parameters.values())


def list_documented_items() -> dict[str, dict[str, Any]]:
    """Return the functions and classes of each section, by name."""
    functions = {name: getattr(detr_plugins, name) for name in detr_plugins.__all__}
    functions["ops.deformable_attention"] = deformable_attention
    result_types = (
        inspect.signature(function).return_annotation for function in (train, load_weights)
    )
    sections = {
        "In `detr_plugins`": functions,
        "What `train` and `load_weights` return": {item.__name__: item for item in result_types},
    }
    for title, components in REGISTRIES.items():
        items = sorted(components.module_dict.items())
        sections[title] = {name: item for name, item in items if _is_defined_here(item)}
    return sections


def find_unexplained_arguments() -> list[str]:
    return [
        f"{name}.{parameter.name}"
        for items in list_documented_items().values()
        for name, item in items.items()
        for parameter in _list_parameters(item)
        if parameter.name not in _parse_entries(item)
    ]


def _format_row(parameter: inspect.Parameter, text: str) -> str:
    name = str(parameter.replace(default=parameter.empty, annotation=parameter.empty))
    has_default = (
        parameter.default is not parameter.empty and repr(parameter.default) != "<factory>"
    )
    default = f"`{parameter.default!r}`" if has_default else ""
    if inspect.isfunction(parameter.default):  # Its repr has a memory address.
        default = "a function"
    return f"| `{name}` | {default} | {text.replace('|', r'\|')} |"


def _format_item(name: str, item: Any) -> str:
    description = _SECTION.sub("", _get_docstring(item)).strip()
    description = re.sub(r"\n {4}", " ", description)  # Joins "Returns:" with its text.
    entries = _parse_entries(item)
    parameters = _list_parameters(item)
    rows = [_format_row(parameter, entries.get(parameter.name, "")) for parameter in parameters]
    keyword_only = [
        parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY
    ]
    parts = [f"### `{name}`", description]
    if rows:
        parts.append("\n".join(["| Name | Default | Meaning |", "|---|---|---|", *rows]))
    if keyword_only:
        parts.append(f"Arguments from `{keyword_only[0]}` on are given by keyword.")
    return "\n\n".join(filter(None, parts))


def format_reference() -> str:
    parts = [
        "# API reference",
        "`python -m tools.api_reference` writes this page from the code. "
        "For the commands, see `detr-plugins COMMAND --help`.",
    ]
    for title, items in list_documented_items().items():
        parts += [f"## {title}", *(_format_item(name, item) for name, item in items.items())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(format_reference(), encoding="utf-8")
    print(*(f"Unexplained: {name}" for name in find_unexplained_arguments()), sep="\n")
