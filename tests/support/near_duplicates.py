"""Generated images, altered copies of them, and data directories that hold both."""

from pathlib import Path

import cv2
import numpy as np

from .labeled_data import make_coco_text, write_file

SIZE = (120, 160)


def make_scene(rng, size=SIZE):
    """Return a BGR image whose amplitude falls with frequency, as a photograph's does."""
    pixels = np.full((*size, 3), 115, np.float32)
    for period, amplitude in ((40, 25), (12, 14), (4, 7)):
        noise = rng.normal(0, amplitude, (size[0] // period + 1, size[1] // period + 1, 1))
        noise = noise + rng.normal(0, amplitude / 4, (*noise.shape[:2], 3))
        pixels += cv2.resize(noise, size[::-1], interpolation=cv2.INTER_CUBIC)
    return pixels.clip(0, 255).astype(np.uint8)


def recompress(rng, image):
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 90))]
    return cv2.imdecode(cv2.imencode(".jpg", image, quality)[1], cv2.IMREAD_COLOR)


def shift(rng, image):
    height, width = image.shape[:2]
    offsets = rng.choice([-0.01, 0.01], (2, 1)) * [[width], [height]]
    transform = np.hstack([np.eye(2), offsets])
    return cv2.warpAffine(image, transform, (width, height), borderMode=cv2.BORDER_REFLECT)


def rescale(rng, image):
    factor = rng.uniform(0.6, 0.95)
    return cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)


def brighten(rng, image):
    return cv2.convertScaleAbs(image, alpha=rng.uniform(1.05, 1.25), beta=rng.uniform(0, 10))


ALTERATIONS = (recompress, shift, rescale, brighten)


def make_pan(rng, frame_count, step=1):
    """Return the frames of a camera that moves `step` pixels for each frame."""
    panorama = make_scene(rng, (SIZE[0], SIZE[1] + frame_count * step))
    return [panorama[:, index * step :][:, : SIZE[1]] for index in range(frame_count)]


def write_images(label_path, images_by_stem, boxes_by_stem=None):
    """Write a COCO file, with the images beside it. By default, each has one box in its center."""
    label_path.parent.mkdir(parents=True, exist_ok=True)
    objects_by_name = {}
    for stem, image in images_by_stem.items():
        cv2.imwrite(str(label_path.with_name(f"{stem}.bmp")), image)
        height, width = image.shape[:2]
        default_box = (width / 4, height / 4, width / 2, height / 2)
        objects_by_name[f"{stem}.bmp"] = [("dog", (boxes_by_stem or {}).get(stem, default_box))]
    return write_file(label_path, make_coco_text(objects_by_name))


def get_stems(annotations):
    return {Path(image.path).stem for image in annotations.images}
