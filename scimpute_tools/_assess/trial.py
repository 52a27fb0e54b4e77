"""The test that a method sits: some cells with part of their values hidden, and decoy genes added."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.scale import Scale
from .._engine.sparse import column_sums, row_minima, row_sums, scale_rows, with_data
from .._holdout import split_entries, split_molecules

MIN_CELLS = 30
MIN_GENES = 10
HIDDEN_MOLECULES = 0.5  # so that what is hidden is expected to equal what is seen
HIDDEN_ENTRIES = 0.1
DECOY_DISPERSION = 2.0


@dataclass(frozen=True)
class Trial:
    """Scores are taken on the *signal*: molecules where those were split, and otherwise logarithms."""

    given: sp.csr_matrix  # what the method gets, on the user's scale: the real genes, then the decoys
    seen: sp.csr_matrix  # the signal of the real genes in `given`
    hidden: sp.csr_matrix  # and of what was taken from them
    rows: np.ndarray  # the user's row of each cell
    columns: np.ndarray  # the user's column of each real gene, and of the gene that each decoy is modelled on
    batch: np.ndarray  # per cell
    depth: np.ndarray  # per cell, its molecules or else its detected genes
    factor: np.ndarray  # per cell, from the user's unlogged values to counts, or to the values that are logged
    scale: Scale
    molecules: bool
    is_relative: bool  # to each cell's total, rather than logarithms that someone else has put on a common scale

    @property
    def n_real(self) -> int:
        return self.seen.shape[1]

    @property
    def size(self) -> np.ndarray:
        """Per cell: what the signal of a gene without structure is proportional to."""
        return self.depth if self.molecules else np.ones_like(self.depth)

    def signal(self, values: np.ndarray, cells: np.ndarray | slice) -> np.ndarray:
        """From dense rows on the user's scale, in place."""
        values = self.scale.undo_log(values)
        values *= self.factor[cells, None]
        return values if self.molecules else np.log1p(values, out=values)

    def logged(self, signal: np.ndarray) -> np.ndarray:
        """Some genes' signal in all cells, log-normalised as for a marker test."""
        return np.log1p(signal * (1e4 / self.depth[:, None])) if self.molecules else signal

    def depth_bands(self, n_cells: int, most: int) -> np.ndarray:
        """Each cell's band: up to `most` in each batch, of at least `n_cells` cells of similar depth."""
        band = np.empty(len(self.rows), np.int64)
        for batch in np.unique(self.batch):
            cells = np.flatnonzero(self.batch == batch)
            n_bands = np.clip(len(cells) // n_cells, 1, most)
            by_depth = cells[np.argsort(self.depth[cells], kind="stable")]
            band[by_depth] = int(batch) * most + np.arange(len(cells)) * n_bands // len(cells)
        return np.unique(band, return_inverse=True)[1]


def set_trial(cells: Cells, batch: np.ndarray, rng: np.random.Generator) -> Trial:
    scale, molecules = cells.scale, cells.scale.umi
    if molecules:
        seen, hidden = split_counts(cells.counts, scale, HIDDEN_MOLECULES, rng)
    else:
        # Zeros in a gene that has few would be unlike any real dropout, and mislead methods that trust such genes.
        zeros = 1 - cells.counts.getnnz(axis=0) / len(cells)
        seen, hidden = split_entries(cells.counts, np.minimum(zeros / 4, HIDDEN_ENTRIES), rng)
    genes = np.flatnonzero(seen.getnnz(axis=0) >= np.clip(len(cells) // 100, 3, 10))
    seen, hidden = seen[:, genes], hidden[:, genes]
    if not (kept := np.diff(seen.indptr) > 0).all():
        cells, batch, seen, hidden = cells[kept], batch[kept], seen[kept], hidden[kept]
    if len(cells) < MIN_CELLS or len(genes) < MIN_GENES:
        raise ValueError(
            f"Too little to assess a method on: {len(cells)} cells and {len(genes)} genes that several of them detect. "
            f"It takes {MIN_CELLS} and {MIN_GENES}."
        )

    # An abundant decoy would be noise in the depth itself, and so in every real gene.
    totals = column_sums(seen)
    models = rng.choice(np.flatnonzero(totals <= np.quantile(totals, 0.98)), np.clip(len(genes) // 5, 20, 300))
    unit = cells.unit
    if molecules:
        # Genes that were dropped after normalising still count towards the depth.
        depth = row_sums(seen) + (cells.depth - row_sums(cells.counts)).clip(0) * (1 - HIDDEN_MOLECULES)
        decoys = _drawn_decoys(totals[models], depth, rng)
        depth += decoys.sum(axis=1)
        unit = renormalised(cells, depth)
        factor = 1 / unit
    else:
        decoys = _shuffled_decoys(seen, models, cells, rng)
        if _has_equal_totals(cells) and not scale.recovered:
            # Were the totals to differ by what was hidden, a method that reads them would make markers of the decoys.
            refill = (cells.depth - decoys.sum(axis=1)).clip(cells.depth / 10) / row_sums(seen)
            seen, hidden = scale_rows(seen, refill), scale_rows(hidden, refill)
        depth = np.diff(seen.indptr)
        factor = np.ones(len(cells)) if scale.kind == "log" else 1e6 / (unit * (row_sums(seen) + decoys.sum(axis=1)))
    given = scale_rows(sp.hstack([seen, sp.csr_matrix(decoys, dtype=np.float32)], format="csr"), unit)
    scale.apply_log(given.data)
    if not molecules:
        seen, hidden = (scale_rows(part, unit * factor).log1p() for part in (seen, hidden))
    columns = np.r_[genes, genes[models]]
    depth, factor = depth.astype(np.float32), factor.astype(np.float32)
    return Trial(given, seen, hidden, cells.rows, columns, batch, depth, factor, scale, molecules, _is_relative(cells))


def split_counts(
    counts: sp.csr_matrix, scale: Scale, share: float, rng: np.random.Generator
) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    """The seen and the hidden molecules. An estimated count of 1.1 is one molecule, and must not land on both sides."""
    if not scale.estimated:
        return split_molecules(counts, share, rng)
    molecules = np.maximum(counts.data.round(), 1)
    worth = with_data(counts, counts.data / molecules)
    seen, hidden = split_molecules(with_data(counts, molecules), share, rng)
    return seen.multiply(worth).tocsr(), hidden.multiply(worth).tocsr()


def renormalised(cells: Cells, depth: np.ndarray) -> np.ndarray:
    """The unit that each cell would have, had it been normalised with only `depth` molecules."""
    return cells.unit if cells.scale.total is None else cells.unit * cells.depth / depth


def _is_relative(cells: Cells) -> bool:
    return cells.scale.kind != "log" or cells.scale.recovered or _has_equal_totals(cells)


def _has_equal_totals(cells: Cells) -> bool:
    return cells.scale.kind != "counts" and bool(cells.depth.std() < 0.01 * cells.depth.mean())


def _drawn_decoys(totals: np.ndarray, depth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Counts that follow the depth and nothing else. Half are overdispersed, lest variance alone give them away."""
    expected = np.outer(depth / depth.sum(), totals)
    half = expected[:, : len(totals) // 2]
    half *= rng.gamma(1 / DECOY_DISPERSION, DECOY_DISPERSION, half.shape)
    return rng.poisson(expected)


def _shuffled_decoys(seen: sp.csr_matrix, models: np.ndarray, cells: Cells, rng: np.random.Generator) -> np.ndarray:
    """Real genes' normalised values, dealt to other cells. They are as overdispersed as those genes."""
    size = (1 / cells.unit if cells.scale.kind == "log" else cells.depth)[:, None]
    decoys = rng.permuted(seen[:, models].toarray() / size, axis=0) * size
    if _is_relative(cells):
        # A value that the cell could not have measured would mislead a method about the cell's depth.
        decoys = np.where(decoys > 0, np.maximum(decoys, row_minima(seen)[:, None]), 0)
    return decoys if (seen.data % 1).any() else decoys.round()
