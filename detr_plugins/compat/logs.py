"""Logging through mmengine, and error reporting in MMDetection's scripts."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.logging import MMLogger, print_log

from ..errors import InputError


def log_warning(message: str) -> None:
    print_log(message, "current", logging.WARNING)


def install_input_error_hook() -> None:
    """Print an uncaught `InputError` without a traceback, in MMDetection's scripts too."""
    previous_hook = sys.excepthook

    def print_input_error(
        error_type: type[BaseException], error: BaseException, traceback: Any
    ) -> None:
        if isinstance(error, InputError):
            print(f"detr-plugins: {error}", file=sys.stderr)
        else:
            previous_hook(error_type, error, traceback)

    if previous_hook.__name__ != print_input_error.__name__:
        sys.excepthook = print_input_error


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Disable the current logger. Building an optimizer logs several lines for each parameter."""
    logger = MMLogger.get_current_instance()
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
