"""Sparse matrices in an HDF5 or zarr group, read by rows in bounded memory."""

from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
import zarr

from .._numerics.plain_hdf5 import PlainArray
from .._numerics.sparse import gather_spans
from .._numerics.workers import with_progress
from .matrix import Matrix, canonical

#: Stored values that are read at once, at most, unless a single row or column has more.
READ_ENTRIES = 2**23


class DiskMatrix(Matrix):
    """A group in anndata's encoding of a CSR matrix. Only its row offsets are held in memory."""

    def __init__(self, group: Any, shape: tuple[int, int] | None = None) -> None:
        self.data = group["data"]
        self.indices = group["indices"]
        self.indptr = np.asarray(group["indptr"][:], np.int64)
        self.shape = shape or _shape(group)
        self.dtype = np.dtype(self.data.dtype)
        self.is_sparse = True
        fits = len(self.indptr) == self.shape[0] + 1 and self.indptr[-1] <= min(self.data.size, self.indices.size)
        if not fits or (np.diff(self.indptr) < 0).any():
            raise OSError(f"The matrix {group.name} is damaged: its offsets do not fit its values.")
        # A compressed chunk is decompressed whole, so skipping less than one gains nothing.
        self.gap = max(2**12, self.data.chunks[0] if getattr(self.data, "compression", True) else 0)

    @cached_property
    def _plain(self) -> list[PlainArray]:
        """The values and the columns, if both can be read straight from the file."""
        data, indices = PlainArray.of(self.data), PlainArray.of(self.indices)
        return [data, indices] if data and indices and self.indptr[0] >= 0 else []

    def take(self, rows: np.ndarray) -> sp.csr_matrix:
        return self._read(rows) if self._plain and len(rows) else super().take(rows)

    def _read(self, rows: np.ndarray) -> sp.csr_matrix:
        starts, ends = self.indptr[rows], self.indptr[rows + 1]
        values, columns = [array.gather(starts, ends) for array in self._plain] or self._read_runs(starts, ends)
        return canonical(_checked(values, columns, np.r_[0, np.cumsum(ends - starts)], self.shape[1]))

    def _read_runs(self, starts: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        apart = (starts[1:] - ends[:-1] > self.gap) | (np.diff((starts - starts[0]) // READ_ENTRIES) > 0)
        firsts = np.r_[0, np.flatnonzero(apart) + 1].tolist()
        runs = [self._read_run(starts[first:end], ends[first:end]) for first, end in pairwise([*firsts, len(starts)])]
        return runs[0] if len(runs) == 1 else list(map(np.concatenate, zip(*runs, strict=True)))

    def _read_run(self, starts: np.ndarray, ends: np.ndarray) -> list[np.ndarray]:
        """The values and the columns of rows that lie close together."""
        arrays = _read_entries(self.data, self.indices, starts[0], ends[-1])
        return gather_spans(arrays, starts - starts[0], ends - starts[0])


class StripedMatrix(Matrix):
    """A CSC matrix on disk, rewritten once into `scratch` as stripes of columns, each of them CSR."""

    def __init__(self, group: Any, scratch: Path, shape: tuple[int, int] | None = None) -> None:
        self.shape = shape or _shape(group)
        self.dtype = np.dtype(group["data"].dtype)
        self.is_sparse = True
        indptr = np.asarray(group["indptr"][:], np.int64)
        cuts = [0, *np.flatnonzero(np.diff(indptr[:-1] // (4 * READ_ENTRIES))) + 1, self.shape[1]]
        self.stripes = []
        for number in with_progress(range(len(cuts) - 1), len(cuts) - 1, "Sorting by cell"):
            offsets = indptr[cuts[number] : cuts[number + 1] + 1]
            values, cells = _read_entries(group["data"], group["indices"], offsets[0], offsets[-1])
            stripe = _checked(values, cells, offsets - offsets[0], self.shape[0]).T.tocsr()
            stored = zarr.open_group(scratch / f"stripe{number}", mode="w", attributes={"shape": stripe.shape})
            for name in ("data", "indices", "indptr"):
                stored.create_array(name, data=getattr(stripe, name), chunks=(2**16,), compressors=None)
            self.stripes.append(DiskMatrix(stored))

    def _read(self, rows: np.ndarray) -> sp.csr_matrix:
        return sp.hstack([stripe._read(rows) for stripe in self.stripes], format="csr")


def _shape(group: Any) -> tuple[int, int]:
    n_rows, n_columns = group.attrs["shape"]
    return int(n_rows), int(n_columns)


def _read_entries(data: Any, indices: Any, start: int, end: int) -> list[np.ndarray]:
    try:
        return [array[int(start) : int(end)] for array in (data, indices)]
    except (RuntimeError, ValueError) as error:  # from a chunk's codec
        raise OSError(f"The matrix is damaged: {error}.") from error


def _checked(values: np.ndarray, columns: np.ndarray, indptr: np.ndarray, width: int) -> sp.csr_matrix:
    # As unsigned numbers, negative ones are too large as well, which saves a pass.
    if columns.view(columns.dtype.str.replace("i", "u")).max(initial=0) >= max(width, 1):
        raise OSError("The matrix is damaged: it has indices outside its shape.")
    return sp.csr_matrix((values, columns, indptr), shape=(len(indptr) - 1, width))
