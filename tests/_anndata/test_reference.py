"""New cells in a stored model."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import cell_types, dense, read, write

import scimpute_tools as sit
from scimpute_tools._anndata.factors.stored import load_model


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


def expected_counts(adata):
    """Before they are split into own and ambient molecules, since a new sample has a soup of its own."""
    model = load_model(adata)
    return model.expected(model.known)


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
    assert error(query, query.layers["truth"]) < 0.06  # the other genes have the cells' own model
    sit.tl.fit_factors(query, reference=study[0])
    np.testing.assert_allclose(sit.get.denoised(query, query.var_names).X, query.layers["denoised"], rtol=1e-4)


def test_a_type_that_it_never_saw_is_marked_and_imputed_from_its_own_kind(study):
    reference, query = study[0], study[1].copy()
    with pytest.warns(sit.ImputationWarning, match="explains .* badly"):
        sit.pp.impute(query, reference=reference)
    marked, novel = query.obs["imputed_unexplained"].to_numpy(), (query.obs["label"] == "3").to_numpy()
    assert marked[novel].mean() > 0.95
    assert marked[~novel].mean() < 0.02
    is_zero, is_filled = dense(query.X)[novel] == 0, dense(query.layers["imputed"])[novel] > 0
    marker_of = query.var["marker_of"].to_numpy()
    assert is_filled[is_zero & (marker_of == 3)].mean() > 0.95
    assert is_filled[is_zero & np.isin(marker_of, [0, 1, 2])].mean() < 0.01
    with pytest.warns(sit.ImputationWarning, match="factors_unexplained"):
        sit.tl.fit_factors(alone := query[novel].copy(), reference=reference)
    assert alone.obs["factors_unexplained"].all()


def test_a_new_batch_gets_its_own_levels(study):
    query, rng = familiar(study), np.random.default_rng(0)
    query.layers["truth"] = truth = query.layers["truth"] * rng.lognormal(0, 0.5, 400).astype(np.float32)
    query.X, query.obs["batch"] = sp.csr_matrix(rng.poisson(truth), dtype=np.float32), "new"
    sit.pp.denoise(query, reference=study[0], batch_key="batch")
    assert error(query, truth) < 0.06


def shifted(adata, spread=0.5):
    """The same cells in another batch, in which each gene has another efficiency."""
    rng = np.random.default_rng(0)
    truth = adata.layers["truth"] * rng.lognormal(0, spread, adata.n_vars).astype(np.float32)
    return ad.AnnData(sp.csr_matrix(rng.poisson(truth), dtype=np.float32), adata.obs.copy(), adata.var[[]])


@pytest.mark.parametrize("n_samples", [1, 30])
@pytest.mark.filterwarnings("ignore:The reference explains")
def test_a_new_batch_hides_neither_a_new_type_nor_a_foreign_sample(study, n_samples):
    query, foreign = shifted(study[1]), shifted(familiar(study), spread=2)
    for adata in (query, foreign):
        adata.obs["sample"] = np.arange(adata.n_obs) % n_samples
        sit.tl.fit_factors(adata, reference=study[0], batch_key="sample")
    assert (query.obs["factors_unexplained"] == (query.obs["label"] == "3")).mean() > 0.97
    assert foreign.obs["factors_unexplained"].mean() > 0.9


@pytest.mark.filterwarnings("ignore:The reference explains")
def test_lung_lines_are_foreign_to_blood_and_other_blood_is_not(shared):
    blood, lung, kang = (
        ad.read_h5ad(shared / "data" / f"{name}.h5ad") for name in ("pbmc3k", "cellbench_celseq2_5cl", "kang_donors")
    )
    blood.obs["sample"] = np.resize(["s1", "s2"], blood.n_obs)
    sit.tl.fit_factors(blood)
    lung.obs["sample"] = "lung"

    def flagged(query, **options):
        return sit.tl.fit_factors(query, reference=blood, copy=True, **options).obs["factors_unexplained"].mean()

    assert min(flagged(lung), flagged(lung, batch_key=None)) > 0.9
    assert flagged(kang[kang.obs["condition"] == "CTRL"]) < 0.1


def test_a_batch_that_shares_only_its_name_gets_its_own_levels(study):
    cells = familiar(study)
    reference = ad.concat([cells, shifted(cells)], label="batch", index_unique="-")
    sit.tl.fit_factors(reference)
    cells.obs["batch"] = "0"
    placed = sit.tl.fit_factors(cells, reference=reference, copy=True)
    np.testing.assert_allclose(expected_counts(placed), expected_counts(reference)[: cells.n_obs], 1e-3)
    cells.obs["batch"] = "1"
    assert error(sit.pp.denoise(cells, reference=reference, copy=True), cells.layers["truth"]) < 0.06


def test_columns_of_zeros_are_genes_that_the_sample_lacks(study):
    query, kept = familiar(study), np.random.default_rng(0).random(400) > 0.3
    cut = sit.pp.denoise(query[:, kept], reference=study[0], copy=True)
    query.X = sp.csr_matrix(dense(query.X) * kept)
    sit.pp.denoise(query, reference=study[0])
    np.testing.assert_allclose(query.layers["denoised"][:, kept], cut.layers["denoised"], 1e-2, 1e-5)
    assert not query.layers["denoised"][:, ~kept].any()


def test_the_zeros_of_a_few_cells_of_one_type_are_measurements(study):
    query = study[1][study[1].obs["label"] == "0"][:10].copy()
    sit.pp.denoise(query, reference=study[0])
    sit.tl.fit_factors(query, reference=study[0])
    assert (query.var["factors_level"] == study[0].var["factors_level"]).mean() > 0.99
    assert error(query, query.layers["truth"]) < 0.15


def test_an_atlas_with_identifiers_takes_a_sample_with_symbols(study):
    atlas, expected = study[0].copy(), sit.pp.denoise(familiar(study), reference=study[0], copy=True)
    atlas.var["feature_name"], atlas.var_names = atlas.var_names, [f"ENSG{number:011d}" for number in range(400)]
    for options in ({}, {"gene_symbols": "feature_name"}):
        found = sit.pp.denoise(familiar(study), reference=atlas, copy=True, **options)
        np.testing.assert_array_equal(found.layers["denoised"], expected.layers["denoised"])


def test_its_own_model_keeps_its_groups_and_its_embedding(study):
    adata = familiar(study)
    adata.obs["arm"] = np.resize(["a", "b"], adata.n_obs)
    adata.obsm["mine"] = np.random.default_rng(0).normal(np.eye(3)[adata.obs["label"].astype(int)], 0.1)
    sit.tl.fit_factors(adata, use_rep="mine")
    assert "stored_model" not in sit.pp.impute(adata, reference=adata, batch_key="arm", copy=True).uns["imputed"]
    before = adata.obsm["X_factors"]
    sit.tl.fit_factors(adata, reference=adata, batch_key="arm")
    np.testing.assert_allclose(adata.obsm["X_factors"], before, atol=1e-3)
    assert list(adata.uns["factors"]["groups"]) == ["a", "b"]
    del adata.obsm["mine"]
    sit.pp.impute(adata, reference=adata)
    assert adata.uns["imputed"]["params"]["batch_key"] == "arm"


def test_what_it_refuses(study):
    reference, query = study[0], familiar(study)
    with pytest.raises(ValueError, match="too few genes"):
        sit.pp.impute(query[:, 200:], reference=reference)
    with pytest.raises(ValueError, match="model of UMI"):
        sit.pp.impute(query, reference=reference, umi=False)
    with pytest.raises(ValueError, match="reference holds no factor model"):
        sit.pp.impute(query, reference=query.copy())
    query.var["alias"], query.var_names = query.var_names, "ID" + query.var_names
    with pytest.raises(ValueError, match=r"too few genes.*gene_symbols"):
        sit.pp.impute(query, reference=reference)
    sit.pp.impute(query, reference=reference, gene_symbols="alias")
    assert query.uns["imputed"]["n_filled"] > 0


@pytest.mark.filterwarnings("ignore:The reference explains")
def test_a_gene_that_has_lost_its_pattern_does_not_get_it_back(study):
    query = familiar(study)
    counts, wiped = dense(query.X), [0, 1, 20, 21, 40, 41]
    depth = counts.sum(axis=1)
    counts[:, wiped] = np.random.default_rng(0).poisson(np.outer(depth, counts[:, wiped].sum(axis=0) / depth.sum()))
    query.X = sp.csr_matrix(counts)
    sit.tl.fit_factors(query, reference=study[0])
    rates = sit.get.denoised(query, query.var_names[wiped]).to_df().div(depth, axis=0)
    by_type = rates.groupby(query.obs["label"], observed=True).mean()
    assert (by_type.max() / by_type.min()).max() < 1.15
    assert not query.var["factors_evidence"].iloc[wiped].any()


@pytest.fixture(scope="module")
def weak():
    """A large reference and other cells, of types whose markers are too faint for a small sample to find them all."""
    adata = cell_types((900, 900, 900), n_genes=500, n_markers=60)
    truth = adata.layers["truth"] * np.where((adata.var["marker_of"] >= 0) & (np.arange(500) % 6 > 0), 0.1, 1)
    adata.layers["truth"] = truth
    adata.X = sp.csr_matrix(np.random.default_rng(1).poisson(truth), dtype=np.float32)
    return sit.tl.fit_factors(adata[:2000], copy=True), adata[2000:].copy()


def test_it_helps_a_small_sample_and_says_how_much(weak):
    reference, query = weak[0], weak[1][:80].copy()
    untouched = reference.copy()
    alone, helped = (sit.pp.denoise(query, copy=True, reference=each) for each in (None, reference))
    assert error(helped, query.layers["truth"]) < 0.7 * error(alone, query.layers["truth"])
    record = helped.uns["denoised"]["reference"]
    n_genes = [(adata.var["denoised_status"] == "imputed").sum() for adata in (alone, helped)]
    assert record["n_genes_added"] >= n_genes[1] - n_genes[0] > 50
    assert record["weight"] > 0.5
    assert record["model"] == reference.uns["factors"]["model"]
    assert reference.var.equals(untouched.var)
    for name, table in untouched.varm.items():
        np.testing.assert_array_equal(dense(reference.varm[name]), dense(table))


@pytest.mark.filterwarnings("ignore:The reference explains")
def test_a_wrong_reference_does_no_harm(weak):
    query = weak[1].copy()
    query.var_names = np.random.default_rng(0).permutation(query.var_names)
    alone, misled = (sit.pp.denoise(query, copy=True, reference=each) for each in (None, weak[0]))
    assert error(misled, query.layers["truth"]) < 1.03 * error(alone, query.layers["truth"])
    assert misled.uns["denoised"]["reference"]["weight"] < 0.1


def test_ten_cells_get_the_fills_and_the_factors_that_they_get_among_many(weak):
    many, few = (sit.tl.fit_factors(cells, reference=weak[0], copy=True) for cells in (weak[1], weak[1][:10]))
    np.testing.assert_allclose(few.obsm["X_factors"], many.obsm["X_factors"][:10], atol=1e-4)
    is_zero = dense(few.X) == 0
    alone, among = (sit.get.imputed(adata, adata.var_names).X[:10][is_zero] > 0 for adata in (few, many))
    assert (alone & among).sum() > 0.9 * (alone | among).sum()
    direct = sit.pp.impute(weak[1][:10], reference=weak[0], copy=True)
    np.testing.assert_array_equal(dense(direct.layers["imputed"])[is_zero] > 0, alone)


def test_a_change_between_conditions_survives_the_reference(weak):
    query = weak[1].copy()
    counts, is_treated = dense(query.X), np.arange(query.n_obs) % 2 == 1
    counts[is_treated, 0] = np.random.default_rng(0).binomial(counts[is_treated, 0].astype(int), 0.25)
    query.X, query.obs["arm"] = sp.csr_matrix(counts), is_treated
    sit.tl.fit_factors(query, reference=weak[0], batch_key="arm")
    values = sit.get.denoised(query, "gene0").X
    assert values[is_treated].mean() < 0.4 * values[~is_treated].mean()


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.filterwarnings("ignore:The reference explains")
def test_the_mixed_model_is_stored_whole(study, suffix, tmp_path):
    reference, query = study[0], study[1].copy()
    due = sit.pp.denoise(query, reference=reference, copy=True)
    sit.tl.fit_factors(query, reference=reference)
    part = read(write(query[::-2, 150::-1].copy(), tmp_path / f"part.{suffix}"))
    expected = due[::-2, 150::-1]
    np.testing.assert_allclose(sit.get.denoised(part, part.var_names).X, expected.layers["denoised"], rtol=1e-4)
    sit.pp.denoise(part, reference=reference)
    assert part.uns["denoised"]["stored_model"] == query.uns["factors"]["model"]
    assert part.uns["denoised"]["reference"] == due.uns["denoised"]["reference"]
    assert list(part.obs["denoised_unexplained"]) == list(expected.obs["denoised_unexplained"])
    sit.tl.fit_factors(query)
    assert not [name for slot in (query.var, query.varm, query.obsm) for name in slot if "own" in name]


def test_a_sample_that_had_a_reference_passes_on_its_space(study):
    first, second = familiar(study)[::2].copy(), familiar(study)[1::2].copy()
    sit.tl.fit_factors(first, reference=study[0])
    direct, passed_on = (sit.tl.fit_factors(second, reference=each, copy=True) for each in (study[0], first))
    np.testing.assert_allclose(passed_on.obsm["X_factors"], direct.obsm["X_factors"], atol=1e-3)
