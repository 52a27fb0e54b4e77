"""Shares and their plots describe the cells' own molecules."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse as sp
from conftest import _script
from helpers import as_adata
from scipy import stats

import scimpute_tools as sit
from scimpute_tools._factors.molecules import AMBIENT_ERROR
from scimpute_tools._statistics.detection import Block, Spread


@pytest.fixture(scope="module")
def soupy():
    """Five types with 30 markers each, and a tenth of ambient molecules. Ten cells of type 1 truly have gene0."""
    rng, label = np.random.default_rng(0), np.arange(1500) % 5
    profiles = np.tile(rng.lognormal(-0.5, 1, 600), (5, 1))
    profiles[:, :150] = 12 * (np.arange(150) % 5 == np.arange(5)[:, None])
    rates = 0.9 * profiles[label] * rng.gamma(4, 0.25, (1500, 600)) + 0.1 * profiles.mean(axis=0)
    counts = rng.poisson(rates * rng.lognormal(0, 0.2, (1500, 1)))
    counts[1:50:5, 0] = 12
    adata = as_adata(sp.csr_matrix(counts, dtype=np.float32))
    adata.obs["label"], adata.obs["time"] = label, rng.random(1500)
    return sit.tl.fit_factors(adata, copy=True)


def test_chances_agree_with_a_sum_over_all_splits_of_the_count():
    rng = np.random.default_rng(0)
    counts, depth = rng.integers(1, 12, (50, 1)), rng.integers(20, 200, 50)
    expected, ambient, dispersion = rng.lognormal(-1, 1.5, (3, 50, 1)).astype(np.float32)
    block = Block.of(counts, expected, ambient, dispersion, np.full(50, 200.0))
    found = block.chances(depth.astype(float), np.ones(1), Spread(np.ones(1), np.zeros(1)))
    own, shape = np.arange(12), float(AMBIENT_ERROR) ** -2
    odds = stats.nbinom.pmf(own, expected / dispersion, 1 / (1 + dispersion))
    odds *= stats.nbinom.pmf(counts - own, shape, shape / (shape + ambient))
    shown = stats.hypergeom.sf(0, 200, own, depth[:, None])
    np.testing.assert_allclose(found[:, 0], (odds * shown).sum(axis=1) / odds.sum(axis=1), atol=1e-4)


def test_own_shares_are_foretold():
    scores = _script("shares").own_scores(soup=0.05)
    assert scores["off"] < scores["off_with_ambient"] / 10
    assert scores["error_where_on"] < 0.025
    assert scores["covered_off"] > 0.9


def test_a_stray_count_is_ambient_and_a_high_one_is_not(soupy):
    own, counted = (sit.get.detection(soupy, "gene0", keep_ambient=keep).X[:, 0] for keep in (False, True))
    lacks = (soupy.obs["label"] > 1).to_numpy()
    assert own[lacks].mean() < 0.03 < 0.2 < counted[lacks].mean()
    assert own[1:50:5].min() > 0.95


def test_a_gene_that_is_high_in_every_cell_is_surely_on(soupy):
    table = sit.get.shares(soupy, [f"gene{number}" for number in range(0, 150, 5)], "label")
    assert table.loc["0", "low"].min() > 0.9


@pytest.mark.parametrize("keep", [False, True])
def test_plots_pass_keep_ambient_on(soupy, keep):
    genes, options = ["gene0", "gene1"], {"keep_ambient": keep, "show": False}
    denoised = sit.get.denoised(soupy, genes, output_scale="log1p", keep_ambient=keep).to_df()
    points = sit.pl.scatter(soupy, *genes, **options)[1].collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(points, axis=0), np.sort(denoised, axis=0), rtol=1e-4)
    points = sit.pl.trends(soupy, genes, "time", **options)[1, 0].collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(points[:, 1]), np.sort(denoised["gene0"]), rtol=1e-4)
    dots = sit.pl.dotplot(soupy, genes, "label", **options)[1].collections[0]
    means = denoised.groupby(soupy.obs["label"]).mean()
    np.testing.assert_allclose(dots.get_array(), means.to_numpy().ravel(), rtol=1e-4)
    shares = sit.get.shares(soupy, genes, "label", keep_ambient=keep)["estimated"]
    np.testing.assert_allclose(dots.get_sizes() / dots.get_sizes().max(), shares / shares.max(), rtol=1e-4)
    plt.close("all")


def test_t_cells_do_not_express_the_genes_of_monocytes(shared):
    blood = sit.tl.fit_factors(ad.read_h5ad(shared / "data" / "pbmc3k.h5ad"), copy=True)
    table = sit.get.shares(blood, ["LYZ", "S100A9"], "label")
    assert table.loc["Naive CD4 T", "estimated"].max() < 0.15
    assert table.loc["CD14+ Mono", "low"].min() > 0.95
