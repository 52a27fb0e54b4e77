"""Reading parts of an uncompressed HDF5 array straight from its file.

h5py lets one thread read at a time, and each call costs as much as copying several rows of a matrix. The system's own
`pread` has neither limit, so scattered rows come about ten times as fast.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np
from numba import types

from .._jit import kernel

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


@dataclass(frozen=True)
class PlainArray:
    dataset: h5py.Dataset
    descriptor: int  # of the file, which h5py holds open
    chunk_bytes: int
    chunk_offsets: np.ndarray  # in the file

    @classmethod
    def of(cls, dataset: Any) -> PlainArray | None:
        """None unless the file holds the one-dimensional array's bytes as they are, and is not being written."""
        if not (isinstance(dataset, h5py.Dataset) and hasattr(os, "pread") and sys.maxsize > 2**32):
            return None
        file = dataset.file
        if (
            file.driver != "sec2"
            or file.mode != "r"
            or file.userblock_size
            or dataset.id.get_create_plist().get_nfilters()
        ):
            return None
        is_native = dataset.dtype.kind in "fiu" and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        offsets = _chunk_offsets(dataset) if is_native and dataset.ndim == 1 and dataset.size else None
        if offsets is None:
            return None
        chunk_bytes = (dataset.chunks or dataset.shape)[0] * dataset.dtype.itemsize
        return cls(dataset, file.id.get_vfd_handle(), chunk_bytes, offsets)

    def gather(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The values in these spans, one after another. They must lie within the array."""
        if not self.dataset.id.valid:  # the descriptor may by now be another file's
            raise OSError("The matrix's file has been closed.")
        values = np.empty((ends - starts).sum(), self.dataset.dtype)
        size = values.itemsize
        spans = starts * size, ends * size
        if not _read_spans(self.descriptor, self.chunk_bytes, self.chunk_offsets, *spans, values.view(np.uint8)):
            raise OSError("The matrix is damaged, or its file can no longer be read.")
        return values


def _chunk_offsets(dataset: h5py.Dataset) -> np.ndarray | None:
    """None if some part was never written, or is not in this file. A contiguous array is one chunk."""
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        return None if offset is None else np.array([offset], np.int64)
    if not hasattr(dataset.id, "chunk_iter"):
        return None
    length = dataset.chunks[0]
    found: dict[int, int] = {}
    dataset.id.chunk_iter(lambda chunk: found.update({chunk.chunk_offset[0]: chunk.byte_offset}))
    offsets = np.array([found.get(start, -1) for start in range(0, dataset.size, length)], np.int64)
    return offsets if (offsets >= 0).all() else None


@kernel
def _read_spans(
    descriptor: int, chunk_bytes: int, chunk_offsets: np.ndarray, starts: np.ndarray, ends: np.ndarray, out: np.ndarray
) -> bool:
    """Fills `out`, and says whether all could be read. `starts` and `ends` count the array's bytes."""
    n_written = 0
    span = 0
    while span < len(starts):
        position = starts[span]
        while span + 1 < len(starts) and starts[span + 1] == ends[span]:
            span += 1
        while position < ends[span]:
            chunk, within = divmod(position, chunk_bytes)
            wanted = min(ends[span] - position, chunk_bytes - within, 2**30)
            target = np.uintp(out.ctypes.data) + np.uintp(n_written)
            n_read = _pread(np.intc(descriptor), target, np.uintp(wanted), chunk_offsets[chunk] + within)
            if n_read <= 0:
                return False
            position += n_read
            n_written += n_read
        span += 1
    return True
