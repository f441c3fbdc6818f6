"""The status of each file in a data directory: read, or excluded for a reason."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple


def escape_unprintable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _group_by_status(status_by_file: Mapping[str, str], status_key: str) -> list[dict[str, Any]]:
    files_by_status = defaultdict(list)
    for file, status in status_by_file.items():
        files_by_status[status].append(file)
    return [
        {status_key: status, "count": len(files), "example": files[0]}
        for status, files in files_by_status.items()
    ]


class FileReport(NamedTuple):
    """The status of every file, which `check-data` and `train` print.

    Attributes:
        read: The role of each file that is read, such as "train images".
        excluded: The reason why each other file is not read.
        notes: Sentences about listed files that do not exist, and about overridden labels.
    """

    read: dict[str, str]
    excluded: dict[str, str]
    notes: list[str]

    @classmethod
    def merge(cls, reports: Iterable["FileReport"]) -> "FileReport":
        """Return the union of `reports`. A file that any of them reads is not excluded."""
        read: dict[str, str] = {}
        reasons: dict[str, str] = {}
        notes = []
        for report in reports:
            read.update(report.read)
            reasons.update(report.excluded)
            notes += report.notes
        excluded = {file: reason for file, reason in reasons.items() if file not in read}
        return cls(read, excluded, notes)

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `account` in the output of `check-data --json`."""
        return {
            "files": len(self.read) + len(self.excluded),
            "read": _group_by_status(self.read, "as"),
            "left_out": _group_by_status(self.excluded, "reason"),
            "notes": self.notes,
        }

    def format_lines(self) -> list[str]:
        summary = self.to_dict()
        role_counts = ", ".join(f"{group['as']} {group['count']}" for group in summary["read"])
        lines = [f"Read {len(self.read)} of {summary['files']} files: {role_counts or 'none'}."]
        for group in summary["left_out"]:
            example = escape_unprintable(group["example"])
            lines.append(f"Left out {group['count']}, such as {example}: {group['reason']}.")
        return lines + list(map(escape_unprintable, self.notes))
