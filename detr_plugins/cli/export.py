"""The `export` command."""

import sys
from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING

from ..errors import InputError
from .arguments import (
    Subparsers,
    add_command,
    add_data_arguments,
    add_model_arguments,
    parse_count,
    parse_fraction,
)
from .framework import import_framework

if TYPE_CHECKING:
    from ..inference.int8_export import Int8Report

_INT8_OPTIONS = ("data", "max_ap_drop", "crowds_as_objects")


def add_export_parser(subparsers: Subparsers) -> None:
    summary = "write an ONNX model, and verify it against PyTorch"
    parser = add_command(subparsers, "export", run_export, summary)
    add_model_arguments(parser, "the .onnx file")
    parser.add_argument(
        "--size",
        type=parse_count,
        nargs="+",
        metavar="N",
        help="a fixed input size: one length for a square, or a height and a width",
    )
    parser.add_argument("--precision", choices=["fp32", "fp16", "int8"], default="fp32")
    add_data_arguments(parser, required=False)
    parser.add_argument(
        "--max-ap-drop",
        type=parse_fraction,
        help="for int8: the most that the validation AP may fall; by default, 0.01",
    )


def _check_options(options: Namespace) -> None:
    if options.size and len(options.size) > 2:
        raise InputError(f"--size takes one length, or a height and a width, not {options.size}.")
    if options.precision == "int8":
        if not options.data:
            raise InputError("--precision int8 needs --data, for calibration and validation.")
        return
    for name in _INT8_OPTIONS:
        value = getattr(options, name)
        if value is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} applies only to --precision int8.")


def _print_int8_report(report: "Int8Report") -> None:
    print(
        f"{report.int8_layer_count} of {report.layer_count} layers are in INT8, with "
        f"{report.int8_fraction:.0%} of the multiply-adds."
    )
    for runtime_name, int8 in report.int8.items():
        fp32 = report.fp32[runtime_name]
        for precision, (metrics, latency_ms) in (("fp32", fp32), ("int8", int8)):
            metrics_text = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            print(
                f"{runtime_name:<12} {precision}  {metrics_text} {latency_ms:8.1f} ms  "
                f"{fp32.latency_ms / latency_ms:.2f}×"
            )


def run_export(options: Namespace) -> None:
    _check_options(options)
    import_framework()
    from ..checkpoints.builder import load_detector
    from ..inference.int8_export import DEFAULT_MAX_AP_DROP, export_int8
    from ..outputs import OutputType, check_output
    from ..runtimes.export import export_onnx

    check_output(options.out, OutputType.ONNX, [options.weights, options.config])
    input_size = options.size and (options.size[0], options.size[-1])
    detector = load_detector(options.config, options.weights, options.device or "cpu")
    if options.precision == "int8":
        report = export_int8(
            detector,
            options.out,
            options.data,
            input_size,
            max_ap_drop=DEFAULT_MAX_AP_DROP if options.max_ap_drop is None else options.max_ap_drop,
            crowds_as_objects=options.crowds_as_objects,
            log=partial(print, file=sys.stderr),
        )
        print(f"Wrote {options.out}.")
        _print_int8_report(report)
        return
    max_errors = export_onnx(detector, options.out, input_size, options.precision)
    print(
        f"Wrote {options.out}. On several inputs, scores are within {max_errors['scores']:.1e} "
        f"of PyTorch's, and boxes within {max_errors['boxes']:.1e} pixels."
    )
