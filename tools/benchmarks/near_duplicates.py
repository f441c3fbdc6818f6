"""CPU time and recall of the near-duplicate search, on generated thumbnails.

Run `OMP_NUM_THREADS=1 python -m tools.benchmarks.near_duplicates`. A twentieth of the images are
shifted and brightened copies. With --images DIR, it also times the decoding of that directory.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np

from detr_plugins.data.formats.coco_records import parse_document
from detr_plugins.data.near_duplicates.search import (
    SearchImage,
    group_near_duplicates,
    make_search_images,
    match_near_duplicates,
)
from detr_plugins.image.near_duplicates import THUMBNAIL_EDGE, THUMBNAIL_SHAPE, read_thumbnail
from detr_plugins.structures.annotations import Annotations, MaskMode

COPY_FRACTION = 0.05
_SIZE = (THUMBNAIL_EDGE, THUMBNAIL_EDGE)
_OBJECT_EDGE = 4
_ONE_PERCENT_SHIFT = np.array([[1, 0, THUMBNAIL_EDGE / 100], [0, 1, THUMBNAIL_EDGE / 100]])


def draw_luma(rng: np.random.Generator) -> np.ndarray:
    """Return a scene whose amplitude falls with frequency, so that many have a high correlation."""
    layers = (
        cv2.resize(rng.standard_normal((edge, edge), np.float32) * amplitude, _SIZE)
        for edge, amplitude in ((2, 30), (6, 20), (24, 10))
    )
    return sum(layers, np.full(_SIZE, 110, np.float32))


def generate_images(count: int, is_fixed_camera: bool) -> tuple[Annotations, list[np.ndarray]]:
    """Return images with two objects each. The last ones are copies of the first ones."""
    rng = np.random.default_rng(0)
    original_count = count - round(count * COPY_FRACTION)
    thumbnails = np.full((count, *THUMBNAIL_SHAPE), 128, np.uint8)
    corners = rng.integers(3, THUMBNAIL_EDGE - 3 - _OBJECT_EDGE, (original_count, 2, 2)).tolist()
    background = draw_luma(rng)
    records = []
    for index in range(count):
        original_index = index % original_count
        if index == original_index:
            luma = background.copy() if is_fixed_camera else draw_luma(rng)
            for x, y in corners[index]:
                luma[y : y + _OBJECT_EDGE, x : x + _OBJECT_EDGE] += 60
            luma = cv2.GaussianBlur(luma, (3, 3), 0.5)
        else:
            luma = 1.1 * thumbnails[original_index, :THUMBNAIL_EDGE]
            luma = cv2.warpAffine(luma, _ONE_PERCENT_SHIFT, _SIZE, borderMode=cv2.BORDER_REFLECT)
        thumbnails[index, :THUMBNAIL_EDGE] = luma.clip(0, 255)
        records += [
            {"image_id": index, "category_id": 1, "bbox": [x, y, _OBJECT_EDGE, _OBJECT_EDGE]}
            for x, y in corners[original_index]
        ]
    size = {"height": THUMBNAIL_EDGE, "width": THUMBNAIL_EDGE}
    document = {
        "images": [{"id": index, "file_name": f"{index}.png", **size} for index in range(count)],
        "annotations": records,
        "categories": [{"id": 1, "name": "object"}],
    }
    return parse_document(Path("generated.json"), document, MaskMode.SKIP), list(thumbnails)


def time_matching(images: list[SearchImage], query_count: int) -> float:
    start = time.process_time()
    match_near_duplicates(images[-query_count:], images[:-query_count])
    return time.process_time() - start


def measure_search(count: int, is_fixed_camera: bool) -> str:
    """Return a table row with the times to group the images, and to match a fifth with the rest."""
    annotations, thumbnails = generate_images(count, is_fixed_camera)
    start = time.process_time()
    images = make_search_images(annotations, thumbnails)
    groups = group_near_duplicates(images)
    grouping_seconds = time.process_time() - start
    copy_count = round(count * COPY_FRACTION)
    found_count = int((groups.labels[:copy_count] == groups.labels[-copy_count:]).sum())
    return (
        f"| {count:,} | {'fixed camera' if is_fixed_camera else 'distinct'} "
        f"| {grouping_seconds:.2f} s | {time_matching(images, count // 5):.2f} s "
        f"| {found_count / copy_count:.1%} | {len(groups.edges) - found_count} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--fixed-camera", action="store_true", help="one background for all images")
    parser.add_argument("--images", type=Path, metavar="DIR")
    options = parser.parse_args()
    cv2.setNumThreads(1)
    measure_search(100, is_fixed_camera=False)  # It imports SciPy.
    print("| Images | Scenes | Grouping | Matching | Copies found | Other merges |")
    for count in options.counts:
        print(measure_search(count, options.fixed_camera), flush=True)
    if options.images:
        start = time.process_time()
        thumbnails = list(map(read_thumbnail, options.images.iterdir()))
        print(f"Decoding: {1e3 * (time.process_time() - start) / len(thumbnails):.2f} ms an image")


if __name__ == "__main__":
    main()
