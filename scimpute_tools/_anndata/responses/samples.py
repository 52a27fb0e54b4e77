"""From cells to samples: each donor's totals in each stratum and condition."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.cells import Reader
from ..._engine.memory import require_memory
from ..._numerics.sparse import row_sums, scale_rows
from ..._statistics.changes import Sums, add_at
from ..options import Options
from ..prepared import Input, prepare
from .plan import Plan

#: A sample counts in a cell type if it has so many cells of it.
MIN_CELLS = 5
#: Without replicates, the cells of each condition are dealt into at most so many pools, which stand in for samples.
N_POOLS = 16


@dataclass(frozen=True)
class Samples:
    table: pd.DataFrame  # the columns of the plan's cells, and "n_cells"
    of_cells: np.ndarray  # per cell of the plan: its sample, or -1
    totals: np.ndarray  # samples × genes
    squares: np.ndarray  # strata × sides × genes: sums of count² / depth
    detections: np.ndarray  # strata × sides × genes
    is_summed: bool  # the rows of the data were totals already
    data: Input

    @classmethod
    def of(cls, adata: AnnData, plan: Plan, options: Options) -> Samples:
        is_summed = _is_summed(plan.cells)
        if is_summed and options.umi is None:  # totals are as deep as reads, and of very different sizes
            options = replace(options, umi=True)
        data = prepare(adata, options)
        cells = plan.cells if "donor" in plan.cells else _pooled(plan, adata.obs_names)
        is_usable = data.usable[cells.index]
        table, sample = _grouped(cells[is_usable], 1 if is_summed else MIN_CELLS)
        of_cells = np.full(len(cells), -1)
        of_cells[is_usable] = sample
        of_rows = np.full(adata.n_obs, -1)
        of_rows[cells.index] = of_cells

        n_genes, n_sides = data.adata.n_vars, len(plan.strata) * plan.n_sides
        n_bytes = n_genes * (4 * len(table) + 12 * n_sides)
        require_memory(n_bytes, "The totals of so many samples", "Test fewer cell types or conditions at a time.")
        totals = np.zeros((len(table), n_genes), np.float32)
        squares = np.zeros((n_sides, n_genes))
        detections = np.zeros((n_sides, n_genes), np.float32)
        side_of = table["stratum"].to_numpy() * plan.n_sides + table["side"].to_numpy()
        of_block = partial(_block_sums, data.reader, of_rows)
        for sums in data.matrix.map(of_block, np.flatnonzero(of_rows >= 0), data.workers, "Summing"):
            add_at(totals, sums.stratum, sums.gene, sums.crossed)
            add_at(squares, side_of[sums.stratum], sums.gene, sums.squares)
            add_at(detections, side_of[sums.stratum], sums.gene, sums.detections)
        shape = len(plan.strata), plan.n_sides, n_genes
        return cls(table, of_cells, totals, squares.reshape(shape), detections.reshape(shape), is_summed, data)


def _is_summed(cells: pd.DataFrame) -> bool:
    """Whether there are replicates, and nearly none has as many rows as a sample needs cells."""
    if "donor" not in cells or cells.empty:
        return False
    n_rows = np.bincount(_sample_codes(cells))
    return bool(np.mean(n_rows[n_rows > 0] >= MIN_CELLS) < 0.1 and np.median(n_rows[n_rows > 0]) < MIN_CELLS - 1)


def _sample_codes(cells: pd.DataFrame) -> np.ndarray:
    keys = cells[["stratum", "donor", "condition"]].to_numpy().T
    return np.unique(np.ravel_multi_index(keys, keys.max(axis=1, initial=0) + 1), return_inverse=True)[1]


def _grouped(cells: pd.DataFrame, min_cells: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The samples that have enough cells, and each cell's place among them, or -1."""
    sample = _sample_codes(cells)
    first, n_cells = np.unique(sample, return_index=True, return_counts=True)[1:]
    enough = n_cells >= min_cells
    table = cells.iloc[first[enough]].assign(n_cells=n_cells[enough]).reset_index(drop=True)
    return table, np.where(enough, np.cumsum(enough) - 1, -1)[sample]


def _pooled(plan: Plan, names: pd.Index) -> pd.DataFrame:
    """The plan's cells, with pools as their donors.

    Cells are dealt by a hash of their names, so that their order does not matter. Those of one batch go together, so
    that the pools show what a batch does.
    """
    shuffled = pd.util.hash_array(np.asarray(names, object)[plan.cells.index], categorize=False)
    labels = [covariate.codes for covariate in plan.covariates if covariate.numbers is None]
    cells = plan.cells.iloc[np.lexsort([shuffled, *labels])]
    together = cells.groupby(["stratum", "condition"])
    size = together["side"].transform("size")
    pool = together.cumcount() * (size // MIN_CELLS).clip(1, N_POOLS) // size
    return plan.cells.assign(donor=together.ngroup() * N_POOLS + pool)


def _block_sums(reader: Reader, sample_of: np.ndarray, given: sp.csr_matrix, rows: np.ndarray) -> Sums:
    """Of count / √depth with the weight √depth, so that `crossed` is of the counts and `squares` of count² / depth."""
    counts = reader(given, rows).counts
    if not reader.scale.umi:  # more reads of a cell are not more molecules, so all cells count alike
        counts = scale_rows(counts, 1e6 / row_sums(counts))
    root = np.sqrt(row_sums(counts))
    return Sums.of(scale_rows(counts, 1 / root), sample_of[rows], root)
