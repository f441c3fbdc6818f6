"""Recording that a model wrote the labels of a directory, so that they are not validated on."""

from pathlib import Path

from ..outputs import OutputType, write_text
from ..structures.annotations import MaskMode
from .discovery.prelabel_record import PRELABEL_RECORD_NAME, serialize_record
from .scan import DirectoryScan


def write_prelabel_record(directory: Path) -> None:
    """Record the labels in `directory` as pre-labels, unless it has a record.

    They are read back from their files, because each format stores boxes and masks differently.
    """
    path = directory / PRELABEL_RECORD_NAME
    if path.exists():
        return
    texts = [
        serialize_record(labels.read(MaskMode.SKIP))
        for labels_by_format in DirectoryScan(directory).labels.values()
        for labels in labels_by_format.values()
    ]
    write_text(path, "".join(texts), OutputType.NEW_FILE)
