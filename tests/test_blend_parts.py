"""The default method's parts, against scipy, scikit-learn and brute force."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from scipy import optimize, stats
from sklearn.decomposition import PCA

from scimpute_tools._atlas import Placed
from scimpute_tools._atlas.embedding import fit_projection
from scimpute_tools._atlas.evidence import structure_pvalues
from scimpute_tools._atlas.landmarks import fit_landmarks
from scimpute_tools._engine.merge import merge
from scimpute_tools._engine.products import product
from scimpute_tools._estimators.blend import predictors, weights


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.mark.parametrize("width", [0, 7, 32, 75])
def test_product(rng, width):
    left, table = sp.random(30, 50, density=0.1, format="csr", random_state=rng), rng.normal(size=(50, width))
    for form in (left, left.toarray()):
        np.testing.assert_allclose(product(form, table), left @ table, atol=1e-5)


@pytest.mark.parametrize("keep_measured", [True, False])
@pytest.mark.parametrize("as_dense", [True, False])
def test_merge(rng, keep_measured, as_dense):
    given = rng.poisson(0.4, (20, 30)).astype(np.float32)
    genes = np.flatnonzero(rng.random(30) < 0.5)
    values = rng.choice(np.array([0, 0.5, 2.5, -1, np.nan, np.inf], np.float32), (20, len(genes)))
    expected, usable = given.copy(), np.where(np.isfinite(values) & (values > 0), values, 0)
    expected[:, genes] = np.where(keep_measured & (given[:, genes] > 0), given[:, genes], usable)
    result, n_filled = merge(sp.csr_matrix(given), values, genes, keep_measured, as_dense)
    np.testing.assert_array_equal(result if as_dense else result.toarray(), expected)
    assert n_filled == ((given == 0) & (expected > 0)).sum()
    assert as_dense or (result.has_canonical_format and result.nnz == np.count_nonzero(expected))


def test_projection_finds_the_principal_components(rng):
    values = rng.normal(size=(200, 3)) * [9, 6, 3] @ rng.normal(size=(3, 80)) + rng.normal(5, 1, (200, 80))
    features, used = sp.csr_matrix(values, dtype=np.float32), np.arange(80) % 4 > 0
    points = fit_projection(features, features.T.tocsr(), used, rng)(features)
    np.testing.assert_allclose(np.abs(points[:, :3]), np.abs(PCA(3).fit_transform(values[:, used])), atol=0.05)


@pytest.mark.parametrize(("mean", "dispersion"), [(0.03, 0.01), (0.03, 3), (1, 0.01), (1, 3), (20, 1)])
def test_pvalues_are_calibrated_without_structure(mean, dispersion):
    rng = np.random.default_rng(0)
    kind = rng.choice(4, 600, p=[0.5, 0.3, 0.18, 0.02])
    points = (3 * rng.normal(size=(4, 20))[kind] + rng.normal(size=(600, 20))).astype(np.float32)
    size = rng.lognormal(0.4 * (kind == 1), 0.4)
    counts = rng.poisson(mean * size * rng.gamma(1 / dispersion, dispersion, (5000, 600)))
    pvalues = structure_pvalues(sp.csr_matrix(counts[counts.any(1)], dtype=np.float32), size, points, np.zeros(600))
    assert 0.02 < (pvalues < 0.05).mean() < 0.08
    assert (pvalues < 0.001).mean() < 0.004


def placed(rng):
    size = rng.uniform(1, 3, 150).astype(np.float32)
    counts = sp.csr_matrix(rng.poisson(size[:, None], (150, 6)), dtype=np.float32)
    return Placed(size, rng.normal(size=(150, 5)).astype(np.float32), counts, None, np.ones(150, bool), None)


def evaluated(linear, sample):
    return (
        linear.loadings @ linear.table[: linear.loadings.shape[1]] - linear.own_weight[:, None] * sample.own.toarray()
    )


def test_regression_equals_refitting_without_the_cell(rng):
    sample = placed(rng)
    rates = evaluated(list(predictors.LowRank.fit(sample, sample.own.T.tocsr()).rates(sample))[-1], sample)
    design, root = np.c_[np.ones(150), sample.points], np.sqrt(sample.size)[:, None]
    for cell in range(5):
        rest = np.arange(150) != cell
        coefficients = np.linalg.lstsq((design * root)[rest], (sample.own.toarray() / root)[rest])[0]
        np.testing.assert_allclose(rates[cell], design[cell] @ coefficients, atol=1e-4)


def test_neighbors_do_not_see_the_cells_own_counts(rng):
    sample = placed(rng)
    landmarks, changed = fit_landmarks(sample.points, rng), sample.own.toarray()
    changed[0] += 50
    other = replace(sample, own=sp.csr_matrix(changed))
    first, second = (
        np.array(
            [
                evaluated(linear, one)
                for linear in predictors.Neighbors.fit(landmarks, one, one.own.T.tocsr()).rates(one)
            ]
        )
        for one in (sample, other)
    )
    np.testing.assert_allclose(first[:, 0], second[:, 0], atol=1e-3)
    assert (second[:, 1:] - first[:, 1:]).max() > 0.5


def test_weights_find_the_planted_mixture(rng):
    shares = rng.dirichlet(np.full(3000, 0.5), 3).astype(np.float32) + 1e-9
    counts = rng.poisson(50_000 * np.array([0.7, 0.3, 0]) @ shares).astype(np.float32)
    seen = counts > 0
    found, _ = weights.mixture_weights(shares[:, seen].copy(), counts[seen], np.array([0, seen.sum()], np.int32))
    np.testing.assert_allclose(found[:, 0], [0.7, 0.3, 0], atol=0.02)


@pytest.mark.parametrize(("mean", "phi"), [(0.3, 0.4), (30, 3)])
def test_dispersion_maximises_scipys_likelihood(rng, mean, phi):
    expected = rng.gamma(2, mean / 2, 4000)
    counts = rng.poisson(rng.gamma(expected / phi, phi))
    expected *= counts.sum() / expected.sum()
    best = optimize.minimize_scalar(
        lambda p: -stats.nbinom.logpmf(counts, expected / p, 1 / (1 + p)).sum(), bounds=(0.01, 30)
    )
    seen = counts > 0
    found = weights.dispersions(
        np.float32(expected[seen]), np.float32(counts[seen]), np.array([0, seen.sum()], np.int32)
    )
    assert found[0] == pytest.approx(best.x, rel=0.03)
