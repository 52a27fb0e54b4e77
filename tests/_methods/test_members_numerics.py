"""The numerical steps of the published methods, against scipy, scikit-learn and the conditions for a minimum."""

import numpy as np
import pytest
from helpers import cell_types, dense
from scipy import optimize, special, stats
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

from scimpute_tools._dropouts.mixture.em import _gamma_shape
from scimpute_tools._methods.drimpute import _embed, _ranks
from scimpute_tools._methods.saver.lasso import fit_at
from scimpute_tools._methods.saver.variance import fit_variance
from scimpute_tools._methods.scimpute.nnls import nnls
from scimpute_tools._methods.scrabble import complete
from scimpute_tools._numerics.components import principal_components
from scimpute_tools._numerics.hartigan import kmeans
from scimpute_tools._numerics.neighbors import nearest


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.mark.parametrize("k", [1, 7, 59])
def test_nearest(rng, k):
    points = rng.normal(size=(60, 4))
    expected = cdist(points, points).argsort(axis=1)[:, 1 : k + 1]
    np.testing.assert_array_equal(nearest(points, points, k, own=np.arange(60)), expected)


def test_principal_components(rng):
    values = cell_types().X
    _, scores = principal_components(values, 2, rng)
    np.testing.assert_allclose(np.abs(scores), np.abs(PCA(2, svd_solver="full").fit_transform(dense(values))), atol=0.1)


def test_kmeans_is_as_good_as_scikit_learn(rng):
    points = rng.normal(size=(200, 10))
    labels = kmeans(points, 8, 10, rng)
    scatter = sum(points[labels == label].var(axis=0).sum() * np.sum(labels == label) for label in range(8))
    assert scatter <= KMeans(8, n_init=10, random_state=0).fit(points).inertia_


@pytest.mark.parametrize("shape", [(60, 200), (150, 40)])
def test_nnls(rng, shape):
    design = rng.poisson(0.6, shape).astype(np.float32)
    design[1] = design[0]
    response = rng.gamma(3, 1, shape[1]).astype(np.float32)
    weights = nnls(design, response)
    assert weights.min() >= 0
    assert np.linalg.norm(weights @ design - response) == pytest.approx(optimize.nnls(design.T, response)[1], abs=0.05)


@pytest.mark.parametrize("shape", [0.05, 0.5, 3, 19])
def test_gamma_shape(shape):
    assert _gamma_shape(np.log(shape) - special.digamma(shape)) == pytest.approx(shape, rel=1e-4)


def test_spearman_embedding(rng):
    values = cell_types().X
    distances = 1 - stats.spearmanr(dense(values), axis=1).statistic
    expected = np.linalg.svd(stats.zscore(distances, axis=0))[2][:8].T
    embedding, points = _embed(values, _ranks, values.shape[1], rng)
    np.testing.assert_allclose(np.abs(points), np.abs(expected), atol=1e-3)
    np.testing.assert_allclose(embedding(values), points, atol=0.02)


def test_poisson_lasso_reaches_its_minimum(rng):
    standardised = stats.zscore(rng.normal(size=(40, 300)) + rng.normal(size=300), axis=1)
    response = rng.poisson(np.exp(0.6 * standardised[0] - 0.4 * standardised[1] + 0.3 * standardised[2]))
    predictors = np.vstack([standardised, np.ones(300)]).astype(np.float32)
    found = fit_at(predictors, response[None].astype(np.float32), np.array([2]), np.array([0.1]))[0]
    others = np.delete(predictors, 2, axis=0).astype(np.float64)
    penalty = 0.1 * np.abs(others[:-1] @ (response - response.mean())).max() / 300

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
    assert fit_variance(counts.astype(np.float64), sizes, means) == (power, pytest.approx(expected, rel=0.01))


def test_completion_recovers_a_low_rank_matrix(rng):
    truth = rng.gamma(2, 1, (60, 2)) @ rng.gamma(2, 1, (2, 50))
    measured = (truth * (rng.random(truth.shape) < 0.8)).astype(np.float32)
    completed = complete(measured, np.full(60, np.nan), 0.1, 0.0, 0.01, 300)
    assert np.linalg.norm(completed - truth) < 0.02 * np.linalg.norm(truth)
