"""Writing a matrix into an HDF5 or zarr group block by block, in anndata's encoding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from .collect import put_rows
from .matrix import block_rows

#: Values in one chunk of a sparse matrix's arrays.
CHUNK = 2**20


def write_blocks(
    parent: Any, name: str, blocks: Iterable[Any], shape: tuple[int, int], dtype: np.dtype, expected: int | None
) -> None:
    """`expected` is a guess at the number of stored values of sparse blocks, and None for dense ones."""
    if expected is None:
        put_rows(blocks, create_dense(parent, name, shape, dtype))
        return
    data, indices, indptr = create_sparse(parent, name, shape, dtype, expected)
    lengths, end = [np.zeros(1, np.int64)], 0
    for block in blocks:
        for array, values in [(data, block.data), (indices, block.indices)]:
            array.resize((end + block.nnz,))
            array[end:] = values.astype(array.dtype, copy=False)
        end += block.nnz
        lengths.append(np.diff(block.indptr))
    indptr[:] = np.cumsum(np.concatenate(lengths), dtype=np.int64)


def create_dense(parent: Any, name: str, shape: tuple[int, int], dtype: np.dtype) -> Any:
    # No chunk of a zarr array spans two blocks, so that blocks can be written at the same time.
    chunks = None if isinstance(parent, h5py.Group) else (min(block_rows(shape[1]), shape[0]), min(shape[1], 2048))
    array = create_array(parent, name, shape, dtype, chunks)
    array.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    return array


def create_sparse(parent: Any, name: str, shape: tuple[int, int], dtype: np.dtype, expected: int) -> tuple[Any, ...]:
    """The arrays `data` and `indices`, still of length zero, and `indptr`."""
    group = parent.create_group(name)
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": list(shape)})
    chunks = (int(np.clip(expected // 8, 2**10, CHUNK)),)
    return (
        create_array(group, "data", (0,), dtype, chunks),
        create_array(group, "indices", (0,), np.dtype(np.int32), chunks),
        create_array(group, "indptr", (shape[0] + 1,), np.dtype(np.int64), (min(shape[0] + 1, CHUNK),)),
    )


def create_array(
    parent: Any, name: str, shape: tuple[int, ...], dtype: np.dtype, chunks: tuple[int, ...] | None
) -> Any:
    if isinstance(parent, h5py.Group):
        growth = {"maxshape": (None,)} if chunks and len(shape) == 1 else {}
        return parent.create_dataset(name, shape, dtype, chunks=chunks, fill_time="never", **growth)
    return parent.create_array(name, shape=shape, dtype=dtype, chunks=chunks or "auto")
