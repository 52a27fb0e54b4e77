"""Matrix products, row by row.

Unlike BLAS, a row's result does not depend on which other rows are in the block, not even in its last bit. So a value
near a threshold falls on the same side however the cells are cut into blocks.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .._jit import kernel
from .workers import Workers, slices

#: Columns that are summed at once, in registers.
STRIP = 32


def product(
    weights: sp.csr_matrix | np.ndarray,
    table: np.ndarray,
    workers: Workers | None = None,
    rows: np.ndarray | None = None,
) -> np.ndarray:
    """`weights[rows] @ table`, in float32."""
    padded, rows = widened(table), np.arange(weights.shape[0]) if rows is None else rows
    out = np.empty((len(rows), padded.shape[1]), np.float32)
    if isinstance(weights, np.ndarray):
        work = partial(_dense_product, np.ascontiguousarray(weights, np.float32), padded)
    else:
        work = partial(_product, *rows_of(weights), padded)
    if workers is None:
        work(rows, out)
    else:
        workers.map(lambda part: work(rows[part], out[part]), slices(len(rows), 1 + len(rows) // (4 * workers.count)))
    return np.ascontiguousarray(out[:, : table.shape[1]])


def widened(table: np.ndarray) -> np.ndarray:
    """As `row_product` needs it: contiguous float32, and padded with zeros to at least one strip."""
    ready = table.shape[1] >= STRIP and table.dtype == np.float32 and table.flags.c_contiguous
    if ready and table.flags.writeable and (table.shape[1] > STRIP or table.ctypes.data % 64 == 0):
        return table
    padded = aligned_zeros((len(table), max(STRIP, table.shape[1])))
    padded[:, : table.shape[1]] = table
    return padded


def sparse_product(left: sp.csr_matrix, right: sp.csr_matrix) -> np.ndarray:
    """`left @ right`, dense, in float32."""
    out = np.zeros((left.shape[0], right.shape[1]), np.float32)
    _sparse_product(*rows_of(left), *rows_of(right), out)
    return out


def aligned_zeros(shape: tuple[int, int]) -> np.ndarray:
    """A float32 table that starts on a cache line. Its strips then touch fewer lines, and are summed faster."""
    memory = np.zeros(shape[0] * shape[1] + 15, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: shape[0] * shape[1]].reshape(shape)


def rows_of(matrix: sp.csr_matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Values, columns and row offsets (of CSC, the reverse), in one set of types.

    Unsigned columns spare kernels a test for wrapping.
    """
    data, indices = np.ascontiguousarray(matrix.data, np.float32), np.ascontiguousarray(matrix.indices, np.int32)
    return data, indices.view(np.uint32), matrix.indptr.astype(np.int64)


@intrinsic
def strip_product(typing_context: Any, weights: Any, rows: Any, table: Any, column: Any, total: Any) -> Any:
    """total[column : column + STRIP] = weights @ table[rows, column : column + STRIP], for contiguous arrays.

    Written as vector instructions, since the compiler would keep the sum in memory and run several times slower.
    """

    wanted = [(weights, types.float32), (rows, types.uint32), (table, types.float32), (total, types.float32)]
    if any(array.dtype != dtype or array.layout != "C" for array, dtype in wanted):
        return None  # a typing error

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        weights, rows, table, total = (
            context.make_array(signature.args[place])(context, builder, arguments[place]) for place in (0, 1, 2, 4)
        )
        vector, column, width = (
            ir.VectorType(ir.FloatType(), STRIP),
            arguments[3],
            builder.extract_value(table.shape, 1),
        )
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), STRIP), None)

        def strip_at(array: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [offset]), vector.as_pointer())

        def add_term(running: Any, at: Any) -> None:
            weight, row = (builder.load(builder.gep(array.data, [at])) for array in (weights, rows))
            lanes = builder.insert_element(ir.Constant(vector, None), weight, ir.IntType(32)(0))
            offset = builder.add(builder.mul(builder.zext(row, width.type), width), column)
            values = builder.load(strip_at(table, offset), align=4)
            term = builder.fmul(builder.shuffle_vector(lanes, lanes, first_lane), values, flags=["contract"])
            builder.store(builder.fadd(builder.load(running), term, flags=["contract"]), running)

        # Two sums, so that each addition need not wait for the one before.
        even, odd = (cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(2))
        one = width.type(1)
        with cgutils.for_range(builder, builder.lshr(weights.nitems, one)) as loop:
            add_term(even, builder.shl(loop.index, one))
            add_term(odd, builder.add(builder.shl(loop.index, one), one))
        with builder.if_then(builder.trunc(weights.nitems, ir.IntType(1))):
            add_term(even, builder.sub(weights.nitems, one))
        builder.store(builder.fadd(builder.load(even), builder.load(odd)), strip_at(total, column), align=4)

    return types.void(weights, rows, table, types.intp, total), generate


@kernel
def row_product(weights: np.ndarray, rows: np.ndarray, table: np.ndarray, total: np.ndarray) -> None:
    """total[:] = weights @ table[rows]."""
    width = table.shape[1]
    for column in range(0, width, STRIP):
        strip_product(weights, rows, table, min(column, width - STRIP), total)  # the last strip overlaps


@kernel
def _product(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, table: np.ndarray, rows: np.ndarray, out: np.ndarray
) -> None:
    for place in range(len(rows)):
        start, end = indptr[rows[place]], indptr[rows[place] + 1]
        row_product(data[start:end], indices[start:end], table, out[place])


@kernel
def _dense_product(weights: np.ndarray, table: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """A strip of the table serves several rows while it is in the cache."""
    every, width = np.empty(weights.shape[1], np.uint32), table.shape[1]
    for at in range(len(every)):
        every[at] = at
    for first in range(0, len(rows), 8):
        for column in range(0, width, STRIP):
            for place in range(first, min(first + 8, len(rows))):
                strip_product(weights[rows[place]], every, table, min(column, width - STRIP), out[place])


@kernel
def _sparse_product(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    right_data: np.ndarray,
    right_indices: np.ndarray,
    right_indptr: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(out)):
        total = out[row]
        for entry in range(indptr[row], indptr[row + 1]):
            value, inner = data[entry], indices[entry]
            for other in range(np.uint64(right_indptr[inner]), np.uint64(right_indptr[inner + 1])):
                total[right_indices[other]] += value * right_data[other]
