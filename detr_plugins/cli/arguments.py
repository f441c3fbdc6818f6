"""The arguments and argument types that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace, _SubParsersAction
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..validation import check_count, check_fraction

type Subparsers = _SubParsersAction[ArgumentParser]
type Handler = Callable[[Namespace], int | None]  # Returns the exit status. None means 0.

PRECISIONS = ["fp32", "bf16", "fp16"]
WEIGHTS_HELP = "a file, URL or Hugging Face name, or coco for the config's published weights"
DATA_HELP = "a directory in COCO, YOLO, Pascal VOC or LabelMe format, or an annotation file"


def add_command(
    subparsers: Subparsers, name: str, handler: Handler, summary: str
) -> ArgumentParser:
    """Add and return the parser of the command `name`. `summary` is a lowercase verb phrase."""
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = subparsers.add_parser(name, help=summary, description=description)
    parser.set_defaults(handler=handler)
    return parser


def _parse_number[Number](
    text: str, convert: Callable[[str], Number], check: Callable[[str, Number], None]
) -> Number:
    """Convert and check an argument. Non-numeric text gets the message of `check` too."""
    value: Any = text
    with suppress(ValueError):
        value = convert(text)
    try:
        check("The value", value)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from error
    return value


parse_count = partial(_parse_number, convert=int, check=check_count)
parse_fraction = partial(_parse_number, convert=float, check=check_fraction)


def add_crowds_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--crowds-as-objects", action="store_true", help="ignore the iscrowd flag in COCO files"
    )


def add_data_arguments(parser: ArgumentParser, *aliases: str, required: bool = True) -> None:
    parser.add_argument(
        "--data",
        *aliases,
        action="append",
        required=required,
        help=f"{DATA_HELP}; repeat it to concatenate several",
    )
    add_crowds_argument(parser)


def add_device_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--device", help="by default, a GPU if there is one")


def add_precision_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--precision", choices=PRECISIONS, help="by default, bf16 where the hardware supports it"
    )


def add_model_arguments(parser: ArgumentParser, output_help: str, required: bool = True) -> None:
    """Add --weights, --config, --device and --out. `required` applies to the first and the last."""
    parser.add_argument("--weights", required=required, help=WEIGHTS_HELP)
    parser.add_argument("--config", help="needed only if the weights do not identify the model")
    add_device_argument(parser)
    parser.add_argument("--out", type=Path, required=required, help=output_help)


def add_inference_arguments(parser: ArgumentParser) -> None:
    add_precision_argument(parser)
    parser.add_argument(
        "--runtime",
        choices=["openvino", "onnxruntime", "tensorrt"],
        help="for an exported file; by default, the fastest that is installed",
    )
    parser.add_argument(
        "--threads",
        type=parse_count,
        help="for an exported file; by default, it follows OMP_NUM_THREADS and the CPU affinity",
    )
    parser.add_argument(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the value range of images that are not 8-bit",
    )
