"""`export_int8`: calibration on training images, and AP on the validation split before and after."""

import os
import random
import shutil
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from torch import nn

from ..checkpoints.builder import get_model_metadata
from ..data.splits import DataFolder
from ..errors import InputError
from ..evaluation.scoring import restrict_to_classes
from ..files import Paths
from ..ops.devices import measure_median_seconds
from ..optional import import_optional
from ..outputs import OutputType, atomic_write, check_output
from ..runtimes.comparison import ImageOutputs, split_by_image
from ..runtimes.export import export_onnx
from ..runtimes.exported_engine import ExportedEngine, GraphInputs
from ..runtimes.factory import list_installed_runtimes
from ..runtimes.onnx_runtime import OnnxRuntime
from ..runtimes.quantization import Quantizer
from ..runtimes.sensitivity import Layers, select_int8_layers
from ..runtimes.threads import resolve_thread_count
from ..structures.annotations import Annotations
from ..structures.holdout import exclude_training_images
from ..validation import check_fraction
from .dataset_inference import score_model
from .predictor import Predictor

DEFAULT_MAX_AP_DROP = 0.01
CALIBRATION_IMAGE_COUNT = 32
SENSITIVITY_IMAGE_COUNT = 4
_METRIC_NAMES = ("AP", "mask_AP")


class Validation(NamedTuple):
    """One file's results in one runtime.

    Attributes:
        metrics: `AP` on the validation split, and `mask_AP` if the model and the labels have masks.
        latency_ms: The graph's time for one image, on this machine.
    """

    metrics: dict[str, float]
    latency_ms: float


class Int8Report(NamedTuple):
    """What `export_int8` measured.

    Attributes:
        fp32: The `Validation` of the fp32 export, for each installed runtime by name.
        int8: The same for the file that was written.
        layer_count: The number of convolutions and linear layers.
        int8_layer_count: The number of those that are in INT8.
        int8_fraction: Their fraction of the multiply-adds.
    """

    fp32: dict[str, Validation]
    int8: dict[str, Validation]
    layer_count: int
    int8_layer_count: int
    int8_fraction: float


def _select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def _load_inputs(predictor: Predictor, image_path: str) -> GraphInputs:
    """Return the graph's inputs for the image or, if the model runs on tiles, for a seeded tile."""
    engine = cast(ExportedEngine, predictor.engine)
    bgr = predictor.read_bgr(image_path)
    if tile := engine.metadata.tile:
        generator = random.Random(Path(image_path).name)
        top, left = (generator.randint(0, max(length - tile, 0)) for length in bgr.shape[:2])
        bgr = np.ascontiguousarray(bgr[top : top + tile, left : left + tile])
    return engine.make_inputs(predictor.preprocess(bgr, image_path))


def _load_validation_split(detector: nn.Module, data: DataFolder) -> Annotations:
    """Return the images and classes that `evaluate` scores with split='val'."""
    metadata = get_model_metadata(detector)
    annotations = data.source("val").load_with_any_masks()
    training_hashes = metadata.get_training_image_hashes(annotations)
    advice = "Give data with validation images that the model did not train on."
    annotations, _ = exclude_training_images(annotations, training_hashes, advice)
    annotations.check_scorable()
    return restrict_to_classes(annotations, metadata.classes)[0]


class _Candidates:
    """Writes and validates the fp32 export at `path` with any subset of its layers in INT8."""

    def __init__(
        self,
        path: Path,
        calibration_paths: Sequence[str],
        annotations: Annotations,
        log: Callable[[str], None],
    ) -> None:
        predictor = Predictor(path, runtime="onnxruntime")
        inputs = [_load_inputs(predictor, image_path) for image_path in calibration_paths]
        self.quantizer = Quantizer(path, inputs)
        self._sensitivity_inputs = _select_evenly(inputs, SENSITIVITY_IMAGE_COUNT)
        self._fp32_path = path
        self._annotations = annotations
        self._log = log
        self._written_layers: Layers = ()
        self._validations: dict[tuple[str, Layers], Validation] = {}

    def write_model(self, layers: Layers) -> Path:
        """Return the path of a file with `layers` in INT8. The next call may replace that file."""
        if not layers:
            return self._fp32_path
        path = self._fp32_path.with_name("int8.onnx")
        if layers != self._written_layers:
            with atomic_write(path, OutputType.ONNX) as temporary_path:
                temporary_path.write_bytes(self.quantizer.quantize_layers(layers))
            self._written_layers = layers
        return path

    def run_model(self, layers: Layers) -> list[ImageOutputs]:
        """Run the sensitivity images in ONNX Runtime, which loads a file faster than OpenVINO."""
        runtime = OnnxRuntime(self.write_model(layers), None, resolve_thread_count(None))
        return [split_by_image(runtime.run(*inputs))[0] for inputs in self._sensitivity_inputs]

    def validate_model(self, runtime_name: str, layers: Layers) -> Validation:
        key = (runtime_name, layers)
        if key not in self._validations:
            path = self.write_model(layers)
            predictor = Predictor(path, threshold=0, precision="fp32", runtime=runtime_name)
            all_metrics = score_model(predictor, self._annotations, None, strict=False).metrics
            metrics = {name: all_metrics[name] for name in _METRIC_NAMES if name in all_metrics}
            inputs = _load_inputs(predictor, str(self._annotations.images[0].path))
            run_graph = partial(cast(ExportedEngine, predictor.engine).runtime.run, *inputs)
            latency_ms = 1e3 * measure_median_seconds(run_graph, warm_up_count=1, round_count=3)
            self._validations[key] = Validation(metrics, latency_ms)
            self._log(
                f"{len(layers)} of {len(self.quantizer.layers)} layers in INT8: "
                f"AP {metrics['AP']:.4f} in {runtime_name}"
            )
        return self._validations[key]

    def keeps_ap(self, runtime_name: str, max_ap_drop: float, layers: Layers) -> bool:
        fp32_metrics = self.validate_model(runtime_name, ()).metrics
        if not fp32_metrics["AP"]:
            raise InputError(
                f"The fp32 model has an AP of 0 on {self._annotations.path}, so that data cannot "
                "show what INT8 loses. Give the data that the model is meant for."
            )
        metrics = self.validate_model(runtime_name, layers).metrics
        return all(fp32_metrics[name] - metrics[name] <= max_ap_drop for name in metrics)


def export_int8(
    detector: nn.Module,
    path: str | os.PathLike,
    data: Paths,
    size: tuple[int, int] | None = None,
    *,
    max_ap_drop: float = DEFAULT_MAX_AP_DROP,
    crowds_as_objects: bool = False,
    log: Callable[[str], None] = lambda message: None,
) -> Int8Report:
    """Write an INT8 ONNX file for CPUs, if it keeps the AP, and return its AP and speed.

    The most sensitive layers stay in fp32, as far as `max_ap_drop` requires in each installed
    runtime. The file has the inputs and outputs that `export_onnx` describes.

    Args:
        detector: A model from `load_detector`. It is not modified.
        path: The output file. Only an earlier export is replaced.
        data: As for `evaluate`. The training split is used for calibration, and the validation
            split for AP.
        size: As for `export_onnx`.
        max_ap_drop: The most that AP, and mask AP, may fall below the fp32 export's, from 0 to 1.
        crowds_as_objects: As for `evaluate`.
        log: A function, such as `print`, that receives a line for each validation run.
    """
    check_fraction("max_ap_drop", max_ap_drop)
    import_optional("onnxruntime", "INT8 export")
    check_output(Path(path), OutputType.ONNX)
    dataset = DataFolder(data, crowds_as_objects=crowds_as_objects)
    training_paths = [str(image.path) for image in dataset.source("train").load().images]
    calibration_paths = _select_evenly(training_paths, CALIBRATION_IMAGE_COUNT)
    annotations = _load_validation_split(detector, dataset)
    runtime_names = list_installed_runtimes()

    with tempfile.TemporaryDirectory() as directory:
        fp32_path = Path(directory, "fp32.onnx")
        export_onnx(detector, fp32_path, size)
        candidates = _Candidates(fp32_path, calibration_paths, annotations, log)
        layers = candidates.quantizer.layers
        checks = [partial(candidates.keeps_ap, name, max_ap_drop) for name in runtime_names]
        int8_layers = select_int8_layers(layers, candidates.run_model, checks)
        if not int8_layers:
            raise InputError(
                f"{path} was not written: AP falls by more than max_ap_drop={max_ap_drop} even "
                "with only the least sensitive layers in INT8. Allow a larger drop, or use fp32."
            )
        with atomic_write(Path(path), OutputType.ONNX) as temporary_path:
            shutil.copyfile(candidates.write_model(int8_layers), temporary_path)
        int8_multiply_adds = sum(layer.multiply_adds for layer in int8_layers)
        return Int8Report(
            fp32={name: candidates.validate_model(name, ()) for name in runtime_names},
            int8={name: candidates.validate_model(name, int8_layers) for name in runtime_names},
            layer_count=len(layers),
            int8_layer_count=len(int8_layers),
            int8_fraction=int8_multiply_adds / sum(layer.multiply_adds for layer in layers),
        )
