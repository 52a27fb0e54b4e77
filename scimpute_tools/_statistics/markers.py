"""Which genes differ between two sets of cells: what the model predicts, plus what the counts add to it.

The model's posterior ranks the genes and shrinks their changes. Where the factors cannot describe a gene, that
posterior is too sure, so a gene's p-value comes from its own counts.

Reads are compared as log(1 + counts per 10,000). The model's logarithms weigh dropouts heavily, and rank them worse.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import special

from .._factors.shrinkage import learned_prior, share_likelihoods, trusted_share
from .changes import Changes, typical_genes
from .sides import Sides

#: Of the part of a change that the factors miss.
EXTRA_VARIANCES = np.array([1e-4, 0.01, 0.05, 0.25, 1, 4])
#: The prior of each, at least, so that a change in one gene alone is believed.
LEAST_PRIOR = 0.005
#: A score is at most this many times the z-value of the counts.
MAX_OVER_Z = 1.5
#: The pooled dispersion counts as so many cells of the smaller side.
POOLED_CELLS = 30
#: The typical gene's change counts half where it is this many standard deviations of the genes' true changes.
HALF_SHIFT = 0.5
#: Added to a mean of counts per 10,000, so that a change from none is finite.
TRACE = 0.01


def whitened_factors(factors: np.ndarray, size: np.ndarray, signal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factors with unit Fisher information at unit rate, and directions × genes the weight of the data in each.

    That weight is the share of the counts' noise that a gene's loadings take on: the rest is shrunk away. `signal` is
    each gene's rate times the prior variance of its loadings.
    """
    centred = factors - np.average(factors, axis=0, weights=size)
    information, rotation = np.linalg.eigh((centred.T * size) @ centred)
    information = information.clip(1e-6)
    precision = np.outer(information, signal)
    return centred @ (rotation / np.sqrt(information)), precision / (precision + 1)


class Measured(NamedTuple):
    """Per gene, what the values themselves say."""

    change: np.ndarray
    noise: np.ndarray  # the variance of that change
    z: np.ndarray
    freedom: np.ndarray


def compare(sides: Sides, dispersion: np.ndarray, leverage: np.ndarray, umi: bool) -> tuple[Changes, np.ndarray]:
    """The changes of the genes that either side detects, and which those are. `leverage` is from `whitened_factors`."""
    detected = np.asarray(sides.rate.any(axis=0))
    rate, scatter, expected = (part.compress(detected, axis=1) for part in (sides.rate, sides.scatter, sides.expected))
    dispersion, is_predicted = dispersion[detected], expected.any(axis=0)
    # Counts cannot tell apart rates that give under half a molecule, so the model is not believed below that.
    floored = expected + 0.5 / sides.size.sum()
    predicted = np.log(floored[0] / floored[1])
    # The prediction is a regression on the counts, and has the part of their noise that lies along the factors.
    along = ((sides.centre[0] - sides.centre[1]) ** 2 @ leverage)[detected] / (1 / sides.size).sum()
    counting = (1 + dispersion) * (1 / (expected * sides.size).clip(0.05)).sum(axis=0)
    variance = is_predicted * along * counting
    if umi:
        measured = _of_counts(rate, scatter, sides.size, sides.n_cells, predicted, dispersion)
    else:
        measured = _of_logarithms(rate, scatter, sides.n_cells, sides.detected[:, detected])

    extra, share = measured.change - predicted, np.ones(len(predicted))
    for kind in (is_predicted, ~is_predicted):
        noise = measured.noise[kind]
        prior = learned_prior(share_likelihoods(extra[kind], noise, EXTRA_VARIANCES)) + np.float32(LEAST_PRIOR)
        share[kind] = trusted_share(extra[kind], noise, EXTRA_VARIANCES, prior)
    shrunk, error = predicted + share * extra, np.sqrt(variance * (1 - share) + share * measured.noise)
    supported = np.maximum(np.sign(shrunk) * measured.z, 0)
    score = np.sign(shrunk) * np.minimum(np.abs(shrunk) / error, MAX_OVER_Z * supported)
    significance = supported * _beyond_typical(measured, rate.sum(axis=0))
    if umi:
        # The genes in which the fit found no pattern seldom differ, so their shrunk change must stand out too.
        significance = np.where(is_predicted, significance, np.minimum(significance, np.abs(score)))
    return Changes(score, shrunk, error, 2 * special.stdtr(measured.freedom, -significance)), detected


def _beyond_typical(measured: Measured, abundance: np.ndarray) -> np.ndarray:
    """The part of each change that the typical gene lacks. When an abundant gene falls, all others seem to rise.

    They then rise alike. Where the genes' true changes spread widely, their median is no such common shift.
    """
    genes = typical_genes(abundance)
    median = np.median(measured.change[genes])
    spread = _true_variance(measured.change[genes] - median, measured.noise[genes])
    shift = median**3 / (median**2 + HALF_SHIFT**2 * spread + 1e-12)
    return np.clip(1 - shift / np.where(measured.change == 0, np.inf, measured.change), 0, 1)


def _true_variance(deviation: np.ndarray, noise: np.ndarray) -> float:
    """The variance beyond the noise at which half of the deviations lie within the normal quartiles."""
    return max(float(np.median((deviation / special.ndtri(0.75)) ** 2 - noise)), 0)


def _of_counts(
    rate: np.ndarray, scatter: np.ndarray, size: np.ndarray, n_cells: np.ndarray, change: np.ndarray, phi: np.ndarray
) -> Measured:
    """By the quasi-Poisson deviance. `change` is the model's.

    The dispersion is the model's or the measured one, whichever is larger. A few cells can agree by chance, however
    much the others vary, so a small side's dispersion is raised towards that of both sides pooled.
    """
    seen, total = rate * size, (rate * size).sum(axis=0)
    separate, pooled = scatter.sum(axis=0) / (rate / size).sum(axis=0), (scatter * size**2).sum(axis=0) / total
    inflation = np.maximum(_towards_pooled(separate, pooled, n_cells.min()), 1 + phi)
    deviance = 2 * special.xlogy(seen, seen / (total * size / size.sum())).sum(axis=0)
    z = np.sign(rate[0] - rate[1]) * np.sqrt(np.maximum(deviance, 0) / inflation)
    fitted = total * special.expit(np.array([[1], [-1]]) * (change + np.log(size[0] / size[1])))
    beyond = np.log((seen + 0.5) / (fitted + 0.5))
    # Where the counts far exceed the model, they are as sure as their own number makes them.
    noise = inflation * (1 / np.maximum(fitted, (fitted + seen) / 2).clip(0.05)).sum(axis=0)
    return Measured(change + beyond[0] - beyond[1], noise, z, _freedom(scatter, n_cells))


def _of_logarithms(rate: np.ndarray, scatter: np.ndarray, n_cells: np.ndarray, detected: np.ndarray) -> Measured:
    """By Welch's test. Zeros have no scatter, so where few of a side's cells detect a gene, it leans on Student's."""
    separate = scatter.sum(axis=0)
    pooled = (scatter * n_cells**2).sum(axis=0) / n_cells.sum() * (1 / n_cells).sum()
    variance = _towards_pooled(separate, pooled, (detected * n_cells).min(axis=0)) + 1e-12
    level = np.expm1(rate) + TRACE
    seen, difference = np.log(level[0] / level[1]), rate[0] - rate[1]
    slope = np.divide(seen, difference, out=np.exp(rate[0]) / level[0], where=np.abs(difference) > 1e-9)
    freedom = np.where(pooled > separate, n_cells.sum() - 2, _freedom(scatter, n_cells))
    return Measured(seen, variance * slope**2, difference / np.sqrt(variance), freedom)


def _towards_pooled(separate: np.ndarray, pooled: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """A variance that rests on so many cells, raised towards the pooled one."""
    return separate + POOLED_CELLS / (POOLED_CELLS + n_cells) * (pooled - separate).clip(0)


def _freedom(scatter: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """By Welch and Satterthwaite."""
    own = np.maximum(n_cells - 1, 1)
    return np.maximum(scatter.sum(axis=0) ** 2 / ((scatter**2 / own).sum(axis=0) + 1e-300), own.min())
