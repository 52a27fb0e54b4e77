"""What tl.assess says of differences between groups and conditions, and which of its scores are the benchmarks'."""

from functools import partial
from pathlib import Path

import anndata as ad
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from assess_helpers import noise, on_scale, smoother, typed
from helpers import as_adata, cell_types, dense, read

import scimpute_tools as sit

matplotlib.use("agg")


def true_rates(adata, data, mixed=0.0):
    """The expected counts of the real genes, with a share of the mean of all cells. Decoys stay as they are."""
    values, real = dense(data.X), data.var_names.isin(adata.var_names)
    truth = adata[data.obs_names, data.var_names[real]].layers["truth"] / 2
    values[:, real] = (1 - mixed) * truth + mixed * np.outer(truth.sum(1), truth.sum(0) / truth.sum())
    return values


def related_types():
    """Four types in two families, as T cells and monocytes each have kinds."""
    adata = cell_types((100, 100, 100, 100), n_genes=600, n_markers=30)
    family, counts = adata.obs["label"].astype(int).to_numpy() // 2, dense(adata.X)
    counts[:, -120:] = np.random.default_rng(0).poisson(1.5 * (family[:, None] == np.arange(120) % 2))
    adata.X = sp.csr_matrix(counts)
    return adata


@pytest.mark.parametrize("form", ["counts", "logged reads"])
def test_smoothing_across_types_is_flagged(form):
    adata = on_scale(related_types(), form)
    table = sit.tl.assess(adata, {"impute": "impute", "wide": partial(smoother, k=180)}, groupby="label")
    limits = adata.uns["assessment"]["limits"]
    assert table.loc["impute", "verdict"] == "helps"
    assert "blurs types" in table.loc["wide", "verdict"]
    assert table.loc["doing nothing", "false_differences"] < 0.1 < 0.9 < table.loc["wide", "false_differences"]
    assert table.loc["impute", "false_fold"] < limits["false_fold"][1] < table.loc["wide", "false_fold"]
    assert table.loc["wide", "marker_leak"] > 3 if form == "counts" else table["marker_leak"].isna().all()


def test_a_leak_is_found_where_markers_are_low_but_not_absent():
    adata = typed()
    truth, marker_of = adata.layers["truth"], adata.var["marker_of"].to_numpy()
    is_low = (marker_of >= 0) & (marker_of != adata.obs["label"].astype(int).to_numpy()[:, None])
    adata.layers["truth"] = truth = np.where(is_low, 25 * truth, truth)
    adata.X = sp.csr_matrix(np.random.default_rng(0).poisson(truth).astype(np.float32))
    methods = {"exact": partial(true_rates, adata), "leaky": partial(true_rates, adata, mixed=0.2)}
    table = sit.tl.assess(adata, methods, groupby="label")
    assert table["marker_zeros_kept"].isna().all()
    assert table.loc["exact", "marker_leak"] == pytest.approx(1, abs=0.1)
    assert list(table["verdict"][1:]) == ["helps", "blurs types"]


@pytest.mark.parametrize("form", ["counts", "tpm"])
def test_a_marker_decoy_is_high_in_one_group_and_equal_in_the_others(form):
    adata, given = on_scale(cell_types((600, 600, 600), n_genes=400), form), []
    sit.tl.assess(adata, given.append, groupby="label")
    decoys = dense(given[0].X)[:, -adata.uns["assessment"]["n_marker_decoys"] :]
    low, middle, high = np.sort(pd.DataFrame(decoys).groupby(given[0].obs["label"].to_numpy()).mean(), axis=0)
    assert (high > 3 * middle).all()
    assert np.median(middle / low) < 1.5


def test_clusters_of_noise_get_no_marker_decoys():
    table = sit.tl.assess(adata := noise())
    assert adata.uns["assessment"]["n_marker_decoys"] == 0
    assert table[["false_differences", "false_fold", "marker_leak", "false_changes"]].isna().all(axis=None)
    assert "keep the data as they are" in adata.uns["assessment"]["advice"]["looking"]


def test_a_random_split_finds_a_method_that_treats_conditions_differently():
    def by_condition(data):
        """Each condition chooses for itself which genes to fill."""
        values = dense(data.X)
        for number, name in enumerate(["control", "treated"]):
            own = np.ix_(data.obs["condition"] == name, np.arange(data.n_vars) % 2 == number)
            values[own] = np.where(values[own] > 0, values[own], values[own].mean(axis=0))
        return values

    adata = typed()
    adata.obs["condition"] = np.resize(["control", "treated"], adata.n_obs)
    table = sit.tl.assess(adata, ["impute", by_condition], groupby="label", batch_key="condition")
    assert table.loc["impute", "verdict"] == "helps"
    assert "false changes" in table.loc["by_condition", "verdict"]
    assert table.loc["by_condition", "false_changes"] > 0.5


def test_the_verdict_names_a_function_for_each_use():
    table = sit.tl.assess(adata := typed(), [smoother, "denoise"], groupby="label")
    record = adata.uns["assessment"]
    assert record["verdict"].splitlines()[1:] == [
        record["advice"][use] for use in ("looking", "markers", "coexpression")
    ]
    for words in ("pp.denoise(", "get.denoised(", "tl.markers(", "get.coexpression(", "tl.coexpression("):
        assert words in record["verdict"]
    assert f"calls {table.loc['denoise', 'false_differences']:.0%} of decoy genes" in record["advice"]["markers"]


def test_umis_joined_to_reads_are_refused():
    adata = as_adata(sp.vstack([typed().X, on_scale(typed(1), "reads").X], format="csr"))
    adata.obs["protocol"] = np.repeat(["droplets", "plates"], adata.n_obs // 2)
    with pytest.raises(ValueError, match=r"UMIs \('droplets'\) to reads or TPM \('plates'\)"):
        sit.tl.assess(adata, batch_key="protocol")


@pytest.mark.parametrize("method", [smoother, lambda data: sit.pp.impute(data, copy=True).layers["imputed"]])
def test_scores_with_the_benchmarks_names_have_their_values(method, yardstick):
    adata, runs = typed(), []
    share = np.where(adata.obs["label"] == "0", 1, 0.4)[:, None]  # so that depth makes false markers
    adata.X = sp.csr_matrix(np.random.default_rng(0).binomial(dense(adata.X).astype(int), share).astype(np.float32))

    def recorded(data):
        runs.append((data, dense(method(data))))
        return runs[-1][1]

    row = sit.tl.assess(adata, recorded, groupby="label").loc["recorded"]
    (data, out), record = runs[0], adata.uns["assessment"]
    n_real, seen = record["n_genes"], dense(data.X)
    hidden = dense(adata[data.obs_names, data.var_names[:n_real]].X) - seen[:, :n_real]
    expected = yardstick.recovery(seen[:, :n_real], hidden, out[:, :n_real])
    assert (row["recovery"], row["bias"]) == pytest.approx((expected["recovery"], expected["bias"]), abs=2e-4)
    logged = np.log1p(out * 1e4 / seen.sum(1, keepdims=True))[:, n_real : n_real + record["n_decoys"]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(yardstick, "N_DECOYS", record["n_decoys"])
        expected = yardstick.false_signal(logged, data.obs["label"].to_numpy())
    assert row["false_markers"] == pytest.approx(expected["false_markers"], abs=0.015)


def test_plots_of_new_and_released_assessments():
    sit.tl.assess(adata := related_types(), groupby="label")
    titles = [panel.get_title() for panel in sit.pl.assessment(adata, show=False)]
    assert titles[5:] == ["False differences", "False fold change", "Marker leak"]
    released = read(Path(__file__).parents[1] / "data" / "assessment1.h5ad")
    titles = [panel.get_title() for panel in sit.pl.assessment(released, show=False)]
    assert titles == ["Recovery", "Bias", "False markers", "False correlations", "Marker zeros kept"]
    with pytest.raises(ValueError, match="marker_leak"):
        sit.pl.assessment(released, scores="marker_leak")
    plt.close("all")


@pytest.mark.parametrize("name", ["zheng_sorted", "paul15"])
def test_the_default_helps_on_labelled_data(name, shared):
    table = sit.tl.assess(ad.read_h5ad(shared / "data" / f"{name}.h5ad"), groupby="label")
    assert table.loc["impute", "verdict"] == "helps"
    assert 0.5 < table.loc["impute", "marker_leak"] < 1.2
