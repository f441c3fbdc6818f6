"""Building the parser imports every command's module, so those must import quickly."""

from ..support.runs import run_process


def test_help_imports_neither_numpy_nor_torch():
    imports = run_process("detr-plugins", "--help", PYTHONPROFILEIMPORTTIME="1").stdout
    assert "check-data" in imports
    assert "| numpy" not in imports.replace("  ", "")
    assert "torch" not in imports
