"""A stored model answers only for the values that it was fitted on, in whatever part of them is left."""

from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import cell_types, dense, read

import scimpute_tools as sit

PARTS = {
    "whole": np.s_[:, :],
    "some genes": np.s_[::-1, 55::-1],
    "some cells": np.s_[::2, ::-1],
    "some of both": np.s_[::2, :56],
}


def normalised(values, total):
    return values * total / values.sum(1, keepdims=True)


def thinned(counts, share):
    return np.random.default_rng(0).binomial(counts.astype(int), share)


def as_kind(counts, kind):
    if kind == "umi":
        return counts
    rng = np.random.default_rng(1)
    tpm = normalised(counts * rng.gamma(3, 20, counts.shape) / rng.uniform(1, 5, counts.shape[1]), 1e6)
    return tpm if kind == "tpm" else np.log2(tpm + 1)


@pytest.fixture(scope="module", params=["umi", "tpm", "log tpm", "format 2"])
def fitted(request):
    if request.param == "format 2":
        return read(Path(__file__).parents[1] / "data" / "format2.h5ad")
    adata = cell_types((200, 150, 100), n_genes=200)
    adata.X = sp.csr_matrix(as_kind(dense(adata.X), request.param), dtype=np.float32)
    sit.tl.fit_factors(adata)
    for function in sit.pp.impute, sit.pp.denoise:
        function(adata, reference=adata)
    return adata


def answer(adata, values, part):
    adata = adata.copy()
    adata.X = sp.csr_matrix(values, dtype=np.float32)
    return sit.get.imputed(adata[PARTS[part]], adata.var_names[35:45]).X


@pytest.mark.parametrize("part", PARTS)
def test_its_own_values_are_taken_in_any_part(fitted, part):
    due = fitted[PARTS[part]][:, fitted.var_names[35:45]].layers["imputed"]
    np.testing.assert_allclose(answer(fitted, fitted.X, part), dense(due), rtol=1e-4)


@pytest.mark.parametrize("fitted", ["umi", "tpm"], indirect=True)
def test_a_factor_for_each_cell_is_a_normalisation(fitted):
    factors = np.random.default_rng(0).lognormal(0, 0.2, (fitted.n_obs, 1)) * 1e4 / dense(fitted.X).sum(1)[:, None]
    noted = fitted.copy()
    noted.uns["log1p"] = {"base": None}
    found = np.expm1(answer(noted, np.log1p(dense(fitted.X) * factors), "whole")) / factors
    np.testing.assert_allclose(found, dense(fitted.layers["imputed"])[:, 35:45], rtol=1e-3)


CHANGES = {
    "most values dropped": lambda x, rng: x * (rng.random(x.shape) < 0.4),
    "rows shuffled": lambda x, rng: rng.permutation(x),
    "columns shuffled": lambda x, rng: rng.permutation(x, axis=1),
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("change", CHANGES)
def test_changed_values_are_refused(fitted, change, part):
    with pytest.raises(ValueError, match="no longer match"):
        answer(fitted, CHANGES[change](dense(fitted.X), np.random.default_rng(0)), part)


@pytest.mark.parametrize("layer", ["imputed", "denoised"])
def test_its_own_results_are_refused(fitted, layer):
    with pytest.raises(ValueError, match="no longer match"):
        sit.get.imputed(fitted[PARTS["some of both"]], fitted.var_names[:1], layer=layer)
    for part in "whole", "some genes", "some cells":
        with pytest.raises(ValueError, match="no longer match"):
            answer(fitted, fitted.layers[layer], part)


@pytest.mark.parametrize("part", ["whole", "some genes", "some cells"])
@pytest.mark.parametrize("step", [np.asarray, lambda x: np.log1p(normalised(x, 1e4))], ids=["counts", "logged"])
@pytest.mark.parametrize("fitted", ["umi"], indirect=True)
def test_slight_thinning_of_some_cells_is_refused(fitted, step, part):
    share = np.where(np.arange(fitted.n_obs) % 10 == 0, 0.95, 1)[:, None]
    with pytest.raises(ValueError, match="no longer match"):
        answer(fitted, step(thinned(dense(fitted.X), share)), part)


@pytest.mark.parametrize("fitted", ["umi"], indirect=True)
def test_two_swapped_genes_are_refused(fitted):
    with pytest.raises(ValueError, match="no longer match"):
        answer(fitted, dense(fitted.X)[:, np.r_[1, 0, 2:200]], "whole")


@pytest.mark.parametrize("fitted", ["umi"], indirect=True)
def test_cells_that_were_drawn_with_replacement_are_taken(fitted):
    rows = np.random.default_rng(0).integers(fitted.n_obs, size=fitted.n_obs)
    with pytest.warns(UserWarning, match="not unique"):
        found = sit.get.imputed(fitted[rows].copy(), "gene2").X
    np.testing.assert_allclose(found, dense(fitted.layers["imputed"])[rows, 2:3], rtol=1e-4)


def test_a_corrected_layer_invents_no_markers(shared):
    adata = ad.read_h5ad(shared / "data" / "pbmc3k.h5ad")
    adata = adata[adata.obs["label"] == "Naive CD4 T"].copy()
    adata.obs["half"] = np.where(np.arange(adata.n_obs) % 2, "a", "b")
    sit.tl.fit_factors(adata)
    share = np.where(adata.obs["half"] == "a", 0.8, 1)[:, None]
    adata.layers["corrected"] = sp.csr_matrix(thinned(dense(adata.X), share), dtype=np.float32)
    with pytest.raises(ValueError, match="no longer match"):
        sit.tl.markers(adata, "half", layer="corrected")


@pytest.mark.parametrize("name", ["pbmc3k", "baron_human", "tabula_muris_facs", "starmap_mpfc"])
def test_every_real_type_is_taken_with_few_genes_or_many(name, shared):
    adata, rng = ad.read_h5ad(shared / "data" / f"{name}.h5ad"), np.random.default_rng(0)
    sit.tl.fit_factors(adata)
    by_level = np.argsort(-adata.var["factors_level"].to_numpy())
    for label in adata.obs["label"].value_counts().index[::-1][:8]:
        for genes in by_level[:3], by_level[:100], rng.permutation(by_level)[:30], by_level[:-1]:
            part = adata[adata.obs["label"] == label, genes]
            among_all = sit.get.imputed(adata, part.var_names[:1]).X[(adata.obs["label"] == label).to_numpy()]
            np.testing.assert_allclose(sit.get.imputed(part, part.var_names[:1]).X, among_all, rtol=1e-4)


def shallow_panel():
    adata = cell_types((300, 200, 200), n_genes=200)
    adata.X = sp.csr_matrix(thinned(dense(adata.X), 0.12), dtype=np.float32)
    return adata


def test_thinning_is_refused_after_filtering_cells_and_genes():
    adata = sit.tl.fit_factors(cell_types((200, 150, 100), n_genes=200), copy=True)[100:].copy()
    sc.pp.filter_genes(adata, min_cells=60)
    assert adata.n_vars < 200
    sit.get.imputed(adata, adata.var_names[0])
    adata.X = sp.csr_matrix(thinned(dense(adata.X), 0.9), dtype=np.float32)
    with pytest.raises(ValueError, match="no longer match"):
        sit.get.imputed(adata, adata.var_names[0])


@pytest.mark.parametrize("every", [100, 5000])
def test_counts_with_a_few_fractions_are_taken_as_they_are(every):
    adata = cell_types((200, 150, 100), n_genes=200)
    adata.X.data[::every] -= 0.5
    due = sit.pp.denoise(adata, copy=True).layers["denoised"]
    sit.tl.fit_factors(adata)
    np.testing.assert_allclose(sit.get.denoised(adata, adata.var_names).X, due, rtol=1e-4)


@pytest.mark.parametrize("name", ["format 4", "format3.h5ad", "format2.h5ad"])
def test_renamed_genes_keep_their_model_beside_raw(name):
    if name.endswith("h5ad"):
        adata = read(Path(__file__).parents[1] / "data" / name)
    else:
        adata = sit.tl.fit_factors(cell_types((200, 150, 100), n_genes=200), copy=True)
    due = sit.get.imputed(adata, adata.var_names[:30]).X
    adata.raw = adata
    for names in (adata.var_names[:60].str.upper(), adata.var_names[:60][::-1]):  # new names, and each other's
        part = adata[:, :60].copy()
        part.var_names = names
        np.testing.assert_allclose(sit.get.imputed(part, names[:30]).X, due, rtol=1e-5)


def test_a_shallow_panel_is_taken_after_the_usual_steps():
    adata = sit.tl.fit_factors(shallow_panel(), copy=True)
    due = sit.get.imputed(adata, adata.var_names).to_df()
    sc.pp.filter_cells(adata, min_counts=10)
    sc.pp.filter_genes(adata, min_cells=15)
    assert adata.n_vars < 190
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    found = sit.get.imputed(adata, adata.var_names, output_scale="counts").to_df()
    np.testing.assert_allclose(found, due.loc[found.index, found.columns], rtol=1e-4)


def _renamed(adata, rng):
    adata.var_names, adata.obs_names = "x" + adata.var_names, "x" + adata.obs_names
    return adata


def _with_raw(adata, rng):
    adata.raw = adata
    return adata


def _densified(adata, rng):
    adata.X = dense(adata.X)
    return adata


def _in_place(function, **options):
    def step(adata, rng):
        function(adata, **options)
        return adata

    return step


def _filtered(adata, rng):
    detections = (dense(adata.X) > 0).sum(axis=0)
    sc.pp.filter_genes(adata, min_cells=int(np.quantile(detections, 0.15)))
    return adata


#: Each may come at any time, but values are normalised only before they are logged.
STEPS = {
    "some cells": lambda adata, rng: adata[rng.random(adata.n_obs) < 0.6].copy(),
    "one type": lambda adata, rng: adata[adata.obs["label"] == adata.obs["label"].iloc[0]].copy(),
    "some genes": lambda adata, rng: adata[:, rng.random(adata.n_vars) < 0.6].copy(),
    "new order": lambda adata, rng: adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)].copy(),
    "filter_cells": _in_place(sc.pp.filter_cells, min_genes=12),
    "filter_genes": _filtered,
    "renamed": _renamed,
    "raw": _with_raw,
    "dense": _densified,
    "joined": lambda adata, rng: ad.concat([adata[1::2], adata[::2]], merge="same", uns_merge="same"),
    "to the median": _in_place(sc.pp.normalize_total),
    "to 10,000": _in_place(sc.pp.normalize_total, target_sum=1e4),
    "without the highest": _in_place(sc.pp.normalize_total, exclude_highly_expressed=True, max_fraction=0.2),
    "log1p": _in_place(sc.pp.log1p),
    "log2": _in_place(sc.pp.log1p, base=2),
}
RESCALING = list(STEPS)[-5:]


@pytest.fixture(scope="module", params=["counts", "fractional", "logged", "size factors"])
def start(request):
    """A fitted object, and its imputed counts."""
    adata = cell_types((200, 150, 100), n_genes=200)
    if request.param == "fractional":
        adata.X.data[::50] += 0.5
    elif request.param == "logged":
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    elif request.param == "size factors":
        adata.X = sp.csr_matrix(dense(adata.X) * np.random.default_rng(0).lognormal(0, 0.4, (450, 1)), dtype=np.float32)
    adata.obs["row"], adata.var["column"] = np.arange(450), np.arange(200)
    sit.tl.fit_factors(adata)
    return adata, sit.get.imputed(adata, adata.var_names, output_scale="counts").X


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore")
def test_any_chain_of_usual_steps_keeps_the_values_and_any_change_after_it_is_refused(start, seed):
    adata, rng, taken = start[0].copy(), np.random.default_rng(seed), []
    for name in rng.choice(list(STEPS), 7, replace=False):
        if not (name in RESCALING and "log1p" in adata.uns) and not (name == "joined" and adata.raw is not None):
            adata = STEPS[name](adata, rng)
            taken.append(str(name))
    due = start[1][np.ix_(adata.obs["row"], adata.var["column"])]
    found = sit.get.imputed(adata, adata.var_names, output_scale="counts").X
    np.testing.assert_allclose(found, due, rtol=1e-3, err_msg=str(taken))
    sit.pp.impute(adata, output_scale="counts")
    assert adata.uns["imputed"]["stored_model"] == adata.uns["factors"]["model"], taken
    np.testing.assert_allclose(dense(adata.layers["imputed"]), due, rtol=1e-3, err_msg=str(taken))

    values = dense(adata.X)
    dropped, filled = values * (rng.random(values.shape) < 0.9), np.where(values > 0, values, values[values > 0].min())
    for changed in (dropped, filled, np.sqrt(values), np.roll(values, 1, axis=0)):
        adata.X = changed
        with pytest.raises(ValueError, match="no longer match"):
            sit.get.imputed(adata, adata.var_names[:1])
