"""Chances of detection, from the model of an AnnData."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._factors.landmarks import fit_landmarks, nearest_landmark
from ..._factors.model import FittedModel
from ..._factors.molecules import LEAST_OWN
from ..._factors.shrinkage import learned_prior
from ..._numerics.sparse import column_sums, membership
from ..._numerics.workers import Workers, serial_libraries, slices, spaced
from ..._problems import listing
from ..._statistics.detection import Block, Tally, estimated_spread
from ..arguments import per_cell
from .values import Columns, Source

Result = TypeVar("Result")
Depth: TypeAlias = float | str | Sequence[float] | np.ndarray | pd.Series | None

#: The prior of the calibration is learned from so many of the most abundant genes, every so many, in so many cells.
USUAL_GENES, USUAL_STEP, USUAL_CELLS = 2000, 5, 5000
#: Chances are calibrated in clusters of about so many cells, or in so many clusters. From 100 to 400 cells do alike.
CLUSTER_CELLS, MAX_CLUSTERS = 300, 64
#: The default depth is this quantile of the cells' own, so that some cells were really sequenced that deeply.
DEPTH_QUANTILE = 0.9


@dataclass(frozen=True)
class Counts:
    """Some genes in some cells, beside what the model expects of them."""

    values: sp.csr_matrix
    rows: np.ndarray
    model: FittedModel
    keep_ambient: bool
    workers: Workers

    def map(self, function: Callable[[Block, slice], Result]) -> Iterator[Result]:
        """`function` of each block of cells, and of its place among the `rows`."""
        model, cells = self.model, self.model.known[self.rows]
        # A gene that is too rare for the model is flat. No other is ever ruled out, so that its counts can overrule.
        flat = (column_sums(self.values) + 1e-6) / cells.size.sum() * np.where(model.genes.level > 0, 1e-3, 1)
        flat, mean_size = flat.astype(np.float32), np.float32(cells.size.mean())

        def of_block(part: slice) -> Result:
            counts, size = self.values[part].toarray(), cells.size[part, None].astype(np.float32)
            expected, ambient, dispersion = model.parts(cells[part])
            if self.keep_ambient:
                dispersion = dispersion * expected / (expected + ambient + 1e-20)
                expected, ambient = expected + ambient, np.zeros_like(ambient)
            expected = np.maximum(expected, np.maximum(size * flat, LEAST_OWN * ambient))
            # A rate's variance over its mean grows in step with the cell's size, and the model's only with its root.
            dispersion = dispersion * np.sqrt(size / mean_size)
            # Where the model expects next to nothing, a high count must still be possible as the cell's own.
            dispersion = np.where(counts > 1, np.maximum(dispersion, model.genes.dispersion), dispersion)
            return function(Block.of(counts, expected, ambient, dispersion, cells.size[part] / model.size_factor), part)

        return self.workers.stream(of_block, slices(len(cells), max(2**16 // len(flat), 256)), "Estimating")

    def sums(self, terms: Callable[[Block, slice], list[np.ndarray]], group: np.ndarray) -> np.ndarray:
        """Terms × groups × genes: the sum of each of the `terms` over each group's cells."""

        def of_block(block: Block, part: slice) -> tuple[np.ndarray, np.ndarray]:
            present, place = np.unique(group[part], return_inverse=True)
            members = membership(place).astype(np.float64)
            return present, np.array([members @ term for term in terms(block, part)])

        totals = np.zeros(0)
        for present, sums in self.map(of_block):
            if not totals.size:
                totals = np.zeros((len(sums), group.max() + 1, sums.shape[2]))
            totals[:, present] += sums
        return totals

    def tally(self, group: np.ndarray) -> Tally:
        return Tally(*self.sums(lambda block, _: block.terms(), group))

    def clusters(self) -> np.ndarray:
        """Per cell, its cluster in the model's factors."""
        factors = self.model.known.factors[self.rows]
        count = min(len(factors) // CLUSTER_CELLS, MAX_CLUSTERS)
        if count < 2 or not factors.any():
            return np.zeros(len(factors), np.int64)
        centres = fit_landmarks(spaced(factors, USUAL_CELLS), count, np.random.default_rng(0))
        return nearest_landmark(factors, centres, self.workers)


@dataclass(frozen=True)
class Detection:
    """Some genes in the cells that the model explains, in an order that does not depend on the user's."""

    counts: Counts
    depth: np.ndarray  # per cell of `counts`, to answer for
    usual_prior: np.ndarray  # of a gene's spread

    @classmethod
    def of(cls, columns: Columns, depth: Depth, keep_ambient: bool) -> Detection:
        source, model = columns.source, columns.model
        if not model.umi:
            raise ValueError(
                "Chances of detection need UMI counts. These values are reads or TPM, where a zero mostly stands for a "
                "molecule that was lost before sequencing, and which no depth would show. Use the measured shares."
            )
        if not (is_gene := columns.reader.is_expression).all():
            raise ValueError(f"{listing(columns.var.index[~is_gene])}: only gene expression has a chance of detection.")
        if not model.usable.any():
            raise ValueError("None of these cells is explained by the model. Fit one to them with tl.fit_factors.")
        rows = _explained_cells(source)
        depths = _depths(source.data, _default_depth(model) if depth is None else depth)[rows]
        values = columns.reader(columns.measured[rows], rows).counts
        with serial_libraries():
            usual_prior = _usual_prior(source, np.sort(spaced(rows, USUAL_CELLS)), keep_ambient)
        return cls(Counts(values, rows, model, keep_ambient, source.workers), depths, usual_prior)

    def of_cells(self, chosen: np.ndarray) -> Detection:
        """`chosen` is a mask over the cells of `counts`."""
        counts = replace(self.counts, values=self.counts.values[chosen], rows=self.counts.rows[chosen])
        return replace(self, counts=counts, depth=self.depth[chosen])

    def chances(self) -> np.ndarray:
        """All cells × genes; NaN for those that the model does not explain."""
        counts = self.counts
        found = np.full((len(counts.model.usable), counts.values.shape[1]), np.nan, np.float32)

        def fill(block: Block, part: slice) -> None:
            found[counts.rows[part]] = block.chances(self.depth[part], factor[cluster[part]], spread)

        with serial_libraries():
            cluster = counts.clusters()
            tally = counts.tally(cluster)
            factor = tally.factor(tally.pooled().factor())
            spread = estimated_spread(tally.calibrated(factor), self.usual_prior)
            list(counts.map(fill))
        return found


def _explained_cells(source: Source) -> np.ndarray:
    """Their rows, sorted by what the cells are, so that a sample of them is the same however they were ordered."""
    rows = np.flatnonzero(source.model.usable)
    cells = source.model.known[rows]
    return rows[np.lexsort([shuffling_keys(source.data)[rows], cells.size, *cells.factors.T[:1]])]


def _usual_prior(source: Source, rows: np.ndarray, keep_ambient: bool) -> np.ndarray:
    """The genes are the same whichever are asked for, so that one gene's answer does not depend on the others."""
    genes = np.sort(np.argsort(-source.model.genes.share, kind="stable")[:USUAL_GENES:USUAL_STEP])
    values = source.reader(source.matrix.take(rows), rows).counts[:, genes]
    counts = Counts(values, rows, source.model.with_genes(genes), keep_ambient, source.workers)
    tally = counts.tally(np.zeros(len(rows), np.int64))
    return learned_prior(tally.calibrated(tally.factor()).spread_likelihoods(0))


def shuffling_keys(adata: AnnData) -> np.ndarray:
    """A random number for each cell, which follows from its name and not from its row."""
    return pd.util.hash_array(np.asarray(adata.obs_names, object), categorize=False)


def _default_depth(model: FittedModel) -> float:
    """It is rounded to one digit, so that it is easy to state and seldom changes when a few cells are left out."""
    own_depth = model.known.size[model.usable] / model.size_factor
    return float(f"{np.quantile(own_depth, DEPTH_QUANTILE):.0e}")


def _depths(adata: AnnData, depth: Depth) -> np.ndarray:
    given = per_cell(adata, depth, "depth")
    if (
        given.dtype.kind not in "iuf"
        or given.shape not in ((), (adata.n_obs,))
        or not np.all((given >= 0) & (given < np.inf))
    ):
        raise ValueError(f"depth must be a number of molecules, or one for each of the {adata.n_obs:,} cells.")
    return np.broadcast_to(given.astype(np.float64), adata.n_obs)
