"""Chances of detection and shares of cells, against molecules that the model did not see."""

from functools import partial

import anndata as ad
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from conftest import _script
from helpers import as_adata, dense, write
from scipy import stats

import scimpute_tools as sit

GENES = [f"gene{number}" for number in range(150)]
# The hidden molecules are what a sequencer would count.
shares_counted = partial(sit.get.shares, keep_ambient=True)
chances_counted = partial(sit.get.detection, keep_ambient=True)


@pytest.fixture(scope="module")
def fitted():
    """Three types, of which the model sees a fifth of the molecules. `layers["all"]` has all five fifths."""
    rng, label = np.random.default_rng(0), np.arange(900) % 3
    rates = rng.lognormal(-0.3, 1, 600) * rng.lognormal(0, 0.7, (3, 600))
    everything = rng.poisson(rates[label] * rng.gamma(4, 0.25, (900, 600)) * rng.lognormal(0, 0.3, (900, 1)))
    everything[np.arange(900) % 2 == 1, 0] = 0  # a knock-out that the model is not told of
    adata = as_adata(sp.csr_matrix(rng.binomial(everything, 0.2), dtype=np.float32), layers={"all": everything})
    adata.obs["label"], adata.obs["knocked_out"] = np.array(["a", "b", "$c$"])[label], np.arange(900) % 2 == 1
    adata.obs["full"] = everything.sum(axis=1)
    return sit.tl.fit_factors(adata, copy=True)


def true_shares(adata, shown):
    return pd.DataFrame(shown, adata.obs_names).groupby(adata.obs["label"]).mean().to_numpy().ravel()


def test_deeper_sequencing_is_foretold(fitted):
    truth = true_shares(fitted, fitted.layers["all"][:, :150] > 0)
    found = shares_counted(fitted, GENES, "label", depth="full")
    np.testing.assert_allclose(found["measured"], true_shares(fitted, dense(fitted.X)[:, :150] > 0), rtol=1e-6)
    for estimate in (found["estimated"], true_shares(fitted, chances_counted(fitted, GENES, depth="full").X)):
        assert np.abs(estimate - truth).mean() < np.abs(found["measured"] - truth).mean() / 6
        assert abs((estimate - truth).mean()) < 0.015
    assert 0.9 < ((found["low"] <= truth) & (truth <= found["high"])).mean() < 0.99


def test_pairs_are_foretold(fitted):
    shown = fitted.layers["all"] > 0
    tables = [shares_counted(fitted, GENES[at : at + 2], "label", "full", together=True) for at in range(1, 13, 2)]
    truth = np.concatenate([true_shares(fitted, shown[:, at] & shown[:, at + 1]) for at in range(1, 13, 2)])
    found = pd.concat(tables)
    assert found.index[0] == ("$c$", "gene1 & gene2")
    assert np.abs(found["estimated"] - truth).mean() < np.abs(found["measured"] - truth).mean() / 4
    assert ((found["low"] <= truth) & (truth <= found["high"])).mean() > 0.8


def test_deeper_cells_are_thinned_exactly(fitted):
    counts = dense(fitted.X).astype(int)
    own = counts.sum(axis=1)
    expected = stats.hypergeom.sf(0, own[:30, None], counts[:30, :20], 50)
    np.testing.assert_allclose(chances_counted(fitted, GENES[:20], 50).X[:30], expected, atol=1e-6)
    np.testing.assert_allclose(chances_counted(fitted, GENES, own).X, counts[:, :150] > 0, atol=1e-6)


def test_a_group_borrows_no_gene_that_it_lacks(fitted):
    found = shares_counted(fitted, "gene0", ["knocked_out", "label"], depth="full")
    truth = (fitted.layers["all"][::2, 0] > 0).mean()
    assert found.loc["True", "estimated"].mean() < 0.1 * truth
    assert found.loc["True", "low"].max() < 0.01
    assert found.loc["False", "estimated"].mean() == pytest.approx(truth, abs=0.12)


def test_the_answer_depends_on_neither_the_other_genes_nor_the_form(fitted, tmp_path, small_blocks):
    expected = sit.get.shares(fitted, GENES[:20], "label", 1000).xs("gene5", level="gene")
    lazy, logged = fitted.copy(), fitted.copy()
    lazy.X = da.from_array(dense(lazy.X), chunks=(300, -1))
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    for adata in (lazy, logged, ad.read_h5ad(write(fitted.copy(), tmp_path / "a.h5ad"), backed="r")):
        np.testing.assert_allclose(sit.get.shares(adata, "gene5", "label", 1000), expected, rtol=1e-4)


def test_empty_cells_and_unseen_genes(fitted):
    counts = dense(fitted.X)[:300]
    counts[0], counts[:, 1] = 0, 0
    adata = as_adata(counts)
    adata.obs["label"] = ["a", None, *["a"] * 298]
    sit.tl.fit_factors(adata)
    chances = sit.get.detection(adata, ["gene1", "gene2"], 1000).X
    assert np.isnan(chances[0]).all()
    assert chances[1:, 0].max() < 1e-6
    found = sit.get.shares(adata, "gene1", "label", 1000).iloc[0]
    assert found["n_cells"] == 298
    assert found["estimated"] < 1e-6 < found["high"] < 0.05


def test_reads_and_bad_depths_are_refused(fitted):
    reads = as_adata(np.ceil(dense(fitted.X)[:200] * np.random.default_rng(0).gamma(3, 20, (200, 600))))
    with pytest.raises(ValueError, match="need UMI counts"):
        sit.get.detection(sit.tl.fit_factors(reads, umi=False, copy=True), "gene1")
    for depth in (-1, np.nan, [1, 2], "label"):
        with pytest.raises(ValueError, match="depth must be"):
            sit.get.detection(fitted, "gene1", depth)


def test_the_dots_show_the_shares_and_the_means(fitted):
    panels = sit.pl.dotplot(fitted, GENES[:4], "label", depth=1000, show=False)
    shares, denoised = (
        sit.get.shares(fitted, GENES[:4], "label", 1000),
        sit.get.denoised(fitted, GENES[:4], output_scale="log1p"),
    )
    areas = np.array([panel.collections[0].get_sizes() for panel in panels])
    expected = shares[["measured", "estimated"]].to_numpy().T
    np.testing.assert_allclose(areas / areas.max(), expected / expected.max(), rtol=1e-5)
    np.testing.assert_allclose(panels[1].collections[0].get_array(), true_shares(fitted, denoised.X), rtol=1e-4)
    label = panels[0].get_yticklabels()[0]
    assert (label.get_text(), label.get_parse_math()) == ("$c$", False)
    plt.close("all")


@pytest.mark.parametrize("name", ["pbmc3k", "baron_human"])
def test_real_shares_are_foretold(name, shared):
    scores = _script("shares").scores(ad.read_h5ad(shared / "data" / f"{name}.h5ad"))
    assert scores["error"] < scores["error_measured"] / 6
    assert abs(scores["bias"]) < 0.015
    assert 0.9 < scores["covered"] < 0.98
