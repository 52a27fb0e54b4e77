"""The numerical steps of the published methods, against scipy, scikit-learn and the conditions for a minimum."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import cell_types, dense
from scipy import optimize, special, stats

from scimpute_tools._dropouts.mixture import ZERO, _gamma_shape, probability
from scimpute_tools._methods.drimpute import _embed
from scimpute_tools._methods.knn_smoothing import _stabilised
from scimpute_tools._methods.poisson_lasso import Design, fit_at
from scimpute_tools._methods.saver import fit_variance
from scimpute_tools._methods.scimpute import Predictors
from scimpute_tools._methods.scrabble import _row_basis, complete


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.mark.parametrize("shape", [(60, 200), (150, 40), (300, 600)])
def test_nnls(rng, shape):
    """Genes range from rare to common. The first cell is regressed on some of the others, two of which are equal."""
    excess = rng.uniform(1, 4, shape).astype(np.float32) * (rng.random(shape) < rng.random(shape[1]) ** 3)
    excess[2] = excess[1]
    reliable, neighbors = rng.random(shape[1]) < 0.8, np.r_[1, 2, 3 + rng.permutation(shape[0] - 3)[:-10]]
    cells, used = sp.csr_matrix(excess), len(neighbors) - 5
    weights = Predictors.of(cells).weights(cells[:1], reliable[None], neighbors[None], np.array([used]))[0]
    design, response = excess[neighbors[:used]][:, reliable] + ZERO, excess[0, reliable] + ZERO
    assert weights.min() >= 0
    assert not weights[used:].any()
    residual = np.linalg.norm(weights[:used] @ design - response)
    assert residual == pytest.approx(optimize.nnls(design.T, response)[1], abs=0.01)


@pytest.mark.parametrize("rate", [2, 30, 4000])
def test_dropout_probability_is_the_gamma_parts_share(rng, rate):
    values = rng.uniform(0.01, 3, 200)
    dropout, expressed = 0.3 * stats.gamma.pdf(values, 20, scale=1 / rate), 0.7 * stats.norm.pdf(values, 2, 0.5)
    found = probability(values, np.array([[np.nan] * 5, [0.3, 20, rate, 2, 0.5]]), np.ones(200, np.int64))
    np.testing.assert_allclose(found, dropout / (dropout + expressed), rtol=1e-8, atol=1e-300)


@pytest.mark.parametrize("shape", [0.05, 0.5, 3, 19])
def test_gamma_shape(shape):
    assert _gamma_shape(np.log(shape) - special.digamma(shape)) == pytest.approx(shape, rel=1e-4)


def test_spearman_embedding(rng):
    values = cell_types().X
    distances = 1 - stats.spearmanr(dense(values), axis=1).statistic
    expected = np.linalg.svd(stats.zscore(distances, axis=0))[2][:8].T
    embedding, points = _embed(values, True, values.shape[1], rng)
    np.testing.assert_allclose(np.abs(points), np.abs(expected), atol=1e-3)
    np.testing.assert_allclose(embedding(values), points, atol=0.02)


def test_pooled_cells_are_stabilised(rng):
    counts, neighbors = rng.poisson(0.4, (30, 50)), rng.integers(30, size=(10, 3))
    pooled = counts[:10] + counts[neighbors].sum(axis=1)
    scaled, sample = 70 * pooled / pooled.sum(axis=1, keepdims=True), sp.csr_matrix(counts, dtype=np.float32)
    found = _stabilised(sample[:10], sample, neighbors, 70.0).toarray()
    np.testing.assert_allclose(found, np.sqrt(scaled) + np.sqrt(scaled + 1) - 1, rtol=1e-5)


@pytest.mark.parametrize("n_cells", [300, 2000])  # with more, the Hessian is estimated from some of them
def test_poisson_lasso_reaches_its_minimum(rng, n_cells):
    sizes = rng.lognormal(0, 0.3, n_cells).astype(np.float32)
    counts = rng.poisson(sizes * rng.lognormal(rng.normal(0, 0.7, n_cells), 0.7, (40, n_cells)))
    standardised = stats.zscore(np.log((counts + 1) / sizes), axis=1)
    response = rng.poisson(sizes * np.exp(0.6 * standardised[0] - 0.4 * standardised[1] + 0.3 * standardised[2]))
    counts[2], response = response, response / sizes  # a gene must not predict itself
    found = fit_at(Design.of(sp.csr_matrix(counts.T, dtype=np.float32), sizes), np.full(40, 0.1), np.array([2]))
    found = found.toarray()[0]
    predictors = np.vstack([standardised, np.ones(n_cells)])
    others = np.delete(predictors, 2, axis=0).astype(np.float64)
    penalty = 0.1 * np.abs(others[:-1] @ (response - response.mean())).max() / n_cells

    def objective(coefficients):
        linear = coefficients @ others
        return np.mean(np.exp(linear) - response * linear)

    # Positive and negative parts make the penalty smooth.
    weights = np.tile(np.r_[np.full(39, penalty), 0], 2)
    best = optimize.minimize(lambda x: objective(x[:40] - x[40:]) + weights @ x, np.zeros(80), bounds=[(0, None)] * 80)
    assert found[2] == 0
    np.testing.assert_allclose(np.delete(found, 2), best.x[:40] - best.x[40:], atol=0.01)


@pytest.mark.parametrize("power", [0, 1, 2])
def test_prior_variance_is_the_most_likely_one(rng, power):
    means, sizes = rng.lognormal(0.5, 1, 3000), rng.lognormal(0, 0.4, 3000)
    counts = rng.poisson(sizes * rng.gamma(means ** (2 - power) / 0.7, 0.7 * means ** (power - 1)))

    def cost(dispersion):
        rate = means ** (1 - power) / dispersion
        return -stats.nbinom.logpmf(counts, means * rate, rate / (rate + sizes)).sum()

    expected = optimize.minimize_scalar(cost, bounds=(0.01, 5)).x
    arrays = np.array([counts, sizes, np.log(sizes), means, np.log(means)], np.float32)
    assert fit_variance(*arrays) == (power, pytest.approx(expected, rel=0.01))


def test_proportional_genes_are_completed_as_they_would_be_apart(rng):
    """Most genes are detected in one cell or none. Every tenth has a bulk value, and so needs a row of its own."""
    measured = (1e4 * rng.poisson(rng.lognormal(-3, 1.5, (500, 1)), (500, 20))).astype(np.float32)
    missing, settings = np.where(np.arange(500) % 10, np.nan, 3e4), (1.0, 1e-5, 1e-4, 20)
    basis, lacking = _row_basis(sp.csr_matrix(measured), missing)
    assert basis.shape[1] < measured.any(axis=1).sum()
    found = basis @ complete(basis.T @ measured, lacking, *settings)
    np.testing.assert_allclose(found, complete(measured, missing, *settings), rtol=1e-3, atol=1)


def test_completion_recovers_a_low_rank_matrix(rng):
    truth = rng.gamma(2, 1, (60, 2)) @ rng.gamma(2, 1, (2, 50))
    measured = (truth * (rng.random(truth.shape) < 0.8)).astype(np.float32)
    completed = complete(measured, np.full(60, np.nan), 0.1, 0.0, 0.01, 300)
    assert np.linalg.norm(completed - truth) < 0.02 * np.linalg.norm(truth)
