"""k-means, principal components and nearest neighbours, against scikit-learn and scipy."""

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import cell_types, dense
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

from scimpute_tools._numerics.components import principal_components
from scimpute_tools._numerics.kmeans import hartigan_kmeans, kmeans, nearest_centre, refined_centres
from scimpute_tools._numerics.neighbors import nearest, neighbor_graph
from scimpute_tools._numerics.workers import Workers


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.mark.parametrize(("n_points", "k"), [(2, 1), (60, 1), (60, 7), (60, 59), (1100, 15), (1100, 500)])
def test_nearest(rng, n_points, k):
    """Whole coordinates make the distances exact, and many of them equal."""
    points = rng.integers(-5, 6, (n_points, 4)).astype(np.float32)
    squares = cdist(points, points, "sqeuclidean")
    np.fill_diagonal(squares, np.inf)
    found, distances = nearest(points, points, k, np.arange(n_points), Workers(2))
    np.testing.assert_array_equal(found, squares.argsort(axis=1, kind="stable")[:, :k])
    np.testing.assert_array_equal(distances + (points**2).sum(axis=1, keepdims=True), np.sort(squares)[:, :k])


def test_a_product_with_the_graph_sums_the_neighbors(rng):
    values, neighbors, weights = rng.random((9, 4)), rng.integers(9, size=(5, 3)), rng.random((5, 3))
    expected = (values[neighbors] * weights[:, :, None]).sum(axis=1)
    np.testing.assert_allclose(neighbor_graph(neighbors, 9, weights) @ values, expected)


@pytest.mark.parametrize("form", [sp.csr_matrix, dense])
def test_principal_components(rng, form):
    values = cell_types().X
    components, scores = principal_components(form(values), 2, rng)
    np.testing.assert_allclose(np.abs(scores), np.abs(PCA(2, svd_solver="full").fit_transform(dense(values))), atol=0.1)
    np.testing.assert_allclose(components.scores(values), scores, atol=1e-3)


def test_components_beyond_the_rank_are_zero(rng):
    values = (rng.normal(size=(50, 2)) @ rng.normal(size=(2, 30))).astype(np.float32)
    scores = principal_components(values, 5, rng)[1]
    np.testing.assert_allclose(np.abs(scores[:, :2]), np.abs(PCA(2).fit_transform(values)), atol=1e-3)
    assert np.abs(scores[:, 2:]).max() < 1e-3


def test_kmeans_is_as_good_as_scikit_learns():
    rng = np.random.default_rng(0)
    points = rng.normal(0, 1.5, (4, 6))[rng.integers(4, size=400)] + rng.normal(size=(400, 6))
    labels, centres = kmeans(points, 4, rng, n_starts=10)
    best = KMeans(4, n_init=10, random_state=0).fit(points).inertia_
    assert ((points - centres[labels]) ** 2).sum() == pytest.approx(best, rel=1e-3)


@pytest.mark.parametrize("n_axes", [3, 10])
def test_lloyds_rounds_are_scikit_learns(rng, n_axes):
    points = rng.normal(size=(700, n_axes))
    expected = KMeans(9, init=points[:9], n_init=1, max_iter=3, tol=0).fit(points)
    centres = refined_centres(points, np.vstack([points[:9], np.full(n_axes, 99)]), n_rounds=3)  # the last stays empty
    np.testing.assert_allclose(centres, expected.cluster_centers_, atol=1e-5)
    np.testing.assert_array_equal(nearest_centre(points, centres), expected.labels_)


def test_hartigans_kmeans_beats_lloyds_in_noise(rng):
    points = rng.normal(size=(200, 10))
    labels = hartigan_kmeans(points, 8, 10, rng)
    scatter = sum(points[labels == label].var(axis=0).sum() * np.sum(labels == label) for label in range(8))
    assert scatter <= KMeans(8, n_init=10, random_state=0).fit(points).inertia_
