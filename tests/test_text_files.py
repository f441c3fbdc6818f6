"""Detecting the encoding of text files."""

import pytest

from detr_plugins.errors import InputError
from detr_plugins.text_files import read_lines, read_text_prefix


@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_equal_in_every_unicode_encoding(encoding, byte_order_mark, tmp_path):
    path = tmp_path / "classes.txt"
    lines = ["cat", "Möwe", "猫" * 5000]
    path.write_bytes((byte_order_mark + "\r\n".join(lines)).encode(encoding))
    assert read_lines(path) == lines
    assert read_text_prefix(path).startswith("cat\r\nMöwe\r\n猫")


def test_legacy_encoding_is_detected_as_text_and_rejected_on_reading(tmp_path):
    path = tmp_path / "classes.txt"
    path.write_text("Möwe", "cp1252")
    assert read_text_prefix(path) == "M\ufffdwe"
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_lines(path)
