"""tl.learn_network and tl.score_network, against scikit-learn, R's stabs and planted answers."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import as_adata, cell_types, dense
from network_helpers import planted
from sklearn.linear_model import lars_path

import scimpute_tools as sit
from scimpute_tools._network import lasso
from scimpute_tools._network.learn import Stability, complementary_pairs
from scimpute_tools._numerics.workers import Workers, slices


def learned(adata, **options):
    sit.tl.learn_network(adata, **options)
    return dense(adata.varp["gene_network"])


def standardized(values):
    centred = values - values.mean(axis=1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True)


def laid_out(correlations):
    """Exact and rounded, as the lasso reads them."""
    padded = np.pad(correlations, (0, -len(correlations) % lasso.STRIP)).astype(np.float32)
    strips = [padded[: strip.stop, strip] for strip in slices(len(padded), lasso.STRIP)]
    return np.vstack(strips), np.rint(127 * padded).astype(np.int8)


def solved(matrices, own, target, size, smallest=0.01):
    """The weights of all genes, and the penalty."""
    found = lasso.solve(lasso.Lasso(*matrices, own, target), np.array([target], np.uint32), size, smallest)
    weights = np.zeros(len(own))
    weights[found.candidates[found.chosen]] = found.weights
    return weights, found.penalty


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("with_copy_number", [False, True])
def test_lasso_agrees_with_scikit_learn(seed, with_copy_number):
    rng = np.random.default_rng(seed)
    n_genes, size = 400, 3 + 3 * seed
    values = rng.normal(size=(n_genes, 6)) @ rng.normal(size=(6, 80)) + rng.normal(size=(n_genes, 80))
    values = standardized(values)
    matrices = laid_out(values @ values.T)
    for target in range(10):
        predictors = values.copy()
        copies = standardized(values[[target]] + rng.normal(0, 0.1, 80))
        predictors[target] = copies * with_copy_number
        own = (values @ predictors[target]).astype(np.float32)
        ours, penalty = solved(matrices, own, target, size)

        alphas, _, path = lars_path(predictors.T, values[target], method="lasso", max_iter=60)
        knots = alphas * 80
        np.testing.assert_allclose(ours, [np.interp(-penalty, -knots, row) for row in path], atol=2e-4)
        # It is a point of the grid, and the next one has seen too many predictors.
        place = np.log(penalty / knots[0]) / np.log(0.01) * 99
        assert place == pytest.approx(round(place), abs=1e-3)
        following = np.searchsorted(-knots, -penalty * 0.01 ** (1 / 99))
        assert np.count_nonzero(ours) <= size < path[:, : following + 1].any(axis=1).sum()


@pytest.mark.parametrize("kind", ["faint", "collinear"])
def test_rounding_hides_no_predictor(kind):
    """The lasso's optimality conditions hold for all genes, where the penalty is no larger than the rounding."""
    rng = np.random.default_rng(0)
    if kind == "faint":
        noise = rng.uniform(-0.002, 0.002, (300, 300))
        correlations = np.where(np.eye(300), 1, noise + noise.T)
    else:
        correlations = np.corrcoef(rng.normal(size=(300, 5)) @ rng.normal(size=(5, 80)) + rng.normal(0, 0.2, (300, 80)))
    matrices = laid_out(correlations)
    for target in range(0, 300, 10):
        weights, penalty = solved(matrices, np.zeros(300, np.float32), target, 12, smallest=1e-4)
        left = correlations[target] - weights @ correlations
        assert np.abs(np.delete(left, target)).max() == pytest.approx(penalty, abs=2e-6)
        assert weights.any()


def test_subsamples_are_complementary_and_their_correlations_right():
    values = np.random.default_rng(0).gamma(1, size=(2 * lasso.STRIP + 30, 31)).astype(np.float32)
    samples = []
    for pair in complementary_pairs(standardized(values), 2, np.random.default_rng(0), Workers(2)):
        for subsample in pair:
            expected = np.corrcoef(values[:, subsample.samples])
            np.testing.assert_allclose(subsample.correlations, laid_out(expected)[0], atol=2e-5)
            np.testing.assert_allclose(subsample.rounded[: len(values), : len(values)], 127 * expected, atol=0.503)
            samples.append(subsample.samples)
    assert sorted(np.r_[samples[0], samples[1]]) == sorted(np.r_[samples[2], samples[3]]) == list(range(31))


@pytest.mark.parametrize(
    ("predictors", "size", "bound"), [(500, 3, 0.0474), (2000, 6, 0.0474), (10_000, 13, 0.0445), (24_640, 21, 0.0471)]
)
def test_size_and_bound_are_those_of_stabs(predictors, size, bound):
    assert Stability().size(predictors, 1000) == size
    assert Stability().bound(size, predictors) == pytest.approx(bound, abs=1e-4)


def test_a_planted_network_is_recovered():
    adata, truth = planted()
    weights = learned(adata)
    np.testing.assert_allclose(weights[truth != 0], truth[truth != 0], atol=0.12)
    assert np.count_nonzero(weights[:40][truth[:40] == 0]) <= 2
    np.testing.assert_array_equal(weights != 0, dense(adata.varp["gene_network_frequency"]) >= np.float32(0.6))
    centred, stable = adata.X - adata.X.mean(0), weights[0] != 0
    np.testing.assert_allclose(weights[0, stable], np.linalg.lstsq(centred[:, stable], centred[:, 0])[0], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no stable edge")
@pytest.mark.parametrize("options", [{}, {"pfer": 0.2, "cutoff": 0.8}])
def test_on_noise_false_edges_stay_within_the_bound(options):
    adata = as_adata(np.random.default_rng(0).normal(size=(200, 600)))
    n_edges = np.count_nonzero(learned(adata, **options))
    assert n_edges / adata.n_vars <= adata.uns["gene_network"]["error_bound"] <= options.get("pfer", 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["layer", "obsm", "frame"])
def test_a_copy_number_effect_is_found(form):
    adata, truth = planted()
    copies = np.random.default_rng(1).integers(0, 5, adata.shape).astype(np.float32)
    adata.X[:, [0, 300]] += 0.6 * copies[:, [0, 300]]
    copies[0] = np.nan
    adata.layers["layer"] = copies
    adata.obsm["obsm"] = adata.to_df("layer").iloc[:, [300, 7, 0]]
    given = adata.obsm["obsm"][::-1] if form == "frame" else form
    weights = learned(adata, copy_number=given)
    own = adata.var["gene_network_copy_number"].to_numpy()
    assert list(np.flatnonzero(own)) == [0, 300]
    np.testing.assert_allclose(own[[0, 300]], 0.6, atol=0.12)
    np.testing.assert_allclose(weights[0], truth[0], atol=0.12)

    other = as_adata(adata.X, layers={"copies": copies})
    sit.tl.add_network(other, adata)
    sit.tl.score_network(other, copy_number="copies")
    assert other.var["network_score_correlation"].iloc[300] > 0.5


@pytest.mark.slow
def test_batches_make_no_edges():
    adata, _ = planted()
    adata.obs["source"] = ["a", "b"] * 150
    expected = learned(adata, batch_key="source")
    adata.X[::2] += np.random.default_rng(1).normal(0, 3, adata.n_vars).astype(np.float32)
    np.testing.assert_allclose(learned(adata, batch_key="source"), expected, atol=1e-4)
    assert np.count_nonzero(learned(adata)) > 1.2 * np.count_nonzero(expected)


@pytest.mark.slow
def test_format_scale_and_threads_do_not_matter():
    values = planted(n_genes=300)[0].X
    expected = learned(as_adata(values), n_jobs=1)
    for given in (sp.csc_matrix(values), da.from_array(values, 100), values + 9, np.exp2(values + 9.0) - 1):
        np.testing.assert_allclose(learned(as_adata(given), n_jobs=3), expected, atol=1e-4)


@pytest.mark.slow
def test_constant_twin_and_masked_genes(tmp_path):
    adata, _ = planted()
    adata.X[:, 500], adata.X[:, 501], adata.X[:, 502], adata.X[1:, 503] = 0.1, adata.X[:, 40], 0, 0
    weights = learned(adata, mask_var=np.arange(600) != 42)
    assert np.isfinite(weights).all()
    assert weights[501, 40] == pytest.approx(1)
    assert list(np.flatnonzero(~adata.var["gene_network_target"])) == [42, 500, 502]
    assert not weights[:, [42, 500, 502, 503]].any()
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "network.h5ad")
    sit.tl.add_network(adata, tmp_path / "network.h5ad")
    np.testing.assert_array_equal(dense(adata.varp["gene_network"]), weights)
    assert "gene_network_frequency" not in adata.varp


def test_single_cells_are_pooled():
    adata = cell_types(sizes=(700, 700, 600), n_genes=300, n_markers=10)
    targets, predictors = learned(adata).nonzero()
    record, marker_of = adata.uns["gene_network"], adata.var["marker_of"].to_numpy()
    assert (record["pooled"], record["n_samples"]) == (True, 100)
    markers = marker_of[targets] >= 0
    assert markers.sum() >= 10
    assert (marker_of[targets] == marker_of[predictors])[markers].all()


def test_groupby_gives_the_network_of_the_sums():
    adata = cell_types(sizes=(300, 300, 300), n_genes=300, n_markers=10)
    adata.obs["donor"] = adata.obs["label"].astype(str) + (np.arange(900) % 15).astype(str)
    sums = as_adata(adata.to_df().groupby(adata.obs["donor"], sort=False).sum().to_numpy())
    np.testing.assert_allclose(learned(adata, groupby="donor"), learned(sums, pool=False), atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 200), {}, "Too few samples"),
        ((50, 30), {}, "pfer above"),
        ((50, 200), {"cutoff": 0.5}, "cutoff"),
        ((50, 200), {"pfer": 0}, "pfer"),
        ((50, 200), {"n_pairs": 0}, "n_pairs"),
        ((50, 200), {"pool": True}, "cannot be pooled"),
        ((50, 200), {"scale": "counts"}, "negative"),
        ((50, 200), {"copy_number": "nope"}, "'nope'"),
        ((50, 200), {"copy_number": pd.DataFrame({"gene0": [1]})}, "one row for each sample"),
        ((50, 200), {"mask_var": ["gene0"]}, "Too few genes"),
    ],
)
def test_bad_input_is_refused(shape, options, message):
    adata = as_adata(np.random.default_rng(0).normal(size=shape))
    with pytest.raises(ValueError, match=message):
        sit.tl.learn_network(adata, **options)
    assert not adata.varp


def test_too_many_genes_are_refused(monkeypatch):
    monkeypatch.setattr("scimpute_tools._engine.memory.available_memory", lambda: 3e6)
    with pytest.raises(MemoryError, match=r"600 genes.*mask_var"):
        sit.tl.learn_network(planted()[0])


@pytest.mark.parametrize("batch_key", [None, "source"])
def test_scores_match_numpy(batch_key, monkeypatch):
    monkeypatch.setattr("scimpute_tools._engine.matrix.BLOCK_ENTRIES", 70 * 600)
    adata, truth = planted()
    adata.varp["gene_network"] = sp.csr_matrix(truth)
    adata.obs["source"] = ["a", "b", "b"] * 100
    adata.X[::3] += 1
    sit.tl.score_network(adata, batch_key=batch_key)
    table = adata.to_df()
    observed = (table - (table.groupby(adata.obs["source"]).transform("mean") if batch_key else table.mean())).values
    predicted, scores = observed @ truth.T, adata.var.rename(columns=lambda name: name.removeprefix("network_score_"))
    expected = [np.corrcoef(observed[:, gene], predicted[:, gene])[0, 1] for gene in range(40)]
    np.testing.assert_allclose(scores["correlation"][:40], expected, rtol=1e-4)
    np.testing.assert_allclose(scores["mse"][:40], ((observed - predicted) ** 2).mean(0)[:40], rtol=1e-4)
    assert scores[40:].isna().all(axis=None)
    record = adata.uns["network_score"]
    assert abs(record["median_random_correlation"]) < 0.15 < 0.8 < record["median_correlation"]
    assert record["median_random_mse"] > 4 * record["median_mse"]


def test_the_stable_edges_of_stabs_are_found(shared):
    adata, reference = ad.read_h5ad(shared / "reference/members_input.h5ad"), shared / "reference/members_stabs.npz"
    with np.load(reference) as stabs:
        theirs, targets = stabs["X"], stabs["targets"]
    weights = learned(adata, pool=False)[targets]
    assert (theirs >= 0.6).sum() == 29
    assert np.count_nonzero(weights[theirs >= 0.6]) >= 25
    assert np.count_nonzero(weights[theirs < 0.6]) <= 4
    assert np.corrcoef(theirs.ravel(), dense(adata.varp["gene_network_frequency"][targets]).ravel())[0, 1] > 0.98


def test_it_beats_the_published_network_on_other_cohorts(shared):
    bulk = ad.read_h5ad(shared / "data/bulk_gtex_tcga.h5ad")
    held_out = bulk.obs["label"].isin(sorted(set(bulk.obs["label"]))[::3])
    training, ours, theirs = bulk[~held_out, ::8].copy(), bulk[held_out].copy(), bulk[held_out].copy()
    sit.tl.learn_network(training)
    sit.tl.add_network(ours, training)
    sit.tl.add_network(theirs, shared / "data/network.coefficients.rda")
    scores = [sit.tl.score_network(data, copy=True).var["network_score_correlation"] for data in (ours, theirs)]
    both = pd.concat(scores, axis=1).dropna()
    assert len(both) > 1500
    assert both.median().iloc[0] > both.median().iloc[1]
