"""Time `Predictor` on an image in memory, beside other runtimes, which get it already resized."""

import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import PIL.Image

from detr_plugins import Predictor, export_onnx, load_detector
from detr_plugins.ops.devices import measure_median_seconds
from detr_plugins.runtimes.openvino_runtime import import_openvino
from detr_plugins.runtimes.quantization import Quantizer

from .commands import time_python
from .contenders import HuggingFaceContender, make_batch, make_config
from .context import BenchmarkContext, Measurement
from .rfdetr_package import RfdetrContender
from .timing import measure_ms

# The image size, and the model's input size.
SIZES = {
    "dfine_s": ((480, 640), (640, 640)),
    "rtdetr_v2_r18": ((480, 640), (640, 640)),
    "rf_detr_nano": ((480, 640), (384, 384)),
    "detr_r50": ((480, 653), (800, 1088)),
}
# The package that INT8 is compared with, and its contenders.
INT8_PEERS = {
    "dfine_s": ("transformers", ["tuned transformers"]),
    "rtdetr_v2_r18": ("transformers", ["tuned transformers"]),
    "rf_detr_nano": ("rfdetr", ["rfdetr", "rfdetr tuned"]),
}
INT8_ROUND_COUNT = 5


def _get_export_path(context: BenchmarkContext, name: str) -> Path:
    return context.scratch_directory / f"{name}.onnx"


def _make_image(name: str) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(*SIZES[name][0], 3), dtype=np.uint8)


def export_and_time_command(context: BenchmarkContext, name: str) -> Iterator[Measurement]:
    """Write the ONNX file that the other rows run, and time `predict` on one image."""
    export_onnx(
        load_detector(make_config(context, "ours", name)),
        _get_export_path(context, name),
        SIZES[name][1],
    )
    PIL.Image.fromarray(_make_image(name)).save(image := context.scratch_directory / "photo.jpg")
    command = (
        shutil.which("detr-plugins"),
        "predict",
        image,
        "--weights",
        _get_export_path(context, name),
    )
    for contender_name, runtime in (
        ("ours", []),
        ("ours in ONNX Runtime", ["--runtime", "onnxruntime"]),
    ):
        arguments = *command, "--out", context.scratch_directory / "one", *runtime
        seconds = min(time_python(contender_name, *arguments)[0] for _ in range(3))
        yield Measurement(
            f"predict: one photo from an exported {name}", contender_name, seconds, "s"
        )


def _make_prediction_call(context: BenchmarkContext, contender_name: str, name: str) -> Callable:
    size, file = SIZES[name][1], _get_export_path(context, name)
    if contender_name.startswith("ours"):
        weights = (
            load_detector(make_config(context, "ours", name)) if contender_name == "ours" else file
        )
        return partial(Predictor(weights), _make_image(name))
    data = make_batch(1, size, 0)
    if contender_name == "tuned transformers":
        return HuggingFaceContender(context, contender_name, name).make_prediction_step(data)
    if contender_name.startswith("rfdetr"):
        return RfdetrContender(contender_name, name).make_prediction_step(data)
    inputs = {"images": data["inputs"][0][None].float().numpy(), "sizes": np.array([size])}
    if contender_name == "OpenVINO":
        return partial(import_openvino().Core().compile_model(file, "CPU"), inputs)
    import onnxruntime

    return partial(onnxruntime.InferenceSession(file).run, None, inputs)


def time_predictor(
    context: BenchmarkContext, contender_name: str, name: str
) -> Iterator[Measurement]:
    call = _make_prediction_call(context, contender_name, name)
    call()
    yield Measurement(f"Predictor: {name}", contender_name, measure_ms(call, 4), "ms")


def _quantize_export(context: BenchmarkContext, name: str) -> Path:
    """Quantize every layer. The weights are random, so there is no AP to keep."""
    size = SIZES[name][1]
    images = make_batch(1, size, 0)["inputs"][0][None].float().numpy()
    quantizer = Quantizer(_get_export_path(context, name), [(images, np.array([size]))])
    path = context.scratch_directory / f"{name}_int8.onnx"
    path.write_bytes(quantizer.quantize_layers(quantizer.layers))
    return path


def time_int8(context: BenchmarkContext, name: str) -> Iterator[Measurement]:
    """Time 'ours', the INT8 file in OpenVINO, and the other contenders in alternating rounds."""
    int8_path = _quantize_export(context, name)
    predictors = {
        "ours": Predictor(int8_path, runtime="openvino"),
        "ours in ONNX Runtime": Predictor(int8_path, runtime="onnxruntime"),
        "ours in fp32": Predictor(_get_export_path(context, name), precision="fp32"),
    }
    image = _make_image(name)
    calls: dict[str, Callable] = {
        label: partial(predictor, image) for label, predictor in predictors.items()
    }
    package, peer_names = INT8_PEERS.get(name, (None, []))
    if package and find_spec(package):
        calls |= {label: _make_prediction_call(context, label, name) for label in peer_names}
    rounds = [
        {label: measure_median_seconds(call, 0, 1) for label, call in calls.items()}
        for _ in range(1 + INT8_ROUND_COUNT)
    ]
    for label in calls:
        seconds = statistics.median(durations[label] for durations in rounds[1:])
        yield Measurement(f"Predictor in INT8: {name}", label, 1e3 * seconds, "ms")
