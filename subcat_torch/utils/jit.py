"""The decorator of the Numba functions that Python calls."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel(**options: Any) -> Callable[[Callable], Any]:
    """Return `njit` with `options`, without the GIL, and cached on disk where that is possible."""

    def decorate(function: Callable) -> Any:
        try:
            return njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:  # neither the package's directory nor the user's cache is writable
            return njit(nogil=True, **options)(function)

    return decorate
