"""What a stored model keeps of its counts, so that changed ones give themselves away.

These are the witnesses: some entries of the matrix, zeros among them, each under the numbers of its cell and its gene.
Whatever part of the object is left, and whatever it is called now, the witnesses in it must read as they did.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ..._engine.cells import Cells, Reader
from ..._factors.model import FittedModel
from ..._jit import kernel
from ..._numerics.sparse import keep_columns, per_entry, scale_rows
from ..._numerics.workers import spaced
from .. import keys
from ..network.attached import network_weight
from ..prepared import Input

#: At most so many cells have witnesses, and each of them so many.
WITNESS_CELLS, WITNESSES_PER_CELL = 4096, 16
#: A check reads so many of those cells, and a few others.
PROBE_CELLS, OTHER_CELLS = 256, 32
#: The relative error of a count that was logged and rounded.
ROUNDING = 0.02


def fingerprint(data: Input, model: FittedModel) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The entries for `obs`, `var` and the record."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(data.usable))[:WITNESS_CELLS]
    probe_rows = np.sort(rows[:PROBE_CELLS])
    probe = _read(data.reader, data.matrix.take(probe_rows), probe_rows)
    witnesses = pd.concat([_one_of_each_gene(probe), *_drawn(data, np.sort(rows), rng)], ignore_index=True)
    is_whole = (probe.counts.data % 1 == 0).all() and (witnesses["count"] % 1 == 0).all()
    if not data.scale.recovered:
        is_whole &= data.scale.kind == "log" or not data.survey.stats.fractional[data.usable].any()
    obs = {keys.FACTOR_NUMBER: np.arange(data.adata.n_obs, dtype=np.int32)}
    var = {keys.FACTOR_NUMBER: np.arange(data.adata.n_vars, dtype=np.int32)}
    totals = probe.unit * probe.depth
    has_one_total = np.ptp(totals) < 1e-3 * totals.max()
    if data.scale.recovered and not has_one_total:
        reader = data.reader
        obs[keys.FACTOR_UNIT] = np.concatenate(list(data.blocks(lambda *block: reader(*block).unit, "Reading")))
    record = {
        "witnesses": witnesses,
        "whole_counts": bool(is_whole),
        "normalised_to": float(np.median(totals)) if has_one_total else 0.0,
        "network_weight": network_weight(data.adata),
    }
    return obs, var, record


def _read(reader: Reader, given: sp.csr_matrix, rows: np.ndarray) -> Cells:
    """The counts as a stored model gets them back, which rounds none where some are fractions."""
    cells = reader(given, rows)
    if not reader.scale.estimated:
        return cells
    counts = scale_rows(reader.scale.unlog(keep_columns(given, reader.is_expression)), 1 / cells.unit)
    return replace(cells, counts=counts.astype(np.float32))


def _one_of_each_gene(cells: Cells) -> pd.DataFrame:
    """A measured entry of each gene that these cells detect, so that a change to a single gene shows."""
    counts = cells.counts
    entry = np.full(counts.shape[1], -1)
    entry[counts.indices] = np.arange(counts.nnz)
    entry = entry[entry >= 0]
    return _table(per_entry(counts, cells.rows)[entry], counts.indices[entry], counts.data[entry])


def _drawn(data: Input, rows: np.ndarray, rng: np.random.Generator) -> list[pd.DataFrame]:
    """Genes are drawn by how often they are detected, and not by their values in the cell, so that zeros are too."""
    detections = data.survey.cells_per_gene.sum(axis=0)
    genes = rng.choice(len(detections), (len(rows), WITNESSES_PER_CELL), p=detections / detections.sum())
    return list(data.matrix.map(_Drawn(data.reader, rows, genes), rows, data.workers, "Reading"))


@dataclass(frozen=True)
class _Drawn:
    reader: Reader
    rows: np.ndarray
    genes: np.ndarray  # `rows` × witnesses

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> pd.DataFrame:
        genes = self.genes[np.searchsorted(self.rows, rows)].ravel()
        cells = np.repeat(np.arange(len(rows)), WITNESSES_PER_CELL)
        return _table(rows[cells], genes, _values_at(_read(self.reader, given, rows).counts, cells, genes))


def _table(cells: np.ndarray, genes: np.ndarray, counts: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"cell": cells.astype(np.int32), "gene": genes.astype(np.int32), "count": counts})


@dataclass(frozen=True)
class Witnesses:
    """Those that are left in some cells of an object."""

    rows: np.ndarray  # the cells to read, rising
    cells: np.ndarray  # per witness: its place among `rows`
    genes: np.ndarray  # its column
    counts: np.ndarray

    @classmethod
    def of(
        cls, record: Mapping[str, Any], obs: pd.DataFrame, gene_numbers: np.ndarray, model: FittedModel
    ) -> Witnesses:
        """`gene_numbers` has one for each column of the values, or -1."""
        # Parts of different fits that were joined may have lost the table.
        table = record.get("witnesses", _table(*np.empty((3, 0))))
        rows = _places(table["cell"].to_numpy(), obs[keys.FACTOR_NUMBER].to_numpy())
        genes = _places(table["gene"].to_numpy(), gene_numbers)
        is_left = (rows >= 0) & (genes >= 0)
        with_some, n_left = np.unique(rows[is_left], return_counts=True)
        with_most = with_some[np.argsort(-n_left, kind="stable")[:PROBE_CELLS]]
        others = spaced(np.flatnonzero(model.usable | ~model.usable.any()), OTHER_CELLS)
        read = np.union1d(with_most, others)
        is_read = is_left & np.isin(rows, read)
        return cls(read, np.searchsorted(read, rows[is_read]), genes[is_read], table["count"].to_numpy()[is_read])

    @property
    def show_units(self) -> bool:
        """Whether they would notice counts that are off by a factor."""
        return bool(self.counts.any())

    def agree(self, cells: Cells, is_sure: np.ndarray) -> bool:
        """Whether `cells`, which are the `rows`, have the fitted counts. Only those of a sure unit are compared."""
        errors = abs(_values_at(cells.counts, self.cells, self.genes) - self.counts)
        return bool((errors <= ROUNDING * self.counts)[is_sure[self.cells]].all())

    def normalised_to(self, linear: sp.csr_matrix, depth: np.ndarray) -> float:
        """The total that gives these unlogged values of the `rows`, if the cells were all normalised to one."""
        measured = self.counts > 0
        units = _values_at(linear, self.cells, self.genes)[measured] / self.counts[measured]
        return float(np.median(units * depth[self.cells[measured]]))


def _places(wanted: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Each wanted number's place among `numbers`, or -1. Those may repeat, or be -1 themselves."""
    place = np.full(max(wanted.max(initial=0), numbers.max()) + 2, -1)
    place[numbers] = np.arange(len(numbers))
    return place[wanted]


def _values_at(matrix: sp.csr_matrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """scipy would search each row from its start."""
    entries = _entries_at(matrix.indices, matrix.indptr, rows.astype(np.int64), columns.astype(np.int64))
    values = np.zeros(len(rows), matrix.dtype)
    values[entries >= 0] = matrix.data[entries[entries >= 0]]
    return values


@kernel
def _entries_at(indices: np.ndarray, indptr: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    entries = np.empty(len(rows), np.int64)
    for at in range(len(rows)):
        low, high = indptr[rows[at]], indptr[rows[at] + 1]
        end = high
        while low < high:
            middle = (low + high) // 2
            if indices[middle] < columns[at]:
                low = middle + 1
            else:
                high = middle
        entries[at] = low if low < end and indices[low] == columns[at] else -1
    return entries
