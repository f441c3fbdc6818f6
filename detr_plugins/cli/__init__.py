"""The `detr-plugins` command. Each command's module adds its subparser, and defines its handler.

Handlers import their dependencies when they run, so that --help imports neither torch nor NumPy.
"""

import io
import sys
import warnings
from collections.abc import Sequence

from ..errors import InputError
from .parser import make_parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv`, and return its exit status."""
    options = make_parser().parse_args(arguments)
    for stream in (sys.stdout, sys.stderr):  # The terminal's encoding may not cover a class name.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # The framework raises these warnings about its own code.
    for category in (FutureWarning, DeprecationWarning, SyntaxWarning):
        warnings.simplefilter("ignore", category)
    try:
        return options.handler(options) or 0
    except (InputError, OSError) as error:
        print(f"detr-plugins: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
