"""Numba's JIT compiler, with a disk cache if a cache directory is writable."""

from collections.abc import Callable
from typing import Any

import numba


def jit(**options: Any) -> Callable[[Callable], Any]:
    """Return a decorator that compiles a function. `options` go to `numba.njit`."""

    def compile_function(function: Callable) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # Neither the package's directory nor the home directory is writable.
            return numba.njit(**options)(function)

    return compile_function
