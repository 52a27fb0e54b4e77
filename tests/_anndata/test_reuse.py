"""After `tl.fit_factors`, no function fits the model again, unless the stored one does not answer the call."""

from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import cell_types, command, dense, read, write

import scimpute_tools as sit


def with_soup():
    adata, rng = cell_types((250, 200, 150), n_genes=200), np.random.default_rng(1)
    marker_of, label = adata.var["marker_of"].to_numpy(), adata.obs[["label"]].astype(int).to_numpy()
    counts = rng.poisson(adata.layers["truth"] * np.where(marker_of >= 0, 8 * (marker_of == label), 1))
    dose = 0.12 * counts.sum(axis=1) * rng.lognormal(0, 0.6, adata.n_obs)
    adata.X = sp.csr_matrix(counts + rng.poisson(np.outer(dose, counts.sum(axis=0) / counts.sum())), dtype=np.float32)
    adata.obs["arm"], adata.obs["side"] = np.resize(["a", "b"], 600), np.resize(["l", "l", "r"], 600)
    adata.obsm["mine"] = rng.normal(np.eye(3)[adata.obs["label"].astype(int)], 0.1)
    return adata


@pytest.fixture(scope="module")
def fitted_once():
    return sit.tl.fit_factors(with_soup(), batch_key="arm", rng=3, copy=True)


@pytest.fixture
def fitted(fitted_once):
    return fitted_once.copy()


@pytest.fixture
def no_fit(fitted_once, monkeypatch):
    def refuse(*arguments):
        raise AssertionError("A model was fitted.")

    monkeypatch.setattr("scimpute_tools._factors.fit.draw_sample", refuse)


def used(adata, key):
    return adata.uns[key].get("stored_model") == adata.uns["factors"]["model"]


@pytest.mark.parametrize(
    "method", ["impute", "denoise", "remove_ambient", "baseline", "knn_smoothing", "drimpute", "scisr", "scimpute"]
)
@pytest.mark.filterwarnings("ignore:.*filled nothing")
def test_every_method_takes_it_and_says_so(fitted, method, no_fit):
    options = {"force": True} if method == "scisr" else {}
    getattr(sit.pp, method)(fitted, key_added="result", **options)
    assert used(fitted, "result")


@pytest.mark.parametrize("method", ["impute", "denoise", "remove_ambient", "baseline"])
def test_the_result_is_that_of_a_fit_in_the_call(fitted, method):
    function = partial(getattr(sit.pp, method), batch_key="arm", rng=3, key_added="result", copy=True)
    alone, after = function(with_soup()), function(fitted)
    assert used(after, "result")
    assert "stored_model" not in alone.uns["result"]
    np.testing.assert_allclose(dense(after.layers["result"]), dense(alone.layers["result"]), rtol=1e-3)


def test_the_record_has_the_arguments_of_the_fit(fitted):
    del fitted.obs["arm"]
    sit.pp.impute(fitted)
    assert [fitted.uns["imputed"]["params"][name] for name in ("batch_key", "rng")] == ["arm", 3]


@pytest.mark.parametrize(
    "options",
    [{"batch_key": "side"}, {"batch_key": None}, {"rng": 4}, {"use_rep": "mine"}, {"subspaces": True}, {"umi": False}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*filled")
def test_an_argument_that_contradicts_it_gets_a_new_model(fitted, options):
    sit.pp.impute(fitted, **options)
    assert not used(fitted, "imputed")
    due = sit.pp.impute(with_soup(), copy=True, **options).layers["imputed"]
    np.testing.assert_array_equal(dense(fitted.layers["imputed"]), dense(due))


def test_other_values_other_groups_and_a_new_network_get_a_new_model(fitted):
    fitted.layers["fewer"] = sp.csr_matrix(np.random.default_rng(0).binomial(dense(fitted.X).astype(int), 0.9))
    assert not used(sit.pp.impute(fitted, layer="fewer", copy=True), "imputed")
    assert not used(sit.pp.baseline(fitted, layer="fewer", copy=True), "baseline")
    fitted.obs["arm"] = fitted.obs["side"]
    assert not used(sit.pp.impute(fitted, batch_key="arm", copy=True), "imputed")
    fitted.varp["gene_network"] = sp.eye(200, k=1, format="csr")
    assert not used(sit.pp.impute(fitted, copy=True), "imputed")
    sit.tl.fit_factors(fitted)
    assert used(sit.pp.impute(fitted, copy=True), "imputed")


def test_a_copy_as_the_reference_is_the_object_itself(fitted, no_fit):
    part = fitted[::3, :40].copy()
    layers = [
        sit.pp.impute(part, reference=each, copy=True).layers["imputed"] for each in (None, part, part.copy(), fitted)
    ]
    for layer in layers:
        np.testing.assert_allclose(dense(layer), sit.get.imputed(part, part.var_names).X, rtol=1e-4)


def test_answers_name_the_model_that_gave_them(fitted, no_fit):
    sit.tl.markers(fitted, "label")
    sit.tl.coexpression(fitted)
    sit.tl.embed(fitted)
    assert all(used(fitted, key) for key in ("markers", "coexpression", "X_denoised"))


def test_the_fit_with_empty_droplets_is_the_one_that_cleans():
    adata, rng = with_soup(), np.random.default_rng(2)
    counts = dense(adata.X)
    soup = counts.sum(axis=0) / counts.sum()
    soup[-1] = 0.25  # a gene of cells that the data lack
    counts[:, -1] = rng.poisson(0.03 * counts.sum(axis=1))
    adata.X = sp.csr_matrix(counts)
    droplets = ad.AnnData(rng.poisson(12 * soup, (3000, 200)), var=adata.var)
    alone = sit.pp.remove_ambient(adata, copy=True)
    sit.tl.fit_factors(adata, empty_droplets=droplets)
    sit.pp.remove_ambient(adata)
    assert adata.layers["cleaned"][:, -1].sum() < 0.5 * alone.layers["cleaned"][:, -1].sum()


def test_a_model_from_before_ambient_rna_does_not_clean(fitted):
    due = sit.pp.remove_ambient(with_soup(), copy=True).layers["cleaned"]
    assert due.sum() < 0.95 * fitted.X.sum()
    fitted.uns["factors"]["format"] = 3
    del fitted.uns["factors"]["ambient"]
    sit.pp.remove_ambient(fitted)
    assert not used(fitted, "cleaned")
    np.testing.assert_array_equal(dense(fitted.layers["cleaned"]), dense(due))


@pytest.mark.parametrize("name", ["format2.h5ad", "format3.h5ad", "format4.h5ad"])
def test_an_older_model_imputes_as_it_did(name, no_fit):
    stored = read(Path(__file__).parents[1] / "data" / name)
    sit.pp.impute(stored, key_added="again")
    np.testing.assert_allclose(dense(stored.layers["again"]), dense(stored.layers["imputed"]), rtol=1e-4)


def test_trials_never_see_it(fitted):
    scores = [sit.tl.assess(adata, methods=["impute", "baseline"]) for adata in (fitted, with_soup())]
    assert scores[0].equals(scores[1])
    for adata in (fitted, plain := with_soup()):
        sit.tl.evaluate_methods(adata, methods=["impute", "baseline"])
    np.testing.assert_array_equal(fitted.varm["best_method_scores"], plain.varm["best_method_scores"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["impute", "baseline", "remove_ambient"])
def test_the_command_takes_it(fitted, method, no_fit, tmp_path):
    source, output = write(fitted, tmp_path / "in.h5ad"), tmp_path / "out.h5ad"
    assert command("impute", source, output, "--method", method, "--key-added", "result") == 0
    assert used(read(output), "result")
    getattr(sit.pp, method)(fitted, key_added="result")
    np.testing.assert_allclose(dense(read(output).layers["result"]), dense(fitted.layers["result"]), rtol=1e-5)
