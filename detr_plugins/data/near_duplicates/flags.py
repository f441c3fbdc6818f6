"""Flagging the images that are near-duplicates of training images, so that AP can omit them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ...structures.annotations import Annotations
from ..discovery.file_report import escape_unprintable
from .search import group_near_duplicates, load_search_images, match_near_duplicates
from .thumbnail_cache import estimate_uncached_count

# Above this, decoding would delay a run by minutes, for a count that `check-data` also gives.
MAX_UNCACHED_IMAGES = 20_000
SKIPPED_SEARCH_NOTE = (
    f"Near-duplicates are not counted, because more than {MAX_UNCACHED_IMAGES:,} images would be "
    "decoded. Run `detr-plugins check-data` once, and later runs use its cached thumbnails."
)


def is_search_fast(image_paths: Iterable[str]) -> bool:
    return estimate_uncached_count(image_paths) <= MAX_UNCACHED_IMAGES


def _set_flags(annotations: Annotations, paths: Mapping[int, str | None]) -> Annotations:
    """Return `annotations` with the values of `near_duplicate_of` in `paths`, by image index."""
    images = list(annotations.images)
    for index, path in paths.items():
        images[index] = images[index]._replace(near_duplicate_of=path)
    return replace(annotations, images=images)


def flag_near_duplicates(
    annotations: Annotations, references: Sequence[Annotations]
) -> Annotations:
    """Flag the images of `annotations` that have a near-duplicate in `references`."""
    matches = match_near_duplicates(
        load_search_images(annotations), load_search_images(*references)
    )
    return _set_flags(annotations, {index: match.record.path for index, match in matches.items()})


def flag_within_split(annotations: Annotations) -> Annotations:
    """Flag the images that have a near-duplicate among the other images of `annotations`."""
    edges = group_near_duplicates(load_search_images(annotations)).edges
    pairs = [*edges, *((second, first) for first, second in edges)]
    return _set_flags(
        annotations, {index: annotations.images[other].path for index, other in pairs}
    )


def describe_near_duplicates(annotations: Annotations, others: str = "training") -> list[str]:
    """Return a note with the number of flagged images and one pair, or no note without any."""
    flagged_images = [image for image in annotations.images if image.near_duplicate_of]
    return [
        f"{len(flagged_images)} of {len(annotations.images)} images are near-duplicates of {others} "
        f"images, such as {escape_unprintable(str(image.path))} and "
        f"{escape_unprintable(str(image.near_duplicate_of))}"
        for image in flagged_images[:1]
    ]
