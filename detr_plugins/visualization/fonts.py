"""Font selection for text in any script. Without a font, code points keep names distinct."""

import re
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path

# Matplotlib is slow to import, so it is imported only for text that is not ASCII.
_MATPLOTLIB_DIRECTORY = Path(getattr(find_spec("matplotlib"), "origin", "")).parent
DEFAULT_FONT = str(_MATPLOTLIB_DIRECTORY / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@cache
def _read_charset(font_path: str) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    try:
        return frozenset(map(chr, FT2Font(font_path).get_charmap()))
    except (RuntimeError, OSError):
        return frozenset()


@cache
def _list_system_fonts() -> list[str]:
    from matplotlib import font_manager

    font_paths = sorted(font_manager.findSystemFonts())
    return [path for path in font_paths if not re.search("emoji|lastresort", path, re.I)]


@lru_cache(maxsize=4096)
def _find_font(characters: frozenset[str]) -> str | None:
    if characters <= _read_charset(DEFAULT_FONT):
        return DEFAULT_FONT
    return next((path for path in _list_system_fonts() if characters <= _read_charset(path)), None)


def resolve_text_and_font(text: str) -> tuple[str, str]:
    """Return `text` on one line, and the path of a font that can render it.

    If no font has all of its characters, those that the default font lacks become code points.
    """
    text = " ".join(text.split())
    font_path = (
        DEFAULT_FONT if text.isascii() and text.isprintable() else _find_font(frozenset(text))
    )
    if font_path is not None:
        return text, font_path
    charset = _read_charset(DEFAULT_FONT)
    escaped_text = "".join(char if char in charset else f"[{ord(char):X}]" for char in text)
    return escaped_text, DEFAULT_FONT
