"""The one rule that decides whether an image without a label file is background."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable

from .file_index import get_stem
from .pairing import Candidate, DiscoveredFiles, get_label_directories

NO_LABELS_REASON = "images without labels"
_UNMATCHED_LABELS_REASON = "images without labels, where label files are without images"


class BackgroundEvidence:
    """An image is background only if a list names it, or its directory has labeled images.

    Neither counts if an unmatched label file may belong to the image, under another name or path.

    Args:
        labeled: The candidates that are read with a label file.
        unmatched_labels: The label files, of any format, that match no image.
    """

    def __init__(self, labeled: Iterable[Candidate], unmatched_labels: Collection[str]) -> None:
        self._labeled_splits = set()
        # By format and image directory.
        self._label_directories: dict[tuple[DiscoveredFiles, str], set[str]] = defaultdict(set)
        for discovered, split, image, label in labeled:
            self._labeled_splits.add((discovered, split))
            label_directories = self._label_directories[discovered, os.path.dirname(image)]
            label_directories.add(os.path.dirname(str(label)))
        self._unmatched_directories = set(map(os.path.dirname, unmatched_labels))
        self._unmatched_stems = set(map(get_stem, unmatched_labels))

    def get_exclusion_reason(self, candidate: Candidate) -> str | None:
        """Return why the unlabeled `candidate` is excluded, or None if it is background."""
        discovered, split, image, _ = candidate
        directory = os.path.dirname(image)
        label_directories = self._label_directories[discovered, directory]
        has_evidence = label_directories or image in discovered.listed_images
        if not has_evidence or (discovered, split) not in self._labeled_splits:
            return NO_LABELS_REASON
        related_directories = label_directories.union(get_label_directories(directory))
        if (
            related_directories & self._unmatched_directories
            or get_stem(image) in self._unmatched_stems
        ):
            return _UNMATCHED_LABELS_REASON
        return None
