"""Shares where there are donors, on/off genes, shallow cells and odd columns."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from conftest import _script
from helpers import as_adata, dense

import scimpute_tools as sit

GENES = [f"gene{number}" for number in range(40)]


@pytest.fixture(scope="module")
def cohort():
    """Two types in eight donors. The first donor gives most cells, and alone has gene0, in every cell."""
    rng, donor = np.random.default_rng(0), np.repeat(np.arange(8), [1000] + [30] * 7)
    label = np.arange(len(donor)) % 2
    rates = (rng.lognormal(-0.5, 1, 300) * rng.lognormal(0, 0.7, (2, 300)))[label]
    rates[:, 0] = np.where(donor == 0, 10, 0)
    counts = rng.poisson(rates * rng.gamma(4, 0.25, rates.shape) * rng.lognormal(0, 0.3, (len(donor), 1)))
    adata = as_adata(sp.csr_matrix(counts, dtype=np.float32))
    adata.obs["label"], adata.obs["patient_id"] = np.array(["a", "b"])[label], donor
    return sit.tl.fit_factors(adata, copy=True)


def test_one_donor_does_not_pass_for_all(cohort):
    table = sit.get.shares(cohort, "gene0", "label")
    assert table.attrs["study"] == {"unit": "patient_id", "n_units": 8}
    assert (table["n_donors"] == 8).all()
    assert (table["measured"] > 0.8).all()
    np.testing.assert_allclose(table["estimated"], 1 / 8, atol=0.07)
    assert table["low"].max() < 0.01
    assert table["high"].min() > 0.4


def test_donors_can_be_named_or_ignored(cohort):
    renamed = cohort.copy()
    renamed.obs = renamed.obs.rename(columns={"patient_id": "who"})
    pd.testing.assert_frame_equal(
        sit.get.shares(renamed, GENES, "label", sample_key="who"), sit.get.shares(cohort, GENES, "label")
    )
    by_cells = sit.get.shares(cohort, "gene0", "label", sample_key=None)
    assert by_cells.attrs["study"] == {}
    np.testing.assert_allclose(by_cells["estimated"], 1000 / 1210, atol=0.02)
    each = sit.get.shares(cohort, "gene0", ["patient_id", "label"])
    assert (each["n_donors"] == 1).all()
    assert each.loc["0", "low"].min() > 0.95


def test_cells_without_a_donor_still_count(cohort):
    adata = cohort.copy()
    adata.obs["patient_id"] = adata.obs["patient_id"].where(adata.obs["patient_id"] != 7)
    pd.testing.assert_frame_equal(sit.get.shares(adata, GENES, "label"), sit.get.shares(cohort, GENES, "label"))


@pytest.mark.parametrize("n_cells", [[150] * 4, [800] + [40] * 7])
def test_intervals_cover_the_mean_of_other_donors(n_cells):
    benchmark = _script("shares")
    cohort = benchmark.planted_cohort(n_cells)
    assert 0.92 < benchmark.covered_shares(cohort) < 0.99
    assert benchmark.covered_shares(cohort, sample_key=None) < 0.8


def test_intervals_cover_genes_that_are_on_or_off():
    rng = np.random.default_rng(0)
    adata = as_adata(rng.poisson(rng.lognormal(0.5, 1, 300) * rng.lognormal(0, 0.4, (3000, 1))))
    adata.obs["label"] = np.arange(3000) % 5
    assert 0.9 < _script("shares").covered_switches(adata) < 0.99


def test_the_default_depth_is_one_that_cells_reach(cohort):
    deep = np.quantile(dense(cohort.X).sum(axis=1), 0.9)
    table, chances = sit.get.shares(cohort, GENES, "label"), sit.get.detection(cohort, GENES)
    (depth,) = table["depth"].unique()
    assert depth == chances.uns["detection"]["depth"] == round(deep, -2)
    pd.testing.assert_frame_equal(table, sit.get.shares(cohort, GENES, "label", depth))


def test_no_answer_depends_on_the_order_of_the_cells(cohort, monkeypatch):
    monkeypatch.setattr("scimpute_tools._anndata.factors.detection.USUAL_CELLS", 500)
    shuffled = cohort[np.random.default_rng(0).permutation(cohort.n_obs)].copy()
    chances = sit.get.detection(shuffled, GENES, 2000)[cohort.obs_names].X
    np.testing.assert_allclose(chances, sit.get.detection(cohort, GENES, 2000).X, atol=1e-5)
    pd.testing.assert_frame_equal(*(sit.get.shares(adata, GENES, "label", 2000) for adata in (shuffled, cohort)))


@pytest.mark.parametrize(
    ("column", "level"),
    [("gene", "obs_gene"), ("depth", "obs_depth"), ("n_cells", "obs_n_cells"), ("a/b", "a/b")],
)
def test_any_column_can_group(cohort, column, level):
    adata = cohort.copy()
    adata.obs[column] = adata.obs["label"]
    table = sit.get.shares(adata, GENES[:2], column)
    assert list(table.reset_index().columns[:2]) == [level, "gene"]
    np.testing.assert_array_equal(table, sit.get.shares(cohort, GENES[:2], "label"))


def test_a_shallow_type_is_counted(shared):
    adata = ad.read_h5ad(shared / "data" / "kang_celltypes.h5ad")
    counts, is_b = sp.csr_matrix(adata.X), (adata.obs["label"] == "B").to_numpy()
    kept = np.repeat(np.where(is_b, 0.1, 1), np.diff(counts.indptr))
    counts.data = np.random.default_rng(0).binomial(counts.data.astype(int), kept).astype(np.float32)
    adata.X = counts
    table = sit.get.shares(sit.tl.fit_factors(adata, copy=True), "CD79A", "label")
    assert table.loc["B", "n_cells"].item() == is_b.sum()
    assert table["estimated"].idxmax()[0].startswith("B")


def test_a_panel_is_not_answered_far_beyond_its_depth(shared):
    slide = sit.tl.fit_factors(ad.read_h5ad(shared / "data" / "xenium_pancreas.h5ad"), copy=True)
    table = sit.get.shares(slide, "CD3E", "label")
    assert table["estimated"][table["measured"] < 0.05].max() < 0.3
