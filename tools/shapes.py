"""Generate a small dataset of colored shapes, with boxes, polygons and panoptic masks."""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np

VERTEX_COUNTS = {"square": 4, "triangle": 3, "disc": 24}
COLORS = {"square": (60, 60, 220), "triangle": (70, 190, 70), "disc": (220, 120, 50)}  # BGR
STUFF = ("sky", "ground")


def draw_scene(rng: np.random.Generator, size: tuple[int, int], max_objects: int) -> tuple:
    """Return the pixels, a map of segment ids from 1, and each segment's class name and polygon."""
    height, width = size
    horizon = int(height * rng.uniform(0.3, 0.7))
    ids = np.ones(size, np.int32)
    ids[horizon:] = 2
    pixels = np.where(ids[..., None] == 1, (215.0, 205, 195), (120.0, 135, 140))
    segments: list[tuple[str, np.ndarray | None]] = [(name, None) for name in STUFF]
    bounding_circles: list[tuple[np.ndarray, float]] = []
    for _ in range(rng.integers(1, max_objects + 1)):
        radius = min(size) * rng.uniform(0.11, 0.2)
        center = rng.uniform(radius, (width - radius, height - radius))
        if any(
            np.linalg.norm(center - other_center) < radius + other_radius
            for other_center, other_radius in bounding_circles
        ):
            continue
        name = str(rng.choice(list(VERTEX_COUNTS)))
        angles = (np.arange(VERTEX_COUNTS[name]) + 0.5) * 2 * np.pi / VERTEX_COUNTS[name]
        polygon = (center + radius * np.stack([np.sin(angles), np.cos(angles)], 1)).astype(np.int32)
        bounding_circles.append((center, radius))
        segments.append((name, polygon))
        cv2.fillPoly(ids, [polygon], len(segments))
        pixels[ids == len(segments)] = COLORS[name] + rng.normal(0, 15, 3)
    return (pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8), ids, segments


def write_split(
    root: Path, split: str, count: int, sizes: list, seed: int, max_objects: int = 4
) -> None:
    """Write a split in COCO's directory layout."""
    rng = np.random.default_rng(seed)
    names = [*VERTEX_COUNTS, *STUFF]
    masks = root / "annotations" / f"panoptic_{split}"
    for directory in (masks, root / split):
        directory.mkdir(parents=True, exist_ok=True)
    images, panoptic = [], []
    objects: list[dict] = []
    for index in range(1, count + 1):
        size = sizes[index % len(sizes)]
        pixels, ids, segments = draw_scene(rng, size, max_objects)
        name = f"{index:05d}.png"
        cv2.imwrite(str(root / split / name), pixels)
        cv2.imwrite(str(masks / name), np.dstack([0 * ids, 0 * ids, ids]).astype(np.uint8))
        images.append({"id": index, "file_name": name, "height": size[0], "width": size[1]})
        segments_info = []
        for segment_id, (class_name, polygon) in enumerate(segments, 1):
            mask = (ids == segment_id).astype(np.uint8)
            record = {
                "category_id": names.index(class_name) + 1,
                "iscrowd": 0,
                "area": int(mask.sum()),
            }
            segments_info.append({**record, "id": segment_id, "bbox": cv2.boundingRect(mask)})
            if polygon is not None:
                instance_fields = {
                    "id": len(objects) + 1,
                    "segmentation": [polygon.ravel().tolist()],
                }
                objects.append({**segments_info[-1], **instance_fields, "image_id": index})
        panoptic.append({"image_id": index, "file_name": name, "segments_info": segments_info})
    categories = [
        {"id": index, "name": name, "isthing": int(name in VERTEX_COUNTS)}
        for index, name in enumerate(names, 1)
    ]
    for task, records, task_categories in (
        ("instances", objects, categories[: len(VERTEX_COUNTS)]),
        ("panoptic", panoptic, categories),
    ):
        document = {"images": images, "annotations": records, "categories": task_categories}
        (root / "annotations" / f"{task}_{split}.json").write_text(json.dumps(document))


def write_shapes_dataset(
    root: Path, train: int, val: int, sizes: list, max_objects: int = 4
) -> Path:
    write_split(root, "train", train, sizes, seed=0, max_objects=max_objects)
    write_split(root, "val", val, sizes, seed=1, max_objects=max_objects)
    return root


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    write_shapes_dataset(parser.parse_args().directory, train=320, val=48, sizes=[(128, 128)])
