"""Giving freed memory back to the system."""

import ctypes
import sys

#: Below this many cells the heap is small, and touching its pages anew would cost more than they are worth.
MANY_CELLS = 100_000


def release_freed_memory(n_cells: int) -> None:
    """Between the stages of a large fit. glibc keeps what each thread has freed, and no other thread can use it."""
    if n_cells >= MANY_CELLS and sys.platform == "linux":
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # other C libraries have none
        if trim is not None:
            trim(0)
