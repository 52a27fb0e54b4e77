"""Held-out validation: a sample of cells with part of their values hidden, and decoy genes as negative controls."""

from dataclasses import dataclass, field

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.scales.scale import Scale
from .._engine.survey import ALWAYS_EMPTY, WHOLE_TRANSCRIPTOME
from .._numerics.sparse import column_sums, dense, row_sums, scale_rows
from .decoys import drawn_markers, drawn_noise, marker_models, noise_models, shuffled
from .masking import Masking


@dataclass(frozen=True)
class Trial:
    """Scores are taken on the *signal*: molecules where those were split, and otherwise logarithms."""

    given: sp.csr_matrix  # what the method gets, on the user's scale: the real genes, then the decoys
    seen: sp.csr_matrix  # the signal of the real genes in `given`
    hidden: sp.csr_matrix  # and of what was taken from them. Hidden molecules are scaled to the depth of the seen
    rows: np.ndarray  # the user's row of each cell
    columns: np.ndarray  # the user's column of each real gene, and of the gene that each decoy is modelled on
    batch: np.ndarray  # per cell
    depth: np.ndarray  # per cell, its molecules or else its detected genes
    factor: np.ndarray  # per cell, from the user's unlogged values to counts, or to the values that are logged
    scale: Scale
    molecules: bool
    is_relative: bool  # to each cell's total, rather than logarithms that someone else has put on a common scale
    #: The last decoys are markers: the group of cells that each marks.
    marked: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    @property
    def n_real(self) -> int:
        return self.seen.shape[1]

    @property
    def n_noise(self) -> int:
        """The number of decoys that are pure noise."""
        return len(self.columns) - self.n_real - len(self.marked)

    @property
    def size(self) -> np.ndarray:
        """Per cell: what the signal of a gene without structure is proportional to."""
        return self.depth if self.molecules else np.ones_like(self.depth)

    def signal(self, block: np.ndarray | sp.csr_matrix, cells: np.ndarray | slice) -> np.ndarray:
        """Dense, from these cells' rows on the user's scale. Negative values count as zeros."""
        values = np.maximum(dense(block), 0, dtype=np.float32, order="C")
        values = self.scale.undo_log(values)
        values *= self.factor[cells, None]
        return values if self.molecules else np.log1p(values, out=values)

    def logged(self, signal: np.ndarray, cells: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Some genes' signal, log-normalised as for a marker test."""
        return np.log1p(signal * (1e4 / self.depth[cells, None])) if self.molecules else signal

    def depth_bands(self, n_cells: int, most: int) -> np.ndarray:
        """Each cell's band: up to `most` in each batch, of at least `n_cells` cells of similar depth."""
        band = np.empty(len(self.rows), np.int64)
        for batch in np.unique(self.batch):
            cells = np.flatnonzero(self.batch == batch)
            n_bands = np.clip(len(cells) // n_cells, 1, most)
            by_depth = cells[np.argsort(self.depth[cells], kind="stable")]
            band[by_depth] = int(batch) * most + np.arange(len(cells)) * n_bands // len(cells)
        return np.unique(band, return_inverse=True)[1]


@dataclass(frozen=True)
class Split:
    """Cells whose values are parted into seen and hidden, in the units of their counts."""

    cells: Cells
    batch: np.ndarray
    genes: np.ndarray  # the user's columns that are common enough to keep
    seen: sp.csr_matrix
    hidden: sp.csr_matrix
    depth: np.ndarray  # per cell, of the seen molecules
    molecules: bool  # were split, rather than whole entries hidden

    def without_decoys(self) -> Trial:
        return _trial(self, np.zeros((len(self.cells), 0)), np.zeros(0, int), np.zeros(0, int))

    def with_decoys(self, groups: np.ndarray, rng: np.random.Generator) -> Trial:
        """Noise, and markers of the `groups` if there are enough of those."""
        totals, cells = column_sums(self.seen), self.cells
        noise = noise_models(totals, rng)
        markers, marked = marker_models(self.seen, groups, self.batch, rng)
        models, is_marked = np.r_[noise, markers], groups[:, None] == marked
        if self.molecules:
            parts = (
                drawn_noise(totals[noise], self.depth, rng),
                drawn_markers(totals[markers], self.depth, is_marked, rng),
            )
            return _trial(self, np.hstack(parts), models, marked)
        is_marked = np.pad(is_marked, ((0, 0), (len(noise), 0)))
        return _trial(self, shuffled(self.seen, models, is_marked, cells, _is_relative(cells), rng), models, marked)


def split_cells(
    cells: Cells, batch: np.ndarray, masking: Masking, rng: np.random.Generator, genes: np.ndarray | None = None
) -> Split:
    """Keeps `genes`, or by default those that several cells still detect."""
    seen, hidden = masking.split(cells, rng)
    if genes is None:
        genes = np.flatnonzero(seen.getnnz(axis=0) >= np.clip(len(cells) // 100, 3, 10))
    seen, hidden = seen[:, genes], hidden[:, genes]
    # A cell that is left near empty would pass through, and stand out in every gene.
    detected = np.diff(seen.indptr)
    if not (kept := detected > 2 * ALWAYS_EMPTY * min(np.median(detected), WHOLE_TRANSCRIPTOME)).all():
        cells, batch, seen, hidden = cells[kept], batch[kept], seen[kept], hidden[kept]
    # Genes that were dropped after normalising still count towards the depth.
    depth = row_sums(seen) + (cells.depth - row_sums(cells.counts)).clip(0) * (1 - (masking.share or 0))
    return Split(cells, batch, genes, seen, hidden, depth, masking.of_molecules)


def _trial(split: Split, decoys: np.ndarray, models: np.ndarray, marked: np.ndarray) -> Trial:
    cells, seen, hidden, genes = split.cells, split.seen, split.hidden, split.genes
    scale, molecules, unit = cells.scale, split.molecules, cells.unit
    if molecules:
        depth = split.depth + decoys.sum(axis=1)
        unit = _renormalised(cells, depth)
        factor = 1 / unit
    else:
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
    rows, is_relative = cells.rows, _is_relative(cells)
    return Trial(given, seen, hidden, rows, columns, split.batch, depth, factor, scale, molecules, is_relative, marked)


def _renormalised(cells: Cells, depth: np.ndarray) -> np.ndarray:
    """The unit that each cell would have, had it been normalised with only `depth` molecules."""
    return cells.unit if cells.scale.total is None else cells.unit * cells.depth / depth


def _is_relative(cells: Cells) -> bool:
    return cells.scale.kind != "log" or cells.scale.recovered or _has_equal_totals(cells)


def _has_equal_totals(cells: Cells) -> bool:
    return cells.scale.kind != "counts" and bool(cells.depth.std() < 0.01 * cells.depth.mean())
