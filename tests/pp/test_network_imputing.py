"""pp.network and pp.baseline, against NumPy and the authors' package."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import as_adata, cell_types, dense

import scimpute_tools as sit


def logged(seed=0, shape=(70, 30)):
    rng = np.random.default_rng(seed)
    return rng.uniform(4, 9, shape) * (rng.random(shape) < 0.5)


def random_weights(seed, radius):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(30, 30)) * (rng.random((30, 30)) < 0.15) * (1 - np.eye(30))
    weights[:3] = 0  # predictors that are no targets
    return weights * radius / np.abs(np.linalg.eigvals(np.abs(weights))).max()


def by_pinv(values, weights):
    means, result = values.sum(0) / (values > 0).sum(0), values.copy()
    for cell, row in enumerate(values):
        unknown = (row == 0) & weights.any(1)
        given = weights[unknown] @ np.where(row > 0, row - means, 0)
        solved = np.linalg.pinv(np.eye(unknown.sum()) - weights[np.ix_(unknown, unknown)], 1e-10) @ given
        result[cell, unknown] = np.clip(means[unknown] + solved, 0, values.max())
    return result


def imputed(values, weights, **options):
    adata = as_adata(values, varp={"gene_network": sp.csr_matrix(weights)}, uns={"log1p": {"base": 2}})
    sit.pp.network(adata, scale="log", published=True, **options)
    return adata.layers["network"], adata.uns["network"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("solver", ["iterative", "pinv"])
def test_both_solvers_match_numpy_where_the_iteration_converges(seed, solver):
    values, weights = logged(seed), random_weights(seed, 0.9)
    result, record = imputed(values, weights, solver=solver)
    np.testing.assert_allclose(result, by_pinv(values, weights), atol=3e-3)
    assert record["n_diverged"] == record["n_unconverged"] == 0


@pytest.mark.parametrize("seed", range(4))
def test_pinv_matches_numpy_on_singular_and_expanding_networks(seed):
    values, weights = logged(seed), random_weights(seed, 2.5)
    weights[[3, 4]] = 0
    weights[3, 4], weights[4, 3], weights[3, 0] = 2, 0.5, 1
    np.testing.assert_allclose(imputed(values, weights, solver="pinv")[0], by_pinv(values, weights), atol=3e-3)


@pytest.mark.parametrize("gain", [1, -1, 1.2, -1.2, 190])
def test_diverging_cells_are_bounded_and_counted(gain):
    values, weights = logged(), np.zeros((30, 30))
    weights[0, 1], weights[1, 0], weights[0, 2], weights[3, 4], weights[4, 5] = gain, 1, 0.5, 0.5, 0.5
    deviations = np.where(values > 0, values - (means := values.sum(0) / (values > 0).sum(0)), 0)
    looping = (values[:, :2] == 0).all(1) & (values[:, 2] > 0)
    with pytest.warns(sit.ImputationWarning, match=f"diverged in {looping.sum()} of 70"):
        result, record = imputed(values, weights)
    assert record["n_diverged"] == looping.sum() > 3
    expected = by_pinv(values, weights)
    expected[looping, :2] = (means + deviations @ weights.T)[looping, :2]
    np.testing.assert_allclose(result, expected, atol=3e-3)


@pytest.mark.parametrize("solver", ["iterative", "pinv"])
def test_mask_var_solves_for_what_its_genes_depend_on_alone(solver):
    """Genes 0 and 1 make a loop that diverges, and that the others do not depend on."""
    values, weights = logged(), np.zeros((30, 30))
    weights[0, 1], weights[1, 0], weights[0, 3] = 2, 2, 0.5
    weights[3, 9], weights[9, 5], weights[5, 9], weights[5, 20] = 0.5, 0.5, -0.5, 0.8
    result, record = imputed(values, weights, solver=solver, mask_var=["gene3"])
    np.testing.assert_allclose(result[:, 3], by_pinv(values, weights)[:, 3], atol=3e-3)
    assert record["n_unconverged"] == 0


def test_running_out_of_steps_is_counted():
    _, record = imputed(logged(), random_weights(0, 0.9), max_iter=2)
    assert record["n_diverged"] == 0 < record["n_unconverged"]


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [(0.1, {"solver": "lu"}, "'lu'.*'pinv'"), (0.1, {"max_iter": 0}, "max_iter"), (np.nan, {}, "NaN.*'gene0'")],
)
def test_bad_arguments(weight, options, message):
    with pytest.raises(ValueError, match=message):
        imputed(logged(), np.full((30, 30), weight), **options)


def test_without_a_network_it_says_how_to_get_one():
    with pytest.raises(ValueError, match=r"tl\.add_network"):
        sit.pp.network(cell_types())


@pytest.mark.parametrize("cell_offset", [False, True])
def test_baseline_is_the_mean_of_the_detections(cell_offset):
    adata = cell_types()
    sit.pp.baseline(adata, cell_offset=cell_offset, dropouts="all", calibrate=False)
    factor = 1e6 / dense(adata.X).sum(1, keepdims=True)
    values = np.ma.masked_equal(np.log2(dense(adata.X) * factor + 1), 0)
    expected = values.mean(0) + cell_offset * (values - values.mean(0)).mean(1, keepdims=True)
    result = np.log2(adata.layers["baseline"] * factor + 1)
    np.testing.assert_allclose(result[values.mask], expected[values.mask], atol=1e-4)


def test_parity_with_the_authors_package(shared):
    reference = ad.read_h5ad(shared / "reference/network_pbmc100.h5ad")
    sit.tl.add_network(reference, shared / "data/network.coefficients.rda")
    counts = dense(reference.X)

    def run(method, **options):
        method(reference, key_added="ours", published=True, **options)
        return np.log2(reference.layers["ours"] * 1e6 / counts.sum(1, keepdims=True) + 1)

    np.testing.assert_allclose(run(sit.pp.baseline), reference.layers["baseline"], atol=1e-4)
    ours, theirs = run(sit.pp.network), reference.layers["network"]
    np.testing.assert_array_equal(ours > 0, theirs > 0)
    assert (np.abs(ours - theirs)[(counts == 0) & (theirs > 0)] < 0.03).mean() >= 0.95
    np.testing.assert_allclose(run(sit.pp.network, solver="pinv"), ours, atol=0.01)


@pytest.mark.parametrize("method", ["network", "baseline"])
def test_the_defaults_are_safe_on_pbmc3k(method, shared, yardstick):
    trial = yardstick.deal(ad.read_h5ad(shared / "data/pbmc3k.h5ad"))
    sit.tl.add_network(trial.seen, shared / "data/network.coefficients.rda")
    getattr(sit.pp, method)(trial.seen)
    parts = [dense(part)[:, ~trial.decoy] for part in (trial.seen.X, trial.hidden, trial.seen.layers[method])]
    scores = yardstick.markers(*parts, trial.labels) | yardstick.recovery(*parts)
    assert scores["off_kept"] >= 0.95, scores
    assert scores["on_filled"] >= 0.8, scores
    assert 0.7 <= scores["bias"] <= 1.4, scores
