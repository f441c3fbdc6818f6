"""The interfaces that all inference engines and ONNX runtimes implement."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ..checkpoints.metadata import ModelMetadata
from ..image.decoded_image import DecodedImage
from ..structures.detections import ImageDetections, OutputOptions


class PreprocessedImage(NamedTuple):
    """An image that is resized as the model's metadata specifies."""

    pixels: np.ndarray  # (3, height, width) BGR
    original_size: tuple[int, int]  # height, width
    scale_factor: tuple[float, float]  # x, y: the resized size divided by the original size

    @property
    def input_size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[2]


class UnresizedImage(NamedTuple):
    """An image that a `TensorEngine` resizes on its device."""

    source: DecodedImage
    input_size: tuple[int, int]  # height, width
    antialias: bool

    @property
    def original_size(self) -> tuple[int, int]:
        return self.source.size

    @property
    def scale_factor(self) -> tuple[float, float]:
        height, width = self.original_size
        return self.input_size[1] / width, self.input_size[0] / height


type EngineInput = PreprocessedImage | UnresizedImage
type PendingDetections = Callable[[], list[ImageDetections]]  # Waits for the device.


class Engine(Protocol):
    """Computes detections from preprocessed images."""

    metadata: ModelMetadata
    on_gpu: bool
    fixed_size: tuple[int, int] | None  # The input height and width, if only one is supported.

    @property
    def detector(self) -> Any:
        """The PyTorch model, or None for an ONNX file."""

    def __call__(
        self, images: Sequence[PreprocessedImage], output: OutputOptions
    ) -> list[ImageDetections]:
        """Return each image's detections by descending score. Batching does not change them."""


@runtime_checkable
class TensorEngine(Protocol):
    """The additional methods of an `Engine` that runs on torch, whose device may be asynchronous."""

    def resize_on_host(self, pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Resize (height, width, 3) uint8 `pixels` with antialiasing."""

    def can_resize(self, image: UnresizedImage) -> bool:
        """Return whether `launch` accepts `image`."""

    def retain_pixels(self, image: DecodedImage) -> DecodedImage:
        """Return a copy on the device, or `image` itself if earlier copies fill their memory limit."""

    def launch(self, images: Sequence[EngineInput], output: OutputOptions) -> PendingDetections:
        """Start a prediction. Further ones may be launched before its result is read."""

    def run_self_check(self) -> None:
        """Wait for the self-check, and switch to the fastest plan that passes it."""


class Runtime(Protocol):
    """Runs an ONNX graph, whose inputs and outputs `export_onnx` describes."""

    name: str
    precision: str
    metadata: Mapping[str, str]
    fixed_size: tuple[int, int] | None

    def run(self, images: np.ndarray, sizes: np.ndarray) -> dict[str, np.ndarray]: ...
