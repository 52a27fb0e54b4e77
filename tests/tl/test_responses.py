"""`tl.responses`, against planted changes between simulated donors."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import as_adata, command, dense, read, write
from scipy import stats

import scimpute_tools as sit

DESIGN = {"condition": "arm", "reference": "control", "sample_key": "donor"}


def study(n_donors=8, paired=False, n_cells=30, n_genes=600, between_donors=0.25, seed=0):
    """Two types. A tenth of the genes change, in the first type only, by `var["change"]`."""
    rng = np.random.default_rng(seed)
    n_samples = n_donors * (1 + paired)
    sample = rng.integers(n_samples, size=2 * n_samples * n_cells)
    donor, treated, kind = sample // (1 + paired), sample % 2, rng.integers(2, size=len(sample))
    change = rng.choice([-1, 1], n_genes) * rng.uniform(1, 2, n_genes) * (np.arange(n_genes) < n_genes // 10)
    logs = rng.normal(-0.5, 1, n_genes) + rng.normal(0, between_donors, (n_donors, n_genes))[donor]
    logs += rng.normal(0, 0.1, (n_samples, n_genes))[sample] + np.outer(treated * (kind == 0), change * np.log(2))
    rates = np.exp(logs) * rng.gamma(3, 1 / 3, logs.shape) * rng.lognormal(0, 0.3, (len(sample), 1))
    adata = as_adata(sp.csr_matrix(rng.poisson(rates), dtype=np.float32))
    adata.obs["arm"], adata.obs["donor"] = np.where(treated, "treated", "control"), donor
    adata.obs["type"], adata.var["change"] = pd.Categorical(np.where(kind, "B", "T/NK")), change
    return adata


def table(adata, group):
    found = sc.get.rank_genes_groups_df(adata, group, key="responses")
    found["error"] = adata.uns["responses"]["standard_errors"][group]
    return found.set_index("names").sort_index(key=lambda names: names.str[4:].astype(int))


@pytest.fixture(scope="module")
def cohort():
    return study()


@pytest.mark.parametrize(
    ("design", "reads"),
    [({}, False), ({}, True), ({"n_donors": 4, "paired": True, "between_donors": 1}, False)],
    ids=["unpaired", "reads", "paired"],
)
def test_changes_are_found_in_their_own_type(design, reads):
    adata = study(**design)
    if reads:
        adata.X = np.ceil(dense(adata.X) * np.random.default_rng(0).gamma(3, 20, adata.shape))
    sit.tl.responses(adata, **DESIGN, groupby="type")
    found, truth = table(adata, "T/NK"), adata.var["change"].to_numpy()
    called = found["pvals_adj"].to_numpy() < 0.05
    assert called[truth != 0].mean() > 0.6
    assert (truth[called] == 0).mean() < 0.12
    assert (table(adata, "B")["pvals_adj"] < 0.05).sum() <= 1
    assert (found["logfoldchanges"] / truth)[called & (truth != 0)].median() == pytest.approx(1, abs=0.15)
    assert np.mean(np.abs(found["logfoldchanges"] - truth) < 1.96 * found["error"]) > 0.92
    assert adata.uns["responses"]["samples"]["paired"].all() == ("paired" in design)


@pytest.mark.parametrize(("n_donors", "paired"), [(4, False), (3, True), (100, False)])
def test_p_values_are_uniform_without_a_change(n_donors, paired):
    adata = study(n_donors, paired, n_cells=20 if n_donors < 10 else 6, n_genes=1000)
    adata = adata[:, adata.var["change"] == 0].copy()
    sit.tl.responses(adata, **DESIGN)
    pvalues = table(adata, "treated")["pvals"]
    assert stats.kstest(pvalues, "uniform").statistic < 0.08
    assert 0.02 < (pvalues < 0.05).mean() < 0.075


def test_an_abundant_gene_that_vanishes_changes_no_other(cohort):
    adata, counts = cohort[cohort.obs["type"] == "B"].copy(), dense(cohort[cohort.obs["type"] == "B"].X)
    counts[:, 0] = np.random.default_rng(0).poisson(counts.sum(axis=1)) * (adata.obs["arm"] == "control")
    adata.X = counts
    sit.tl.responses(adata, **DESIGN)
    found = table(adata, "treated")
    assert list(found.index[found["pvals_adj"] < 0.05]) == ["gene0"]
    assert -20 < found["logfoldchanges"].iloc[0] < -8


def test_a_third_of_the_genes_can_rise_without_moving_the_rest(cohort):
    adata, rises = cohort[cohort.obs["type"] == "B"].copy(), np.arange(600) % 3 == 0
    kept = np.where(np.outer(adata.obs["arm"] == "control", rises), 0.2, 1)
    adata.X = np.random.default_rng(0).binomial(dense(adata.X).astype(int), kept)
    sit.tl.responses(adata, **DESIGN)
    found = table(adata, "treated")
    assert abs(found["logfoldchanges"][~rises].median()) < 0.1
    assert (found["pvals_adj"][~rises] < 0.05).mean() < 0.05 < 0.8 < (found["pvals_adj"][rises] < 0.05).mean()


def test_a_few_cells_with_outliers_are_no_response():
    """Twenty cells against a thousand. Most genes are rare, and now and then one cell has dozens of molecules."""
    rng, shape = np.random.default_rng(0), (1020, 3000)
    adata = as_adata(rng.poisson(rng.lognormal(-3, 1.5, 3000), shape) + 30 * (rng.random(shape) < 3e-4))
    adata.obs["arm"] = np.where(np.arange(1020) < 20, "treated", "control")
    sit.tl.responses(adata, "arm", reference="control", sample_key=None)
    assert (table(adata, "treated")["pvals_adj"] < 0.05).sum() <= 1


def test_types_with_too_few_samples_are_named(cohort):
    adata = cohort[(cohort.obs["type"] != "B") | (cohort.obs["donor"] < 3)].copy()
    adata.obs["donor"] = adata.obs["donor"].where(np.arange(adata.n_obs) >= 10)  # cells of no known donor
    with pytest.warns(sit.ImputationWarning, match="'B' cannot be tested"):
        sit.tl.responses(adata, **DESIGN, groupby="type")
    samples = adata.uns["responses"]["samples"]
    assert adata.uns["responses"]["names"].dtype.names == ("T/NK",)
    assert samples.loc["B", ["n_group", "n_reference", "tested"]].tolist() == [1, 2, False]
    assert samples.loc["T/NK", "n_cells"] == (adata.obs["type"][10:] == "T/NK").sum()


def test_a_screen_compares_cells_only_if_asked():
    adata = study(n_donors=1, paired=True, n_cells=150)
    adata.obs.loc[adata.obs_names[:100], "arm"] = "other"
    with pytest.raises(TypeError, match="sample_key"):
        sit.tl.responses(adata, "arm", reference="control")
    with pytest.raises(ValueError, match="sample_key=None"):
        sit.tl.responses(adata, **DESIGN, group="treated")
    sit.tl.responses(adata, "arm", reference="control", sample_key=None, group="treated", groupby="type")
    assert (table(adata, "T/NK")["pvals_adj"][:60] < 0.05).mean() > 0.8


def test_every_kind_of_input_gives_the_same_table(cohort, tmp_path, small_blocks):
    expected = sit.tl.responses(cohort, **DESIGN, groupby="type", copy=True)
    assert not cohort.uns
    lazy, usual = cohort.copy(), cohort.copy()
    lazy.X = da.from_array(dense(lazy.X), chunks=(200, -1))
    sc.pp.normalize_total(usual)
    sc.pp.log1p(usual)
    usual.raw = usual
    usual = usual[:, :50].copy()
    usual.X = dense(usual.X) - 1
    for adata in (lazy, usual, ad.read_h5ad(write(cohort.copy(), tmp_path / "in.h5ad"), backed="r")):
        sit.tl.responses(adata, **DESIGN, groupby="type")
        pd.testing.assert_frame_equal(table(adata, "T/NK"), table(expected, "T/NK"), rtol=1e-3, check_index_type=False)
    for name in ("out.h5ad", "out.zarr"):
        stored = read(write(expected, tmp_path / name))
        pd.testing.assert_frame_equal(table(stored, "T/NK"), table(expected, "T/NK"), check_index_type=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition": "nope"}, "'arm'"),
        ({"reference": "Control"}, "'control', 'treated'"),
        ({"group": "control"}, "Available: 'treated'"),
        ({"sample_key": "arm"}, "is the condition"),
        ({"layer": "denoised"}, "holds estimates"),
    ],
)
def test_bad_arguments_change_nothing(cohort, options, message):
    adata = cohort.copy()
    adata.layers["denoised"], adata.uns["denoised"] = adata.X, {"method": "denoise", "format": 3, "version": "0.3.0"}
    with pytest.raises(ValueError, match=message):
        sit.tl.responses(adata, **DESIGN | options)
    assert list(adata.uns) == ["denoised"]


def test_the_command_writes_the_same_table(cohort, tmp_path, capsys):
    adata = sit.tl.responses(cohort, **DESIGN, groupby="type", copy=True)
    adata.var["symbol"] = adata.var_names.str.upper()
    words = "responses", write(adata, tmp_path / "in.h5ad"), "--condition", "arm", "--reference", "control"
    flags = "--sample-key", "donor", "--groupby", "type", "--gene-symbols", "symbol", "-o", tmp_path / "out.csv"
    assert command(*words, *flags) == 0
    written = pd.read_csv(tmp_path / "out.csv").set_index(["group", "gene"]).loc["T/NK"].loc[adata.var["symbol"]]
    np.testing.assert_allclose(written["adjusted_p_value"], table(adata, "T/NK")["pvals_adj"], rtol=1e-5)
    assert command(*words, "--no-replicates") == 0
    assert capsys.readouterr().out.count('"treated"') == adata.n_vars


def test_a_gene_without_a_symbol_keeps_its_name_in_the_table(cohort, tmp_path):
    adata = cohort.copy()
    adata.var["symbol"] = [None, None, *adata.var_names[2:].str.upper()]
    words = "responses", write(adata, tmp_path / "in.h5ad"), "--condition", "arm", "--reference", "control"
    assert command(*words, "--sample-key", "donor", "--gene-symbols", "symbol", "-o", tmp_path / "out.csv") == 0
    assert set(pd.read_csv(tmp_path / "out.csv")["gene"]) == {*adata.var_names[:2], *adata.var["symbol"][2:]}


def test_a_mistyped_condition_lists_the_columns_that_were_not_loaded(cohort, tmp_path, capsys):
    words = "responses", write(cohort.copy(), tmp_path / "in.h5ad"), "--reference", "control", "--sample-key", "donor"
    assert command(*words, "--condition", "Arm") == 1
    assert "'type'" in capsys.readouterr().err


def test_real_donors_with_swapped_conditions_have_no_response(shared):
    adata = ad.read_h5ad(shared / "data" / "kang_donors.h5ad")
    adata = adata[adata.obs["label"] == "CD14 Mono"].copy()
    adata.obs["swapped"] = (adata.obs["condition"] == "STIM") ^ adata.obs["donor"].isin(adata.obs["donor"].unique()[:4])
    sit.tl.responses(adata, "swapped", reference="False", sample_key="donor")
    assert adata.uns["responses"]["pvals_adj"]["True"].min() > 0.05
    sit.tl.responses(adata, "condition", reference="CTRL", sample_key="donor")
    found = sc.get.rank_genes_groups_df(adata, "STIM", key="responses", pval_cutoff=1e-4, log2fc_min=4)
    assert {"ISG15", "IFIT1", "CXCL10"} <= set(found["names"])
