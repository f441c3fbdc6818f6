import inspect
import re
import shlex

import pytest

import detr_plugins
from detr_plugins.cli.parser import make_parser
from tools import api_reference

from ..support.runs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]


def test_api_reference_explains_every_argument():
    assert api_reference.find_unexplained_arguments() == []


def test_the_api_reference_is_up_to_date():
    assert api_reference.PAGE.read_text() == api_reference.format_reference(), (
        "Run python -m tools.api_reference"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"^detr-plugins (.*)$", text, re.M):
        assert (
            make_parser().parse_args(shlex.split(re.sub(r"[][]", "", line), comments=True)).handler
        )
    for target, _, heading in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^) ]+)\)", text)
    ):
        file = page.parent / target if target else page
        assert file.exists(), target
        if heading:
            headings = re.findall(r"^#+ (.*)$", file.read_text(), re.M)
            assert heading in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


def get_public_functions(item):
    """Return `item` itself or, for a class, its constructor, `__call__` and public methods."""
    if not inspect.isclass(item):
        return [item]
    return [
        member.fget if isinstance(member, property) else member
        for name, member in inspect.getmembers(item)
        if name in ("__init__", "__call__") or not name.startswith("_")
        if isinstance(member, property) or inspect.isfunction(member)
    ]


@pytest.mark.parametrize("name", detr_plugins.__all__)
def test_the_public_functions_have_their_types(name):
    assert (ROOT / "detr_plugins/py.typed").is_file()
    # Type checkers do not follow the package's lazy `__getattr__`.
    assert f" import {name} as {name}\n" in inspect.getsource(detr_plugins)
    functions = get_public_functions(getattr(detr_plugins, name))
    assert functions
    for function in functions:
        signature = inspect.signature(function)
        annotations = {key: value.annotation for key, value in signature.parameters.items()}
        annotations["return"] = signature.return_annotation
        unannotated = {key for key, value in annotations.items() if value is signature.empty}
        assert unannotated <= {"self"}, function.__qualname__


def test_architecture_page_names_only_existing_identifiers_and_every_package():
    package = ROOT / "detr_plugins"
    text = (ROOT / "docs/architecture.md").read_text()
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    identifiers = set(re.findall(r"\w+", source))
    for name in re.findall(r"`([\w./]+)`", text):
        if name.endswith((".py", "/")):
            assert name == "tests/" or any(package.rglob(name)), name
        else:
            assert set(filter(None, name.split("."))) <= identifiers, name
    for path in package.glob("*/__init__.py"):
        assert f"`{path.parent.name}/`" in text
