"""`tl.responses` on designs beyond two balanced groups, with `get.responses`, `pl.responses` and the command."""

import io

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import as_adata, command, dense, read, write

import scimpute_tools as sit
from scimpute_tools._statistics.responses.ambient import Ambient

N_GENES, N_CHANGED = 800, 60
CHANGE = np.r_[np.resize([1.6, -1.6], N_CHANGED), np.zeros(N_GENES - N_CHANGED)]  # of log2
DESIGN = {"condition": "arm", "reference": "a", "sample_key": "donor"}


def cohort(response, logs=0.0, between_donors=0.2, n_cells=20, seed=0, **columns):
    """Each of the `columns` has a value for each sample. A sample changes by `response` × CHANGE, and by `logs`."""
    rng, samples = np.random.default_rng(seed), pd.DataFrame(columns)
    donor = pd.factorize(samples["donor"])[0]
    logs = logs + rng.normal(1, 1, N_GENES) + rng.normal(0, between_donors, (len(donor), N_GENES))[donor]
    logs += rng.normal(0, 0.1, logs.shape) + np.outer(response, CHANGE * np.log(2))
    rates = np.repeat(np.exp(logs), n_cells, axis=0) * rng.lognormal(0, 0.3, (len(donor) * n_cells, 1))
    adata = as_adata(sp.csr_matrix(rng.poisson(rates), dtype=np.float32))
    adata.obs = samples.loc[samples.index.repeat(n_cells)].set_index(adata.obs_names)
    return adata


def two_arms(n=4, **options):
    treated = np.repeat([0, 1], n)
    return cohort(treated, **{"arm": np.array(["a", "b"])[treated], "donor": np.arange(2 * n)} | options)


def result(adata, name=None, **options):
    sit.tl.responses(adata, **DESIGN | options, n_jobs=1)
    return rows_of(adata, name)


def rows_of(adata, name=None):
    table = sit.get.responses(adata)
    return table[table["group"] == (name or table["group"][0])].set_index("gene").loc[adata.var_names]


def rates(table):
    """The share of the changes that is found, and the share of the calls that is false."""
    called = table["adjusted_p_value"].to_numpy() < 0.05
    return called[:N_CHANGED].mean(), called[N_CHANGED:].sum() / max(called.sum(), 1)


def assert_right(table, truth=CHANGE, found=0.85):
    assert rates(table)[0] > found
    assert rates(table)[1] < 0.13
    assert (table["log2_fold_change"][:N_CHANGED] / truth[:N_CHANGED]).median() == pytest.approx(1, abs=0.1)
    assert 0.9 < ((table["low"] < truth) & (truth < table["high"])).mean() < 0.99


@pytest.mark.parametrize("column", ["batch", "Seq_Batch", "age"])
def test_an_uneven_covariate_is_allowed_for(column):
    value = np.array([1] * 6 + [2] * 2 + [1] * 2 + [2] * 6) + (column == "age") * np.linspace(0, 0.3, 16)
    adata = two_arms(8, logs=np.outer(value, np.random.default_rng(1).normal(0, 0.8, N_GENES)), **{column: value})
    assert_right(result(adata))
    assert list(adata.uns["responses"]["study"]["covariates"]) == [column]
    ignored = result(adata, covariates=None)
    assert (ignored["log2_fold_change"] - CHANGE).std() > 0.5
    adata.obs = adata.obs.rename(columns={column: "dose_id" if column != "age" else "bmi"})
    assert_right(result(adata, covariates=["auto", adata.obs.columns[-1]]))


def test_an_irrelevant_covariate_costs_little_though_it_explains_a_few_genes():
    is_male, logs = np.array([1] * 5 + [0] * 4 + [1]), np.zeros((10, N_GENES))
    logs[:, -5:] = 4 * (is_male[:, None] - 1)
    table = result(two_arms(5, logs=logs, sex=np.where(is_male, "m", "f")))
    assert_right(table)
    assert table["adjusted_p_value"][-5:].min() > 0.05


def test_many_idle_covariates_make_a_small_study_no_surer():
    rng = np.random.default_rng(0)
    columns = {"batch": [1, 1, 2, 1, 2, 2], "sex": list("mffmmf"), "site": [1, 2, 3, 3, 1, 1]}
    adata = two_arms(3, between_donors=0.4, age=rng.random(6), rin=rng.random(6), **columns)
    table, without = result(adata), result(adata, covariates=None)
    assert (table["standard_error"] / without["standard_error"]).median() == pytest.approx(1.05, abs=0.1)
    assert (table["p_value"][N_CHANGED:] < 0.05).mean() < 0.07


def test_a_small_panel_without_an_odd_sample():
    adata = two_arms(3, between_donors=0, n_cells=40)[:, [0, *range(-19, 0)]].copy()
    assert list(result(adata, umi=True).query("adjusted_p_value < 0.01").index) == ["gene0"]


def test_a_batch_that_is_the_condition_is_named_but_its_synonym_is_not():
    adata = two_arms(batch=[1] * 4 + [2] * 4, treatment=["none"] * 4 + ["drug"] * 4)
    adata.obs["leiden_batch"] = np.resize(["x", "y", "z"], adata.n_obs)
    with pytest.warns(sit.ImputationWarning, match=r"cannot be told from obs\['batch'\]"):
        assert_right(result(adata))
    study = adata.uns["responses"]["study"]
    assert (list(study["confounded"]), list(study["covariates"])) == (["batch"], [])


def test_many_small_batches_within_the_conditions():
    pool = np.arange(140) // 2
    logs = np.random.default_rng(1).normal(0, 0.5, (70, N_GENES))[pool]
    assert_right(result(two_arms(70, logs=logs, n_cells=5, pool=pool)))


def test_libraries_are_summed_by_donor():
    treated = np.repeat([0, 1], 12)
    adata = cohort(treated, arm=np.array(["a", "b"])[treated], donor=np.arange(24) // 3, library=np.arange(24))
    pd.testing.assert_frame_equal(result(adata, sample_key="library"), result(adata.copy()))
    assert adata.uns["responses"]["study"]["summed"] == "library"
    with pytest.raises(ValueError, match=r"Samples of one obs\['donor'\] count as one"):
        result(adata[adata.obs["donor"].isin([0, 7])].copy(), sample_key="library")


def test_pairs_and_single_donors_both_count():
    treated, donor = np.r_[0, 1, 0, 1, [0] * 8, [1] * 8], np.r_[0, 0, 1, 1, 2:18]
    adata = cohort(treated, between_donors=0.4, arm=np.array(["a", "b"])[treated], donor=donor)
    table = result(adata)
    assert_right(table)
    for part in (adata.obs["donor"] < 2, adata.obs["donor"] >= 2):
        assert table["standard_error"].median() < 0.9 * result(adata[part].copy())["standard_error"].median()


def test_summed_counts_give_the_same_changes():
    adata = two_arms()
    totals = adata.to_df().groupby(adata.obs["donor"].to_numpy()).sum()
    summed = ad.AnnData(totals.to_numpy(), adata.obs.drop_duplicates(), adata.var)
    assert_right(result(summed))
    np.testing.assert_allclose(rows_of(summed)["log2_fold_change"], result(adata)["log2_fold_change"], atol=0.2)


@pytest.mark.parametrize("n", [3, 4])
def test_stray_counts_in_one_control_hide_no_induction(n):
    adata, rng = two_arms(n, n_cells=80), np.random.default_rng(0)
    counts, rate = dense(adata.X), np.where(adata.obs["arm"] == "b", 20, 0.2 * (adata.obs["donor"] == 0))
    counts[:, -5:] = rng.poisson(rate[:, None], (adata.n_obs, 5))
    adata.X = counts
    table = result(adata)[-5:]
    assert (table["adjusted_p_value"] < 0.05).all()
    assert (table["log2_fold_change"] > 5).all()


@pytest.mark.parametrize("columns", [{}, {"sex": ["m"] * 10 + ["f"] * 9 + ["m"]}], ids=["plain", "alone_in_its_sex"])
def test_genes_of_one_donor_are_no_response(columns):
    logs = np.zeros((20, N_GENES))
    logs[:-1, -30:] = -8
    assert result(two_arms(10, logs=logs, **columns))["adjusted_p_value"][-30:].min() > 0.05


def test_more_ambient_rna_in_one_condition_is_no_response():
    rng, treated, kind = np.random.default_rng(2), np.tile(np.repeat([0, 1], 4), 2), np.repeat([0, 1], 8)
    logs = np.zeros((16, N_GENES))
    logs[:, -40:], logs[:, -80:-40] = np.where(kind, 2, -6)[:, None], np.where(kind, -6, 2)[:, None]
    columns = {"arm": np.array(["a", "b"])[treated], "donor": np.arange(16) % 8, "type": np.array(["T", "B"])[kind]}
    adata = cohort(treated * (kind == 0), logs, n_cells=40, **columns)
    dose = np.where(adata.obs["arm"] == "b", 0.1, 0.02) * rng.lognormal(0, 0.3, 8)[adata.obs["donor"]]
    adata.X = dense(adata.X) + rng.poisson(np.outer(dose, dense(adata.X).mean(axis=0)))
    assert (result(adata[adata.obs["type"] == "T"].copy())["adjusted_p_value"][-40:] < 0.05).mean() > 0.8
    table = result(adata, "T", groupby="type")
    assert (table["adjusted_p_value"][-40:] < 0.05).sum() <= 1
    assert rates(table)[0] > 0.85


def test_the_soup_of_burst_cells_is_no_response_but_a_change_in_all_types_is():
    rng, treated, kind = np.random.default_rng(2), np.tile(np.repeat([0, 1], 4), 3), np.repeat([0, 1, 2], 8)
    logs = rng.normal(0, 0.7, (3, N_GENES))[kind]
    logs[:, -90:] = np.where(np.arange(90) % 3 == kind[:, None], 2, -6)
    columns = {"arm": np.array(["a", "b"])[treated], "donor": np.arange(24) % 8, "type": kind.astype(str)}
    adata = cohort(treated, logs, between_donors=0.1, n_cells=40, **columns)
    soup, foreign = dense(adata.X).mean(axis=0), slice(100, 130)
    soup[foreign] *= 20
    dose = np.where(adata.obs["arm"] == "b", 0.1, 0.02) * rng.lognormal(0, 0.3, 8)[adata.obs["donor"]]
    adata.X = dense(adata.X) + rng.poisson(np.outer(dose, soup))
    assert (result(adata[adata.obs["type"] == "0"].copy())["adjusted_p_value"][foreign] < 0.05).sum() > 15
    table = result(adata, "0", groupby="type")
    assert (table["adjusted_p_value"][foreign] < 0.05).sum() <= 2
    assert rates(table)[0] > 0.8


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sample_without_the_types_that_show_its_dose_takes_that_of_its_arm():
    rng = np.random.default_rng(0)
    profiles = np.ones((3, 600))
    profiles[0, :100] = profiles[1, 100:200] = 0  # the third type lacks no gene
    profiles /= profiles.sum(axis=1, keepdims=True)
    kind, sample = np.r_[np.tile([0, 1], 6), 2, 2], np.r_[np.repeat(np.arange(6), 2), 6, 7]
    arm = sample % 2
    dose = np.array([0.02, 0.1])[arm, None]
    totals = rng.poisson(1e6 * ((1 - dose) * profiles[kind] + dose * profiles[kind].mean(axis=0))).astype(np.float32)
    ambient = Ambient.of(totals, kind, sample, arm, np.full(len(kind), 100))
    np.testing.assert_allclose(ambient.molecules / 1e6, dose.ravel(), rtol=0.2)


def test_allowing_for_ambient_rna_hides_no_real_response(shared):
    blood, design = ad.read_h5ad(shared / "data/kang_donors.h5ad"), {"condition": "condition", "reference": "CTRL"}
    alone = result(blood[blood.obs["label"] == "CD14 Mono"].copy(), **design)
    among_others = result(blood, "CD14 Mono", groupby="label", **design)
    assert blood.uns["responses"]["study"]["ambient"]
    assert (among_others["adjusted_p_value"][alone["adjusted_p_value"] < 0.05] < 0.05).mean() > 0.95


def test_several_conditions_are_each_compared_with_the_reference():
    adata = cohort(np.repeat([0, 1, 0], 4), arm=np.repeat(["a", "b", "c"], 4), donor=np.arange(12))
    assert_right(result(adata, "b"))
    assert (rows_of(adata, "c")["adjusted_p_value"] < 0.05).sum() <= 1
    alone = result(adata.copy(), group="b")
    np.testing.assert_allclose(rows_of(adata, "b")["log2_fold_change"], alone["log2_fold_change"], atol=0.2)
    described = ["mean", "mean_reference", "share", "share_reference", "n_samples", "n_samples_reference"]
    pd.testing.assert_frame_equal(rows_of(adata, "b")[described], alone[described])
    adata.obs["type"] = np.resize(["x", "y"], adata.n_obs)
    result(adata, groupby="type")
    assert adata.uns["responses"]["names"].dtype.names == ("x: b", "x: c", "y: b", "y: c")
    assert (adata.obs["responses_groups"] == "y: c").sum() == 40


def test_a_third_condition_shows_how_much_samples_vary():
    logs = np.random.default_rng(1).normal(size=(12, N_GENES)) * np.resize([0, 0, 0.6], N_GENES)
    arm = np.repeat(["a", "b", "c"], [2, 2, 8])
    adata = cohort(arm == "b", logs, between_donors=0.1, arm=arm, donor=np.arange(12))
    found, false = rates(result(adata, "b"))
    assert found > 1.2 * rates(result(adata, group="b"))[0]
    assert false < 0.13


def test_a_numeric_condition_is_a_trend_or_has_a_reference():
    dose = np.repeat([0.0, 2.5, 5.0, 10.0], 3)
    adata = cohort(dose / 10, dose=dose, donor=np.arange(12), treatment=dose > 0)
    assert_right(result(adata, "dose", condition="dose", reference=None), CHANGE / 10)
    assert_right(result(adata, "10.0", condition="dose", reference=0, group=10), found=0.7)
    with pytest.raises(ValueError, match="as reference"):
        result(adata, condition="treatment", reference=None)


@pytest.mark.parametrize("between_types", [False, True])
def test_an_interaction_finds_only_the_responses_that_differ(between_types):
    treated, level = np.tile([0, 1], 12), np.repeat([0, 1], 12)
    shared = np.random.default_rng(1).normal(0, 0.4, (2, N_GENES))
    columns = {"arm": np.array(["a", "b"])[treated], "kind": np.array(["x", "y"])[level]}
    donor = np.arange(24) // 2 % 6 if between_types else np.arange(24)
    adata = cohort(treated * level, np.c_[treated, level] @ shared, donor=donor, **columns)
    table = result(adata, "y", interaction="kind", groupby="kind" if between_types else None)
    assert_right(table)
    assert table["comparison"].iloc[0] == "b vs a, in y vs x"


def test_a_response_reads_alike_in_many_cells_and_in_few():
    many, few = (result(two_arms(n_cells=n_cells))[:N_CHANGED].select_dtypes("number").abs() for n_cells in (60, 5))
    assert few["log2_fold_change"].median() == pytest.approx(many["log2_fold_change"].median(), rel=0.1)
    assert (few["shrunk_log2_fold_change"] < few["log2_fold_change"]).all()


def test_a_screen_does_not_depend_on_the_order_of_cells():
    adata = two_arms(2, batch=[1, 2, 1, 2])
    shuffled = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    pd.testing.assert_frame_equal(result(adata, sample_key=None), result(shuffled, sample_key=None), atol=1e-3)


def test_genes_that_one_condition_did_not_measure_draw_a_warning():
    adata = two_arms(n_cells=50)
    parts = adata[adata.obs["arm"] == "a", :-40], adata[adata.obs["arm"] == "b"]
    with pytest.warns(sit.ImputationWarning, match="outer join"):
        result(ad.concat(parts, join="outer"))


def test_scanpys_filter_keeps_responses_and_no_markers_of_types():
    treated, kind, logs = np.tile([0, 1], 8), np.repeat([0, 1], 8), np.full((16, N_GENES), -2.0)
    logs[kind == 1, -50:] = 2
    adata = cohort(treated, logs, arm=np.array(["a", "b"])[treated], donor=np.arange(16) % 8, type=kind.astype(str))
    result(adata, groupby="type")
    sc.tl.filter_rank_genes_groups(adata, key="responses", key_added="kept")
    kept = adata.var_names.get_indexer(pd.Series(adata.uns["kept"]["names"]["1"]).dropna())
    assert (CHANGE[kept] > 0).sum() >= 10
    assert rows_of(adata, "1")["log2_fold_change"].iloc[kept].min() > 1
    assert kept.max() < N_GENES - 50


def test_our_own_estimates_are_refused_in_x(tmp_path, capsys):
    adata = two_arms()[:, :200].copy()
    sit.pp.baseline(adata, dropouts="all", key_added="baseline")
    adata.layers["counts"], adata.X = adata.X, adata.layers["baseline"].copy()
    with pytest.raises(ValueError, match=r"X holds the estimates of layers\['baseline'\]"):
        result(adata)
    words = ["--condition", "arm", "--reference", "a", "--sample-key", "donor"]
    assert command("responses", write(adata, tmp_path / "in.h5ad"), *words) == 1
    assert "holds the estimates" in capsys.readouterr().err
    assert rates(result(adata, layer="counts"))[0] > 0.8


def test_an_empty_label_is_no_group_and_a_slash_is_stored(tmp_path):
    adata = two_arms()
    adata.obs["gene"] = np.resize(["", "T/NK"], adata.n_obs)
    table = result(adata, groupby="gene")
    assert adata.uns["responses"]["names"].dtype.names == ("T/NK",)
    stored = rows_of(read(write(adata, tmp_path / "out.zarr")))
    pd.testing.assert_frame_equal(stored, table, check_dtype=False, check_index_type=False)


def test_the_table_describes_both_sides():
    adata = two_arms()
    table, counts = result(adata), adata.to_df()
    totals = counts.groupby(adata.obs["donor"]).sum()
    levels = totals.div(totals.sum(axis=1), axis=0) * 1e4
    np.testing.assert_allclose(table["mean"], levels[4:].mean(), rtol=1e-4)
    np.testing.assert_allclose(table["share_reference"], (counts[adata.obs["arm"] == "a"] > 0).mean(), rtol=1e-5)
    assert set(table["n_samples"]) == {4}


def test_the_command_reads_the_study_and_says_what_it_used(tmp_path, capsys):
    adata = two_arms(donor=[1, 2, 3, 4] * 2, batch=[1, 1, 1, 2, 1, 2, 2, 2], bmi=np.linspace(20, 30, 8) % 7)
    adata.var["symbol"] = [None if place < 20 else f"S{place}" for place in range(N_GENES)]
    words = "responses", write(adata, tmp_path / "in.h5ad"), "--reference", "a", "--sample-key", "donor"
    assert command(*words, "--condition", "arm", "--covariates", "auto,bmi", "--gene-symbols", "symbol") == 0
    printed = capsys.readouterr()
    assert "4 are in several conditions and were paired" in printed.err
    assert "allows for 'batch', 'bmi'" in printed.err
    assert {"gene0", "S20"} <= set(pd.read_csv(io.StringIO(printed.out))["gene"])
    for mistake in (["--condition", "Arm"], ["--condition", "arm", "--covariates", "BMI"]):
        assert command(*words, *mistake) == 1
        assert "'bmi'" in capsys.readouterr().err


def test_the_command_tests_an_interaction(tmp_path, capsys):
    treated, level = np.tile([0, 1], 8), np.repeat([0, 1], 8)
    adata = cohort(treated * level, arm=np.array(["a", "b"])[treated], donor=np.arange(16), strain=level)
    words = ["--condition", "arm", "--reference", "a", "--sample-key", "donor"]
    words += ["--interaction", "strain", "--covariates", "none"]
    assert command("responses", write(adata, tmp_path / "in.h5ad"), *words) == 0
    printed = capsys.readouterr()
    assert "none was paired" in printed.err
    table = pd.read_csv(io.StringIO(printed.out)).set_index("gene").loc[adata.var_names]
    assert set(table["comparison"]) == {"b vs a, in 1 vs 0"}
    assert_right(table, found=0.6)


def test_the_plots_show_the_calls_and_each_donor():
    adata = two_arms(donor=[1, 2, 3, 4, 1, 2, 5, 6])
    adata.obs["arm"] = adata.obs["arm"].replace("b", "$b^$")
    table = result(adata)
    (volcano,) = sit.pl.responses(adata, show=False)
    volcano.figure.canvas.draw()
    assert (
        sum(len(points.get_offsets()) for points in volcano.collections[1:]) == (table["adjusted_p_value"] < 0.05).sum()
    )
    panel = sit.pl.responses(adata, ["gene0", "gene1"], show=False)[1, 0]
    panel.figure.canvas.draw()
    lines, points = panel.collections
    x, level = points.get_offsets().T
    assert len(lines.get_segments()) == 2
    assert level[x > 0.5].mean() == pytest.approx(table.loc["gene1", "mean"], rel=1e-4)
    plt.close("all")
