"""scISR: the regression against NumPy, and the whole against planted answers and the authors' package."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import as_adata, cell_types, dense
from scipy import stats

import scimpute_tools as sit
from scimpute_tools._engine.cells import Cells
from scimpute_tools._methods.scisr import SubspaceRegression, least_squares, top_predictors


def random_problem(seed, n_cells=60):
    rng = np.random.default_rng(seed)
    candidates = rng.normal(12, 1, (n_cells, 25)).astype(np.float32)
    values = (candidates @ rng.normal(0, 0.3, (25, 7)) + rng.normal(size=(n_cells, 7))).astype(np.float32)
    values[rng.random(values.shape) < 0.1] = 0
    fitted = rng.random(values.shape) < 0.7
    return candidates, values, fitted, sp.csc_matrix((values[fitted], fitted.nonzero()), shape=values.shape)


@pytest.mark.parametrize("seed", range(5))
def test_predictors_are_those_of_the_highest_absolute_correlation(seed):
    candidates, values, fitted, targets = random_problem(seed)
    chosen = top_predictors(np.c_[candidates, np.full(60, 0.7)], targets, 26)
    for target, cells in enumerate(fitted.T):
        correlation = np.corrcoef(values[cells, target], candidates[cells].T)[0, 1:]
        assert list(chosen[target]) == [*np.argsort(-np.abs(correlation)), 25]
    np.testing.assert_array_equal(top_predictors(candidates, targets, 4), chosen[:, :4])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", ["plain", "collinear", "constant", "all constant", "few cells"])
def test_regression_agrees_with_lstsq(case, seed):
    candidates, values, fitted, targets = random_problem(seed, 11 if case == "few cells" else 60)
    if case == "collinear":
        candidates[:, 1], candidates[:, 2] = candidates[:, 0], candidates[:, 3] - 0.3 * candidates[:, 4]
    candidates[:, : {"constant": 2, "all constant": 10}.get(case, 0)] = 0.7
    weights, intercepts = least_squares(candidates, targets, np.tile(np.arange(10), (7, 1)))
    for target, cells in enumerate(fitted.T):
        x, y = candidates[cells, :10].astype(float), values[cells, target].astype(float)
        expected = np.linalg.lstsq(x - x.mean(0), y - y.mean(), rcond=1e-6)[0]
        np.testing.assert_allclose(weights[target], expected, atol=1e-7)
        design = np.c_[x, np.ones(len(x))]
        best_fit = design @ np.linalg.lstsq(design, y, rcond=1e-7)[0]
        np.testing.assert_allclose(x @ weights[target] + intercepts[target], best_fit, atol=1e-4)


@pytest.mark.parametrize("n_cells", [1, 32, 75])
def test_predictions_agree_with_numpy(n_cells):
    rng = np.random.default_rng(n_cells)
    values, weights = (sp.random(*shape, 0.3, "csr", np.float32, rng) for shape in ((n_cells, 50), (9, 20)))
    columns, intercepts, ceilings = np.sort(rng.permutation(50)[:20]), rng.normal(size=9), rng.random(9)
    logs = np.clip(np.log2(1 + values.toarray()[:, columns]) @ weights.toarray().T + intercepts, 0, ceilings)
    cells = Cells(values, unit=np.ones(n_cells), depth=np.ones(n_cells), rows=np.arange(n_cells), scale=None)
    found = SubspaceRegression(np.arange(9), columns, weights, intercepts, ceilings, None).predict(cells).values
    np.testing.assert_allclose(found, 2**logs - 1, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.3, 0.6, 0.9])
@pytest.mark.parametrize("simulate", ["simulate_uniform_dropout", "simulate_correlated_groups"])
def test_the_papers_simulation_is_recovered(simulate, dropout):
    adata = getattr(sit.datasets, simulate)(1000, 3000, dropout=dropout)
    sit.pp.scisr(adata, force=True)
    assert np.abs(adata.layers["scisr"] - adata.layers["truth"])[adata.X == 0].mean() <= 0.14


@pytest.mark.slow
@pytest.mark.parametrize("simulate", ["simulate_uniform_dropout", "simulate_correlated_groups"])
def test_the_defaults_recover_a_simulation_that_they_accept(simulate):
    sit.pp.scisr(adata := getattr(sit.datasets, simulate)(300, 4000, dropout=0.3))
    assert np.abs(adata.layers["scisr"] - adata.layers["truth"])[adata.X == 0].mean() <= 0.14


def test_the_stored_model_explains_every_value_in_each_group():
    adata = sit.datasets.simulate_uniform_dropout(200, 150, dropout=0.5)
    adata.obs["batch"] = ["a", "b"] * 100
    sit.pp.scisr(adata, force=True, n_predictors=4, k_range=(3, 3), batch_key="batch", dropouts="all")
    for group in range(2):
        given, weights = adata.X[group::2], adata.varp[f"scisr_weights_{group}"]
        explained = given @ weights.T + adata.var[f"scisr_intercept_{group}"].to_numpy()
        expected = np.where(given > 0, given, np.clip(explained, 0, given.max(0)))
        np.testing.assert_allclose(adata.layers["scisr"][group::2], expected, atol=1e-4)
        target, predictor = weights.nonzero()
        subspace, classes = (adata.var[f"scisr_{name}_{group}"].to_numpy() for name in ("subspace", "class"))
        assert set(weights.getnnz(axis=1)) == {0, 4}
        assert (subspace[target] == subspace[predictor]).all()
        assert (set(classes[target]), set(classes[predictor])) == ({"imputable"}, {"training"})


def filled(adata, **options):
    result = dense(sit.pp.scisr(adata, force=True, copy=True, **options).layers["scisr"])
    return result - dense(adata.X)


def test_the_detector_decides_where_and_not_what():
    adata = cell_types()
    sit.tl.dropout_test(adata, force=True, alpha=0.001, per_entry="mask")
    mask = adata.layers["dropout_test_mask"]
    own, everywhere, masked = (filled(adata, alpha=0.001, dropouts=which) for which in ("hypergeometric", "all", mask))
    np.testing.assert_allclose(masked, everywhere * dense(mask), rtol=1e-5)
    np.testing.assert_allclose(own, masked * own.any(0), rtol=1e-5)
    assert np.count_nonzero(everywhere) > np.count_nonzero(own) > 0.95 * np.count_nonzero(masked)


def test_calibration_brings_umi_counts_to_their_level():
    adata = cell_types(sizes=(200, 150, 150))
    published, calibrated = filled(adata, calibrate=False), filled(adata)
    hidden = adata.layers["truth"][published > 0].sum()
    assert published.sum() > 3 * hidden
    assert 0.5 < calibrated.sum() / hidden < 2


def test_calibration_leaves_a_marker_at_zero_in_the_other_types():
    adata = cell_types(sizes=(200, 150, 150))
    marker_of, label = adata.var["marker_of"].to_numpy(), adata.obs["label"].astype(int).to_numpy()
    off = (marker_of >= 0) & (marker_of != label[:, None])
    assert np.mean(filled(adata, calibrate=False)[off] > 0) > 0.2
    assert np.mean(filled(adata)[off] > 0) < 0.05


def test_large_data_are_tested_on_the_deepest_cells_and_filled_by_gene():
    adata = cell_types(sizes=(4000, 4000, 2100), n_genes=80, n_markers=5)
    sit.pp.scisr(adata, force=True, calibrate=False)
    deepest = np.sort(np.argsort(-adata.X.getnnz(axis=1), kind="stable")[:5000])
    tested = sit.tl.dropout_test(adata[deepest], force=True, copy=True)
    assert list(adata.var["scisr_class"]) == list(tested.var["dropout_test_class"])
    whole = adata.var["scisr_class"].isin(["imputable", "undecided"]).to_numpy()
    assert whole.any()
    assert dense(adata.layers["scisr"])[:, whole].all()
    np.testing.assert_array_equal(dense(adata.layers["scisr"])[:, ~whole], dense(adata.X)[:, ~whole])


def test_umi_genes_that_show_only_depth_and_chance_are_left_alone(monkeypatch):
    monkeypatch.setattr("scimpute_tools.pp._genes.check_applicable", lambda test, force: None)
    rng = np.random.default_rng(0)
    effects = np.exp(rng.normal(0, 0.3, (2, 900)))
    effects[:, 300:500], effects[:, 500:] = [[1.3], [0.7]], 1
    effects[:, :300] *= 3 / effects[:, :300].mean(axis=1, keepdims=True)
    effects[:, 400:500] = effects[::-1, 400:500]
    means = np.repeat(effects, 500, axis=0) * rng.lognormal(0, 0.3, (1000, 1))
    means[:, 700:] *= rng.gamma(4, 1 / 4, (1000, 200))
    adata = as_adata(rng.poisson(means).astype(np.float32))
    cautious, published = (
        sit.pp.scisr(adata, calibrate=calibrate, copy=True).var["scisr_status"].to_numpy() == "imputed"
        for calibrate in ("auto", False)
    )
    assert min(published[300:500].sum(), published[500:].sum()) > 100
    np.testing.assert_array_equal(cautious[300:500], published[300:500])
    assert cautious[500:].sum() <= 2


@pytest.fixture(scope="module")
def plate():
    """Reads of three types, with enough genes that have no zeros for scISR to run without `force`.

    300 genes are off in one type, 300 are noise, and 900 are lost far more often in type 2, whose cells are poorer.
    """
    rng = np.random.default_rng(0)
    label, kind = np.arange(180) % 3, np.repeat(["marker", "noise", "fragile", "steady"], [300, 300, 900, 2100])
    effects = rng.normal(0, 0.7, (3, len(kind))) * (kind != "noise")
    logged = rng.uniform(6, 9, len(kind)) + effects[label] + rng.normal(0, 0.7, (180, len(kind)))
    reads = np.ceil(2**logged * rng.lognormal(0, 0.3, (180, 1)))
    loss = np.select([kind == "steady", kind == "fragile"], [0, np.where(label == 2, 0.7, 0.1)[:, None]], 0.15)
    loss[:, kind == "noise"] = rng.uniform(0.15, 0.45, 300)
    off = (kind == "marker") & (label[:, None] == np.arange(len(kind)) % 3)
    lost = (rng.random(reads.shape) < loss) & ~off
    adata = as_adata(sp.csr_matrix(reads * ~(lost | off), dtype=np.float32), layers={"off": off, "lost": lost})
    adata.obs["label"], adata.var["kind"] = label, kind
    return adata


def plate_result(plate, logged, **options):
    """As reads, whichever form scISR was given."""
    adata = plate.copy()
    if logged:
        adata.X, adata.uns["log1p"] = adata.X.log1p(), {"base": None}
    sit.pp.scisr(adata, **options)
    return dense(adata.layers["scisr"].expm1() if logged else adata.layers["scisr"])


@pytest.mark.parametrize("logged", [False, True])
def test_defaults_fill_lost_reads_and_keep_a_gene_off_where_it_is_off(plate, logged):
    default, published = (plate_result(plate, logged, published=published) > 0 for published in (False, True))
    off, lost = plate.layers["off"], plate.layers["lost"] & (plate.var["kind"] == "marker").to_numpy()
    assert default[lost].mean() > 0.8
    assert default[off].mean() < 0.02
    assert published[off].mean() > 0.2


@pytest.mark.slow
@pytest.mark.parametrize("logged", [False, True])
def test_defaults_make_no_markers_of_noise(plate, logged):
    def n_markers(**options):
        noise = (
            plate_result(plate, logged, **options)[:, plate.var["kind"] == "noise"] / dense(plate.X).mean(1)[:, None]
        )
        return np.sum(stats.f_oneway(*(noise[plate.obs["label"] == label] for label in range(3))).pvalue < 1e-4)

    assert n_markers() <= 1
    assert n_markers(published=True) > 10


def test_without_calibration_the_result_is_the_published_one(plate):
    np.testing.assert_array_equal(
        plate_result(plate, False, calibrate=False), plate_result(plate, False, published=True)
    )


def test_umi_fills_follow_the_depth_of_the_cell():
    adata = cell_types(sizes=(400, 300, 300), n_genes=400)
    deep, counts = np.arange(1000) % 2 == 0, dense(adata.X).astype(int)
    kept = np.where(deep, 0.4, 0.12)[:, None]  # most detections are then a single molecule, as in droplets
    adata.X = sp.csr_matrix(np.random.default_rng(0).binomial(counts, kept), dtype=np.float32)
    fills = filled(adata, dropouts="neighbors")
    hidden = adata.layers["truth"] * kept * (fills > 0)
    in_deep, in_shallow = (fills[cells].sum() / hidden[cells].sum() for cells in (deep, ~deep))
    assert 2 / 3 < in_deep / in_shallow < 3 / 2


def test_small_droplet_data_are_declined_with_advice():
    adata = cell_types()
    with pytest.warns(sit.ImputationWarning, match=r"over 2,000 training genes.*pp\.impute.*force=True"):
        sit.pp.scisr(adata)
    np.testing.assert_array_equal(dense(adata.layers["scisr"]), dense(adata.X))
    assert "too few training genes" in set(adata.var["scisr_status"])


@pytest.mark.parametrize(
    "options", [{"alpha": 1}, {"n_predictors": 0}, {"n_predictors": 2.5}, {"k_range": (2, 3, 4)}, {"dropouts": "nope"}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sit.pp.scisr(cell_types(), **options)


@pytest.mark.parametrize("name", ["goolam", "yan"])
def test_agreement_with_the_authors_package(shared, name):
    adata = ad.read_h5ad(shared / "data" / f"{name}.h5ad")
    reference = np.load(shared / "reference" / f"scisr_{name}.npz")
    sit.pp.scisr(adata, published=True)
    np.testing.assert_array_equal(np.flatnonzero(adata.var["scisr_class"] != "not tested"), reference["tested"])
    assert adata.layers["scisr"].min() >= 0
    ours = np.log2(dense(adata.layers["scisr"])[reference["cell"], reference["gene"]] + 1)
    assert (ours > 0).mean() >= 0.85
    assert np.corrcoef(ours[ours > 0], reference["value"][ours > 0])[0, 1] >= 0.9


@pytest.mark.parametrize("unlogged", [False, True])
def test_defaults_do_not_blur_the_cell_types_of_plate_data(shared, yardstick, unlogged):
    def imputer(adata, seed):
        return sit.pp.scisr(adata, rng=seed, copy=True).layers["scisr"]

    gains = []
    for name in ("goolam", "yan", "pollen", "ipsc_cardio"):
        adata = ad.read_h5ad(shared / "data" / f"{name}.h5ad")
        for seed in range(3):
            scores = yardstick.score_whole(adata, partial(imputer, seed=seed), seed, unlogged)
            assert scores["zeros_filled"] > 0.03
            assert scores["false_markers"] <= 0.01
            assert scores["silhouette_gain"] > 0
            gains.append(scores["ari"] - scores["ari_before"])
    assert np.mean(gains) >= -0.02  # it is zero, and moves by 0.01 with the seeds


def test_many_droplet_cells_get_no_bias_and_no_false_markers(shared, yardstick, tmp_path):
    grow = [
        sys.executable,
        Path(__file__).parents[2] / "benchmarks" / "grow.py",
        shared / "data" / "zheng_sorted.h5ad",
        "10500",
        tmp_path / "grown.h5ad",
    ]
    subprocess.run(grow, check=True)
    adata = ad.read_h5ad(tmp_path / "grown.h5ad")
    trial = yardstick.deal(adata[:, adata.X.getnnz(axis=0) > 105])
    seen, answer = dense(trial.seen.X), dense(yardstick.product("scisr")(trial.seen))
    claimed = (seen == 0) & (answer != seen).any(0) & ~trial.decoy
    assert 0.85 < answer[claimed].sum() / trial.hidden[claimed].sum() < 1.15
    before, after = (
        yardstick.false_signal(np.log1p(values[:, trial.decoy] * 1e4 / seen.sum(1, keepdims=True)), trial.labels)
        for values in (seen, answer)
    )
    assert after["false_markers"] <= before["false_markers"]
