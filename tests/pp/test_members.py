"""scImpute, DrImpute, SAVER, SCRABBLE and kNN-smoothing, against the originals' outputs and planted answers."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import as_adata, cell_types, dense

import scimpute_tools as sit

METHODS = ["scimpute", "drimpute", "saver", "scrabble", "knn_smoothing"]


def run(method, adata, **options):
    return dense(getattr(sit.pp, method)(adata, copy=True, **options).layers[method])


def correlation(ours, theirs):
    return np.corrcoef(ours.ravel(), theirs.ravel())[0, 1]


def shares(values):
    return values / values.sum(axis=1, keepdims=True)


class Reference:
    def __init__(self, folder):
        self.folder, self.adata = folder, ad.read_h5ad(folder / "members_input.h5ad")
        self.counts = dense(self.adata.X).astype(np.float64)
        self.zeros, self.cpm = self.counts == 0, 1e6 * shares(self.counts)

    def __getitem__(self, name):
        return np.load(self.folder / f"members_{name}.npz")

    def r(self, ours, theirs):
        return correlation(ours[self.zeros], theirs[self.zeros])


@pytest.fixture(scope="module")
def reference(shared):
    return Reference(shared / "reference")


def test_scimpute_matches_the_original(reference):
    ours = run("scimpute", reference.adata, labels_key="label", published=True)
    theirs = reference["scimpute_labeled"]["X"]
    assert reference.r(ours, theirs) > 0.99
    assert np.mean(np.abs(ours - theirs) < 0.02) > 0.999
    assert np.mean((ours > 0) == (theirs > 0)) > 0.999


def test_probabilities_match_the_original(reference):
    ours = sit.tl.dropout_probability(reference.adata, labels_key="label", copy=True).layers["dropout_probability"]
    np.testing.assert_allclose(ours, reference["scimpute_dropprob"]["X"], atol=0.01, equal_nan=True)


def test_drimpute_matches_the_original(reference):
    logged = as_adata(np.log2(reference.cpm + 1))
    assert reference.r(run("drimpute", logged, published=True), reference["drimpute"]["X"]) > 0.97
    from_counts = run("drimpute", reference.adata, published=True) / reference.counts.sum(1, keepdims=True)
    assert reference.r(np.log2(1e6 * from_counts + 1), reference["drimpute"]["X"]) > 0.97


def test_saver_matches_the_original(reference):
    result = sit.pp.saver(reference.adata, standard_errors=True, copy=True, published=True)
    theirs, depths = reference["saver"], reference.counts.sum(axis=1, keepdims=True)
    assert reference.r(shares(result.layers["saver"]), shares(theirs["X"])) > 0.97
    ratio = result.layers["saver_se"] * (depths.mean() / depths) / theirs["se"]
    assert np.median(ratio) == pytest.approx(1, abs=0.02)
    assert np.median(np.abs(np.log(ratio))) < 0.1


def test_scrabble_matches_the_original(reference):
    ours = run("scrabble", as_adata(reference.cpm), bulk=reference.cpm.mean(axis=0), published=True)
    theirs = reference["scrabble"]["X"]
    assert reference.r(ours, theirs) > 0.99
    assert ours[reference.zeros].sum() == pytest.approx(theirs[reference.zeros].sum(), rel=0.02)


def test_knn_smoothing_matches_the_original(reference):
    ours = run("knn_smoothing", reference.adata, k=16, published=True)
    assert reference.r(shares(ours), shares(reference["knn_smoothing"]["X"])) > 0.87
    np.testing.assert_allclose(ours.sum(axis=1), reference.counts.sum(axis=1), rtol=1e-4)


@pytest.fixture(scope="module")
def trial(shared, yardstick):
    return yardstick.deal(ad.read_h5ad(shared / "data" / "pbmc3k.h5ad")[::4])


@pytest.mark.parametrize("method", METHODS)
def test_defaults_are_safe_on_real_data(method, trial, yardstick):
    parts = [values[:, ~trial.decoy] for values in (dense(trial.seen.X), trial.hidden, run(method, trial.seen))]
    assert 0.5 < yardstick.recovery(*parts)["bias"] < 2
    assert yardstick.markers(*parts, trial.labels)["off_kept"] >= 0.9


@pytest.fixture(scope="module")
def types():
    return cell_types((150, 120, 90), n_genes=200, n_markers=20)


def marker_zeros(adata):
    """The zeros of markers in their own type, and in the others."""
    marker_of, zeros = adata.var["marker_of"].to_numpy(), dense(adata.X) == 0
    own = adata.obs["label"].astype(int).to_numpy()[:, None] == marker_of
    return zeros & own, zeros & ~own & (marker_of >= 0)


@pytest.mark.parametrize("method", METHODS)
def test_markers_are_filled_in_their_own_type(method, types):
    on, off = marker_zeros(types)
    result = run(method, types)
    assert 1 / 3 < result[on].sum() / types.layers["truth"][on].sum() < 1.5
    assert np.mean(result[off] == 0) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [("scimpute", {}), ("scimpute", {"labels_key": "label"})]
    + [(method, {"dropouts": "all"}) for method in ("drimpute", "saver", "knn_smoothing")],
)
def test_cells_outside_the_sample(method, options, types, monkeypatch):
    from_all = run(method, types, **options)
    for name in [
        "_methods.drimpute.N_LANDMARKS",
        "_methods.saver.SAMPLE_SIZE",
        "_methods.knn_smoothing.SAMPLE_SIZE",
        "_dropouts.mixture.SAMPLE_SIZE",
        "_methods.drimpute.SAMPLE_SIZE",
    ]:
        monkeypatch.setattr(f"scimpute_tools.{name}", 150)
    monkeypatch.setattr("scimpute_tools._methods.knn_smoothing.PCA_CELLS", 100)
    monkeypatch.setattr("scimpute_tools._dropouts.mixture._CELLS_PER_LABEL", 50)
    on, off = marker_zeros(types)
    result = run(method, types, **options)
    assert result[on].sum() == pytest.approx(from_all[on].sum(), rel=0.2)
    assert result[off].mean() < 0.1 * result[on].mean()
    monkeypatch.setattr("scimpute_tools._engine.matrix.BLOCK_ENTRIES", 23 * types.n_vars)
    np.testing.assert_allclose(run(method, types, **options), result, rtol=2e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["saver", "scrabble", "knn_smoothing"])
def test_zeros_do_not_depend_on_keep_measured(method, types):
    zeros = dense(types.X) == 0
    kept, rewritten = run(method, types), run(method, types, keep_measured=False)
    np.testing.assert_allclose(kept[zeros], rewritten[zeros], rtol=2e-3, atol=1e-4)
    assert (kept != rewritten)[~zeros].mean() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_neither_the_mask_nor_the_threads_change_a_column(method, types):
    chosen = np.arange(types.n_vars) % 7 == 0
    full, masked = run(method, types, n_jobs=1), run(method, types, mask_var=chosen, n_jobs=3)
    np.testing.assert_allclose(masked, np.where(chosen, full, dense(types.X)), rtol=1e-5)


def test_scimpute_takes_other_detectors(types):
    on, off = marker_zeros(types)
    result = run("scimpute", types, dropouts="neighbors")
    assert np.mean(result[on] > 0) > 0.9
    assert np.mean(result[off] > 0) < 0.02


def test_pooling_every_cell_gives_the_overall_profile():
    adata = cell_types((20, 10))
    counts = dense(adata.X)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    np.testing.assert_allclose(run("knn_smoothing", adata, k=30, published=True), expected, rtol=1e-4)
    with pytest.warns(sit.ImputationWarning, match="filled nothing.*larger k"):
        np.testing.assert_array_equal(run("knn_smoothing", adata, k=1, published=True), counts)
    with pytest.warns(sit.ImputationWarning, match="too few cells"):
        run("knn_smoothing", adata, k=31, dropouts="all")


def test_drimpute_with_one_cluster_gives_the_mean_logarithm(types):
    logged = np.log1p(1e4 * shares(dense(types.X)))
    result = run("drimpute", as_adata(logged), ks=[1], dropouts="all")
    np.testing.assert_allclose(result, np.where(logged > 0, logged, logged.mean(axis=0)), rtol=1e-4)


def test_standard_errors_cover_the_truth(types):
    result = sit.pp.saver(types, standard_errors=True, copy=True, published=True)
    errors = (result.layers["saver"] - types.layers["truth"]) / result.layers["saver_se"]
    assert np.mean(np.abs(errors) < 2) > 0.8


@pytest.mark.slow
def test_standard_errors_follow_the_scale_and_the_mask(types):
    counts, chosen = dense(types.X), np.arange(types.n_vars) % 2 == 0
    plain = sit.pp.saver(types, standard_errors=True, copy=True, published=True).layers
    unit = 1e4 / counts.sum(axis=1, keepdims=True)
    logged = as_adata(da.from_array(np.log1p(counts * unit), chunks=(100, -1)))
    sit.pp.saver(logged, standard_errors=True, mask_var=chosen)
    expected = plain["saver_se"] * unit / (1 + plain["saver"] * unit) * chosen
    np.testing.assert_allclose(dense(logged.layers["saver_se"]), expected, rtol=5e-3)


@pytest.fixture(scope="module")
def lost():
    """Low-rank values, a fifth of which were set to zero."""
    rng = np.random.default_rng(0)
    truth = rng.gamma(2, 20, (120, 3)) @ rng.gamma(2, 1, (3, 150))
    hidden = rng.random(truth.shape) < 0.2
    return as_adata(np.where(hidden, 0, truth)), truth, hidden


@pytest.mark.parametrize("max_cells", [500, 60])
def test_a_bulk_profile_sets_the_gene_means(lost, max_cells):
    adata, truth, hidden = lost
    options = {"dropouts": "all", "max_cells": max_cells}
    bulk = pd.Series(truth.mean(axis=0), adata.var_names)[::-1]
    guided, halved = run("scrabble", adata, bulk=bulk, **options), run("scrabble", adata, bulk=bulk / 2, **options)
    np.testing.assert_allclose(guided.mean(axis=0), truth.mean(axis=0), rtol=0.1)
    assert correlation(guided[hidden], truth[hidden]) > 0.8
    assert halved[hidden].sum() < guided[hidden].sum() / 2


def test_a_bulk_profile_in_other_units_is_rescaled(types):
    profile = shares(dense(types.X)).mean(axis=0)
    in_cpm = sit.pp.scrabble(types, bulk=profile * 1e6, copy=True)
    mean_depth = types.X.sum() / types.n_obs
    assert in_cpm.uns["scrabble"]["bulk_factor"] == pytest.approx(mean_depth / 1e6, rel=1e-4)
    np.testing.assert_allclose(
        dense(in_cpm.layers["scrabble"]), run("scrabble", types, bulk=profile * mean_depth), atol=1e-3
    )


def test_scrabble_refuses_what_would_not_fit(types, monkeypatch):
    monkeypatch.setattr("scimpute_tools._engine.memory.available_memory", lambda: 6 * types.n_obs * types.n_vars)
    monkeypatch.setattr("scimpute_tools._methods.scrabble.complete", None)  # reaching it would be a TypeError
    with pytest.raises(MemoryError, match="mask_var"):
        sit.pp.scrabble(types, copy=True)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("scimpute", {"labels_key": "nope"}, "'nope'.*'label'"),
        ("scimpute", {"labels_key": "label", "n_clusters": 2}, "not both"),
        ("scimpute", {"n_clusters": 0}, "n_clusters"),
        ("scimpute", {"threshold": 1.5}, "threshold.*at most 1"),
        ("drimpute", {"ks": 3}, "ks must list"),
        ("drimpute", {"ks": [2.5]}, "whole number"),
        ("drimpute", {"calibrate": "yes"}, "calibrate"),
        ("saver", {"dropouts": "mixture:high"}, "between 0 and 1"),
        ("scrabble", {"bulk": "nope"}, "'nope'.*'marker_of'"),
        ("scrabble", {"bulk": [1, 2]}, "2 values"),
        ("scrabble", {"bulk": "marker_of"}, "negative"),
        ("scrabble", {"bulk": np.full(200, np.nan)}, "no positive value"),
        ("scrabble", {"gamma": 0}, "gamma.*above 0"),
        ("knn_smoothing", {"k": 0}, "k must"),
        ("knn_smoothing", {"dither": -1}, "dither"),
    ],
)
def test_bad_options(method, options, message, types):
    with pytest.raises(ValueError, match=message):
        run(method, types, **options)


@pytest.fixture(scope="module")
def planted_dropouts():
    """Reads: genes that are high or lost, and a last twenty that only the first label has."""
    rng = np.random.default_rng(0)
    dropped = rng.random((200, 60)) < 0.3
    reads = np.where(dropped, rng.poisson(0.3, dropped.shape), rng.lognormal(6, 0.4, dropped.shape).round())
    reads[100:, 40:] = 0
    adata = as_adata(sp.csr_matrix(reads, dtype=np.float32))
    adata.obs["label"] = np.repeat(["a", "b"], 100)
    return adata, dropped


@pytest.mark.parametrize(
    "options", [{"labels_key": "label"}, {"n_clusters": 2}, {"batch_key": "label", "n_clusters": 1}]
)
def test_probabilities_find_planted_dropouts(planted_dropouts, options):
    adata, dropped = planted_dropouts
    found = sit.tl.dropout_probability(adata, copy=True, **options).layers["dropout_probability"]
    assert np.isnan(found[100:, 40:]).all()
    defined = np.isfinite(found)
    assert defined[:, :40].mean() > 0.9
    assert (found[defined & (dense(adata.X) == 0)] > 0.99).all()
    assert np.mean(found[defined & ~dropped] < 0.5) > 0.99


@pytest.mark.parametrize("n_chosen", [2, 30])
def test_chosen_genes_have_the_probabilities_of_a_full_run(planted_dropouts, n_chosen):
    adata, chosen = planted_dropouts[0], np.arange(60) < n_chosen
    full, masked = (
        sit.tl.dropout_probability(adata, copy=True, mask_var=mask).layers["dropout_probability"]
        for mask in (None, chosen)
    )
    assert np.isfinite(full[:, chosen]).any()
    np.testing.assert_array_equal(masked[:, chosen], full[:, chosen])


def test_probabilities_are_lazy_for_dask(planted_dropouts):
    adata = planted_dropouts[0]
    lazy = as_adata(da.from_array(dense(adata.X), chunks=(64, -1)))
    sit.tl.dropout_probability(lazy)
    assert isinstance(lazy.layers["dropout_probability"], da.Array)
    expected = sit.tl.dropout_probability(adata, copy=True).layers["dropout_probability"]
    np.testing.assert_allclose(dense(lazy.layers["dropout_probability"]), expected, atol=1e-6)


def test_the_detector_is_the_probability_at_a_threshold(planted_dropouts):
    counts = dense(planted_dropouts[0].X)
    # Deep cells in which genes are faint make zeros plausible for the normal part.
    faint = np.random.default_rng(0).poisson(np.random.default_rng(1).lognormal(1, 1.2, (200, 60)))
    adata = as_adata(np.hstack([counts * 60, faint]).astype(np.float32))
    found = sit.tl.dropout_probability(adata, copy=True).layers["dropout_probability"]
    n_filled = []
    for dropouts, threshold in [("mixture", 0.5), ("mixture:1", 1)]:
        result = run("knn_smoothing", adata, dropouts=dropouts)
        np.testing.assert_array_equal(result, run("knn_smoothing", adata, dropouts=found >= threshold))
        n_filled.append(np.count_nonzero(result))
    assert n_filled[0] > n_filled[1]


def test_without_a_mixture_the_probabilities_are_undefined():
    adata = as_adata(np.tile(np.arange(30, dtype=np.float32), (40, 1)))
    with pytest.warns(sit.ImputationWarning, match="too few genes fit"):
        sit.tl.dropout_probability(adata)
    assert np.isnan(adata.layers["dropout_probability"]).all()
