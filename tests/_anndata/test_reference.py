"""New cells in a stored model."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import cell_types, dense

import scimpute_tools as sit


@pytest.fixture(scope="module")
def study():
    """A reference that has seen three of four types, and other cells of all four."""
    adata = cell_types((500, 400, 300, 200), n_genes=400, n_markers=20)
    first = np.arange(adata.n_obs) % 2 == 0
    return sit.tl.fit_factors(adata[first & (adata.obs["label"] != "3")], copy=True), adata[~first].copy()


def familiar(study):
    return study[1][study[1].obs["label"] != "3"].copy()


def error(adata, truth):
    return np.mean((adata.layers["denoised"] - truth) ** 2) / np.mean((dense(adata.X) - truth) ** 2)


def test_the_fitted_cells_get_the_fitted_values(study):
    reference = study[0]
    again = sit.pp.impute(ad.AnnData(reference.X, var=reference.var[[]]), reference=reference, copy=True)
    np.testing.assert_allclose(
        dense(again.layers["imputed"]), dense(sit.pp.impute(reference, copy=True).layers["imputed"]), 1e-4
    )


@pytest.mark.parametrize("genes", ["same", "shuffled", "half", "more"])
def test_genes_go_by_name(study, genes):
    query = familiar(study)
    order = np.random.default_rng(0).permutation(400)
    query = query[:, {"shuffled": order, "half": order[:200]}.get(genes, slice(None))].copy()
    if genes == "more":
        query.var_names = [*query.var_names[:300], *(f"other{number}" for number in range(100))]
    sit.pp.denoise(query, reference=study[0])
    known = query.var_names.isin(study[0].var_names)
    assert error(query[:, known], query.layers["truth"][:, known]) < 0.06
    assert set(query.var["denoised_status"][~known]) <= {"not in the model"}
    np.testing.assert_array_equal(query.layers["denoised"][:, ~known], dense(query.X)[:, ~known])
    sit.tl.fit_factors(query, reference=study[0])
    np.testing.assert_allclose(sit.get.denoised(query, query.var_names).X, query.layers["denoised"], rtol=1e-4)


def test_a_type_that_it_never_saw_is_marked_and_left_alone(study):
    reference, query = study[0], study[1].copy()
    with pytest.warns(sit.ImputationWarning, match="explains .* badly"):
        sit.pp.impute(query, reference=reference)
    marked, novel = query.obs["imputed_unexplained"].to_numpy(), (query.obs["label"] == "3").to_numpy()
    assert marked[novel].mean() > 0.95
    assert marked[~novel].mean() < 0.02
    changed = (dense(query.layers["imputed"]) != dense(query.X)).any(1)
    assert not changed[marked].any()
    assert changed[~marked].mean() > 0.9
    with pytest.warns(sit.ImputationWarning, match="factors_unexplained"):
        sit.tl.fit_factors(alone := query[novel].copy(), reference=reference)
    assert alone.obs["factors_unexplained"].all()


def test_a_new_batch_gets_its_own_levels(study):
    query, rng = familiar(study), np.random.default_rng(0)
    query.layers["truth"] = truth = query.layers["truth"] * rng.lognormal(0, 0.5, 400).astype(np.float32)
    query.X, query.obs["batch"] = sp.csr_matrix(rng.poisson(truth), dtype=np.float32), "new"
    sit.pp.denoise(query, reference=study[0], batch_key="batch")
    assert error(query, truth) < 0.06


def test_what_it_refuses(study):
    reference, query = study[0], familiar(study)
    with pytest.raises(ValueError, match="too few genes"):
        sit.pp.impute(query[:, 200:], reference=reference)
    with pytest.raises(ValueError, match="model of UMI"):
        sit.pp.impute(query, reference=reference, umi=False)
    with pytest.raises(ValueError, match="reference holds no factor model"):
        sit.pp.impute(query, reference=query.copy())
    query.var["symbol"], query.var_names = query.var_names, "ID" + query.var_names
    with pytest.raises(ValueError, match=r"too few genes.*gene_symbols"):
        sit.pp.impute(query, reference=reference)
    sit.pp.impute(query, reference=reference, gene_symbols="symbol")
    assert query.uns["imputed"]["n_filled"] > 0
