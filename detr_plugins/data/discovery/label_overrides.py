"""Images in several data directories: the first sets the split, and the last sets the labels."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from ...errors import format_count
from .conflicts import DUPLICATE_IMAGE_REASON, DUPLICATE_LABEL_REASON
from .duplicates import find_originals
from .file_report import FileReport
from .label_comparison import find_label_conflicts, read_candidates
from .pairing import Candidate
from .prelabel_record import find_record_files, find_unchanged_prelabels

# The candidate that is read instead of each key, or None if an earlier directory has its image.
type Overrides = dict[Candidate, Candidate | None]

_SUPERSEDED_REASON = "images and labels that a later --data directory labels differently"


def _find_prelabel_candidates(candidates: Sequence[Candidate]) -> set[Candidate]:
    """Return the `candidates` whose labels are unchanged pre-labels."""
    if not find_record_files(candidate.image for candidate in candidates):
        return set()
    results = read_candidates(candidates)
    batches = {id(annotations): annotations for annotations, _ in results.values()}
    masks = {key: find_unchanged_prelabels(annotations) for key, annotations in batches.items()}
    return {
        candidate
        for candidate, (annotations, index) in results.items()
        if masks[id(annotations)][index]
    }


def find_overrides(directories: Sequence[Sequence[Candidate]]) -> Overrides:
    """Resolve the images that are in several directories. `directories` has each one's candidates."""
    originals = find_originals(candidate.image for candidate in chain.from_iterable(directories))
    groups: dict[str, dict[Candidate, int]] = defaultdict(dict)
    for directory_index, candidates in enumerate(directories):
        for candidate in candidates:
            groups[originals.get(candidate.image, candidate.image)][candidate] = directory_index
    shared_groups = [list(group) for group in groups.values() if len(set(group.values())) > 1]
    labeled = [candidate for _, *others in shared_groups for candidate in others if candidate.label]
    # A model's labels replace no one's, because their image may be a validation image.
    corrected = set(labeled) - _find_prelabel_candidates(labeled)
    overrides: Overrides = {}
    for first, *others in shared_groups:
        overrides |= dict.fromkeys(others)
        overrides[first] = next((other for other in reversed(others) if other in corrected), first)
    return overrides


def apply_overrides(report: FileReport, overrides: Overrides) -> FileReport:
    """Return `report` with the files that `overrides` replace marked as excluded."""
    replacements = {first: replacement for first, replacement in overrides.items() if replacement}
    conflicts = find_label_conflicts([pair for pair in replacements.items() if pair[0] != pair[1]])
    superseded = {first for first, _ in conflicts}
    reasons = {}
    for candidate in overrides:
        reasons[candidate.image] = (
            _SUPERSEDED_REASON if candidate in superseded else DUPLICATE_IMAGE_REASON
        )
        if candidate.label and candidate.discovered.has_file_per_image:
            reasons[candidate.label] = (
                _SUPERSEDED_REASON if candidate in superseded else DUPLICATE_LABEL_REASON
            )
    read = {file: role for file, role in report.read.items() if file not in reasons}
    for first, replacement in replacements.items():
        read[replacement.image] = replacement._replace(split=first.split).describe_image()
        if replacement.label:
            read[replacement.label] = report.read[replacement.label]
    reasons = report.excluded | reasons
    excluded = {file: reason for file, reason in reasons.items() if file not in read}
    notes = [
        f"A later --data directory changes the labels of {format_count(len(conflicts), 'image')}, such "
        f"as {first.image}. Its labels are read, in that case from {replacement.label}."
        for first, replacement in conflicts[:1]
    ]
    return FileReport(read, excluded, report.notes + notes)
