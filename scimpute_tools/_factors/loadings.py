"""Each gene's regression on the factors, under a prior whose width is learned from all genes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.products import product
from .._numerics.sparse import membership, row_sums, with_data
from .._numerics.workers import Workers, slices
from .genes import multiples
from .shrinkage import gamma_ratios, posterior

PRIOR_VARIANCES = np.array([0.005, 0.03, 0.1, 0.25, 0.6, 1.5])
LOCAL_VARIANCES = np.array([1e-3, 0.01, 0.05, 0.2, 0.6, 2, 8, 40])
#: A compartment's change of a gene's log rate is not stored if it is less than this.
NEGLIGIBLE = 0.05
#: Nor are slopes that explain less deviance than this.
LEAST_GAIN = 1.0
#: Of the variance of a gene's log rate.
VARIATION_BINS = np.array([-3, -1, -0.15, 0.15, 1])
#: How far a gene's exponent may rise above its highest value in a metacell.
HEADROOM = 0.5
#: The constant column. It is this large so that the loadings' prior leaves the intercept nearly free.
CONSTANT = 10.0
#: A gene is done once a step moves no log rate by more than the first, and no step moves one beyond the second.
TOLERANCE, MAX_STEP = 0.4, 2.0


@dataclass(frozen=True)
class Metacells:
    """Similar cells, summed. A fit on a few hundred metacells is as good as one on the cells."""

    assignment: np.ndarray  # per cell
    exposure: np.ndarray  # per metacell
    centres: np.ndarray  # metacells × factors

    @classmethod
    def of(cls, assignment: np.ndarray, factors: np.ndarray, exposure: np.ndarray) -> Metacells:
        assignment = np.unique(assignment, return_inverse=True)[1]
        sizes = np.bincount(assignment, exposure)
        centres = membership(assignment) @ (factors * exposure[:, None].astype(np.float64)) / sizes[:, None]
        return cls(assignment, sizes.astype(np.float32), centres.astype(np.float32))

    def measured_exposure(self, missed: sp.csr_matrix, group: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Genes × metacells, without the cells of the groups that `missed` a gene. The arrays are per cell."""
        by_group = sp.csr_matrix((exposure, (group, self.assignment)), shape=(missed.shape[1], len(self.exposure)))
        return np.maximum(self.exposure - (missed @ by_group).toarray(), 0)

    @cached_property
    def middle(self) -> np.ndarray:
        return self.exposure @ self.centres / self.exposure.sum()

    @cached_property
    def axes(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigendecomposition of the Fisher information of the loadings, at unit rate."""
        centred = (self.centres - self.middle).astype(np.float64)
        information, rotation = np.linalg.eigh((centred.T * self.exposure) @ centred)
        return np.maximum(information, 0), rotation.astype(np.float32)

    @cached_property
    def design(self) -> np.ndarray:
        """Metacells × (the constant, then those directions)."""
        return np.c_[np.full(len(self.centres), CONSTANT, np.float32), (self.centres - self.middle) @ self.axes[1]]

    @cached_property
    def squares(self) -> np.ndarray:
        """The lower triangle of each metacell's outer product, as a column."""
        rows, columns = np.tril_indices(self.design.shape[1])
        return np.ascontiguousarray((self.design[:, rows] * self.design[:, columns]).T)


@dataclass(frozen=True)
class Loadings:
    weights: np.ndarray  # genes × factors
    prior_variance: np.ndarray
    freedom: np.ndarray  # effective degrees of freedom, per gene


def poisson_loadings(
    by_gene: sp.csr_matrix,
    genes: np.ndarray,
    metacells: Metacells,
    exposure: np.ndarray | None,
    prior_mean: np.ndarray,
    workers: Workers,
) -> Loadings:
    """`exposure`, genes × metacells, replaces the metacells' own where some cells did not measure a gene."""
    information, rotation = metacells.axes
    observed = product(by_gene, metacells.design[metacells.assignment], workers, genes)
    exposure = (
        np.broadcast_to(metacells.exposure, (len(genes), len(metacells.exposure))) if exposure is None else exposure
    )
    rate = observed[:, 0] / np.float32(CONSTANT) / exposure.sum(axis=1)
    start = np.c_[np.zeros(len(genes), np.float32), prior_mean @ rotation]
    expected = np.outer(rate, information).astype(np.float32)
    scores = observed[:, 1:] - rate[:, None] * (exposure @ metacells.design[:, 1:]) - expected * start[:, 1:]
    variance, freedom = _prior_variances(scores, expected)

    # At a flat rate the directions are independent, so the first step needs no solver.
    first = np.c_[start[:, 0], scores / (expected + 1 / variance[:, None])]

    def fit(part: slice) -> np.ndarray:
        return _newton(
            observed[part], rate[part, None] * exposure[part], start[part], first[part], variance[part], metacells
        )

    metacells.squares  # noqa: B018  (worked out once, before the threads need it)
    weights = np.vstack(workers.map(fit, slices(len(genes), 512), "Fitting"))
    return Loadings(weights[:, 1:] @ rotation.T, variance, freedom)


@dataclass(frozen=True)
class LocalLoadings:
    """One compartment's regressions, before its levels are shrunk. Totals are divided by their overdispersion."""

    genes: np.ndarray  # that have slopes
    table: np.ndarray  # those genes × (ceiling, intercept, slopes), which keep the expected total
    observed: np.ndarray  # per gene
    expected: np.ndarray
    kind: np.ndarray  # per gene, its bin of VARIATION_BINS, or -1 if nothing is expected


def local_loadings(
    totals: np.ndarray,
    flat: np.ndarray,
    noise: np.ndarray,
    varying: np.ndarray,
    observed: np.ndarray,
    expected: np.ndarray,
    metacells: Metacells,
) -> LocalLoadings:
    """Quasi-Poisson regression of `observed`, metacells × the `varying` genes, with `expected` as the offset.

    The first three arguments have all genes. `flat` is the totals that their levels alone would give.
    """
    noise = np.maximum(noise, 1e-3)
    seen, due = totals / noise, (flat / noise).astype(np.float32)
    due[varying] = expected.sum(axis=0) / noise[varying]
    table, spread = np.zeros((len(noise), 2 + metacells.centres.shape[1]), np.float32), np.zeros(len(noise))
    places = np.flatnonzero((seen[varying] >= 3) & (due[varying] > 0) & bool(metacells.centres.shape[1]))
    if len(genes := varying[places]):
        offsets = expected.take(places, axis=1)
        offsets *= seen[genes] / due[genes] / noise[genes]
        scores = (observed.T @ metacells.design)[places] / noise[genes, None]
        table[genes], spread[genes] = _local_slopes(scores, offsets, metacells)
    # The model so far errs most in the genes that it moves most, or that vary most here, so they get their own prior.
    moved = np.log((due + 0.1) / (flat / noise + 0.1))
    kind = np.where(due > 0, np.digitize((moved**2 + spread) * np.sign(moved), VARIATION_BINS), -1)
    return LocalLoadings(np.flatnonzero(spread), table[spread > 0], seen, due, kind.astype(np.int8))


def with_levels(
    fits: Sequence[LocalLoadings], genes: np.ndarray, workers: Workers
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each compartment's genes that are not negligible, and their (ceiling, intercept, slopes). `genes` is a mask."""
    observed, expected, kind = (
        np.array([getattr(fit, name) for fit in fits]) for name in ("observed", "expected", "kind")
    )

    def shrunk(fit: LocalLoadings) -> np.ndarray:
        ratio = np.ones(len(genes), np.float32)
        for own in (np.flatnonzero((fit.kind == number) & genes) for number in range(len(VARIATION_BINS) + 1)):
            ratio[own] = gamma_ratios(fit.observed[own], fit.expected[own])
        return ratio

    # Shrinkage adds a little to a marker wherever it is off, and takes that from its own cells. So each gene's
    # compartments of one kind are scaled to their joint total, which has the counts to be trusted.
    ratios = np.array(workers.map(shrunk, fits))
    for number in range(len(VARIATION_BINS) + 1):
        alike = (kind == number) & genes
        seen, due = ((totals * alike).sum(axis=0) + 0.2 for totals in (observed, expected * ratios))
        ratios *= np.where(alike, seen / due, 1)

    def finish(number: int) -> tuple[np.ndarray, np.ndarray]:
        fit = fits[number]
        table = np.zeros((len(genes), fit.table.shape[1]), np.float32)
        table[fit.genes] = fit.table
        table[:, :2] += np.log(ratios[number])[:, None]
        kept = np.union1d(fit.genes, np.flatnonzero(np.abs(table[:, 1]) > NEGLIGIBLE))
        return kept, table[kept]

    return workers.map(finish, range(len(fits)))


def _local_slopes(seen: np.ndarray, flat: np.ndarray, metacells: Metacells) -> tuple[np.ndarray, np.ndarray]:
    """Genes × (ceiling, intercept, slopes) that keep the totals of `flat`, and the variance of each gene's exponent.

    `seen` is the observed totals times the design, and `flat` is metacells × genes.
    """
    design = metacells.design
    due = flat.T @ design
    scores, totals = (seen - due)[:, 1:], due[:, 0] / np.float32(CONSTANT)
    information = np.maximum(flat.T @ design[:, 1:] ** 2 - due[:, 1:] ** 2 / (CONSTANT * due[:, :1]), 0)
    variance = _prior_variances(scores, information, LOCAL_VARIANCES)[0]
    first = scores / (information + 1 / variance[:, None])
    spread = (first**2 * information).sum(axis=1) / totals
    spread *= (spread > NEGLIGIBLE**2) & (spread * totals > LEAST_GAIN)
    first = np.c_[-(first * due[:, 1:]).sum(axis=1) / due[:, 0], first]
    table, matter = np.zeros((len(seen), 1 + design.shape[1]), np.float32), np.flatnonzero(spread)
    for genes in (matter[part] for part in slices(len(matter), 1024)):
        own = flat.take(genes, axis=1)
        weights = _newton(seen[genes], own.T, np.zeros_like(first[genes]), first[genes], variance[genes], metacells)
        slopes = weights[:, 1:] @ metacells.axes[1].T
        exponents = metacells.centres @ slopes.T
        highest = exponents.max(axis=0)
        ratios = multiples(exponents - highest, np.zeros(len(exponents), np.float32), True)
        top = -np.log(np.einsum("ij,ij->j", ratios, own) / totals[genes] + 1e-20)
        table[genes] = np.c_[top + HEADROOM, top - highest, slopes]
    return table, spread


def normal_loadings(
    by_gene: sp.csr_matrix, genes: np.ndarray, cells: Metacells, measured: np.ndarray | None, prior_mean: np.ndarray
) -> Loadings:
    """For logarithms: ridge regression, as a share of the gene's mean. Each metacell is one cell.

    `measured`, genes × cells, is zero where a cell did not measure a gene.
    """
    (information, rotation), design, values = cells.axes, cells.design[:, 1:], by_gene[genes]
    n_cells = np.full(len(genes), len(design)) if measured is None else measured.sum(axis=1)
    mean = row_sums(values) / n_cells
    deviation = np.sqrt(np.maximum(row_sums(with_data(values, values.data**2)) / n_cells - mean**2, 1e-6))
    scores = product(values, design) - (0 if measured is None else mean[:, None] * (measured @ design))
    expected, start = np.outer(n_cells / len(design), information), prior_mean @ rotation * (mean / deviation)[:, None]
    scores = scores / deviation[:, None] - expected * start
    variance, freedom = _prior_variances(scores, expected, 10 * PRIOR_VARIANCES)
    weights = (start + scores / (expected + 1 / variance[:, None])) * (deviation / mean)[:, None]
    return Loadings((weights @ rotation.T).astype(np.float32), variance, freedom)


def network_prior(network: sp.csr_matrix, weights: np.ndarray, trust: np.ndarray) -> np.ndarray:
    """The loadings that each gene's predictors suggest, scaled by how well that holds for the genes that we `trust`."""
    suggested = network @ weights
    slope = trust @ (suggested * weights).sum(axis=1) / max(trust @ (suggested**2).sum(axis=1), 1e-12)
    return (max(slope, 0) * suggested).astype(np.float32)


def _prior_variances(
    scores: np.ndarray, information: np.ndarray, options: np.ndarray = PRIOR_VARIANCES
) -> tuple[np.ndarray, np.ndarray]:
    """From each gene's scores at the prior's mean, and their variances. Also returns the degrees of freedom."""
    squares = scores**2
    evidence = [
        (squares / (information + 1 / v) - np.log(1 + information * v)).sum(axis=1) / 2 for v in options.tolist()
    ]
    variance = (options @ posterior(np.array(evidence))).astype(np.float32)
    return variance, (information / (information + 1 / variance[:, None])).sum(axis=1)


def _newton(
    observed: np.ndarray,
    flat: np.ndarray,
    start: np.ndarray,
    first: np.ndarray,
    variance: np.ndarray,
    metacells: Metacells,
) -> np.ndarray:
    """The posterior mode by Newton's method, in two or three steps for most genes.

    Genes are columns here, so that one instruction serves many.
    """
    design, weights, moving = metacells.design, start.T.copy(), np.arange(len(start))
    observed, flat, start, step = (np.ascontiguousarray(table.T) for table in (observed, flat, start, first))
    no_ceiling = np.full(len(design), 30, np.float32)
    for _ in range(15):
        change = design @ step
        reach = np.maximum(change.max(axis=0), -change.min(axis=0))
        weights[:, moving] += step * (MAX_STEP / np.maximum(reach, MAX_STEP))
        if not len(moving := moving[reach > TOLERANCE]):
            break
        own = weights.take(moving, axis=1)
        mean = multiples(design @ own, no_ceiling, True)
        mean *= flat.take(moving, axis=1)
        step = observed.take(moving, axis=1) - design.T @ mean - (own - start.take(moving, axis=1)) / variance[moving]
        precision = metacells.squares @ mean
        factorize(precision, 1 / variance[moving])
        forward(precision, step)
        _backward(precision, step)
    return weights.T


@kernel
def factorize(triangles: np.ndarray, ridge: np.ndarray) -> None:
    """Cholesky's factor of each column's matrix plus its ridge, in place, with the diagonal inverted."""
    rank = int(np.sqrt(2 * len(triangles)))
    for row in range(rank):
        first = row * (row + 1) // 2
        diagonal = triangles[first + row]
        for gene in range(len(ridge)):  # a little more than the ridge, for what float32 loses
            diagonal[gene] = diagonal[gene] * np.float32(1.00001) + ridge[gene]
        for column in range(row + 1):
            other = column * (column + 1) // 2
            for inner in range(column):
                _subtract(triangles[first + column], triangles[first + inner], triangles[other + inner])
            if column < row:
                _multiply(triangles[first + column], triangles[other + column])
        for gene in range(len(ridge)):
            diagonal[gene] = np.float32(1) / np.sqrt(max(diagonal[gene], ridge[gene]))


@kernel
def forward(factors: np.ndarray, right: np.ndarray) -> None:
    """Divide each column of `right` by its factor, in place."""
    for row in range(len(right)):
        first = row * (row + 1) // 2
        for inner in range(row):
            _subtract(right[row], factors[first + inner], right[inner])
        _multiply(right[row], factors[first + row])


@kernel
def _backward(factors: np.ndarray, right: np.ndarray) -> None:
    """Likewise, by the transposed factor."""
    for row in range(len(right) - 1, -1, -1):
        first = row * (row + 1) // 2
        _multiply(right[row], factors[first + row])
        for inner in range(row):
            _subtract(right[inner], factors[first + inner], right[row])


@kernel
def _subtract(target: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] -= left[at] * right[at]


@kernel
def _multiply(target: np.ndarray, factor: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] *= factor[at]
