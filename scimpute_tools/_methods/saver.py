"""SAVER (Huang et al. 2018): the posterior of a Poisson count under a gamma prior that other genes predict."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.model import Estimate, Fit, status_of
from .._jit import kernel
from .._numerics.products import product
from .._numerics.sparse import per_entry, row_minima, with_data
from .._numerics.workers import slices
from .poisson_lasso import N_FOLDS, Design, fit_lassos

#: Cells that the priors are learned from.
SAMPLE_SIZE = 3000

_POISSON = 1e-5  # a dispersion that stands for none
_N_BINS = 64
_GRID = 20
_SMALL = 8  # a whole count up to this spares the slow lgamma

#: From `_terms`. Rows of (count, expected count, excess) for the logarithms, and of (expected count, step × excess)
#: for the rising products of small counts; and how many of the first rows are single large counts.
_Terms = tuple[np.ndarray, np.ndarray, int]


@dataclass(frozen=True)
class Posterior:
    genes: np.ndarray
    mean_depth: float
    flat_means: np.ndarray  # per gene: the prior mean without a lasso
    powers: np.ndarray
    dispersions: np.ndarray
    predicted: np.ndarray  # the places among `genes` of those with a lasso
    predictor_genes: np.ndarray
    coefficients: sp.csr_matrix  # predicted × (log1p of the predictors' counts, 1, log size factor)
    log_range: np.ndarray  # 2 × predicted: of the sample's prior means, beyond which none is extrapolated

    def predict(self, cells: Cells) -> Estimate:
        return Estimate(self._moments(cells, errors=False))

    def standard_errors(self, cells: Cells) -> np.ndarray:
        """Cells × all genes, on the scale of the input; 0 for a gene without a model."""
        unit = cells.unit[:, None].astype(np.float32)
        errors = self._moments(cells, errors=True) * unit
        if cells.scale.kind == "log":  # to first order
            errors /= (1 + self._moments(cells, errors=False) * unit) * np.float32(np.log(cells.scale.base))
        result = np.zeros(cells.counts.shape, np.float32)
        result[:, self.genes] = errors
        return result

    def _moments(self, cells: Cells, errors: bool) -> np.ndarray:
        counts, one_count = _as_counts(cells)
        sizes = (cells.depth / one_count / self.mean_depth).astype(np.float32)
        logged = counts[:, self.predictor_genes].log1p().T.toarray(order="C")
        log_means = product(self.coefficients, np.vstack([logged, np.ones_like(sizes), np.log(sizes)]))
        np.exp(np.clip(log_means, *self.log_range[:, :, None], out=log_means), out=log_means)
        means = np.repeat(self.flat_means[:, None], len(cells), axis=1)
        means[self.predicted] = log_means
        means = np.ascontiguousarray(means.T)
        values = counts[:, self.genes].toarray()
        _update(values, means, sizes, one_count, self.powers, self.dispersions, errors)
        return values


@kernel
def _update(
    counts: np.ndarray,
    means: np.ndarray,
    sizes: np.ndarray,
    one_count: np.ndarray,
    powers: np.ndarray,
    dispersions: np.ndarray,
    errors: bool,
) -> None:
    """Replace each count by its posterior mean or standard deviation, at the cell's own depth."""
    one = np.float32(1)
    for cell in range(len(counts)):
        size = sizes[cell]
        worth = np.float32(sizes[cell] * one_count[cell])
        for gene in range(counts.shape[1]):
            mean = means[cell, gene]
            power = powers[gene]
            rate = (mean if power == 0 else one) / (dispersions[gene] * (mean if power == 2 else one))
            shape = counts[cell, gene] + mean * rate
            counts[cell, gene] = worth * (np.sqrt(shape) if errors else shape) / (size + rate)


def fit_saver(dataset: Dataset) -> Fit:
    dataset.require(2 * N_FOLDS, 2)
    sample = dataset.sample(SAMPLE_SIZE)
    counts, one_count = _as_counts(sample)
    depths = sample.depth / one_count
    design = Design.of(counts, depths / depths.mean())
    genes = np.flatnonzero(dataset.wanted & (counts.getnnz(axis=0) > 0))
    sizes = design.sizes
    log_sizes = np.log(sizes)
    with_lasso, coefficients, chosen = fit_lassos(design, dataset.wanted, dataset.rng(), dataset.workers)
    flat_means, powers, dispersions, lowest, highest = np.empty((5, len(genes)), np.float32)

    def fit_variances(part: slice) -> None:
        observed = design.counts[genes[part]].toarray()
        has_lasso = np.isin(genes[part], with_lasso)
        flat_means[part] = (observed / sizes).mean(axis=1)
        log_means = np.repeat(np.log(flat_means[part, None]), len(sizes), axis=1)
        log_means[has_lasso] = product(coefficients[np.isin(with_lasso, genes[part])], design.dense)
        np.clip(log_means, -25, 25, out=log_means)
        lowest[part] = log_means.min(axis=1)
        highest[part] = log_means.max(axis=1)
        for gene, (gene_counts, logs) in enumerate(zip(observed, log_means, strict=True), part.start):
            powers[gene], dispersions[gene] = fit_variance(gene_counts, sizes, log_sizes, np.exp(logs), logs)

    dataset.workers.map(fit_variances, slices(len(genes), 64), "Fitting variances")
    predicted = np.searchsorted(genes, with_lasso)
    log_range = np.array([lowest, highest])[:, predicted]
    slopes = design.unstandardised(coefficients)
    model = Posterior(genes, depths.mean(), flat_means, powers, dispersions, predicted, design.genes, slopes, log_range)
    status = status_of(genes, dataset.wanted, "too rare")
    return Fit(model, status, chosen={**chosen, "n_predicted": len(predicted)}, layers={"se": model.standard_errors})


def _as_counts(cells: Cells) -> tuple[sp.csr_matrix, np.ndarray]:
    """Counts, and what one is worth. Read as Poisson counts, TPM would make every zero look certain, so where the
    counts cannot be had back, a cell's smallest value stands for one.
    """
    if cells.scale.kind == "counts" or cells.scale.recovered:
        return cells.counts, np.ones(len(cells), np.float32)
    smallest = row_minima(cells.counts)
    return with_data(cells.counts, cells.counts.data / per_entry(cells.counts, smallest)), smallest


@kernel
def fit_variance(
    counts: np.ndarray, sizes: np.ndarray, log_sizes: np.ndarray, means: np.ndarray, log_means: np.ndarray
) -> tuple[int, float]:
    """A gene's prior variance, dispersion × mean ** power, by negative binomial likelihood. Arrays are per cell."""
    mean, variance, is_flat = 0.0, 0.0, True
    for cell in range(len(counts)):
        mean += counts[cell] / sizes[cell]
        is_flat &= log_means[cell] == log_means[0]
    mean /= len(counts)
    for cell in range(len(counts)):
        variance += (counts[cell] / sizes[cell] - mean) ** 2 / (len(counts) - 1)
    best = (-np.inf, 1, _POISSON)
    log_excess = np.empty(len(counts), np.float32)
    for power in (2, 1, 0):
        if variance > 1e-12 * mean**2 and (power == 1 or not is_flat):
            # A count's variance is expected × (1 + dispersion × excess).
            for cell in range(len(counts)):
                log_excess[cell] = log_sizes[cell] + np.float32(power - 1) * log_means[cell]
            likelihood, dispersion = _fit_dispersion(_terms(counts, sizes, means, log_excess), variance / mean**power)
            if likelihood > best[0]:
                best = likelihood, power, dispersion
    return best[1], best[2]


@kernel
def _terms(counts: np.ndarray, sizes: np.ndarray, means: np.ndarray, log_excess: np.ndarray) -> _Terms:
    """Small counts of like excess add up under their logarithm, and so do their expected counts."""
    low, high = np.float32(np.inf), np.float32(-np.inf)
    for value in log_excess:
        low, high = value if value < low else low, value if value > high else high
    per_unit = np.float32((_N_BINS - 1) / (high - low + 1e-6))
    bins = np.zeros((_N_BINS, 2, 2))
    logs, rising = np.empty((len(counts) + 2 * _N_BINS, 3)), np.empty((_SMALL * len(counts), 2))
    n_large = n_rising = 0
    for cell in range(len(counts)):
        count = counts[cell]
        expected = np.float64(means[cell] * sizes[cell])
        place = log_excess[cell]
        if count > _SMALL or count != int(count):
            logs[n_large, 0] = count
            logs[n_large, 1] = expected
            logs[n_large, 2] = math.exp(place)
            n_large += 1
            continue
        slot = np.uint32((place - low) * per_unit)
        bins[slot, 0, 0] += count
        bins[slot, 0, 1] += count * place
        bins[slot, 1, 0] += expected
        bins[slot, 1, 1] += expected * place
        for step in range(1, int(count)):
            rising[n_rising, 0] = expected
            rising[n_rising, 1] = step * math.exp(place)
            n_rising += 1
    size = n_large
    for number in range(_N_BINS):
        for kind in range(2):
            if bins[number, kind, 0] > 0:
                logs[size, kind] = bins[number, kind, 0]
                logs[size, 1 - kind] = 0
                logs[size, 2] = math.exp(bins[number, kind, 1] / bins[number, kind, 0])
                size += 1
    return logs[:size], rising[:n_rising], n_large


@kernel
def _likelihood(terms: _Terms, dispersion: float) -> float:
    """Up to a constant that depends on neither the dispersion nor the power."""
    logs, rising, n_large = terms
    total, product = 0.0, 1.0
    for at in range(len(logs)):
        count = logs[at, 0]
        excess = dispersion * logs[at, 2]
        shape = logs[at, 1] / excess
        total -= (shape + count) * math.log(1 + excess)
        if at < n_large:
            total += math.lgamma(count + shape) - math.lgamma(shape) + count * math.log(excess)
    for at in range(len(rising)):
        product *= rising[at, 0] + dispersion * rising[at, 1]
        if not 1e-100 < product < 1e100:
            total = total + math.log(product)
            product = 1.0
    return total + math.log(product)


@kernel
def _fit_dispersion(terms: _Terms, limit: float) -> tuple[float, float]:
    """The likelihood and the dispersion: the most likely one, or a weighted mean if Poisson fits about as well."""
    golden = (3 - math.sqrt(5)) / 2
    low, high = math.log(min(_POISSON, limit / 1000)), math.log(limit)
    best = high - golden * (high - low)
    peak = _likelihood(terms, math.exp(best))
    for _ in range(15):
        trial = best + golden * (high - best if high - best > best - low else low - best)
        value = _likelihood(terms, math.exp(trial))
        if value > peak:
            best, trial, peak = trial, best, value
        low, high = (low, trial) if trial > best else (trial, high)
    if peak - _likelihood(terms, _POISSON) >= 0.5:
        return peak, math.exp(best)

    low = best
    high = math.log(limit)
    if _likelihood(terms, limit) < peak - 10:
        for _ in range(8):
            middle = (low + high) / 2
            low, high = (middle, high) if _likelihood(terms, math.exp(middle)) > peak - 10 else (low, middle)
    total = weighted = 0.0
    for point in range(_GRID):
        dispersion = math.exp(high) * math.expm1(math.expm1((point + 0.5) / _GRID) / 2)
        weight = math.exp(_likelihood(terms, dispersion) - peak)
        total, weighted = total + weight, weighted + weight * dispersion
    dispersion = weighted / total if total > 0 else math.exp(best)
    return _likelihood(terms, dispersion), dispersion
