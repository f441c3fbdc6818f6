"""Measures each entry in a separate process, so that none affects another, and caches the rows."""

import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..checkpoints.download import resolve_weights_path
from ..checkpoints.reading import read_checkpoint
from ..configuration.configs import load_config
from ..families.zoo import PUBLISHED_WEIGHTS_ALIAS
from ..files import hash_files
from ..inference.dataset_inference import PanopticReader
from ..outputs import OutputType, write_text
from ..structures.annotations import Annotations
from .entries import Entry, Row
from .measurement import measure_entry
from .processes import call_in_subprocess, describe_error
from .protocol import FORMAT_VERSION

_SIDECAR_NAMES = ("config.json", "preprocessor_config.json")


def _compute_cache_key(entry: Entry, protocol: dict, annotations: Annotations) -> str:
    """Return a hash of everything that the entry's metrics depend on."""
    config = load_config(entry.config) if entry.config else None
    if entry.weights == PUBLISHED_WEIGHTS_ALIAS:
        path = read_checkpoint(PUBLISHED_WEIGHTS_ALIAS, config).path
    elif entry.predictions:
        path = Path(entry.predictions)
    else:
        path = resolve_weights_path(str(entry.weights))
    sidecar_paths = filter(Path.is_file, map(path.with_name, _SIDECAR_NAMES))
    panoptic_paths = sorted(annotations.path.parent.glob("*panoptic*.json"))
    files_hash = hash_files(path, *sidecar_paths, *panoptic_paths)
    settings = [config and config.to_dict(), entry.classes, entry.accelerate]
    near_duplicate_ids = [image.id for image in annotations.images if image.near_duplicate_of]
    key = [FORMAT_VERSION, protocol, near_duplicate_ids, files_hash, *settings]
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def _measure_in_subprocess(*arguments: Any) -> Row:
    return call_in_subprocess(measure_entry, *arguments)


def measure_entries(
    entries: Iterable[Entry],
    annotations: Annotations,
    protocol: dict,
    output_directory: Path,
    measure_row: Callable[..., Row] = _measure_in_subprocess,
    excluded_hashes: Collection[str] = (),
    read_panoptic: PanopticReader | None = None,
) -> Iterator[Row]:
    """Yield each entry's row, and cache it in `output_directory`/rows.

    A failure yields a row with an "error", which is not cached.
    """
    for entry in entries:
        row: Row = {}
        try:
            if entry.weights or entry.predictions:
                cache_key = _compute_cache_key(entry, protocol, annotations)
                cache_path = output_directory / "rows" / f"{cache_key}.json"
                if not cache_path.is_file():
                    metrics = measure_row(
                        entry, annotations, protocol["precision"], excluded_hashes, read_panoptic
                    )
                    write_text(cache_path, json.dumps(metrics, indent=1), OutputType.NEW_FILE)
                row = {**json.loads(cache_path.read_bytes())}
        except Exception as error:  # One entry's failure must not stop the others.
            row = {"error": describe_error(error)}
        yield {**asdict(entry), **row}
