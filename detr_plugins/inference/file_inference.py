"""Prediction on image files, videos and directories, written as drawings and predictions.json."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..outputs import OutputType, can_write, check_output, remove_output, write_text
from ..visualization.drawing import save_jpeg
from .discovery import list_directory, make_file_name
from .file_predictor import FilePredictor
from .frames import find_frame_layout
from .inputs import is_video
from .predictor import Predictor
from .result import Result
from .task_queue import TaskQueue
from .videos import ALL_FRAMES, Frame, open_video_writer

_PREDICTIONS_FILE_NAME = "predictions.json"
_PARTIAL_FILE_NAME = "predictions.partial.json"
_OUTPUT_SUFFIXES = {OutputType.IMAGE: ".jpg", OutputType.VIDEO: ".mp4"}


class InputFiles(NamedTuple):
    names: dict[Path, str]  # each image's or video's path, relative to the requested directory
    skipped: list[Path]


class PlannedInput(NamedTuple):
    path: Path
    name: str  # in predictions.json
    output_type: OutputType
    output_paths: list[Path]  # one video, or one image for each page

    @property
    def has_frames(self) -> bool:
        return self.output_type is OutputType.VIDEO or len(self.output_paths) > 1


def discover_input_files(paths: Sequence[Path]) -> InputFiles:
    """List each file once, however many `paths` and symbolic links lead to it."""
    media: dict[Path, tuple[Path, str]] = {}
    skipped: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if not path.is_dir():
            media.setdefault(path.resolve(), (path, path.name))
            continue
        listing = list_directory(path)
        for file in listing.media:
            media.setdefault(file.resolve(), (file, file.relative_to(path).as_posix()))
        skipped |= {file.resolve(): file for file in listing.skipped}
    if not media:
        raise InputError(f"No images or videos in {', '.join(map(str, paths))}.")
    skipped_files = [file for real_path, file in skipped.items() if real_path not in media]
    return InputFiles(dict(media.values()), skipped_files)


def _plan_outputs(file: Path) -> tuple[OutputType, list[str]]:
    """Return the type of the file's outputs, and the text that follows its stem in each name."""
    layout = find_frame_layout(file)
    if is_video(file) or (layout and layout.is_animation):
        return OutputType.VIDEO, ["_detections"]
    if layout is None:
        return OutputType.IMAGE, ["_detections"]
    page_count = len(layout.image_indices)
    digit_count = len(str(page_count - 1))
    endings = [f"_frame_{page:0{digit_count}}_detections" for page in range(page_count)]
    return OutputType.IMAGE, endings


def _reserve_output(
    base_path: Path, ending: str, output_type: OutputType, reserved_paths: set[str]
) -> Path:
    """Return the first writable path that is not in `reserved_paths`, and add it there."""
    for number in count(1):
        suffix = f"{f'_{number}' if number > 1 else ''}{_OUTPUT_SUFFIXES[output_type]}"
        path = base_path.with_name(make_file_name(base_path.stem, ending + suffix))
        if str(path).casefold() not in reserved_paths and can_write(path, output_type):
            break
    reserved_paths.add(str(path).casefold())
    return path


def plan_inputs(files: InputFiles, output_directory: Path) -> list[PlannedInput]:
    """Assign each file its name in predictions.json and its output paths.

    A name is the relative path, or the full one where relative paths collide. An output replaces
    only an earlier output that is not also an input.
    """
    for file_name in (_PREDICTIONS_FILE_NAME, _PARTIAL_FILE_NAME):
        check_output(output_directory / file_name, OutputType.PREDICTIONS, files.names)
    name_counts = Counter(files.names.values())
    reserved_paths = {str(file.resolve()).casefold() for file in files.names}
    inputs = []
    for file, relative_name in files.names.items():
        output_type, endings = _plan_outputs(file)
        base_path = output_directory.resolve() / relative_name
        output_paths = [
            _reserve_output(base_path, ending, output_type, reserved_paths) for ending in endings
        ]
        name = relative_name if name_counts[relative_name] == 1 else file.as_posix()
        inputs.append(PlannedInput(file, name, output_type, output_paths))
    return inputs


def _save_drawing(result: Result, path: Path) -> None:
    save_jpeg(result.draw(), path)


def _draw_frame(frame: Frame, result: Result) -> Frame:
    return frame._replace(rgb=np.asarray(result.draw()))


@contextmanager
def _open_frame_writer(
    source: PlannedInput, capacity: int
) -> Iterator[Callable[[Frame, Result], None]]:
    """Yield a function that draws and writes one result in the background.

    Several frames are drawn at a time, and one thread encodes them in order. A video is created
    only with its first frame.
    """
    with (
        ExitStack() as stack,
        TaskQueue(capacity) as drawing_queue,
        TaskQueue(capacity, thread_count=1) as encoding_queue,
    ):
        open_video = cache(lambda: stack.enter_context(open_video_writer(source.output_paths[0])))

        def encode_frame(drawn_frame: Future[Frame]) -> None:
            open_video()(drawn_frame.result())

        def write_frame(frame: Frame, result: Result) -> None:
            if source.output_type is OutputType.VIDEO:
                encoding_queue.submit(
                    encode_frame, drawing_queue.submit(_draw_frame, frame, result)
                )
            else:
                drawing_queue.submit(_save_drawing, result, source.output_paths[frame.frame_index])

        yield write_frame


def _predict_images(
    file_predictor: FilePredictor,
    sources: Sequence[PlannedInput],
    save_images: bool,
    records: list[dict],
) -> None:
    """Add the detections of each readable single image to `records`."""
    sources_by_path = {source.path: source for source in sources}
    with TaskQueue(file_predictor.queue_capacity) as drawing_queue:
        for path, result in file_predictor.predict_images(sources_by_path):
            source = sources_by_path[path]
            records += [{"file_name": source.name, **record} for record in result.records()]
            if save_images:
                drawing_queue.submit(_save_drawing, result, source.output_paths[0])


def _predict_frames(
    file_predictor: FilePredictor,
    source: PlannedInput,
    frame_stride: int,
    save_images: bool,
    records: list[dict],
) -> None:
    """Add the detections of every `frame_stride`-th frame to `records`."""
    results = file_predictor.predict_frames(source.path, ALL_FRAMES[::frame_stride])
    try:
        with _open_frame_writer(source, file_predictor.queue_capacity) as write_frame:
            for frame, result in results:
                frame_keys = {"file_name": source.name, "frame": result.frame}
                records += [frame_keys | record for record in result.records()]
                if save_images:
                    write_frame(frame, result)
    except InputError as error:  # Its output could not be written.
        file_predictor.failures[source.path] = error


def predict_files(
    predictor: Predictor,
    inputs: Sequence[PlannedInput],
    output_directory: Path,
    save_images: bool = True,
    on_progress: Callable[[], object] = lambda: None,
    frame_stride: int = 1,
) -> list[InputError]:
    """Write the drawings and predictions.json, and return an error for each input that failed.

    After an interrupt, the completed records go into predictions.partial.json instead.
    """
    predictions_path = output_directory / _PREDICTIONS_FILE_NAME
    partial_path = output_directory / _PARTIAL_FILE_NAME
    records: list[dict] = []
    file_predictor = FilePredictor(predictor, on_progress)
    single_images = [source for source in inputs if not source.has_frames]
    try:
        _predict_images(file_predictor, single_images, save_images, records)
        for source in inputs:
            if source.has_frames:
                _predict_frames(file_predictor, source, frame_stride, save_images, records)
    except BaseException:
        if records:
            with suppress(InputError):
                write_text(partial_path, json.dumps(records), OutputType.PREDICTIONS)
                print(f"Stopped early. Partial results are in {partial_path}", file=sys.stderr)
        raise
    file_predictor.report_skipped_frames(frame_stride)
    failures = list(file_predictor.failures.values())
    if len(failures) < len(inputs) or records:
        write_text(predictions_path, json.dumps(records), OutputType.PREDICTIONS)
        remove_output(partial_path, OutputType.PREDICTIONS)
    return failures
