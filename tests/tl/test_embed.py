"""The coordinates of denoised cells, against planted types and a planted continuum."""

import anndata as ad
import dask.array as da
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import as_adata, cell_types, read, write
from scipy.sparse.csgraph import connected_components
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

import scimpute_tools as sit


def neighbours(points):
    return NearestNeighbors(n_neighbors=15).fit(points).kneighbors(return_distance=False)


def unlike_neighbours(points, labels):
    """Per cell, the share of its neighbours that have another label."""
    labels = np.asarray(labels)
    return (labels[neighbours(points)] != labels[:, None]).mean(axis=1)


def measured_pca(counts):
    counts = counts.toarray()
    totals = counts.sum(axis=1, keepdims=True)
    return PCA(50, random_state=0).fit_transform(np.log1p(counts / totals * np.median(totals)))


def sequenced(log_rates, depth, rng):
    shares = np.exp(log_rates) / np.exp(log_rates).sum(axis=1, keepdims=True)
    counts = rng.poisson(shares * rng.lognormal(np.log(depth), 0.3, (len(shares), 1)))
    return as_adata(sp.csr_matrix(counts, dtype=np.float32))


def coordinates(adata, **options):
    return sit.tl.embed(adata, copy=True, **options).obsm["X_denoised"]


@pytest.fixture(scope="module")
def fitted():
    return sit.tl.fit_factors(cell_types((150, 120, 90)), copy=True)


@pytest.fixture
def small_sample(monkeypatch):
    """Leaves most of the tests' cells outside the sample that the axes are fitted to."""
    monkeypatch.setattr("scimpute_tools._factors.embedding.FEWEST_SAMPLED", 150)


def test_close_and_rare_types_keep_their_neighbours():
    rng = np.random.default_rng(0)
    sizes = np.tile([500, 300, 150, 40], 5)
    families = rng.normal(0, 1, (5, 1500)) * (rng.random((5, 1500)) < 0.2)
    profiles = rng.normal(0, 1.2, 1500) + np.repeat(families, 4, axis=0)
    for kind, markers in enumerate(rng.choice(1500, (20, 10), replace=False)):
        profiles[:, markers] = -4
        profiles[kind, markers] = 1
    labels = rng.permutation(np.repeat(np.arange(20), sizes))
    adata = sequenced(profiles[labels], 1200, rng)
    sit.tl.embed(adata)
    assert "compartments" in adata.uns["factors"]
    is_rare = sizes[labels] == 40
    assert unlike_neighbours(adata.obsm["X_denoised"], labels)[is_rare].mean() < 0.1
    assert unlike_neighbours(measured_pca(adata.X), labels)[is_rare].mean() > 0.3


def test_a_continuum_stays_whole():
    rng = np.random.default_rng(0)
    time, peaks = rng.random(4500), rng.random(1000)
    adata = sequenced(rng.normal(0, 1.2, 1000) + np.exp(-(((time[:, None] - peaks) / 0.2) ** 2)), 1000, rng)
    sit.tl.embed(adata)
    assert "compartments" in adata.uns["factors"]
    points = adata.obsm["X_denoised"]
    assert connected_components(kneighbors_graph(points, 15), directed=False)[0] == 1
    theirs = time[neighbours(points)]
    crossings = [np.sum((time[:, None] < cut) != (theirs < cut)) for cut in np.linspace(0.1, 0.9, 81)]
    assert min(crossings) > 0.4 * np.median(crossings)
    usual = time[neighbours(measured_pca(adata.X))]
    assert np.abs(theirs - time[:, None]).mean() < np.abs(usual - time[:, None]).mean()


def test_reads_find_their_types():
    adata, rng = cell_types((100, 80, 60), n_genes=300), np.random.default_rng(0)
    adata.X.data = np.ceil(adata.X.data * rng.lognormal(4, 1, adata.X.nnz)).astype(np.float32)
    sit.tl.embed(adata)
    assert not adata.uns["factors"]["umi"]
    assert unlike_neighbours(adata.obsm["X_denoised"], adata.obs["label"]).mean() < 0.01


def test_a_label_without_an_effect_does_not_set_cells_apart():
    adata = cell_types((200, 200))
    adata.obs["donor"] = np.resize(["a", "b"], adata.n_obs)
    assert unlike_neighbours(coordinates(adata), adata.obs["donor"]).mean() == pytest.approx(0.5, abs=0.03)


def test_what_is_stored(fitted, tmp_path):
    result = sit.tl.embed(fitted, key_added="X_mine", copy=True)
    assert "X_mine" not in fitted.obsm
    sit.tl.embed(result, key_added="X_mine")  # replaces its own result
    saved = read(write(result, tmp_path / "result.h5ad"))
    points = saved.obsm["X_mine"]
    assert saved.uns["X_mine"]["method"] == "embed"
    assert points.dtype == np.float32
    assert 2 < points.shape[1] <= 100
    assert points[:, :2].var(axis=0).min() > 3 * points[:, 2:].var(axis=0).max()  # three types span two axes
    np.testing.assert_array_equal(saved.obsm["X_factors"], fitted.obsm["X_factors"])


@pytest.mark.parametrize("key", ["X_pca", "X_factors"])
def test_other_coordinates_are_not_replaced(fitted, key):
    adata = fitted.copy()
    adata.obsm["X_pca"] = np.ones((adata.n_obs, 2))
    with pytest.raises(ValueError, match="would be replaced"):
        sit.tl.embed(adata, key_added=key)


@pytest.mark.usefixtures("small_sample")
@pytest.mark.parametrize("form", ["threads", "logged", "scaled", "backed", "dask"])
def test_the_form_of_the_values_does_not_matter(fitted, form, tmp_path, request):
    expected, adata = coordinates(fitted, n_jobs=1), fitted.copy()
    assert unlike_neighbours(expected, fitted.obs["label"]).mean() < 0.01
    request.getfixturevalue("small_blocks")
    if form in ("logged", "scaled"):
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    if form == "scaled":
        adata.raw = adata
        adata.X = adata.X.toarray()
        sc.pp.scale(adata)
    if form == "backed":
        adata = ad.read_h5ad(write(adata, tmp_path / "fitted.h5ad"), backed="r")
    if form == "dask":
        adata.X = da.from_array(adata.X, chunks=(70, -1), asarray=False)
    sit.tl.embed(adata, n_jobs=2)
    if adata.isbacked:
        adata.file.close()
    np.testing.assert_array_equal(adata.obsm["X_denoised"], expected)


def test_a_subset_is_embedded_without_a_new_fit(fitted):
    subset = fitted[fitted.obs["label"] != "0", :100].copy()
    sit.tl.embed(subset)
    assert subset.uns["factors"]["model"] == fitted.uns["factors"]["model"]
    assert unlike_neighbours(subset.obsm["X_denoised"], subset.obs["label"]).mean() < 0.01
    with pytest.raises(ValueError, match="two cells"):
        sit.tl.embed(fitted[:1].copy())


def test_empty_cells_stand_at_the_origin():
    adata = cell_types()
    adata.X = sp.vstack([sp.csr_matrix((2, adata.n_vars), dtype=np.float32), adata.X[2:]], format="csr")
    points = coordinates(adata)
    assert not points[:2].any()
    assert unlike_neighbours(points[2:], adata.obs["label"][2:]).mean() < 0.01


def test_noise_draws_a_warning():
    adata = sequenced(np.zeros((300, 200)), 300, np.random.default_rng(0))
    with pytest.warns(sit.ImputationWarning, match="only noise"):
        spread = coordinates(adata).std(axis=0)
    assert spread[0] < 2 * spread[-1]


def test_changed_values_are_refused(fitted):
    adata = fitted.copy()
    adata.X = adata.X[::-1]
    with pytest.raises(ValueError, match="no longer match"):
        sit.tl.embed(adata)
    assert "X_denoised" not in adata.obsm


def test_cells_that_were_placed_in_a_reference():
    adata = cell_types((200, 160, 120))
    reference = sit.tl.fit_factors(adata[:380], copy=True)
    sample = sit.tl.fit_factors(adata[380:], reference=reference, copy=True)
    assert unlike_neighbours(coordinates(sample), sample.obs["label"]).mean() < 0.02
