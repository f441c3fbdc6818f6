"""Detecting the label format of JSON files from their content."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError
from ...text_files import disable_gc, read_json, read_text_prefix
from ..discovery.file_index import FileIndex, get_stem
from ..discovery.split_names import UNSPLIT, find_split

_MAX_PARSED_BYTES = 2**25  # Parsing a larger file only to detect its format would take seconds.
_COCO_KEY_PATTERN = re.compile(r'\{\s*"(images|annotations|categories|info|licenses)"')
_LABELME_KEY_PATTERN = re.compile(r'"(shapes|imageData)"')


class JsonFiles(NamedTuple):
    """Label files by format. An invalid file goes to its likely format, whose reader reports it."""

    coco: dict[str, bool]  # Whether each file may have objects.
    labelme: dict[str, dict | None]  # Each document without its embedded image, or None if invalid.


def _has_coco_name(file: str) -> bool:
    stem = get_stem(file)
    return find_split(stem) != UNSPLIT or "annotation" in stem.lower()


def _classify_document(json_files: JsonFiles, file: str, document: Any) -> None:
    if not isinstance(document, dict):
        return
    coco_keys = {"images", "annotations"} & set(document)
    if isinstance(document.get("shapes"), list):
        json_files.labelme[file] = {**document, "imageData": bool(document.get("imageData"))}
    elif len(coco_keys) == 2 or (coco_keys and _has_coco_name(file)):
        json_files.coco[file] = bool(document.get("annotations"))


@disable_gc()
def classify_json_files(file_index: FileIndex) -> JsonFiles:
    @cache
    def get_image_stems() -> set[str]:
        return {os.path.splitext(image)[0] for image in file_index.get_images()}

    json_files = JsonFiles({}, {})
    invalid_files = []
    for file in file_index.get_files(".json"):
        path = Path(file)
        try:
            is_large = path.is_file() and path.stat().st_size > _MAX_PARSED_BYTES
            if not is_large or _LABELME_KEY_PATTERN.search(read_text_prefix(path)):
                _classify_document(json_files, file, read_json(path))
            elif not read_text_prefix(path).lstrip().startswith("["):
                json_files.coco[file] = True
        except InputError:
            prefix = read_text_prefix(path) if path.is_file() else ""
            is_beside_image = os.path.splitext(file)[0] in get_image_stems()
            if is_beside_image or _LABELME_KEY_PATTERN.search(prefix):
                json_files.labelme[file] = None
            elif _has_coco_name(file) or _COCO_KEY_PATTERN.search(prefix):
                json_files.coco[file] = True
            else:
                invalid_files.append(file)
    # An empty val/labels.json beside a valid train/labels.json is an error, not a missing split.
    coco_names = set(map(os.path.basename, json_files.coco))
    for file in invalid_files:
        if os.path.basename(file) in coco_names:
            json_files.coco[file] = True
    return json_files
