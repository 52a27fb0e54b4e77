"""The verdicts of tl.assess, on data and methods whose right answer is known."""

from functools import partial

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from assess_helpers import noise, on_scale, published_baseline, smoother, typed
from helpers import as_adata, cell_types, dense
from network_helpers import attach_ring
from scipy.stats import kruskal

import scimpute_tools as sit
from scimpute_tools._evaluation.assess.groups import rank_test

MOLECULES = ["counts", "normalised", "logged", "fractional", "logged fractional"]
ENTRIES = ["reads", "logged reads", "tpm", "logged tpm"]
THREE = {"impute": "impute", "smoother": smoother, "published": published_baseline}


def untouched(adata):
    return adata.X


def given_to_a_method(adata, **options):
    seen = []
    sit.tl.assess(adata, lambda data: seen.append(data), **options)
    return seen[0]


@pytest.mark.parametrize(
    ("form", "groupby"), [*((form, None) for form in MOLECULES + ENTRIES), ("logged", "label"), ("tpm", "label")]
)
@pytest.mark.slow
def test_verdicts_on_every_scale(form, groupby):
    adata = on_scale(typed(), form)
    scale = "counts" if form == "fractional" else "auto"
    verdicts = sit.tl.assess(adata, THREE, groupby=groupby, scale=scale)["verdict"]
    assert adata.uns["assessment"]["held_out"] == ("molecules" if form in MOLECULES else "entries")
    assert verdicts["impute"] == "helps"
    assert "false signal" in verdicts["smoother"]
    assert "fills true zeros" in verdicts["published"]
    assert ("biased" in verdicts["published"]) == (form in MOLECULES)
    assert adata.uns["assessment"]["verdict"].startswith("impute helps")


def test_pbmc3k(shared):
    table = sit.tl.assess(ad.read_h5ad(shared / "data" / "pbmc3k.h5ad"), THREE)
    assert table.loc["impute", "verdict"] == "helps"
    assert table.loc["smoother", "verdict"] == "false signal"
    assert "biased" in table.loc["published", "verdict"]
    assert 20 < table.loc["published", "bias"] < 30


@pytest.mark.parametrize("form", ["counts", "logged tpm"])
@pytest.mark.parametrize(("depth_sd", "dispersion"), [pytest.param(0.3, 0, marks=pytest.mark.slow), (0.8, 1.5)])
def test_noise_has_nothing_to_gain(form, depth_sd, dispersion):
    adata = on_scale(noise(depth_sd, dispersion), form)
    table = sit.tl.assess(adata, ["impute", smoother])
    assert table.loc["impute", "verdict"] == "nothing to gain"
    assert table.loc["smoother", "verdict"] != "helps"
    assert table.loc["doing nothing", "invented_markers"] < 0.03
    assert adata.uns["assessment"]["verdict"].startswith("There is nothing to gain")


def test_an_idle_method_does_not_make_the_data_noise():
    table = sit.tl.assess(adata := typed(), untouched)
    assert table.loc["untouched", "verdict"] == "no gain"
    pd.testing.assert_series_equal(table.iloc[0, 1:], table.iloc[1, 1:], check_names=False)
    assert "another method might" in adata.uns["assessment"]["verdict"]


def test_a_trajectory_counts_as_structure():
    rng = np.random.default_rng(0)
    rates = np.exp(np.outer(rng.uniform(-1, 1, 500), rng.normal(0, 0.8, 400)) + rng.normal(-1, 1, 400))
    table = sit.tl.assess(as_adata(rng.poisson(rates)), ["impute", untouched])
    assert list(table["verdict"][1:]) == ["helps", "no gain"]


@pytest.mark.parametrize("simulate", [sit.datasets.simulate_uniform_dropout, sit.datasets.simulate_correlated_groups])
def test_the_simulations_have_structure_and_clean_decoys(simulate):
    row = sit.tl.assess(simulate(300, 600), untouched).loc["untouched"]
    assert (row["verdict"], row["invented_markers"]) == ("no gain", pytest.approx(0, abs=0.02))


@pytest.mark.parametrize(("factor", "verdict"), [(1, "helps"), (3, "biased"), (0.25, "biased")])
def test_the_true_rates_have_the_bias_that_was_planted(factor, verdict):
    adata = typed()

    def oracle(data):
        values, real = dense(data.X), data.var_names.isin(adata.var_names)
        expected = adata[data.obs_names, data.var_names[real]].layers["truth"] / 2
        values[:, real] = np.where(values[:, real] > 0, values[:, real], factor * expected)
        return values

    row = sit.tl.assess(adata, oracle).loc["oracle"]
    assert row["verdict"].startswith(verdict)
    assert row["bias"] == pytest.approx(factor, rel=0.03)
    assert row["recovery"] > 0.1
    assert row["zeros_filled"] == 1
    assert set(adata.var["marker_of"][adata.uns["assessment"]["genes"]["gene"].astype(str)]) <= {0, 1, 2}


def test_one_matrix_scores_alike_on_each_scale():
    tables = [sit.tl.assess(on_scale(typed(), form)) for form in ("counts", "normalised", "logged")]
    for table in tables[1:]:
        pd.testing.assert_frame_equal(table, tables[0], atol=2e-3)


def test_a_method_gets_the_users_scale_and_no_hidden_values():
    adata = on_scale(typed(), "logged")
    adata.obsm["X_pca"] = np.ones((adata.n_obs, 2))
    data = given_to_a_method(adata)
    np.testing.assert_allclose((2 ** dense(data.X) - 1).sum(1), 1e4, rtol=1e-3)
    assert data.uns["log1p"] == {"base": 2}
    assert "truth" not in data.layers
    assert not data.obsm
    assert list(data.obs["label"]) == list(adata.obs["label"])


def test_half_of_the_decoys_are_overdispersed():
    data = given_to_a_method(typed())
    decoys = dense(data.X)[:, data.var_names.str.startswith("decoy")]
    dispersion = (decoys.var(0) - decoys.mean(0)) / decoys.mean(0) ** 2
    assert np.mean(dispersion > 1) == pytest.approx(0.5, abs=0.12)


def test_every_way_of_answering():
    def in_x(adata):
        adata.layers["before"] = adata.X.copy()
        adata.X = smoother(adata)

    def in_a_layer(adata):
        adata.layers["mine"] = sp.csc_matrix(smoother(adata))

    methods = [smoother, in_x, in_a_layer, lambda adata: ad.AnnData(smoother(adata))]
    assert len(sit.tl.assess(typed(), methods).iloc[1:].drop_duplicates()) == 1


def test_layer_dask_and_threads_change_nothing():
    adata = typed()
    expected = sit.tl.assess(adata, n_cells=300, n_jobs=1)
    assert adata.uns["assessment"]["n_cells"] == pytest.approx(300, rel=0.15)
    counts = dense(adata.X)
    adata.layers["lazy"] = da.from_array(counts, chunks=(100, -1)).map_blocks(sp.csr_matrix)
    adata.X = -counts
    pd.testing.assert_frame_equal(sit.tl.assess(adata, layer="lazy", n_cells=300, n_jobs=3), expected)
    np.testing.assert_array_equal(adata.X, -counts)
    assert {name for name in adata.layers if name} == {"truth", "lazy"}


@pytest.mark.slow
def test_batches_earn_no_credit():
    adata = as_adata(sp.vstack([noise(seed=1).X, noise(seed=2).X], format="csr"))
    adata.obs["batch"] = np.repeat(["a", "b"], 600)
    assert sit.tl.assess(adata, batch_key=None).loc["impute", "verdict"] == "helps"
    table = sit.tl.assess(adata, ["impute", "denoise"], batch_key="batch")
    assert list(table["verdict"][1:]) == ["nothing to gain"] * 2


def test_of_many_batches_some_are_taken_whole():
    adata = cell_types((400, 400, 400))
    adata.obs["batch"] = np.arange(adata.n_obs) % 12
    assert list(given_to_a_method(adata, batch_key="batch", n_cells=300).obs["batch"].value_counts()) == [100] * 3


def test_the_network_follows_its_genes_and_reaches_the_decoys():
    adata = typed()
    adata.X = sp.csr_matrix(dense(adata.X) * (np.arange(adata.n_vars) != 5))
    attach_ring(adata)
    data = given_to_a_method(adata)
    weights = pd.DataFrame(dense(data.varp["gene_network"]), data.var_names, data.var_names)
    assert list(weights.columns[weights.loc["gene6"] > 0]) == ["gene7"]
    assert weights.filter(like="decoy", axis=0).any(axis=1).mean() > 0.9
    assert sit.tl.assess(adata, "network").loc["network", "zeros_filled"] > 0


def test_a_methods_warning_becomes_a_note():
    sit.tl.assess(adata := typed(), "scisr")
    assert "unchanged" in adata.uns["assessment"]["notes"][0]


def test_data_without_zeros():
    table = sit.tl.assess(as_adata(dense(typed().X) * 100 + 50))
    assert table.loc["impute", "verdict"] == "no gain"


@pytest.mark.parametrize(("make", "suffix"), [(typed, "h5ad"), pytest.param(noise, "zarr", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_record_survives_a_file(make, suffix, tmp_path):
    table = sit.tl.assess(adata := make(), {"a/b": "impute", "ü": partial(sit.pp.baseline, cell_offset=True)})
    with ad.settings.override(allow_write_nullable_strings=True):
        getattr(adata, f"write_{suffix}")(tmp_path / f"a.{suffix}")
    record = getattr(ad, f"read_{suffix}")(tmp_path / f"a.{suffix}").uns["assessment"]
    pd.testing.assert_frame_equal(record["scores"], table, check_dtype=False, check_index_type=False)
    assert record["verdict"] == adata.uns["assessment"]["verdict"]


def two_answers(adata):
    adata.layers["one"], adata.layers["two"] = adata.X * 2, adata.X * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "magic"}, "'magic'.*'impute'"),
        ({"methods": []}, "empty"),
        ({"methods": ["baseline", published_baseline]}, "different names"),
        ({"methods": "network"}, "no gene network"),
        ({"methods": lambda adata: adata.X[:, 1:]}, "all cells and genes"),
        ({"methods": lambda adata: adata.X * np.nan}, "NaN"),
        ({"methods": two_answers}, "'one'.*'two'"),
        ({"groupby": "nope"}, "'nope'.*'label'"),
        ({"groupby": "same"}, "two groups"),
        ({"n_cells": 5}, "at least 30"),
    ],
)
def test_bad_arguments(options, message):
    adata = typed()
    adata.obs["same"] = "x"
    with pytest.raises(ValueError, match=message):
        sit.tl.assess(adata, **options)
    assert not adata.uns


@pytest.mark.parametrize("values", [np.ones((10, 50)), np.ones((50, 3)), np.zeros((50, 50)), np.eye(50)])
def test_too_little(values):
    with pytest.raises(ValueError, match="to assess"):
        sit.tl.assess(as_adata(values))


def test_rank_test_is_kruskal_and_wallis():
    rng = np.random.default_rng(0)
    groups = rng.integers(4, size=200)
    values = rng.poisson(1 + 0.1 * groups[:, None], (200, 30)).astype(np.float32)
    expected = kruskal(*(values[groups == group] for group in range(4))).pvalue
    np.testing.assert_allclose(rank_test(values, groups, np.zeros(200, int)), expected, rtol=1e-3)
