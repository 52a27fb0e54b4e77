"""The factor model's parts, against scipy, scikit-learn and brute force."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy import optimize, stats
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from scimpute_tools._engine.fill import merge
from scimpute_tools._engine.matrix import Matrix, read_columns
from scimpute_tools._factors import loadings, summary
from scimpute_tools._factors.evidence import Similarity, structure_pvalues
from scimpute_tools._factors.genes import multiples
from scimpute_tools._factors.groups import shrunk_ratios
from scimpute_tools._factors.landmarks import landmark_shares
from scimpute_tools._factors.metacells import Metacells
from scimpute_tools._factors.sample import Features
from scimpute_tools._numerics.products import product
from scimpute_tools._numerics.sparse import take_rows, transposed
from scimpute_tools._numerics.workers import Workers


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


def test_transposing_and_reading_columns(rng):
    matrix, columns = sp.random(70, 50, density=0.1, format="csr", dtype="f", random_state=rng), rng.permutation(50)[:7]
    turned = transposed(matrix, Workers(3))
    assert turned.has_canonical_format
    assert (turned != matrix.T).nnz == 0
    for form in (matrix, matrix.toarray()):
        assert (read_columns(Matrix(form), columns, Workers(2)) != matrix[:, columns]).nnz == 0


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
@pytest.mark.parametrize("places", [[], [4], [2, 3, 4], [5, -1, 0, 5], [-1, -1]])
def test_taking_rows(rng, places, dtype):
    values, places = rng.poisson(0.7, (6, 9)).astype(dtype), np.array(places, int)
    expected = np.vstack([values, np.zeros(9)])[places]
    np.testing.assert_array_equal(take_rows(values, places), expected)
    np.testing.assert_array_equal(take_rows(sp.csr_matrix(values), places).toarray(), expected)


def test_the_map_is_the_principal_components(rng):
    values = rng.normal(size=(200, 3)) * [9, 6, 3] @ rng.normal(size=(3, 80)) + rng.normal(5, 1, (200, 80))
    features, used = sp.csr_matrix(values, dtype=np.float32), np.arange(80) % 4 > 0
    points = Features(features, features.T.tocsr()).components(used, rng.standard_normal((200, 32), np.float32), 4)[1]
    np.testing.assert_allclose(
        np.abs(points - points.mean(0))[:, :3], np.abs(PCA(3).fit_transform(values[:, used])), atol=0.05
    )


def test_shares_fall_to_zero_at_the_next_landmark(rng):
    points, centres = rng.standard_normal((40, 5), np.float32), rng.standard_normal((30, 5), np.float32)
    distances = ((points[:, None] - centres) ** 2).sum(2)
    expected = np.maximum(np.sort(distances)[:, [6]] - distances, 0)
    found = landmark_shares(points, centres, 6)
    np.testing.assert_array_equal(found.indices[::6], distances.argmin(1))
    np.testing.assert_allclose(found.toarray(), expected / expected.sum(1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize("umi", [True, False])
@pytest.mark.parametrize("n_groups", [1, 30])
@pytest.mark.parametrize(("mean", "dispersion"), [(0.03, 0.01), (0.03, 3), (1, 0.01), (1, 3), (20, 1)])
def test_pvalues_are_calibrated_without_structure(mean, dispersion, n_groups, umi):
    """The groups differ in every gene, and on the map."""
    rng = np.random.default_rng(0)
    kind, group = rng.choice(4, 600, p=[0.5, 0.3, 0.18, 0.02]), np.arange(600) % n_groups
    points = 3 * rng.normal(size=(4, 20))[kind] + rng.normal(size=(n_groups, 20))[group] + rng.normal(size=(600, 20))
    size = rng.lognormal(0.4 * (kind == 1), 0.4)
    levels = mean * rng.lognormal(0, 0.4 * (n_groups > 1), (5000, n_groups))[:, group]
    counts = rng.poisson(levels * size * rng.gamma(1 / dispersion, dispersion, (5000, 600)))
    by_gene, genes = sp.csr_matrix(counts, dtype=np.float32), np.flatnonzero(counts.any(1))
    similarity = Similarity.of(points.astype(np.float32), size, group, None if umi else np.zeros(600))
    pvalues = structure_pvalues(by_gene, genes, similarity)
    assert 0.02 < (pvalues < 0.05).mean() < 0.08
    assert (pvalues < 0.001).mean() < 0.004


def test_loadings_come_within_a_fraction_of_their_error_of_the_posterior_mode(rng):
    factors, size = rng.standard_normal((300, 4), np.float32), rng.uniform(1, 3, 300).astype(np.float32)
    counts = rng.poisson(size * np.exp(rng.normal(0, 0.5, (20, 4)) @ factors.T - 1))
    metacells, zeros = Metacells.of(np.arange(300), factors, size), np.zeros((20, 4), np.float32)
    found = loadings.poisson_loadings(
        sp.csr_matrix(counts, dtype="f"), np.arange(20), metacells, None, zeros, Workers(1)
    )
    for gene in range(8):

        def loss(weights, gene=gene):
            likelihood = stats.poisson.logpmf(counts[gene], size * np.exp(weights[0] + factors @ weights[1:])).sum()
            return weights[1:] @ weights[1:] / 2 / found.prior_variance[gene] - likelihood

        best = optimize.minimize(loss, np.zeros(5)).x
        design = np.c_[np.ones(300), factors]
        error = np.sqrt(np.diag(np.linalg.inv(design.T * size * np.exp(design @ best) @ design)))
        assert (abs(found.weights[gene] - best[1:]) < 0.5 * error[1:]).all()


def test_loadings_of_logarithms_are_a_ridge_regression(rng):
    factors = rng.standard_normal((100, 4), np.float32)
    values = (9 + rng.normal(0, 0.5, (6, 4)) @ factors.T + rng.normal(size=(6, 100))).astype(np.float32)
    cells = Metacells.of(np.arange(100), factors, np.ones(100, np.float32))
    found = loadings.normal_loadings(sp.csr_matrix(values), np.arange(6), cells, None, np.zeros((6, 4), np.float32))
    for own, weights, variance in zip(values, found.weights, found.prior_variance, strict=True):
        np.testing.assert_allclose(weights * own.mean(), Ridge(1 / variance).fit(factors, own).coef_, atol=1e-3)


@pytest.mark.parametrize(("mean", "phi"), [(0.3, 0.4), (30, 3)])
def test_dispersion_maximises_scipys_likelihood(rng, mean, phi):
    expected = rng.gamma(2, mean / 2, 4000)
    counts = rng.poisson(rng.gamma(expected / phi, phi))
    expected *= counts.sum() / expected.sum()
    best = optimize.minimize_scalar(
        lambda p: -stats.nbinom.logpmf(counts, expected / p, 1 / (1 + p)).sum(), bounds=(0.01, 30)
    )
    seen, slopes = counts > 0, np.empty_like(summary.DISPERSIONS)
    summary.dispersion_slopes(np.float32(counts[seen]), np.float32(expected[seen]), np.empty((3, 20_000), "f"), slopes)
    at = np.flatnonzero(slopes < 0)[0]
    assert np.interp(0, -slopes[at - 1 : at + 1], summary.DISPERSIONS[at - 1 : at + 1]) == pytest.approx(
        best.x, rel=0.04
    )


def test_the_vectorised_logarithm_and_exponential(rng):
    scores = rng.uniform(-20, 14, (9, 99)).astype(np.float32)
    np.testing.assert_allclose(
        multiples(scores.copy(), np.full(9, 12, "f"), True), np.exp(scores.clip(max=12)), rtol=1e-5
    )
    weights, values = rng.random(999, np.float32), rng.lognormal(-2, 3, 999).astype(np.float32)
    assert summary._weighted_logs(weights, values) == pytest.approx(weights @ np.log(values), rel=2e-5)


def test_chance_differences_between_groups_are_shrunk_and_real_ones_are_not(rng):
    expected = np.full((20, 500), 200, np.float32)
    true = np.ones_like(expected)
    true[3, :5] = 0.3
    ratios = shrunk_ratios(rng.poisson(expected * true).astype(np.float32), expected, np.ones(500, "f"))
    assert ratios[true == 1].std() < 0.01
    assert ratios[true < 1].mean() == pytest.approx(0.3, abs=0.06)
