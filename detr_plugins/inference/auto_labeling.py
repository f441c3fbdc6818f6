"""Writes detections as a data set, which a person corrects and `train` reads."""

import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np
import PIL.Image

from ..data.discovery.duplicates import find_originals
from ..data.formats.per_image import LabeledImage, Shape, build_annotations
from ..data.prelabels import write_prelabel_record
from ..data.writing import make_unique_stems, plan_writes
from ..errors import InputError, format_count
from ..files import is_hidden
from ..image.decode import ImageInfo
from ..outputs import OutputType, atomic_write, check_output
from ..structures.annotations import MaskMode
from ..structures.detections import DEFAULT_SCORE_THRESHOLD
from ..structures.polygons import as_editable_segmentation
from .file_predictor import FilePredictor, FrameRequests
from .frames import has_frames
from .inputs import is_video
from .predictor import Predictor
from .result import Result
from .selection import MIN_SCORE_FRACTION, CandidatePool
from .task_queue import TaskQueue
from .videos import ALL_FRAMES

_MAX_SOURCE_STEM_BYTES = 200  # A frame's name adds its index.
# Pillow's options by suffix. A video is compressed already, and a page or an animation may be exact.
_SAVE_OPTIONS: dict[str, dict] = {
    ".jpg": {"quality": 95, "subsampling": "4:4:4"},
    ".png": {"compress_level": 1},
}


def check_directory_is_empty(output_directory: Path) -> None:
    """Raise `InputError` if `output_directory` has a visible entry.

    An existing file may hold corrected labels, or would join the data set as an unlabeled image.
    """
    if output_directory.is_dir() and not all(map(is_hidden, os.listdir(output_directory))):
        raise InputError(
            f"{output_directory} is not empty, and labels in it may have been corrected. Choose "
            "another --out; `train` concatenates directories with one --data for each."
        )
    check_output(output_directory / "labels", OutputType.NEW_FILE)


def _iterate_shapes(result: Result) -> Iterator[Shape]:
    """Yield each detection, clipped to the image. An empty mask is replaced by its box."""
    boxes = result.boxes.astype(float).clip(0, np.tile(result.size[::-1], 2)).round(2)
    rles = result.run_lengths or ()
    for name, (x1, y1, x2, y2), rle in zip_longest(result.names, boxes.tolist(), rles):
        if x2 > x1 and y2 > y1:
            box_polygon = [x1, y1, x2, y1, x2, y2, x1, y2]
            segmentation = rle and (as_editable_segmentation(rle) or [box_polygon])
            yield Shape(name, (x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)), segmentation)


def _to_labeled_image(path: Path, result: Result) -> LabeledImage:
    # The labels refer to the image after EXIF orientation, so the writers need only that size.
    info = ImageInfo(result.size, 1, "", None)
    return LabeledImage(os.path.abspath(path), info, list(_iterate_shapes(result)), result.size)


def _find_duplicates(paths: Iterable[str], noun: str, get_name: Callable[[str], str]) -> set[str]:
    """Return the files that have the content of an earlier one, and report them on stderr."""
    originals = find_originals(paths)
    if originals:
        duplicate, original = map(get_name, next(iter(originals.items())))
        summary = f"Left out {format_count(len(originals), f'duplicate {noun}')}"
        print(f"{summary}, such as {duplicate}, which equals {original}.", file=sys.stderr)
    return set(originals)


def _save_frame(rgb: np.ndarray, path: Path) -> None:
    with atomic_write(path, OutputType.NEW_FILE) as temporary_path:
        PIL.Image.fromarray(rgb).save(temporary_path, **_SAVE_OPTIONS[path.suffix])


class _DatasetBuilder:
    """Collects labels. Frames wait in a hidden staging directory until their labels are written."""

    def __init__(
        self, output_directory: Path, format: str, classes: list[str], frame_files: Sequence[Path]
    ) -> None:
        self.output_directory = output_directory
        self.format = format
        self.classes = classes
        self.staging_directory = Path(
            os.path.abspath(output_directory), f".frames_{uuid.uuid4().hex}"
        )
        stems = make_unique_stems(frame_files, _MAX_SOURCE_STEM_BYTES)
        self.stems = dict(zip(frame_files, stems, strict=True))
        self.images: list[LabeledImage] = []
        self.frames: list[LabeledImage] = []
        self._writes: dict[Path, Callable[[], None]] = {}

    def add_results(self, results: Iterable[tuple[Path, Result]], queue_capacity: int) -> None:
        with TaskQueue(queue_capacity) as encoding_queue:
            for path, result in results:
                if result.frame is None:
                    self.images.append(_to_labeled_image(path, result))
                    continue
                suffix = ".jpg" if is_video(path) else ".png"
                name = f"{self.stems[path]}_frame_{result.frame:06}{suffix}"
                self.frames.append(_to_labeled_image(self.staging_directory / name, result))
                encoding_queue.submit(_save_frame, result.image, self.staging_directory / name)

    def write_dataset(self) -> int:
        """Write the files that do not exist yet, and return the number of images in the data set.

        A second call resumes an interrupted one.
        """
        if not self._writes:
            self._remove_unusable_frames()
            self._writes = self._plan_writes([*self.images, *self.frames])
        for path, write_file in self._writes.items():
            if not path.exists():
                write_file()
        if self._writes:
            write_prelabel_record(self.output_directory)
        return len(self.images) + len(self.frames)

    def _remove_unusable_frames(self) -> None:
        """Remove the frames that an error left unsaved, and those that equal an earlier one."""
        saved_frames = [frame for frame in self.frames if os.path.exists(frame.path)]
        saved_paths = [frame.path for frame in saved_frames]
        duplicates = _find_duplicates(saved_paths, "frame", os.path.basename)
        self.frames = [frame for frame in saved_frames if frame.path not in duplicates]

    def _plan_writes(self, images: list[LabeledImage]) -> dict[Path, Callable[[], None]]:
        if not images:
            return {}
        has_masks = any(shape.segmentation for image in images for shape in image.shapes)
        mask_mode = MaskMode.from_required(has_masks)
        annotations = build_annotations(self.output_directory, images, mask_mode, self.classes)
        return plan_writes(annotations, self.output_directory, self.format, self.staging_directory)


def _label_requests(
    file_predictor: FilePredictor, requests: FrameRequests, builder: _DatasetBuilder
) -> None:
    """Write the data set of `requests` or, after an error or an interrupt, of the completed ones."""
    try:
        results = file_predictor.predict_requests(requests)
        builder.add_results(results, file_predictor.queue_capacity)
        builder.write_dataset()
    except BaseException:
        with suppress(InputError):
            if image_count := builder.write_dataset():
                images = format_count(image_count, "completed image")
                print(f"Stopped early. {builder.output_directory} has {images}.", file=sys.stderr)
        raise
    finally:
        shutil.rmtree(builder.staging_directory, ignore_errors=True)


def _label_selection(
    predictor: Predictor,
    requests: FrameRequests,
    max_count: int,
    builder: _DatasetBuilder,
    on_progress: Callable[[], object],
) -> FilePredictor:
    """Score all `requests`, and then read and label the `max_count` selected ones again.

    So no pixels are kept, and the labels equal those without a selection. Return the first pass,
    with the failures of both.
    """
    # The model's own threshold is its decision boundary, whichever the labels are filtered by.
    threshold = predictor.engine.metadata.threshold or DEFAULT_SCORE_THRESHOLD
    first_pass = FilePredictor(predictor, on_progress, MIN_SCORE_FRACTION * threshold)
    second_pass = FilePredictor(predictor)
    with CandidatePool(threshold) as pool:
        try:
            with TaskQueue(first_pass.queue_capacity, thread_count=1) as thumbnail_queue:
                for path, result in first_pass.predict_requests(requests):
                    thumbnail_queue.submit(pool.add_result, path, result)
        except KeyboardInterrupt:
            print("Stopped early. Selecting among the completed images.", file=sys.stderr)
            _label_requests(second_pass, pool.select_frames(max_count), builder)
            raise
        _label_requests(second_pass, pool.select_frames(max_count), builder)
    first_pass.failures |= second_pass.failures
    return first_pass


def write_auto_labels(
    predictor: Predictor,
    files: Sequence[Path],
    output_directory: Path,
    format: str,
    on_progress: Callable[[], object] = lambda: None,
    frame_stride: int = 1,
    select_count: int | None = None,
) -> list[InputError]:
    """Write images and frames with their predicted labels, and return each failed file's error.

    After an interrupt, the data set holds the images that were completed. Duplicates of an image
    are written once, because their corrections could contradict each other.

    Args:
        frame_stride: Take every `frame_stride`-th frame of each file that has several.
        select_count: Write only this many images: the most uncertain ones, and no two alike.
    """
    check_directory_is_empty(output_directory)
    labels = predictor.resolve_options().labels or range(len(predictor.classes))
    classes = list(dict.fromkeys(predictor.classes[label] for label in labels))
    duplicates = _find_duplicates(map(str, files), "file", str)
    paths = [path for path in dict.fromkeys(files) if str(path) not in duplicates]
    frame_files = list(filter(has_frames, paths))
    requests: FrameRequests = dict.fromkeys(paths) | dict.fromkeys(
        frame_files, ALL_FRAMES[::frame_stride]
    )
    builder = _DatasetBuilder(output_directory, format, classes, frame_files)
    if select_count is None:
        file_predictor = FilePredictor(predictor, on_progress)
        _label_requests(file_predictor, requests, builder)
    else:
        file_predictor = _label_selection(predictor, requests, select_count, builder, on_progress)
    file_predictor.report_skipped_frames(frame_stride)
    return list(file_predictor.failures.values())
