"""Self-contained HTML pages, from the Jinja2 templates in templates/. Every value is escaped."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ..outputs import MARKER, OutputType, write_text

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_DETAILS_PATTERN = re.compile(r'<dl id="details">.*?</dl>', re.DOTALL)


class EmbeddedImage(NamedTuple):
    """An encoded image, for the `figure` macro of macros.html."""

    content: bytes
    media_type: str
    caption: str

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


def replace_details(path: Path, details: Mapping[str, str]) -> None:
    """Replace the list that the page at `path` includes from details.html, and keep the rest."""
    markup = _ENVIRONMENT.get_template("details.html").render(details=details)
    page = _DETAILS_PATTERN.sub(lambda _: markup, path.read_text("utf-8"), count=1)
    write_text(path, page, OutputType.HTML)


def write_page(path: Path, template_name: str, title: str, **context: Any) -> None:
    """Render a template that extends base.html, which has the marker that `outputs` checks."""
    page = _ENVIRONMENT.get_template(template_name).render(context, title=title, marker=MARKER)
    write_text(path, page, OutputType.HTML)
