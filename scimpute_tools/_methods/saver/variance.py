"""The variance of SAVER's gamma prior: dispersion × mean ** power, for the power that fits best."""

from __future__ import annotations

import math

import numpy as np

from ..._jit import kernel

_POISSON = 1e-5  # a dispersion that stands for none
_N_BINS = 64
_GRID = 20


def fit_variance(counts: np.ndarray, sizes: np.ndarray, means: np.ndarray) -> tuple[int, float]:
    """One gene's power and dispersion, by the negative binomial likelihood. All three arrays are per cell."""
    normalised = counts / sizes
    variance, mean = normalised.var(ddof=1), normalised.mean()
    if not variance > 0:
        return 1, _POISSON
    detected, best = counts > 0, (-np.inf, 1, _POISSON)
    expected, log_means, log_sizes = means * sizes, np.log(means), np.log(sizes)
    for power in (1,) if means.min() == means.max() else (2, 1, 0):
        # A count's variance is expected × (1 + dispersion × excess).
        log_excess = log_sizes + (power - 1) * log_means
        terms = _terms(counts, detected, expected, log_excess)
        likelihood, dispersion = _fit_dispersion(terms, variance / mean**power)
        best = max(best, (likelihood, power, dispersion))
    return best[1:]


@kernel
def _terms(counts: np.ndarray, detected: np.ndarray, expected: np.ndarray, log_excess: np.ndarray) -> np.ndarray:
    """Rows of count, expected count and excess. Zeros of like excess add up, so they are pooled into a few rows."""
    low, high = np.inf, -np.inf
    for value in log_excess:
        low, high = min(low, value), max(high, value)
    per_unit = (_N_BINS - 1) / (high - low + 1e-9)
    terms, size = np.empty((len(counts) + _N_BINS, 3)), 0
    totals, moments = np.zeros(_N_BINS), np.zeros(_N_BINS)
    for cell in range(len(counts)):
        if detected[cell]:
            terms[size, 0], terms[size, 1], terms[size, 2] = counts[cell], expected[cell], math.exp(log_excess[cell])
            size += 1
        else:
            pool = int((log_excess[cell] - low) * per_unit)
            totals[pool] += expected[cell]
            moments[pool] += expected[cell] * log_excess[cell]
    for pool in range(_N_BINS):
        if totals[pool] > 0:
            terms[size, 0], terms[size, 1], terms[size, 2] = 0, totals[pool], math.exp(moments[pool] / totals[pool])
            size += 1
    return terms[:size]


@kernel
def _likelihood(terms: np.ndarray, dispersion: float) -> float:
    """Up to a constant that depends on neither the dispersion nor the power."""
    total, product = 0.0, 1.0
    for at in range(len(terms)):
        count, expected, excess = terms[at, 0], terms[at, 1], dispersion * terms[at, 2]
        shape = expected / excess
        total -= (shape + count) * math.log(1 + excess)
        if count <= 8 and count == int(count):  # spares the slow lgamma
            for earlier in range(int(count)):
                product *= expected + earlier * excess
            if not 1e-100 < product < 1e100:
                total, product = total + math.log(product), 1.0
        else:
            total += math.lgamma(count + shape) - math.lgamma(shape) + count * math.log(excess)
    return total + math.log(product)


@kernel
def _fit_dispersion(terms: np.ndarray, limit: float) -> tuple[float, float]:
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

    low, high = best, math.log(limit)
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
