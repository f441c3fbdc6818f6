"""Scanning one data directory: each format's labels by split, and the status of every file."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..structures.annotations import Annotations, ImageRecord, MaskMode
from ..text_files import disable_gc
from .discovery.background import NO_LABELS_REASON
from .discovery.conflicts import DUPLICATE_IMAGE_REASON, ConflictResolver, is_visualization
from .discovery.duplicates import find_originals
from .discovery.file_index import FileIndex, get_stem, is_image
from .discovery.file_report import FileReport
from .discovery.pairing import Candidate, DiscoveredFiles, Pairs
from .discovery.prelabel_record import PRELABEL_RECORD_NAME
from .discovery.split_names import NO_SPLIT, UNSPLIT, find_split
from .formats import coco, labelme, voc, yolo
from .formats.json_detection import classify_json_files
from .formats.yolo_names import YAML_SUFFIXES

# Benchmarks must be read as published, and their training files take long to parse.
_BENCHMARK_FILE_BYTES = 16 * 2**20  # COCO's validation file has 19 MiB.
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_PACKAGE_OUTPUT_REASON = "written by a run, or drawn by detr-plugins"
_NO_SPLIT_REASON = (
    "labeled, but in no split. To train on them, add them to the training split's directory or "
    "list, or pass their directory as another --data"
)
_SUPPORTED_LAYOUTS_HINT = (
    "Looked for *.json in COCO's format, such as annotations/instances_train2017.json, "
    "train/_annotations.coco.json or one file beside images/; and for YOLO's, Pascal VOC's and "
    "LabelMe's file for each image. Set the data directory with --data DIR or --cfg-options "
    "data_root=DIR."
)


class LazyLabels(NamedTuple):
    """One split in one format, which is parsed on demand.

    Attributes:
        path: The file or directory that messages name.
        read: Returns the annotations, validated against their images.
    """

    path: Path
    read: Callable[[MaskMode], Annotations]

    def clear_crowd_flags(self) -> "LazyLabels":
        return LazyLabels(self.path, lambda mask_mode: self.read(mask_mode).clear_crowd_flags())


def is_coco_file(path: Path) -> bool:
    """Return whether the user's data `path` means a COCO file: any file but a YOLO dataset YAML."""
    return path.is_file() and path.suffix.lower() not in YAML_SUFFIXES


def _get_default_reason(file: str) -> str:
    """Return why `file`, which no format recognizes, is excluded."""
    if not is_image(file):
        return "neither images nor labels that can be read"
    return _PACKAGE_OUTPUT_REASON if is_visualization(file) else NO_LABELS_REASON


class DirectoryScan:
    """The labels that all formats discover under one data root, with their conflicts resolved.

    Args:
        root: A directory, a COCO file or a YOLO dataset YAML.
        panoptic: Whether to prefer COCO's panoptic files to its instance files.
        other_roots: As for `FileIndex`.

    Attributes:
        labels: By split, and then by format.
    """

    @disable_gc()
    def __init__(
        self, root: Path, panoptic: bool = False, other_roots: Collection[Path] = ()
    ) -> None:
        if root.is_file() and root.suffix.lower() in _ARCHIVE_SUFFIXES:
            raise InputError(f"{root} is an archive. Unpack it, and pass the directory as --data.")
        self._file_index = FileIndex(root, other_roots)
        self._formats: list[DiscoveredFiles] = []  # In the order of their precedence.
        self._failed_format_files: dict[str, str] = {}  # Each with its exclusion reason.
        errors_by_suffix = self._discover_files(root, panoptic)
        self._is_benchmark = self._has_only_large_coco_files()
        self._check_format_errors(errors_by_suffix)
        if not self._is_benchmark:
            self._resolver.check_consistency()
        self.labels = self._build_lazy_labels()
        if not self.labels:
            missing_note = "" if root.exists() else ", which does not exist"
            exclusions = "".join(f"\n{line}" for line in self.get_file_report().format_lines()[1:])
            raise InputError(
                f"No labels in {root.resolve()}{missing_note}. {_SUPPORTED_LAYOUTS_HINT}{exclusions}"
            )

    @cached_property
    def _resolver(self) -> ConflictResolver:
        return ConflictResolver(self._file_index, self._formats, deduplicate=not self._is_benchmark)

    def _discover_files(self, root: Path, panoptic: bool) -> dict[str, InputError]:
        """Run each format's discovery, and return the errors by the suffix of its label files."""
        file_index = self._file_index
        if file_index.root_file and is_coco_file(root):
            self._formats.append(coco.discover_single_file(file_index, file_index.root_file))
            return {}
        get_json_files = cache(partial(classify_json_files, file_index))
        if not file_index.root_file:
            self._formats.append(coco.discover_files(file_index, get_json_files().coco, panoptic))
        discoverers: dict[str, Callable[[], DiscoveredFiles | None]] = {
            ".txt": lambda: yolo.discover_files(file_index),
            ".xml": lambda: voc.discover_files(file_index),
            ".json": lambda: labelme.discover_files(file_index, get_json_files().labelme),
        }
        errors_by_suffix = {}
        for suffix, discover_files in discoverers.items():
            try:
                if discovered := discover_files():
                    self._formats.append(discovered)
            except InputError as error:
                errors_by_suffix[suffix] = error
        return errors_by_suffix

    def _has_only_large_coco_files(self) -> bool:
        if any(files.has_file_per_image and files.sources for files in self._formats):
            return False
        paths = (path for discovered in self._formats for path in discovered.sources.values())
        return any(path.is_file() and path.stat().st_size > _BENCHMARK_FILE_BYTES for path in paths)

    def _check_format_errors(self, errors_by_suffix: dict[str, InputError]) -> None:
        """Raise a format's error, unless the directory is complete without that format."""
        for suffix, error in errors_by_suffix.items():
            if isinstance(error, yolo.NoClassNamesError) and self._has_coco_splits_for(error.files):
                reason = "YOLO labels without class names"
                self._failed_format_files |= dict.fromkeys(error.files, reason)
                continue
            labeled_images = self._resolver.get_labeled_images()
            label_files = self._file_index.get_files(suffix)
            unlabeled_stems = set(map(get_stem, self._find_unlabeled_images(labeled_images)))
            if not labeled_images or not unlabeled_stems.isdisjoint(map(get_stem, label_files)):
                raise error
            labeled_stems = set(map(get_stem, labeled_images))
            reason = "labels of images that are read in another format"
            self._failed_format_files |= {
                file: reason for file in label_files if get_stem(file) in labeled_stems
            }

    def _find_unlabeled_images(self, labeled_images: list[str]) -> list[str]:
        """Return the images whose content is not among `labeled_images`."""
        images = self._file_index.get_images()
        originals = find_originals([*labeled_images, *images])
        labeled_content = set(labeled_images)
        return [image for image in images if originals.get(image, image) not in labeled_content]

    def _has_coco_splits_for(self, label_files: Collection[str]) -> bool:
        """Return whether COCO files give training data, and every split that `label_files` are in."""
        coco_splits = {
            split
            for discovered in self._formats
            if not discovered.has_file_per_image
            for split in discovered.sources
        }
        required_splits = {
            find_split(*self._file_index.get_relative_parts(directory))
            for directory in set(map(os.path.dirname, label_files))
        }
        has_training_data = bool(coco_splits & {"train", UNSPLIT})
        return has_training_data and required_splits - {UNSPLIT, "test"} <= coco_splits

    def _build_lazy_labels(self) -> dict[str, dict[DiscoveredFiles, LazyLabels]]:
        labels: dict[str, dict[DiscoveredFiles, LazyLabels]] = {}
        for discovered in self._formats:
            splits: Mapping[str, Pairs | None]
            if self._is_benchmark:  # The resolver would parse the files of all splits.
                splits = dict.fromkeys(discovered.sources)
            else:
                splits = self._resolver.selected_pairs[discovered]
            for split, pairs in splits.items():
                read_split = cache(partial(self._read_split, discovered, split, pairs))
                lazy_labels = LazyLabels(discovered.sources[split], read_split)
                labels.setdefault(split, {})[discovered] = lazy_labels
        return labels

    def _read_split(
        self, discovered: DiscoveredFiles, split: str, pairs: Pairs | None, mask_mode: MaskMode
    ) -> Annotations:
        annotations = discovered.read_split(split, pairs, mask_mode)
        copies = (ImageRecord(path, path, None) for path in self.get_copies(split))
        return replace(annotations, copies=(*annotations.copies, *copies))

    def get_copies(self, split: str) -> list[str]:
        """Return the images that are excluded from `split`, because their content is read elsewhere."""
        return [] if self._is_benchmark else self._resolver.copies[split]

    def get_selected_candidates(self) -> list[Candidate]:
        return self._resolver.selected

    def list_images(self) -> list[str]:
        """Return the labeled images, or for a benchmark all images, so that no file is parsed."""
        if self._is_benchmark:
            return self._file_index.get_images()
        return self._resolver.get_labeled_images()

    def get_file_report(self) -> FileReport:
        roles = self._collect_roles()
        reasons = self._collect_exclusion_reasons()
        other_images = [
            image
            for image in self._file_index.get_images()
            if image not in roles and image not in reasons
        ]
        if other_images and not self._is_benchmark:
            originals = find_originals([*self._resolver.get_labeled_images(), *other_images])
            copies = (image for image, original in originals.items() if original in roles)
            reasons |= dict.fromkeys(copies, DUPLICATE_IMAGE_REASON)
        excluded = {
            file: reasons.get(file) or _get_default_reason(file)
            for file in [*self._file_index.files, *reasons]
            if file not in roles
        }
        notes = [note for discovered in self._formats for note in discovered.notes]
        return FileReport(roles, excluded, notes)

    def _collect_roles(self) -> dict[str, str]:
        """Return the role of each file that is read."""
        roles: dict[str, str] = {}
        for candidate in self._resolver.selected:
            roles.setdefault(candidate.image, candidate.describe_image())
        for discovered, splits in self._resolver.selected_pairs.items():
            for pairs in splits.values():
                label_files = filter(None, pairs.values())
                roles |= dict.fromkeys(label_files, f"{discovered.format} label files")
            if splits:
                roles |= dict.fromkeys(discovered.auxiliary_files, "lists, names and masks")
        for file in self._file_index.get_files(".jsonl"):
            if os.path.basename(file) == PRELABEL_RECORD_NAME:
                roles[file] = "pre-label records"
        return roles

    def _collect_exclusion_reasons(self) -> dict[str, str]:
        """Return the reason that applies to each recognized file, if that file is not read."""
        reasons = dict.fromkeys(self._file_index.run_files, _PACKAGE_OUTPUT_REASON)
        reasons |= self._failed_format_files
        for discovered in self._formats:
            reasons |= dict.fromkeys(
                discovered.auxiliary_files, "lists and names for labels that are not read"
            )
            reasons |= dict.fromkeys(
                discovered.unmatched_labels, "label files whose images are missing"
            )
            for image, label in discovered.get_pairs().get(NO_SPLIT, {}).items():
                if label:
                    reasons[image] = reasons[label] = _NO_SPLIT_REASON
            reasons |= discovered.excluded
        return reasons | self._resolver.excluded
