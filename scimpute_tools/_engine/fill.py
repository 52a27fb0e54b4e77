"""Applying fitted models to one block: the one place where estimates meet measured values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .cells import Cells, Reader
from .matrix import keep_columns
from .model import Model


@dataclass(frozen=True)
class Filled:
    values: sp.csr_matrix | np.ndarray
    n_filled: int
    tallies: Counter[str]


@dataclass(frozen=True)
class Filler:
    """Gives the result for a block of the user's values, on their scale."""

    reader: Reader
    models: Sequence[Model | None]  # one per group; None passes the group through
    group_of: np.ndarray  # per cell
    wanted: np.ndarray  # groups × genes: the columns that may change
    keep_measured: bool
    dense: bool
    dtype: np.dtype

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        given = given.astype(self.dtype, copy=False)
        has_counts = np.diff(keep_columns(given, self.reader.is_expression).indptr) > 0
        group_of = np.where(has_counts, self.group_of[rows], -1)
        groups = np.unique(group_of)
        if len(groups) == 1:
            return self._fill_group(given, rows, groups[0])
        members = [np.flatnonzero(group_of == group) for group in groups]
        parts = [self._fill_group(given[own], rows[own], group) for own, group in zip(members, groups, strict=True)]
        blocks = [part.values for part in parts]
        stacked = np.vstack(blocks) if self.dense else sp.vstack(blocks, format="csr")
        tallies: Counter[str] = Counter()
        for part in parts:
            tallies.update(part.tallies)
        return Filled(stacked[np.argsort(np.concatenate(members))], sum(part.n_filled for part in parts), tallies)

    def values(self, given: sp.csr_matrix, rows: np.ndarray) -> sp.csr_matrix | np.ndarray:
        return self(given, rows).values

    def _fill_group(self, given: sp.csr_matrix, rows: np.ndarray, group: int) -> Filled:
        model = self.models[group] if group >= 0 else None
        if model is None or len(model.genes) == 0:
            return Filled(given.toarray() if self.dense else given, 0, Counter())
        cells = self.reader(given, rows)
        estimate = model.predict(cells)
        genes, values = model.genes, estimate.values
        if not (wanted := self.wanted[group, genes]).all():
            genes, values = genes[wanted], values.compress(wanted, axis=1)
        values = _on_input_scale(np.ascontiguousarray(values, np.float32), cells)
        result, n_filled = merge(given, values, genes, self.keep_measured, self.dense)
        return Filled(result, n_filled, Counter(estimate.tallies))


def _on_input_scale(values: np.ndarray, cells: Cells) -> np.ndarray:
    if cells.scale.recovered:
        values *= cells.unit[:, None].astype(np.float32)
    if cells.scale.kind == "log":
        np.log1p(np.maximum(values, 0, out=values), out=values)
        values /= np.float32(np.log(cells.scale.base))
    return values


def merge(
    given: sp.csr_matrix, values: np.ndarray, genes: np.ndarray, keep_measured: bool, dense: bool
) -> tuple[sp.csr_matrix | np.ndarray, int]:
    """`given` with `values` in the columns `genes`, and the number of zeros filled.

    Only finite, positive values are taken. With `keep_measured`, they go into zeros alone.
    """
    arguments = given.data, given.indices, given.indptr, values, genes.astype(np.int32), keep_measured
    if dense:
        result = np.zeros(given.shape, given.dtype)
        return result, _merge_dense(*arguments, result)
    place = np.full(given.shape[1], -1, np.int32)
    place[genes] = np.arange(len(genes))
    room = np.count_nonzero(values > 0) + given.nnz + 1
    data, indices, indptr = np.empty(room, given.dtype), np.empty(room, np.int32), np.zeros_like(given.indptr)
    n_filled = _merge_sparse(*arguments, place, data, indices, indptr)
    return sp.csr_matrix((data[: indptr[-1]], indices[: indptr[-1]], indptr), shape=given.shape), n_filled


@kernel
def _merge_dense(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    values: np.ndarray,
    genes: np.ndarray,
    keep_measured: bool,
    out: np.ndarray,
) -> int:
    n_filled = 0
    for cell in range(len(out)):
        row = out[cell]
        for entry in range(indptr[cell], indptr[cell + 1]):
            row[indices[entry]] = data[entry]
        for column in range(len(genes)):
            measured, value = row[genes[column]], values[cell, column]
            usable = (value > 0) & (value < np.inf)
            n_filled += usable & (measured == 0)
            row[genes[column]] = measured if keep_measured and measured > 0 else value if usable else 0
    return n_filled


@kernel
def _merge_sparse(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    values: np.ndarray,
    genes: np.ndarray,
    keep_measured: bool,
    place: np.ndarray,
    out_data: np.ndarray,
    out_indices: np.ndarray,
    out_indptr: np.ndarray,
) -> int:
    end = n_filled = 0
    for cell in range(len(values)):
        row = values[cell]
        column = 0
        for entry in range(indptr[cell], indptr[cell + 1] + 1):
            past_last = entry == indptr[cell + 1]
            gene = len(place) if past_last else indices[entry]
            start = end
            while column < len(genes) and genes[column] < gene:
                # Written first and kept by advancing, since a branch here could not be predicted.
                out_data[end], out_indices[end] = row[column], genes[column]
                end += (row[column] > 0) & (row[column] < np.inf)
                column += 1
            n_filled += end - start
            if past_last:
                break
            value = data[entry]
            estimated = place[gene] >= 0
            column += estimated
            if estimated and not keep_measured:
                value = row[place[gene]]
                if not 0 < value < np.inf:
                    continue
            out_data[end], out_indices[end] = value, gene
            end += 1
        out_indptr[cell + 1] = end
    return n_filled
