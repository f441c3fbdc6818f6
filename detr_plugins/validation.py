"""Range checks for the numbers that users pass to commands and functions."""

import math
from numbers import Integral, Real

from .errors import InputError


def check_count(name: str, value: object) -> None:
    """Raise `InputError` unless `value` is a positive integer."""
    if not (isinstance(value, Integral) and int(value) > 0):
        raise InputError(f"{name} must be a whole number above 0, not {value!r}.")


def check_positive(name: str, value: object) -> None:
    """Raise `InputError` unless `value` is a positive, finite number."""
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} must be a number above 0, not {value!r}.")


def check_fraction(name: str, value: object) -> None:
    """Raise `InputError` unless `value` is a number from 0 to 1."""
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise InputError(f"{name} must be from 0 to 1, not {value!r}.")
