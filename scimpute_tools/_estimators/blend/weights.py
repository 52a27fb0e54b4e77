"""Per gene: how much to trust each predictor, and how much the cell's own count."""

from __future__ import annotations

import numpy as np

from ..._jit import kernel

#: The weights start equal, and that start counts as much as this many molecules.
PRIOR_COUNT = 5.0
ROUNDS = 20
#: EM creeps when the predictors are alike. Any step below twice its own still converges.
STEP = 1.8

_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(8)


@kernel
def mixture_weights(shares: np.ndarray, values: np.ndarray, indptr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights (predictors × genes) of highest Poisson likelihood, and the blended share at each non-zero.

    `shares` is predictors × non-zeros, sorted by gene: the share of the gene's total that a predictor expects there.
    Shares sum to one over the cells, so the zeros drop out of the likelihood.
    """
    n_predictors = len(shares)
    weights = np.empty((n_predictors, len(indptr) - 1), np.float32)
    blended = np.empty(len(values), np.float32)
    weight = np.empty(n_predictors, np.float32)
    for gene in range(len(indptr) - 1):
        start, end = indptr[gene], indptr[gene + 1]
        counts, blend = values[start:end], blended[start:end]
        weight[:] = 1 / n_predictors
        for step in range(ROUNDS + 1):
            blend[:] = 0
            for predictor in range(n_predictors):
                own, factor = shares[predictor][start:end], weight[predictor]
                for entry in range(len(blend)):
                    blend[entry] += factor * own[entry]
            if step == ROUNDS:
                break
            for entry in range(len(blend)):
                blend[entry] = counts[entry] / blend[entry]
            total = 0.0
            for predictor in range(n_predictors):
                own, claimed = shares[predictor][start:end], np.float32(0)
                for entry in range(len(blend)):
                    claimed += own[entry] * blend[entry]
                weight[predictor] *= (claimed + PRIOR_COUNT / n_predictors / weight[predictor]) ** STEP
                total += weight[predictor]
            for predictor in range(n_predictors):
                weight[predictor] /= total
        for predictor in range(n_predictors):
            weights[predictor, gene] = weight[predictor]
    return weights, blended


@kernel
def dispersions(expected: np.ndarray, counts: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Per gene, the φ of highest likelihood, where a count is negative binomial with variance (1 + φ) × its mean.

    A cell's true mean, given its count y and the prediction μ, is then expected to be (μ + φy) / (1 + φ). The arguments
    hold the non-zeros, sorted by gene. Over all cells, a gene's predictions must sum to its counts.
    """
    found = np.empty(len(indptr) - 1, np.float32)
    # The likelihood has a term log(μ + jφ) for each j below y. Long runs of j are summed by quadrature.
    steps, means, repeats = np.empty((3, 8 * np.diff(indptr).max()), np.float32)
    for gene in range(len(found)):
        total, n_terms = 0.0, 0
        for entry in range(indptr[gene], indptr[gene + 1]):
            total += counts[entry]
            further = np.rint(counts[entry]) - 1
            for step in range(int(min(further, 8))):
                steps[n_terms] = step + 1 if further <= 8 else 0.5 + further * (1 + _NODES[step]) / 2
                repeats[n_terms] = 1 if further <= 8 else further * _NODE_WEIGHTS[step] / 2
                means[n_terms] = expected[entry]
                n_terms += 1
        low, high = np.log(1e-3), np.log(1e3)
        for _ in range(12):
            phi = np.exp((low + high) / 2)
            rise, narrow = np.float32(0), np.float32(phi)
            for term in range(n_terms):
                rise += repeats[term] * steps[term] / (means[term] + steps[term] * narrow)
            if rise > total * (1 / phi - np.log1p(phi) / phi**2):
                low = np.log(phi)
            else:
                high = np.log(phi)
        found[gene] = np.exp((low + high) / 2)
    return found
