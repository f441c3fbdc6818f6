"""Reading JSON and text files in any Unicode encoding."""

import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError
from .files import read_header

MAX_JSON_BYTES = 4 * 2**30  # COCO's training file has 0.45 GiB.

# Each group is named after a codec. Without a byte-order mark, NUL bytes give the byte order.
_WIDE_ENCODING = re.compile(
    rb"""(?P<utf_32> \xff\xfe\0\0 | \0\0\xfe\xff ) | (?P<utf_16> \xff\xfe | \xfe\xff )
    | (?P<utf_32_be> \0\0 ) | (?P<utf_32_le> .\0\0\0 ) | (?P<utf_16_be> \0 ) | (?P<utf_16_le> .\0 )""",
    re.DOTALL | re.VERBOSE,
)


@contextmanager
def disable_gc() -> Iterator[None]:
    """Pause the cyclic garbage collector, which would traverse millions of new objects repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@disable_gc()
def read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES // 2**30} GiB.")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply; COCO files have 6 levels.") from error


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop any byte-order mark."""
    match = _WIDE_ENCODING.match(content)
    encoding = str(match.lastgroup) if match else "utf-8"
    return content.decode(encoding, errors).removeprefix("\ufeff")


def read_text_prefix(path: str | Path) -> str:
    """Return the start of a file, for format detection. Undecodable bytes become U+FFFD."""
    return decode_text(read_header(path), errors="replace")


def read_lines(path: str | Path) -> list[str]:
    with open(path, "rb") as file:
        content = file.read()
    try:
        return decode_text(content).splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error
