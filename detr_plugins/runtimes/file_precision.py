"""The metadata field that records the precision in which a file was exported."""

import json
from collections.abc import Mapping

PRECISION_KEY = "precision"


def has_precision(metadata: Mapping[str, str], precision: str) -> bool:
    """Return whether `metadata` declares `precision`. Releases before 0.4 declared none."""
    return metadata.get(PRECISION_KEY) == json.dumps(precision)
