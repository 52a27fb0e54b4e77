"""The one way in which kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

# Lets sums be vectorised, while NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}


class _OptionalCache(FunctionCache):
    """Numba's cache ends the run where it cannot be read or written, as under a full quota.

    No public option prevents that. This class is private to numba, which is why pyproject.toml bounds its version.
    """

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


def kernel(function: Function) -> Function:
    """Compile on first use, and cache on disk.

    Kernels are serial and release the GIL: the engine's threads run them. Numba's own threads would abort under dask
    or after a fork. The cache does not notice an edit to a callee in another file, so keep related kernels together;
    only `_numerics/elementary.py` is called from others.

    Callees are always inlined. Otherwise the linker would choose among copies that sum in different orders, and would
    choose differently in the run that compiles them.
    """
    compiled = numba.njit(nogil=True, fastmath=_FAST_MATH, error_model="numpy", forceinline=True)(function)
    with suppress(RuntimeError, OSError):  # neither the package nor the home folder is writable
        compiled._cache = _OptionalCache(function)  # as `cache=True` does
    return cast(Function, compiled)
