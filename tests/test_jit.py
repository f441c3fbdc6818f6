"""Compiling Numba kernels."""

from detr_plugins.jit import jit


def test_kernel_compiles_without_a_writable_cache_directory(monkeypatch):
    monkeypatch.setattr(
        "numba.core.caching.CacheImpl._locator_classes", []
    )  # No locator finds a directory.

    def double_number(number):
        return 2 * number

    assert jit()(double_number)(21) == 42
