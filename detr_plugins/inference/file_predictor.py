"""Running a predictor on files, with an account of every file and frame that has no result."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ..errors import InputError, format_count
from .frames import iterate_frames
from .predictor import Predictor
from .result import Result
from .videos import Frame

# The ascending indices of the frames to read from each file, or None for a single image.
type FrameRequests = Mapping[Path, Sequence[int] | None]

_MIN_QUEUE_CAPACITY = 8


class FilePredictor:
    """Yields results, and collects the errors instead of raising them.

    Args:
        on_progress: Called after each file.
        threshold: Overrides the predictor's minimum score.

    Attributes:
        queue_capacity: How many results may wait for background tasks.
    """

    def __init__(
        self,
        predictor: Predictor,
        on_progress: Callable[[], object] = lambda: None,
        threshold: float | None = None,
    ) -> None:
        self.predictor = predictor
        self.on_progress = on_progress
        self.options = predictor.resolve_options(threshold=threshold)
        # The results of a batch arrive together. Tiled images are large.
        self.queue_capacity = (
            1 if self.options.tile else max(predictor.batch_size, _MIN_QUEUE_CAPACITY)
        )
        self.failures: dict[Path, InputError] = {}
        self.frame_count = 0
        self.skipped_frame_count = 0

    def predict_images(self, paths: Iterable[Path]) -> Iterator[tuple[Path, Result]]:
        """Yield the result of each readable single image."""
        for path, result in self.predictor.predict_items(paths, options=self.options):
            if isinstance(result, InputError):
                self.failures[path] = result
            else:
                yield path, result
            self.on_progress()

    def predict_frames(
        self, path: Path, frame_indices: Sequence[int]
    ) -> Iterator[tuple[Frame, Result]]:
        """Yield the result of each readable frame at `frame_indices`."""
        resize_errors = []
        messages = []
        frames = iterate_frames(path, self.predictor.pixel_range, frame_indices)
        for frame, result in self.predictor.predict_items(frames, options=self.options):
            if not isinstance(frame, Frame):
                messages.append(str(result))
                continue
            self.frame_count += 1
            self.skipped_frame_count += frame.skipped_count
            if isinstance(result, Result):
                yield frame, result
            else:
                resize_errors.append(str(result))
        if resize_errors:
            frame_count = format_count(len(resize_errors), "frame")
            messages.append(f"{resize_errors[0]} In all, {frame_count} could not be resized.")
        if messages:
            self.failures[path] = InputError(" ".join(messages))
        self.on_progress()

    def predict_requests(self, requests: FrameRequests) -> Iterator[tuple[Path, Result]]:
        """Yield the results of the single images, and then those of the frames."""
        yield from self.predict_images(path for path in requests if requests[path] is None)
        for path, frame_indices in requests.items():
            if frame_indices is not None:
                for _, result in self.predict_frames(path, frame_indices):
                    yield path, result

    def report_skipped_frames(self, frame_stride: int) -> None:
        if frame_stride > 1:
            total = format_count(self.frame_count + self.skipped_frame_count, "frame")
            print(f"--frame-stride {frame_stride} took {self.frame_count} of {total}.")
