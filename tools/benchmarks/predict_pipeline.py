"""Profile `predict` on a directory and on a video, with a mock model that only sleeps.

    python -m tools.benchmarks.predict_pipeline PHOTO [--sleep-ms 100] [--frame-stride 10]

Each row has CPU milliseconds per input frame, by thread and by stage. The model's idle time is the
wall-clock time between its calls, which is near zero if the other stages overlap with it.
"""

import argparse
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import av
import cv2
import numpy as np

from detr_plugins import Predictor, Result
from detr_plugins.checkpoints.metadata import ModelMetadata
from detr_plugins.image.decode import read_image
from detr_plugins.inference import file_inference
from detr_plugins.inference import predictor as predictor_module
from detr_plugins.runtimes.preprocessing import ImagePreprocessor
from detr_plugins.structures.detections import ImageDetections

_SIZES = [(640, 480), (1920, 1080)]  # width, height
_DETECTION_COUNT = 20
# Each stage's function. Video decoding and encoding are the remainder.
_STAGES = {
    "decode image": (predictor_module, "decode_in_place"),
    "resize": (ImagePreprocessor, "prepare_input"),
    "draw": (Result, "draw"),
    "save JPEG": (file_inference, "save_jpeg"),
}


class SleepingEngine:
    """Releases the GIL for `seconds` per image, as a GPU does, and returns random boxes."""

    on_gpu = False
    fixed_size = None
    metadata = ModelMetadata(
        ("person", "car", "bicycle"),
        preparation=[{"type": "Resize", "scale": (640, 640), "backend": "pillow"}],
    )

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.generator = np.random.default_rng(0)
        self.idle_seconds: list[float] = []
        self.last_end_time: float | None = None

    def __call__(self, images: Sequence[Any], output: object) -> list[ImageDetections]:
        if self.last_end_time is not None:
            self.idle_seconds.append(time.perf_counter() - self.last_end_time)
        time.sleep(self.seconds * len(images))
        detections = [self._make_detections(*image.original_size) for image in images]
        self.last_end_time = time.perf_counter()
        return detections

    def _make_detections(self, height: int, width: int) -> ImageDetections:
        origins = self.generator.uniform(0, 0.85, (_DETECTION_COUNT, 2))
        boxes = np.hstack([origins, origins + 0.15]) * [width, height, width, height]
        scores = np.sort(self.generator.uniform(0.3, 1, _DETECTION_COUNT))[::-1]
        return ImageDetections(boxes, np.arange(_DETECTION_COUNT) % 3, scores)


def write_inputs(bgr: np.ndarray, frame_count: int, directory: Path) -> dict[str, Path]:
    """Write a horizontal pan over `bgr` as JPEG files and as an H.264 video."""
    paths = {"directory": directory / "images", "video": directory / "video.mp4"}
    paths["directory"].mkdir(parents=True)
    height, width = bgr.shape[:2]
    with av.open(str(paths["video"]), "w") as container:
        options = {"preset": "veryfast", "g": "30"}
        stream = container.add_stream("libx264", 30, options, width=width, height=height)
        for index in range(frame_count):
            pixels = np.roll(bgr, 3 * index, 1)
            cv2.imwrite(str(paths["directory"] / f"{index}.jpg"), pixels)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        container.mux(stream.encode())
    return paths


def _wrap_with_timer(function: Callable, stage: str, stage_seconds: dict[str, float]) -> Callable:
    lock = threading.Lock()

    def call_with_timer(*arguments: Any, **keywords: Any) -> Any:
        start = time.thread_time()
        result = function(*arguments, **keywords)
        with lock:
            stage_seconds[stage] += time.thread_time() - start
        return result

    return call_with_timer


def profile_predict(
    path: Path, output_directory: Path, sleep_seconds: float, **options: Any
) -> dict[str, float]:
    """Return the total CPU seconds of each thread group and stage, and the model's idle seconds."""
    engine = SleepingEngine(sleep_seconds)
    stage_seconds: dict[str, float] = defaultdict(float)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(predictor_module, "open_model", return_value=engine))
        for stage, (owner, name) in _STAGES.items():
            timed_function = _wrap_with_timer(getattr(owner, name), stage, stage_seconds)
            stack.enter_context(mock.patch.object(owner, name, timed_function))
        predictor = Predictor("mock")
        process_start = time.process_time()
        thread_start = time.thread_time()
        files = file_inference.discover_input_files([path])
        inputs = file_inference.plan_inputs(files, output_directory)
        file_inference.predict_files(predictor, inputs, output_directory, **options)
        total_seconds = time.process_time() - process_start
        main_seconds = time.thread_time() - thread_start
    return {
        "all threads": total_seconds,
        "the model's thread": main_seconds,
        **stage_seconds,
        "video codecs and the rest": total_seconds - sum(stage_seconds.values()),
        "model idle (wall clock)": sum(engine.idle_seconds),
    }


def iterate_rows(
    bgr: np.ndarray,
    sizes: Sequence[tuple[int, int]],
    frame_count: int,
    sleep_seconds: float,
    scratch: Path,
    **options: Any,
) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the name of each input, with its milliseconds per frame."""
    for width, height in sizes:
        directory = scratch / f"{width}x{height}"
        paths = write_inputs(cv2.resize(bgr, (width, height)), frame_count, directory)
        for name, path in paths.items():
            seconds = profile_predict(path, directory / f"{name}_output", sleep_seconds, **options)
            row = {key: 1e3 * value / frame_count for key, value in seconds.items()}
            yield f"{width}×{height} {name}", row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--frames", type=int, default=60)
    parser.add_argument("--sleep-ms", type=float, default=100)
    parser.add_argument("--frame-stride", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        rows = iterate_rows(
            read_image(arguments.photo),
            _SIZES,
            arguments.frames,
            arguments.sleep_ms / 1e3,
            Path(scratch_directory),
            frame_stride=arguments.frame_stride,
        )
        for input_name, milliseconds in rows:
            print(
                input_name,
                *(f"{key} {value:.1f}" for key, value in milliseconds.items()),
                sep=" | ",
            )
