"""`Predictor`: a loaded model that takes images and returns results."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import cv2
import numpy as np

from ..configuration.input_size import check_size, check_tile, replace_long_edge, round_to_multiple
from ..errors import InputError, format_suggestion
from ..image.decode import read_image
from ..image.decoded_image import DecodedImage
from ..image.frames import read_image_frame
from ..image.pixel_range import DeclaredRange
from ..runtimes.batching import DEFAULT_GPU_BATCH_SIZE, group_into_batches
from ..runtimes.engine import Engine, EngineInput, PendingDetections, TensorEngine, UnresizedImage
from ..runtimes.factory import open_model
from ..runtimes.preprocessing import ImagePreprocessor, resize_with_pillow
from ..structures.detections import (
    DEFAULT_SCORE_THRESHOLD,
    NMS_DISABLED,
    ImageDetections,
    OutputOptions,
)
from ..structures.tiles import detect_in_tiles
from ..validation import check_fraction
from .frames import check_single_frame, iterate_frames
from .inputs import (
    ImageInput,
    decode_in_place,
    decode_input,
    is_directory,
    is_gpu_tensor,
    is_path,
    is_single_image,
    iterate_inputs,
    list_media,
    read_capture_frames,
)
from .options import CallOptions, ResolvedOptions, resolve_labels
from .prefetch import iterate_ahead, map_with_prefetch
from .result import Result
from .videos import Frame

if TYPE_CHECKING:
    from torch import nn

    from ..checkpoints.reading import WeightsSource
    from ..configuration.configs import ConfigSource


@dataclass
class _LoadedImage:
    decoded: DecodedImage
    engine_input: EngineInput | None  # None if the image will be tiled
    rgb: np.ndarray | None = None

    def upload_pixels(self, engine: TensorEngine) -> None:
        """Let one upload serve as both the engine's input and the result's copy of the pixels."""
        if isinstance(self.engine_input, UnresizedImage) and self.decoded.is_on_host:
            self.decoded = engine.retain_pixels(self.decoded)
            self.engine_input = self.engine_input._replace(source=self.decoded)

    def copy_pixels(self) -> None:
        """Give the result its own `rgb`, because the caller may reuse an array."""
        if self.rgb is None and self.decoded.is_on_host:
            self.rgb = self.decoded.copy_rgb()


def _get_input_size(loaded: _LoadedImage | InputError) -> tuple[int, int] | None:
    if isinstance(loaded, InputError) or loaded.engine_input is None:
        return None
    return loaded.engine_input.input_size


def _describe_image(image: Any) -> str:
    if isinstance(image, Frame):
        return f"Frame {image.frame_index} of {image.path or 'an image'}"
    return os.fspath(image) if is_path(image) else "An image"


def _attach_source(outcome: Result | InputError, image: Any) -> Result | InputError:
    if isinstance(outcome, InputError):
        return outcome
    if isinstance(image, Frame):
        outcome.path = image.path
        outcome.frame = image.frame_index
    elif is_path(image):
        outcome.path = os.fspath(image)
    return outcome


def _raise_on_error(outcomes: Iterable[Result | InputError]) -> Iterator[Result]:
    for outcome in outcomes:
        if isinstance(outcome, InputError):
            raise outcome
        yield outcome


class Predictor:
    """`Predictor(weights)(image)` returns a `Result`; a list or a directory of images returns a list.

    An image is a path, a file's bytes, an open file, an array, a tensor or a PIL image. One call, or
    one `stream`, can override `threshold`, `nms`, `classes`, `tile` and `bgr`.

    Args:
        weights: As for `load_detector`, a detector that it returned, or a file that `export` wrote.
        config: A config path or a built-in name. It is needed only if the weights do not identify
            the model.
        device: A PyTorch device, such as 'cpu' or 'cuda:1'. By default, a GPU if there is one, but
            the CPU for an exported file.
        threshold: The minimum score. By default, the one that training stored, or else 0.3.
        precision: 'fp32', 'bf16' or 'fp16'. By default, bf16 if the hardware supports it.
        batch_size: The number of consecutive images of one size in a forward pass. By default, 8 on
            a GPU and 1 on a CPU.
        pixel_range: The values of black and white in images that are not 8-bit. By default, those
            of the training images.
        nms: The IoU threshold of class-agnostic NMS; 1 disables it. By default, the one that
            training stored, except that a `threshold` of 0 keeps every detection.
        classes: The names of the classes to keep. By default, all.
        size: The long edge, in pixels, that images or tiles are resized to. By default, as in
            training.
        tile: Split larger images into overlapping square tiles of this size, in pixels. By default,
            as in training. 0 disables tiling.
        bgr: NumPy arrays are in OpenCV's BGR order instead of RGB.
        runtime: For an exported file, 'openvino', 'onnxruntime' or 'tensorrt'. By default, the
            fastest that is installed for `device`.
        threads: The number of CPU threads that run an exported file. By default, it follows
            OMP_NUM_THREADS and the process's CPU affinity.
    """

    def __init__(
        self,
        weights: "WeightsSource | nn.Module",
        config: "ConfigSource | None" = None,
        device: str | None = None,
        threshold: float | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        pixel_range: Sequence[float] | None = None,
        *,
        nms: float | None = None,
        classes: Sequence[str] | str | None = None,
        size: int | None = None,
        tile: int | None = None,
        bgr: bool = False,
        runtime: str | None = None,
        threads: int | None = None,
    ) -> None:
        if pixel_range is not None and not pixel_range[0] < pixel_range[1]:
            raise InputError(
                f"pixel_range must be (black, white) with black < white, not {pixel_range}."
            )
        check_size("size", size)
        self.engine: Engine = open_model(weights, config, device, precision, runtime, threads)
        if size and self.engine.fixed_size:
            raise InputError(
                f"size={size} is not supported: {weights} was exported at a fixed size. "
                "Omit size, or export without --size."
            )
        metadata = self.engine.metadata
        self.classes = list(metadata.classes)
        self.size = size and round_to_multiple(size, metadata.pad_to_multiple)
        transforms = metadata.preparation
        if size:
            transforms = replace_long_edge(transforms, size, metadata.pad_to_multiple)
        self._tensor_engine = self.engine if isinstance(self.engine, TensorEngine) else None
        resize = self._tensor_engine.resize_on_host if self._tensor_engine else resize_with_pillow
        self.preprocess = ImagePreprocessor(transforms, resize)
        # A GPU computes one batch while the host handles the previous one's results.
        self._lookahead_count = int(self.engine.on_gpu)
        self.pixel_range = (
            metadata.pixel_range if pixel_range is None else DeclaredRange(*pixel_range)
        )
        default_threshold = metadata.threshold or DEFAULT_SCORE_THRESHOLD
        self.threshold = default_threshold if threshold is None else threshold
        self.batch_size = batch_size or (DEFAULT_GPU_BATCH_SIZE if self.engine.on_gpu else 1)
        tile = metadata.tile if tile is None else tile
        self._defaults: CallOptions = {"nms": nms, "classes": classes, "tile": tile, "bgr": bgr}
        self.resolve_options()  # Rejects invalid options before the first call.

    @property
    def detector(self) -> Any:
        return self.engine.detector

    def resolve_options(self, **overrides: Unpack[CallOptions]) -> ResolvedOptions:
        """Apply one call's `overrides` to the predictor's options, and validate the result."""
        option_names = list(CallOptions.__annotations__)
        for name in overrides.keys() - option_names:
            suggestion = format_suggestion(name, option_names)
            raise TypeError(f"A call takes {option_names}, not {name!r}.{suggestion}")
        values: dict[str, Any] = {"threshold": self.threshold, **self._defaults}
        values |= {name: value for name, value in overrides.items() if value is not None}
        threshold = values["threshold"]
        check_fraction("threshold", threshold)
        nms = values["nms"]
        if nms is None:  # A threshold of 0 is for AP, which the papers compute without NMS.
            nms = (self.engine.metadata.nms if threshold else None) or NMS_DISABLED
        check_fraction("nms", nms)
        check_tile(values["tile"])
        class_names = values["classes"]
        labels = None if class_names is None else resolve_labels(class_names, self.classes)
        return ResolvedOptions(threshold, nms, labels, values["tile"] or None, bool(values["bgr"]))

    def __call__(
        self, images: ImageInput | Iterable[ImageInput], **overrides: Unpack[CallOptions]
    ) -> Any:
        options = self.resolve_options(**overrides)
        if isinstance(images, cv2.VideoCapture):
            raise InputError("A cv2.VideoCapture may be unbounded, so give it to Predictor.stream.")
        if is_single_image(images):
            return self._predict_image(next(self._iterate_images(images)), options)
        results = []
        for result in self._predict_images(self._iterate_images(images), options):
            if result.path is not None:
                result.release_image(self._make_reader(os.path.abspath(result.path), result.frame))
            results.append(result)
        return results

    def stream(self, source: Any, **overrides: Unpack[CallOptions]) -> Iterator[Result]:
        """Yield results for a video's path, a `cv2.VideoCapture`, a directory or an iterable of images.

        A video, an animation or a TIFF file yields a result for each frame, in a directory too.
        A frame of a camera or an iterator yields its result before the next is read. Files and
        lists are prefetched by a few images, which is faster.
        """
        options = self.resolve_options(**overrides)
        if isinstance(source, cv2.VideoCapture):
            options = options._replace(bgr=True)
            return (self._predict_image(frame, options) for frame in read_capture_frames(source))
        if is_path(source) or isinstance(source, (list, tuple)):
            return self._predict_images(self._iterate_frames(source), options)
        return (self._predict_image(image, options) for image in self._iterate_frames(source))

    def wait_for_self_check(self) -> None:
        """Wait until the GPU's self-check has ended, so that all later calls take one path."""
        if self._tensor_engine is not None:
            self._tensor_engine.run_self_check()

    def read_bgr(self, image: ImageInput) -> np.ndarray:
        """Return (height, width, 3) uint8 BGR pixels, with the EXIF orientation applied."""
        return decode_input(image, self.pixel_range, self.resolve_options().bgr)

    def predict_items[Item](
        self,
        items: Iterable[Item],
        get_image: Callable[[Item], Any] = lambda item: item,
        options: ResolvedOptions | None = None,
    ) -> Iterator[tuple[Item, Result | InputError]]:
        """Yield each item with its result, or with the error that its image caused."""
        options = options or self.resolve_options()

        def load_in_thread(item: Item) -> _LoadedImage | InputError | None:
            image = get_image(item)
            if is_gpu_tensor(image):  # Only the calling thread has the caller's CUDA stream.
                return None
            loaded = self._load_image(image, options)
            if isinstance(loaded, _LoadedImage):
                loaded.copy_pixels()
            return loaded

        prefetch_count = 1 if options.tile else 2 * self.batch_size  # Tiled images are large.
        loaded_items = (
            (item, future.result() or self._load_image(get_image(item), options))
            for item, future in map_with_prefetch(load_in_thread, items, prefetch_count)
        )
        batches = group_into_batches(
            loaded_items, lambda pair: _get_input_size(pair[1]), self.batch_size
        )
        launches = (
            (batch, self._launch_loaded([loaded for _, loaded in batch], options))
            for batch in batches
        )
        for batch, wait in iterate_ahead(launches, self._lookahead_count):
            for (item, _), outcome in zip(batch, wait(), strict=True):
                yield item, _attach_source(outcome, get_image(item))

    def _iterate_images(self, source: Any) -> Iterator[Any]:
        """Yield one image for each item of `source`, or every frame of a directory's images."""
        for item in iterate_inputs(source):
            if is_directory(item):
                for path in list_media(Path(item), with_videos=False):
                    yield from iterate_frames(path, self.pixel_range)
            else:
                check_single_frame(item)
                yield item

    def _iterate_frames(self, source: Any) -> Iterator[Any]:
        """Yield every frame of every item of `source`."""
        for item in iterate_inputs(source):
            inputs = list_media(Path(item), with_videos=True) if is_directory(item) else [item]
            for image_or_video in inputs:
                yield from iterate_frames(image_or_video, self.pixel_range)

    def _make_reader(self, path: str, frame_index: int | None) -> Callable[[], np.ndarray]:
        if frame_index is None:
            return partial(read_image, path, self.pixel_range)
        return partial(read_image_frame, path, frame_index, self.pixel_range)

    def _predict_image(self, image: Any, options: ResolvedOptions) -> Result:
        loaded = self._load_image(image, options)
        if isinstance(loaded, _LoadedImage) and self._tensor_engine is not None:
            loaded.upload_pixels(self._tensor_engine)
        (outcome,) = self._launch_loaded([loaded], options)()
        return next(_raise_on_error([_attach_source(outcome, image)]))

    def _predict_images(
        self, images: Iterable[ImageInput], options: ResolvedOptions
    ) -> Iterator[Result]:
        pairs = self.predict_items(images, options=options)
        return _raise_on_error(outcome for _, outcome in pairs)

    def _load_image(self, image: Any, options: ResolvedOptions) -> _LoadedImage | InputError:
        if isinstance(image, InputError):
            return image
        try:
            decoded = decode_in_place(image, self.pixel_range, options.bgr)
            if options.tile and max(decoded.size) > options.tile:
                return _LoadedImage(decoded, None)
            return _LoadedImage(decoded, self._prepare_input(decoded, _describe_image(image)))
        except InputError as error:
            return error

    def _prepare_input(self, image: DecodedImage, name: str) -> EngineInput:
        return self.preprocess.prepare_input(image, name, self._tensor_engine)

    def _launch_loaded(
        self, batch: Sequence[Any], options: ResolvedOptions
    ) -> Callable[[], Sequence[Result | InputError]]:
        """Start a batch of `_LoadedImage`, and return a function that waits for its outcomes.

        An `InputError`, or an image that will be tiled, is alone in its `batch`.
        """
        first = batch[0]
        if isinstance(first, InputError):
            return lambda: [first]
        if first.engine_input is None:
            wait: PendingDetections = partial(self._detect_in_tiles, first.decoded, options)
        else:
            wait = self._launch_inputs([loaded.engine_input for loaded in batch], options)
        for loaded in batch:
            loaded.copy_pixels()  # While a GPU computes.
        return lambda: [
            self._make_result(loaded, options.filter_classes(detections))
            for loaded, detections in zip(batch, wait(), strict=True)
        ]

    def _launch_inputs(self, images: Sequence[Any], options: ResolvedOptions) -> PendingDetections:
        output_options = OutputOptions(options.threshold, use_rle=True)
        if self._tensor_engine is None:
            wait: PendingDetections = partial(self.engine, images, output_options)
        else:
            wait = self._tensor_engine.launch(images, output_options)
        return lambda: [detections.apply_nms(options.nms) for detections in wait()]

    def _detect_in_tiles(
        self, image: DecodedImage, options: ResolvedOptions
    ) -> list[ImageDetections]:
        def prepare_crop(crop: Any) -> EngineInput:
            pixels = np.ascontiguousarray(crop) if image.is_on_host else crop
            return self._prepare_input(image._replace(pixels=pixels), "A tile")

        def detect_in_crops(crops: Iterable[Any]) -> Iterator[ImageDetections]:
            inputs: Iterable[EngineInput] = map(prepare_crop, crops)
            if image.is_on_host:
                pending = map_with_prefetch(prepare_crop, crops, 2 * self.batch_size)
                inputs = (future.result() for _, future in pending)
            batches = group_into_batches(inputs, lambda crop: crop.input_size, self.batch_size)
            launches = (self._launch_inputs(batch, options) for batch in batches)
            for wait in iterate_ahead(launches, self._lookahead_count):
                yield from wait()

        assert options.tile is not None
        return [detect_in_tiles(image.pixels, options.tile, detect_in_crops)]

    def _make_result(self, loaded: _LoadedImage, detections: ImageDetections) -> Result:
        if loaded.rgb is not None:
            return Result.from_rgb(loaded.rgb, detections, self.classes)
        placeholder = np.broadcast_to(np.uint8(0), (*loaded.decoded.size, 3))
        result = Result.from_rgb(placeholder, detections, self.classes)
        result.release_image(loaded.decoded.copy_bgr)  # The pixels stay on the GPU until then.
        return result
