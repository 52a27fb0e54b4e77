"""Which genes differ between two sets of cells: what the model predicts, plus what the counts add to it.

The model's posterior ranks the genes and shrinks their changes. Where the factors cannot describe a gene, that
posterior is too sure, so a gene is only as significant as its own counts bear out.

Reads are compared as log(1 + counts per 10,000). The model's logarithms weigh dropouts heavily, and rank them worse.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy import special, stats

from .._engine.cells import Cells
from .._numerics.sparse import membership, scale_rows, with_data
from .._numerics.workers import Workers, slices, spaced
from .genes import GeneModel, multiples
from .landmarks import fit_landmarks, nearest_landmark
from .loadings import Metacells, factorize, forward
from .shrinkage import learned_prior, share_likelihoods, trusted_share
from .signal import exposure_of

#: Of the part of a change that the factors miss.
EXTRA_VARIANCES = np.array([1e-4, 0.01, 0.05, 0.25, 1, 4])
#: The prior of each, at least, so that a change in one gene alone is believed.
LEAST_PRIOR = 0.005
#: A score is at most this many times the z-value of the counts.
MAX_OVER_Z = 1.5
N_METACELLS = 256
#: Added to a mean of counts per 10,000, so that a change from none is finite.
TRACE = 0.01


@dataclass(frozen=True)
class Totals:
    """Sums over the cells of each stratum, which is a group within a batch."""

    n_cells: np.ndarray
    exposure: np.ndarray
    squared_exposure: np.ndarray
    values: np.ndarray  # 3 × strata × genes: of y, y × exposure and y²

    @classmethod
    def of(
        cls, blocks: Iterable[list[sp.coo_matrix]], stratum: np.ndarray, exposure: np.ndarray, n_genes: int
    ) -> Totals:
        values = np.zeros((3, stratum.max() + 1, n_genes))
        for block in blocks:
            for total, part in zip(values, block, strict=True):
                total[part.row, part.col] += part.data
        wide = exposure.astype(np.float64)
        return cls(np.bincount(stratum), np.bincount(stratum, wide), np.bincount(stratum, wide**2), values)


def block_totals(cells: Cells, size: np.ndarray, umi: bool, stratum: np.ndarray) -> list[sp.coo_matrix]:
    values, members = cells.counts if umi else scale_rows(cells.counts, 1e4 / size).log1p(), membership(stratum)
    parts = values, scale_rows(values, exposure_of(size, umi)), with_data(values, values.data**2)
    return [(members @ part).tocoo() for part in parts]


def stratum_weights(sides: np.ndarray, batch: np.ndarray, exposure: np.ndarray) -> np.ndarray | None:
    """2 × strata, such that a product with their totals gives each side's rate at one mix of batches.

    `sides` marks the strata of the group and of its reference. A batch counts by how well it compares the two, as in
    the test of Mantel and Haenszel. None if no batch has both.
    """
    sizes = np.array([np.bincount(batch, exposure * side) for side in sides])
    weight = sizes.prod(axis=0) / np.maximum(sizes.sum(axis=0), 1e-9)
    return sides * (weight / weight.sum() / np.maximum(sizes, 1e-9))[:, batch] if weight.any() else None


@dataclass(frozen=True)
class Prediction:
    """Comparisons × genes."""

    change: np.ndarray
    variance: np.ndarray


def predict_changes(
    genes: GeneModel,
    factors: np.ndarray,
    exposure: np.ndarray,
    stratum: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
    workers: Workers,
) -> Prediction:
    """The model's change of each gene's log rate, for molecules. `weights` is comparisons × 2 × strata."""
    some = factors[spaced(np.arange(len(factors)), 20_000)]
    assignment = nearest_landmark(factors, fit_landmarks(some, min(N_METACELLS, max(1, len(some) // 2)), rng), workers)
    metacells = Metacells.of(assignment, factors, exposure)
    # Metacells are split between the groups, but not between the batches, of which there can be many.
    kind = np.unique(weights.reshape(-1, weights.shape[2]) > 0, axis=1, return_inverse=True)[1].ravel()[stratum]
    parts = Metacells.of(metacells.assignment * (kind.max() + 1) + kind, factors, exposure)
    by_stratum = sp.csr_matrix((exposure, (parts.assignment, stratum)), shape=(len(parts.exposure), weights.shape[2]))
    shares = (by_stratum @ weights.reshape(-1, weights.shape[2]).T).T.astype(np.float32)
    design = (parts.centres - metacells.middle) @ metacells.axes[1]
    pulls = (shares[:, None, :] * design.T).reshape(-1, len(design))
    found, with_factors = np.zeros((2, len(weights), len(genes.level)), np.float32), np.flatnonzero(genes.evidence)

    def predict_some(part: slice) -> None:
        own = genes[with_factors[part]]
        shape = multiples(parts.centres @ own.table, own.ceiling, umi=True)
        rates = (shares @ shape).reshape(len(weights), 2, -1) + 1e-12
        centres = (pulls @ shape).reshape(len(weights), 2, design.shape[1], -1) / rates[:, :, None]
        expected = (
            multiples(metacells.centres @ own.table, own.ceiling, umi=True) * metacells.exposure[:, None] * own.level
        )
        change, precision = np.log(rates[:, 0] / rates[:, 1]), metacells.squares @ expected
        factorize(precision, 1 / own.prior_variance)
        for comparison, shift in enumerate(centres[:, 0] - centres[:, 1]):
            shift = np.vstack([np.zeros_like(shift[:1]), shift])
            forward(precision, shift)
            found[:, comparison, with_factors[part]] = change[comparison], (shift**2).sum(axis=0) * (1 + own.dispersion)

    workers.map(predict_some, slices(len(with_factors), 256), "Markers")
    return Prediction(*found)


@dataclass(frozen=True)
class Markers:
    """Per gene. Changes are of log2."""

    score: np.ndarray
    change: np.ndarray
    standard_error: np.ndarray
    pvalue: np.ndarray
    adjusted: np.ndarray  # by Benjamini and Hochberg, among the genes that either side detects


def compare(
    totals: Totals, weights: np.ndarray, change: np.ndarray, variance: np.ndarray, dispersion: np.ndarray, umi: bool
) -> Markers:
    """One comparison, with its `weights` and what the model predicts of it."""
    sums, crossed, squares = totals.values
    rate = weights @ sums
    # How the cells of each side really scatter, which includes the chance of which cells were drawn.
    scatter = weights**2 @ squares - 2 * rate * (weights**2 @ crossed)
    scatter = np.maximum(scatter + rate**2 * (weights**2 @ totals.squared_exposure)[:, None], 0)
    n_cells = 1 / (weights**2 @ (totals.exposure**2 / totals.n_cells))
    scatter *= (n_cells / np.maximum(n_cells - 1, 0.5))[:, None]
    size = 1 / (weights**2 @ totals.exposure)[:, None]
    measure = _of_counts if umi else _of_logarithms
    seen, noise, z, freedom = measure(rate, scatter, size, n_cells, change, dispersion)

    extra, detected = seen - change, rate.any(axis=0)
    share = np.ones(len(extra))
    for kind in (
        detected & (variance > 0),
        detected & (variance == 0),
    ):  # genes with factors and without differ in that
        prior = learned_prior(share_likelihoods(extra[kind], noise[kind], EXTRA_VARIANCES)) + np.float32(LEAST_PRIOR)
        share[kind] = trusted_share(extra[kind], noise[kind], EXTRA_VARIANCES, prior)
    shrunk, error = (change + share * extra) * detected, np.sqrt(variance * (1 - share) + share * noise)
    supported = np.maximum(np.sign(shrunk) * z, 0)
    score = np.sign(shrunk) * np.minimum(np.abs(shrunk) / error, MAX_OVER_Z * supported)
    pvalue = 2 * stats.t.sf(np.minimum(np.abs(score), supported), freedom)
    adjusted = np.ones(len(pvalue))
    adjusted[detected] = stats.false_discovery_control(pvalue[detected])
    return Markers(score, shrunk / np.log(2), error / np.log(2), pvalue, adjusted)


def _of_counts(
    rate: np.ndarray, scatter: np.ndarray, size: np.ndarray, n_cells: np.ndarray, change: np.ndarray, phi: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The measured change, its variance, a z-value from the quasi-Poisson deviance, and its degrees of freedom."""
    seen, total = rate * size, (rate * size).sum(axis=0) + 1e-9
    inflation = np.maximum(scatter.sum(axis=0) / ((rate / size).sum(axis=0) + 1e-30), 1 + phi)
    deviance = 2 * special.xlogy(seen, seen / (total * size / size.sum())).sum(axis=0)
    z = np.sign(rate[0] - rate[1]) * np.sqrt(np.maximum(deviance, 0) / inflation)
    fitted = total * special.expit(np.array([[1], [-1]]) * (change + np.log(size[0] / size[1])))
    beyond = np.log((seen + 0.5) / (fitted + 0.5))
    # Where the counts far exceed the model, they are as sure as their own number makes them.
    noise = inflation * (1 / np.maximum(fitted, (fitted + seen) / 2).clip(0.05)).sum(axis=0)
    return change + beyond[0] - beyond[1], noise, z, _freedom(scatter, n_cells)


def _of_logarithms(
    rate: np.ndarray, scatter: np.ndarray, size: np.ndarray, n_cells: np.ndarray, change: np.ndarray, phi: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Likewise, by Welch's test or Student's, whichever doubts more: a few zeros have no scatter, and prove little."""
    pooled = (scatter * n_cells[:, None] ** 2).sum(axis=0) / n_cells.sum() * (1 / n_cells).sum()
    variance, level = np.maximum(scatter.sum(axis=0), pooled) + 1e-12, np.expm1(rate) + TRACE
    seen, difference = np.log(level[0] / level[1]), rate[0] - rate[1]
    slope = np.divide(seen, difference, out=np.exp(rate[0]) / level[0], where=np.abs(difference) > 1e-9)
    freedom = np.where(pooled > scatter.sum(axis=0), n_cells.sum() - 2, _freedom(scatter, n_cells))
    return seen, variance * slope**2, difference / np.sqrt(variance), freedom


def _freedom(scatter: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """By Welch and Satterthwaite."""
    own = np.maximum(n_cells - 1, 1)[:, None]
    return np.maximum(scatter.sum(axis=0) ** 2 / ((scatter**2 / own).sum(axis=0) + 1e-300), own.min())
