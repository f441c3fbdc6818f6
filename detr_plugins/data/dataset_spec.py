"""Resolving a data set's config to its directories and label files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from ..errors import InputError
from ..files import as_paths
from .splits import DataFolder, SplitList, make_coco_file_split


class DatasetSpec(NamedTuple):
    """The arguments of a `CocoFolderDataset` that determine which files it reads."""

    default_roots: tuple[Path, ...] = ()  # The config's top-level `data_root`.
    dataset_roots: tuple[Path, ...] = ()  # The data set's `data_root`.
    ann_file: str = ""
    image_prefix: str | None = None
    panoptic: bool = False
    crowds_as_objects: bool = False

    @classmethod
    def from_config(cls, dataset: Mapping[str, Any]) -> Self:
        return cls(
            default_roots=as_paths(dataset.get("default_root") or "data/coco"),
            dataset_roots=as_paths(dataset.get("data_root") or ()),
            ann_file=dataset.get("ann_file") or "",
            image_prefix=(dataset.get("data_prefix") or {}).get("img"),
            panoptic=dataset.get("panoptic", False),
            crowds_as_objects=dataset.get("crowds_as_objects", False),
        )

    def _resolve_root(self, root: Path) -> list[Path]:
        """Return `root` if it exists as written, and otherwise its matches under `default_roots`."""
        if (root / self.ann_file).exists():
            return [root]
        candidates = [default_root / root for default_root in self.default_roots]
        return [path for path in candidates if (path / self.ann_file).exists()] or [root]

    @property
    def roots(self) -> tuple[Path, ...]:
        if not (self.dataset_roots or self.ann_file):
            return self.default_roots
        unresolved_roots = self.dataset_roots or (Path(),)
        return tuple(path for root in unresolved_roots for path in self._resolve_root(root))

    def scan_roots(self) -> DataFolder:
        return DataFolder(self.roots, self.panoptic, self.crowds_as_objects)

    def get_split(self, name: str) -> SplitList:
        if not self.ann_file:
            return self.scan_roots().source(name)
        root, *other_roots = self.roots
        if other_roots:
            raise InputError(
                f"ann_file={self.ann_file!r} names one file, so data_root must be one directory, "
                f"not {list(map(str, self.roots))}."
            )
        image_directory = None if self.image_prefix is None else root / self.image_prefix
        split = make_coco_file_split(root / self.ann_file, image_directory, self.crowds_as_objects)
        return SplitList([split])
