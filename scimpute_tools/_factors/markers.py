"""Which genes differ between two sets of cells: what the model predicts, plus what the counts add to it.

The model's posterior ranks the genes and shrinks their changes. Where the factors cannot describe a gene, that
posterior is too sure, so a gene is only as significant as its own counts bear out.

Reads are compared as log(1 + counts per 10,000). The model's logarithms weigh dropouts heavily, and rank them worse.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from .._engine.cells import Cells
from .._numerics.sparse import membership, scale_rows
from .._numerics.workers import Workers, slices, spaced
from .changes import Changes, Sums, add_at, typical_genes
from .genes import GeneModel
from .model import FactorModel
from .refinement import Placement
from .sample import exposure_of
from .shrinkage import learned_prior, share_likelihoods, trusted_share

#: Of the part of a change that the factors miss.
EXTRA_VARIANCES = np.array([1e-4, 0.01, 0.05, 0.25, 1, 4])
#: The prior of each, at least, so that a change in one gene alone is believed.
LEAST_PRIOR = 0.005
#: A score is at most this many times the z-value of the counts.
MAX_OVER_Z = 1.5
#: The pooled dispersion counts as so many cells of the smaller side.
POOLED_CELLS = 10
#: The model is evaluated in about so many cells at most, which are shared among the strata.
PREDICTED_CELLS = 20_000
#: Added to a mean of counts per 10,000, so that a change from none is finite.
TRACE = 0.01


class Totals(NamedTuple):
    """Sums over sets of cells, which are along the first axis. At first those are the strata: groups within batches."""

    n_cells: np.ndarray
    exposure: np.ndarray
    squared_exposure: np.ndarray
    detections: np.ndarray  # this and the next four are per gene
    values: np.ndarray
    crossed: np.ndarray  # of value × exposure
    squares: np.ndarray
    expected: np.ndarray  # by the model; zero for reads, and for genes without evidence
    factors: np.ndarray  # of exposure × whitened factors

    @classmethod
    def of(
        cls,
        blocks: Iterable[Sums],
        model: FactorModel,
        cells: Placement,
        stratum: np.ndarray,
        whitened: np.ndarray,
        workers: Workers,
    ) -> Totals:
        measured = list(np.zeros((4, stratum.max() + 1, len(model.genes.level))))
        for strata, genes, *sums in blocks:
            for total, part in zip(measured, sums, strict=True):
                add_at(total, strata, genes, part)
        exposure = exposure_of(cells.size, model.umi).astype(np.float64)
        sizes = (np.bincount(stratum, exposure**power) for power in range(3))
        factors = membership(stratum) @ (whitened * exposure[:, None])
        return cls._make([*sizes, *measured, _expected_totals(model, cells, stratum, workers), factors])

    def take(self, which: np.ndarray) -> Totals:
        return Totals(*(part[which] for part in self))

    def merged(self, labels: np.ndarray, chosen: np.ndarray) -> Totals:
        """For each label, the sums over its `chosen` sets."""
        members = membership(labels).multiply(chosen).tocsr()
        return Totals(*(members @ part for part in self))

    def without(self, some: Totals) -> Totals:
        return Totals(*(whole - part for whole, part in zip(self, some, strict=True)))


def block_sums(cells: Cells, size: np.ndarray, umi: bool, stratum: np.ndarray) -> Sums:
    values = cells.counts if umi else scale_rows(cells.counts, 1e4 / size).log1p()
    return Sums.of(values, stratum, exposure_of(size, umi))


def _expected_totals(model: FactorModel, cells: Placement, stratum: np.ndarray, workers: Workers) -> np.ndarray:
    """Strata × genes. A large stratum's total is scaled up from some of its cells."""
    totals = np.zeros((stratum.max() + 1, len(model.genes.level)))
    if not (model.umi and len(genes := np.flatnonzero(model.genes.evidence))):
        return totals
    by_stratum = np.split(np.argsort(stratum, kind="stable"), np.cumsum(np.bincount(stratum))[:-1])
    chosen = np.concatenate([spaced(own, max(PREDICTED_CELLS // len(totals), 20)) for own in by_stratum])
    own, sums = model.with_genes(genes), np.zeros((len(totals), len(genes)))

    def of_block(part: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = np.sort(chosen[part])
        strata, local = np.unique(stratum[rows], return_inverse=True)
        return strata, membership(local) @ own.expected(cells[rows])

    for strata, part in workers.stream(of_block, slices(len(chosen), 256), "Predicting"):
        sums[strata] += part
    totals[:, genes] = (
        sums * (np.bincount(stratum, cells.size) / np.bincount(stratum[chosen], cells.size[chosen]))[:, None]
    )
    return totals


def whitened_factors(genes: GeneModel, cells: Placement) -> tuple[np.ndarray, np.ndarray]:
    """The factors with unit Fisher information at unit rate, and directions × genes the weight of the data in each.

    That weight is the share of the counts' noise that a gene's loadings take on: the rest is shrunk away.
    """
    centred = cells.factors - np.average(cells.factors, axis=0, weights=cells.size)
    information, rotation = np.linalg.eigh((centred.T * cells.size) @ centred)
    information = information.clip(1e-6)
    precision = np.outer(information, genes.share * genes.prior_variance)
    return centred @ (rotation / np.sqrt(information)), precision / (precision + 1)


@dataclass(frozen=True)
class Sides:
    """A group and its reference, along the first axis, at one mix of batches."""

    rate: np.ndarray
    scatter: np.ndarray  # the variance of `rate`, from how the cells really scatter
    size: np.ndarray  # this and the next are effective: what one batch would need for the same precision
    n_cells: np.ndarray
    expected: np.ndarray
    centre: np.ndarray

    @classmethod
    def of(cls, own: Totals, other: Totals) -> Sides:
        """Both have a row for each batch, which is weighted as in the test of Mantel and Haenszel."""
        weight = own.exposure * other.exposure / (own.exposure + other.exposure)
        sides = (_weighted(side, weight / weight.sum() / side.exposure) for side in (own, other))
        return cls(*map(np.array, zip(*sides, strict=True)))


def _weighted(side: Totals, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The fields of `Sides`, for one side."""
    rate, squared = np.where(side.detections.any(axis=0), weights @ side.values, 0), weights**2
    scatter = squared @ side.squares - 2 * rate * (squared @ side.crossed) + rate**2 * (squared @ side.squared_exposure)
    n_cells = 1 / (squared @ (side.exposure**2 / side.n_cells))
    scatter = scatter.clip(0) * (rate > 0) * n_cells / max(n_cells - 1, 0.5)
    size = 1 / (squared @ side.exposure)
    return rate, scatter, size[None], n_cells[None], (weights @ side.expected).clip(0), weights @ side.factors


class Measured(NamedTuple):
    """Per gene, what the values themselves say."""

    change: np.ndarray
    noise: np.ndarray  # the variance of that change
    z: np.ndarray
    freedom: np.ndarray


def compare(sides: Sides, genes: GeneModel, leverage: np.ndarray, umi: bool) -> tuple[Changes, np.ndarray]:
    """The changes of the genes that either side detects, and which those are. `leverage` is from `whitened_factors`."""
    detected = np.asarray(sides.rate.any(axis=0))
    rate, scatter, expected = (part.compress(detected, axis=1) for part in (sides.rate, sides.scatter, sides.expected))
    dispersion, is_predicted = genes.dispersion[detected], expected.any(axis=0)
    predicted = np.log((expected[0] + 1e-12) / (expected[1] + 1e-12))
    # The prediction is a regression on the counts, and has the part of their noise that lies along the factors.
    along = ((sides.centre[0] - sides.centre[1]) ** 2 @ leverage)[detected] / (1 / sides.size).sum()
    counting = (1 + dispersion) * (1 / (expected * sides.size).clip(0.05)).sum(axis=0)
    variance = is_predicted * along * counting
    if umi:
        measured = _of_counts(rate, scatter, sides.size, sides.n_cells, predicted, dispersion)
    else:
        measured = _of_logarithms(rate, scatter, sides.n_cells)

    extra, share = measured.change - predicted, np.ones(len(predicted))
    for kind in (is_predicted, ~is_predicted):
        noise = measured.noise[kind]
        prior = learned_prior(share_likelihoods(extra[kind], noise, EXTRA_VARIANCES)) + np.float32(LEAST_PRIOR)
        share[kind] = trusted_share(extra[kind], noise, EXTRA_VARIANCES, prior)
    shrunk, error = predicted + share * extra, np.sqrt(variance * (1 - share) + share * measured.noise)
    supported = np.maximum(np.sign(shrunk) * measured.z, 0)
    score = np.sign(shrunk) * np.minimum(np.abs(shrunk) / error, MAX_OVER_Z * supported)
    supported *= _beyond_typical(measured.change, rate.sum(axis=0))
    pvalue = 2 * special.stdtr(measured.freedom, -np.minimum(np.abs(score), supported))
    return Changes(score, shrunk, error, pvalue), detected


def _beyond_typical(change: np.ndarray, abundance: np.ndarray) -> np.ndarray:
    """The part of each change that the typical gene lacks. When an abundant gene falls, all others seem to rise."""
    typical = np.median(change[typical_genes(abundance)])
    return np.clip(1 - typical / np.where(change == 0, np.inf, change), 0, 1)


def _of_counts(
    rate: np.ndarray, scatter: np.ndarray, size: np.ndarray, n_cells: np.ndarray, change: np.ndarray, phi: np.ndarray
) -> Measured:
    """By the quasi-Poisson deviance. `change` is the model's.

    The dispersion is the model's or the measured one, whichever is larger. A few cells can agree by chance, however
    much the others vary, so a small side's dispersion is raised towards that of both sides pooled.
    """
    seen, total = rate * size, (rate * size).sum(axis=0)
    separate, pooled = scatter.sum(axis=0) / (rate / size).sum(axis=0), (scatter * size**2).sum(axis=0) / total
    doubt = POOLED_CELLS / (POOLED_CELLS + n_cells.min())
    inflation = np.maximum(separate + doubt * (pooled - separate).clip(0), 1 + phi)
    deviance = 2 * special.xlogy(seen, seen / (total * size / size.sum())).sum(axis=0)
    z = np.sign(rate[0] - rate[1]) * np.sqrt(np.maximum(deviance, 0) / inflation)
    fitted = total * special.expit(np.array([[1], [-1]]) * (change + np.log(size[0] / size[1])))
    beyond = np.log((seen + 0.5) / (fitted + 0.5))
    # Where the counts far exceed the model, they are as sure as their own number makes them.
    noise = inflation * (1 / np.maximum(fitted, (fitted + seen) / 2).clip(0.05)).sum(axis=0)
    return Measured(change + beyond[0] - beyond[1], noise, z, _freedom(scatter, n_cells))


def _of_logarithms(rate: np.ndarray, scatter: np.ndarray, n_cells: np.ndarray) -> Measured:
    """By Welch's test or Student's, whichever doubts more: a few zeros have no scatter, and prove little."""
    pooled = (scatter * n_cells**2).sum(axis=0) / n_cells.sum() * (1 / n_cells).sum()
    variance, level = np.maximum(scatter.sum(axis=0), pooled) + 1e-12, np.expm1(rate) + TRACE
    seen, difference = np.log(level[0] / level[1]), rate[0] - rate[1]
    slope = np.divide(seen, difference, out=np.exp(rate[0]) / level[0], where=np.abs(difference) > 1e-9)
    freedom = np.where(pooled > scatter.sum(axis=0), n_cells.sum() - 2, _freedom(scatter, n_cells))
    return Measured(seen, variance * slope**2, difference / np.sqrt(variance), freedom)


def _freedom(scatter: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """By Welch and Satterthwaite."""
    own = np.maximum(n_cells - 1, 1)
    return np.maximum(scatter.sum(axis=0) ** 2 / ((scatter**2 / own).sum(axis=0) + 1e-300), own.min())
