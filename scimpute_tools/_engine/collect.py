"""Gathering blocks into one matrix in memory, without holding them twice."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse as sp


def put_rows(blocks: Iterable[np.ndarray], array: Any) -> Any:
    """Fill a dense array, in memory or on disk, from the top."""
    start = 0
    for block in blocks:
        array[start : start + len(block)] = block
        start += len(block)
    return array


def collect_sparse(
    blocks: Iterable[sp.csr_matrix], shape: tuple[int, int], dtype: np.dtype, expected: int
) -> sp.csr_matrix:
    """`expected` is a guess at the number of stored values. Room that is never written costs no memory."""
    data, indices = np.empty(int(1.2 * expected), dtype), np.empty(int(1.2 * expected), np.int32)
    indptr = np.zeros(shape[0] + 1, np.int64)
    row = 0
    for block in blocks:
        start, end = indptr[row], indptr[row] + block.nnz
        if end > len(data):
            data.resize(end + end // 8, refcheck=False)
            indices.resize(len(data), refcheck=False)
        data[start:end], indices[start:end] = block.data, block.indices
        indptr[row + 1 : row + 1 + block.shape[0]] = start + block.indptr[1:].astype(np.int64)
        row += block.shape[0]
    data.resize(indptr[-1], refcheck=False)
    indices.resize(indptr[-1], refcheck=False)
    return sp.csr_matrix((data, indices, indptr), shape=shape)
