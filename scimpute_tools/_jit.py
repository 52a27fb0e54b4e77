"""The one way in which kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Lets sums be vectorised, while NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}


def kernel(function: Function) -> Function:
    """Compile on first use, and cache on disk.

    Kernels are serial and release the GIL: the engine's threads run them. Numba's own threads would abort under dask
    or after a fork. The cache does not notice an edit to a callee in another file, so keep related kernels together.
    """
    options = {"nogil": True, "fastmath": _FAST_MATH, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package nor the home folder is writable
        return cast(Function, numba.njit(**options)(function))
