"""Time label reading, auto-labeling and use in programs, with the model that `make demo` trains.

    python -m tools.benchmarks.inference_api work_dirs/demo [--large] [--labels 100000]

That model is tiny, so the times are mostly those of the code around it.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image

from detr_plugins import Predictor, Result
from detr_plugins.data.splits import DataFolder
from detr_plugins.data.writing import WRITERS
from detr_plugins.image.decode import read_image
from detr_plugins.inference.auto_labeling import write_auto_labels
from detr_plugins.inference.videos import Frame, open_video_writer
from detr_plugins.structures.boxes import compute_iou, xywh_to_xyxy
from detr_plugins.structures.detections import ImageDetections
from detr_plugins.structures.rle import MaskCrop, encode_mask_crop

COLUMN_COUNT = 8
_VOC_BOX = "<bndbox><xmin>5</xmin><ymin>9</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>"
_LABEL_FILES = {
    ".txt": "0 0.3 0.4375 0.4 0.375\n" * 3,
    ".xml": f"<annotation>{f'<object><name>cat</name>{_VOC_BOX}</object>' * 3}</annotation>",
}


class MatchCounts(NamedTuple):
    once: int  # objects that were found, in their class and at an IoU of 0.5
    twice: int  # or more often
    missed: int
    false_positives: int  # detections


class Mosaic(NamedTuple):
    """A validation split's images, which have one size, side by side."""

    rgb: np.ndarray
    boxes: np.ndarray  # x, y, w, h
    names: np.ndarray
    offsets: dict[str, np.ndarray]  # each image's x, y, 0, 0

    @classmethod
    def from_directory(cls, data: Path) -> "Mosaic":
        ground_truth = DataFolder(data).source("val").load()
        paths = [str(image.path) for image in ground_truth.images]
        images = np.stack([read_image(path)[..., ::-1] for path in paths])
        rgb = np.vstack(
            [np.hstack(list(row)) for row in np.split(images, len(images) // COLUMN_COUNT)]
        )
        rows, columns = np.divmod(np.arange(len(images)), COLUMN_COUNT)
        offsets = np.outer(columns, (images.shape[2], 0, 0, 0))
        offsets += np.outer(rows, (0, images.shape[1], 0, 0))
        boxes, names = (
            ground_truth.xywh_boxes + offsets[ground_truth.image_indices],
            np.array(ground_truth.classes)[ground_truth.labels],
        )
        return cls(rgb, boxes, names, dict(zip(paths, offsets, strict=True)))

    def count_matches(self, records: Sequence[dict]) -> MatchCounts:
        boxes = np.reshape([item["bbox"] for item in records], (-1, 4))
        is_same_class = self.names[:, None] == np.array([item["label"] for item in records], str)
        matches = is_same_class & (compute_iou(xywh_to_xyxy(self.boxes), xywh_to_xyxy(boxes)) > 0.5)
        missed, once, twice = np.bincount(matches.sum(1).clip(max=2), minlength=3).tolist()
        return MatchCounts(once, twice, missed, int((~matches.any(0)).sum()))

    def count_matches_per_image(self, predictor: Predictor, **options: Any) -> MatchCounts:
        """Predict on each image separately."""
        results_with_offsets = (
            (predictor(path, **options), offset) for path, offset in self.offsets.items()
        )
        return self.count_matches(
            [
                record | {"bbox": record["bbox"] + offset}
                for result, offset in results_with_offsets
                for record in result.records()
            ]
        )


def _measure_seconds(call: Callable[[], object], repeats: int) -> float:
    """Return the median. The repetitions stop after two seconds."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < 2:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _time_command(*arguments: object) -> str:
    """Run `detr-plugins`, and format its elapsed time and peak memory."""
    start, program = time.perf_counter(), Path(sys.executable).with_name("detr-plugins")
    child = subprocess.Popen([program, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"detr-plugins {arguments} failed.")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"


def count_matches_by_method(
    predictor: Predictor, mosaic: Mosaic, tile: int
) -> Iterator[tuple[str, object]]:
    yield "Single images, unmerged", mosaic.count_matches_per_image(predictor, nms=1)
    yield (
        f"Single images, merged above {predictor.resolve_options().nms}",
        mosaic.count_matches_per_image(predictor),
    )
    yield "The mosaic, whole", mosaic.count_matches(predictor(mosaic.rgb).records())
    yield "The mosaic, in tiles", mosaic.count_matches(predictor(mosaic.rgb, tile=tile).records())


def _add_jpeg_comment(jpeg: bytes, number: int) -> bytes:
    """Return `jpeg` with a comment that makes it distinct, because copies are read only once."""
    return jpeg[:2] + b"\xff\xfe\x00\x0a" + number.to_bytes(8) + jpeg[2:]


def _make_result_with_masks(rgb: np.ndarray, boxes: np.ndarray) -> Result:
    """The demo's model has no masks, so each box gets an ellipse."""
    masks = []
    for x, y, width, height in boxes.astype(int).tolist():
        ellipse = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width, height)) > 0
        masks.append(encode_mask_crop(MaskCrop(x, y, ellipse), (rgb.shape[0], rgb.shape[1])))
    detections = ImageDetections.from_xywh(
        boxes, np.zeros(len(boxes), int), np.ones(len(boxes)), masks
    )
    return Result.from_detections(rgb, detections, ["shape"])


def time_features(
    weights: Path,
    rgb: np.ndarray,
    boxes: np.ndarray,
    tile: int,
    count: int,
    scratch: Path,
    commands: bool,
) -> Iterator[tuple[str, object]]:
    """Time each feature on one image, and on a directory and a video of `count` copies."""
    image_directory, video_path, output_directory = (
        scratch / "photos",
        scratch / "clip.mp4",
        scratch / "out",
    )
    image_directory.mkdir(parents=True)
    PIL.Image.fromarray(rgb).save(content := io.BytesIO(), "JPEG", quality=95)
    files = [image_directory / f"{number}.jpg" for number in range(count)]
    with open_video_writer(video_path) as write:
        for number, file in enumerate(files):
            file.write_bytes(_add_jpeg_comment(content.getvalue(), number))
            write(Frame(rgb, Fraction(number, 25), Fraction(1, 25)))
    predictor, resized = Predictor(weights), Predictor(weights, size=2 * tile)
    bgr, masked = rgb[..., ::-1].copy(), _make_result_with_masks(rgb, boxes)

    def write_labels(format: str) -> None:
        write_auto_labels(predictor, files, output_directory, format)
        shutil.rmtree(output_directory)

    single_image_calls: dict[str, Callable[[], object]] = {
        "a path": lambda: predictor(files[0]),
        "a path, unmerged": lambda: predictor(files[0], nms=1),
        "a path, one class and a threshold": lambda: predictor(
            files[0], classes="disc", threshold=0.5
        ),
        "a path, at twice the size": lambda: resized(files[0]),
        "bytes": lambda: predictor(content.getvalue()),
        "OpenCV's array": lambda: predictor(bgr, bgr=True),
        "in tiles": lambda: predictor(files[0], tile=tile),
        "a Result's half": lambda: masked[::2],
        "polygons": lambda: masked[:].polygons,
        "to_supervision": masked.to_supervision,
        "drawing with masks": masked.draw,
    }
    multi_image_calls: dict[str, Callable[[], object]] = {
        "a directory": lambda: predictor(image_directory),
        "a stream of frames": lambda: sum(map(len, predictor.stream(iter([rgb] * count)))),
        "a stream of a video": lambda: sum(map(len, predictor.stream(video_path))),
        **{f"{name} labels": partial(write_labels, name) for name in WRITERS},
    }
    predictor(rgb), resized(rgb), masked.to_supervision()  # for what is loaded once
    for name, call in single_image_calls.items():
        yield name, f"{1e3 * _measure_seconds(call, 9):.2f} ms"
    for name, call in multi_image_calls.items():
        yield name, f"{1e3 * _measure_seconds(call, 1) / count:.2f} ms an image"
    options: dict[str, list] = {
        "a directory": [image_directory],
        "a directory, with --classes, --nms and --size": [
            image_directory,
            "--classes",
            "disc",
            "--nms",
            0.5,
            "--size",
            2 * tile,
        ],
        "one image, with --tile": [files[0], "--tile", tile],
        **{
            f"a directory, with --labels {name}": [image_directory, "--labels", name]
            for name in WRITERS
        },
    }
    for name, arguments in options.items() if commands else ():
        yield (
            f"predict {name}",
            _time_command("predict", *arguments, "--weights", weights, "--out", output_directory),
        )
        shutil.rmtree(output_directory)


def time_label_reading(count: int, scratch: Path) -> Iterator[tuple[str, object]]:
    """Time reading a directory of `count` tiny JPEGs with three boxes each."""
    PIL.Image.new("RGB", (40, 32)).save(content := io.BytesIO(), "JPEG")
    for suffix, text in _LABEL_FILES.items():
        (directory := scratch / f"{count}{suffix}").mkdir(parents=True)
        (directory / "classes.txt").write_text("cat")
        for number in range(count):
            (directory / f"{number}.jpg").write_bytes(_add_jpeg_comment(content.getvalue(), number))
            (directory / f"{number}{suffix}").write_text(text)
        start = time.process_time()
        DataFolder(directory).source("test").load()
        yield f"Reading {count} {suffix} files", f"{time.process_time() - start:.1f} CPU s"


def measure_inference(
    weights: Path, data: Path, scratch: Path, large: bool = False, is_smoke_test: bool = False
) -> Iterator[tuple[str, object]]:
    """Measure on one validation image or, if `large`, on a 4×4 grid of mosaics."""
    mosaic = Mosaic.from_directory(data)
    height, width = mosaic.rgb.shape[:2]
    tile = width // COLUMN_COUNT
    if large:
        offsets = [np.array([x * width, y * height, 0, 0]) for x, y in np.ndindex(4, 4)]
        rgb, boxes = (
            np.tile(mosaic.rgb, (4, 4, 1)),
            np.vstack([mosaic.boxes + item for item in offsets]),
        )
    else:
        yield from count_matches_by_method(Predictor(weights), mosaic, tile)
        rgb, boxes = mosaic.rgb[:tile, :tile], mosaic.boxes[(mosaic.boxes[:, :2] < tile).all(1)]
    count = 2 if is_smoke_test else 8 if large else 48
    yield (
        "Input",
        f"{count} images of {rgb.shape[1]}×{rgb.shape[0]}, with {len(boxes)} objects each",
    )
    yield from time_features(weights, rgb, boxes, tile, count, scratch, commands=not is_smoke_test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="the directory that `make demo` wrote")
    parser.add_argument("--labels", type=int, help="instead, time reading this many label files")
    parser.add_argument("--large", action="store_true", help="on 12-megapixel images")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        rows = measure_inference(
            options.demo / "best.pth", options.demo / "data", Path(scratch_directory), options.large
        )
        for row in (
            time_label_reading(options.labels, Path(scratch_directory)) if options.labels else rows
        ):
            print(*row, sep=": ", flush=True)
