"""Ambient RNA, against planted soup."""

import anndata as ad
import dask.array as da
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import as_adata, command, dense, read, write

import scimpute_tools as sit

N_TYPES, N_MARKERS, N_GENES = 6, 20, 700
MARKER_OF = np.r_[np.arange(N_TYPES * N_MARKERS) // N_MARKERS, np.full(N_GENES - N_TYPES * N_MARKERS, -1)]
#: Truly at a quarter of their level in type 1, and markers of type 0.
WEAK = np.arange(3)
#: The haemoglobins of this tissue: only cells that were filtered out express them.
FOREIGN = np.arange(N_GENES - 3, N_GENES)


def profiles():
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-0.3, 1, N_GENES) * rng.lognormal(0, 0.3, (N_TYPES, N_GENES))
    is_marker = MARKER_OF >= 0
    rates[:, is_marker] = rng.uniform(3, 15, is_marker.sum()) * (MARKER_OF[is_marker] == np.arange(N_TYPES)[:, None])
    rates[1, WEAK] = rates[0, WEAK] / 4
    rates[:, FOREIGN] = 0
    return rates


def soup_profile(run, foreign=0.0):
    """Each run's cells burst in their own proportions."""
    profile = np.random.default_rng(run).lognormal(0, 0.5, N_TYPES) @ profiles()
    profile *= (1 - foreign) / profile.sum()
    profile[FOREIGN] = foreign / len(FOREIGN)
    return profile


def tissue(shares=(0.1,), sizes=(1500,), foreign=0.0, seed=0):
    """`layers["own"]` has the cells' own molecules, and `obs["dose"]` the ambient share of each."""
    rng = np.random.default_rng(seed)
    run = np.repeat(np.arange(len(sizes)), sizes)
    label = rng.integers(N_TYPES, size=len(run))
    own = rng.poisson(profiles()[label] * rng.lognormal(0, 0.3, (len(run), 1)))
    odds = np.array(shares) / (1 - np.array(shares))
    dose = odds[run] * own.sum(1).mean() * rng.gamma(5, 0.2, len(run))
    counts = own + rng.poisson(dose[:, None] * np.array([soup_profile(n, foreign) for n in range(len(sizes))])[run])
    adata = as_adata(sp.csr_matrix(counts, dtype=np.float32), layers={"own": own})
    adata.obs["label"], adata.obs["dose"] = label, 1 - own.sum(1) / counts.sum(1)
    adata.obs["sample"] = np.array(list("abcdef"))[run]
    return adata


def lacks(adata):
    is_off = (MARKER_OF >= 0) & (adata.obs["label"].to_numpy()[:, None] != MARKER_OF)
    return is_off & (profiles()[adata.obs["label"]] == 0)


def removed(adata):
    return 1 - adata.layers["cleaned"].sum() / adata.X.sum()


@pytest.fixture(scope="module")
def cleaned():
    return sit.pp.remove_ambient(tissue(), copy=True)


def test_the_soup_goes_and_the_cells_own_molecules_stay(cleaned):
    before, after, own = dense(cleaned.X), dense(cleaned.layers["cleaned"]), cleaned.layers["own"]
    assert removed(cleaned) == pytest.approx(0.1, rel=0.1)
    assert after[lacks(cleaned)].sum() < 0.03 * before[lacks(cleaned)].sum()
    in_own_type = cleaned.obs["label"].to_numpy()[:, None] == MARKER_OF
    assert after[in_own_type].sum() == pytest.approx(own[in_own_type].sum(), rel=0.01)
    weak = np.ix_(cleaned.obs["label"] == 1, WEAK)
    np.testing.assert_allclose(after[weak].sum(0), own[weak].sum(0), rtol=0.1)


def test_each_cell_has_its_own_dose(cleaned):
    assert np.corrcoef(cleaned.obs["cleaned_ambient"], cleaned.obs["dose"])[0, 1] > 0.85
    assert cleaned.uns["cleaned"]["ambient"]["share"] == pytest.approx(cleaned.obs["dose"].mean(), rel=0.1)


def test_the_layer_is_sparse_whole_and_never_above_the_input(cleaned):
    layer = cleaned.layers["cleaned"]
    assert sp.issparse(layer)
    assert (layer.data > 0).all()
    assert not (layer.data % 1).any()
    assert (cleaned.X - layer).min() == 0


def test_other_functions_take_the_layer_for_measured_counts(cleaned):
    table = sit.tl.markers(cleaned, "label", layer="cleaned", copy=True).uns["markers"]
    assert MARKER_OF[cleaned.var_names.get_loc(table["names"]["2"][0])] == 2


def test_cleaned_counts_lose_next_to_nothing_more(cleaned):
    assert removed(sit.pp.remove_ambient(as_adata(cleaned.layers["cleaned"]), copy=True)) < 0.005


def test_logarithms_are_cleaned_on_their_own_scale(cleaned):
    logged = tissue()
    sc.pp.normalize_total(logged, target_sum=1e4)
    sc.pp.log1p(logged)
    sit.pp.remove_ambient(logged)
    counts = np.expm1(dense(logged.layers["cleaned"])) * cleaned.X.sum(1).A / 1e4
    np.testing.assert_allclose(counts, counts.round(), atol=1e-2)
    np.testing.assert_allclose(counts.sum(0), cleaned.layers["cleaned"].sum(0).A1, rtol=0.05, atol=15)
    assert (logged.X - logged.layers["cleaned"]).min() == 0


def test_threads_files_and_dask_give_one_layer(cleaned, tmp_path, capsys):
    expected, lazy = dense(cleaned.layers["cleaned"]), tissue()
    lazy.X = da.from_array(lazy.X, chunks=(400, -1), asarray=False)
    np.testing.assert_array_equal(dense(sit.pp.remove_ambient(lazy, n_jobs=1, copy=True).layers["cleaned"]), expected)
    source = write(tissue(), tmp_path / "in.h5ad")
    assert command("impute", source, tmp_path / "out.h5ad", "--method", "remove_ambient") == 0
    result = read(tmp_path / "out.h5ad")
    np.testing.assert_array_equal(dense(result.layers["cleaned"]), expected)
    np.testing.assert_allclose(result.obs["cleaned_ambient"], cleaned.obs["cleaned_ambient"])
    assert f"Ambient RNA makes up {cleaned.uns['cleaned']['ambient']['share']:.1%}" in capsys.readouterr().out


def test_each_run_has_its_own_share_and_a_small_one_borrows():
    adata = sit.pp.remove_ambient(tissue((0.2, 0.04, 0.1), (800, 800, 50)), copy=True)
    runs = adata.uns["cleaned"]["ambient"]["runs"].set_index("run")
    np.testing.assert_allclose(runs["share"], adata.obs.groupby("sample", observed=True)["dose"].mean(), rtol=0.2)
    assert runs.loc["a", "genes"].split(", ")[0] in adata.var_names[np.argsort(-soup_profile(0))[:3]]


def leaky_types(rng):
    """Markers are fifteen times as high in their type, and nowhere off."""
    rates = np.tile(rng.lognormal(-0.3, 1, N_GENES), (N_TYPES, 1))
    return (rates * np.where(np.arange(N_TYPES)[:, None] == MARKER_OF, 15, 1))[np.arange(1500) % N_TYPES]


def waves(rng):
    time = np.linspace(0, 1, 1500)
    return np.exp(1.5 * np.sin(np.outer(time, rng.uniform(2, 7, N_GENES)) + rng.uniform(0, 7, N_GENES)))


CLEAN = {
    "types": lambda rng: profiles()[np.arange(1500) % N_TYPES],
    "one type": lambda rng: np.tile(profiles()[0], (1500, 1)),
    "random levels": lambda rng: rng.lognormal(-0.5, 1.2, (N_TYPES, N_GENES))[np.arange(1500) % N_TYPES],
    "leaky markers": leaky_types,
    "a continuum": waves,
}


@pytest.mark.parametrize("kind", CLEAN)
def test_clean_cells_lose_nothing(kind):
    rng = np.random.default_rng(1)
    counts = rng.poisson(CLEAN[kind](rng) * rng.lognormal(0, 0.3, (1500, 1)))
    assert removed(sit.pp.remove_ambient(as_adata(sp.csr_matrix(counts, dtype=np.float32)), copy=True)) < 0.005


def test_types_in_libraries_of_their_own_lose_next_to_nothing():
    adata = tissue((0.0,))
    adata.obs["sample"] = adata.obs["label"].astype(str)
    assert removed(sit.pp.remove_ambient(adata, copy=True)) < 0.005


def test_reads_pass_through_with_the_reason():
    adata = tissue(sizes=(300,))
    with pytest.warns(sit.ImputationWarning, match="takes UMIs"):
        sit.pp.remove_ambient(adata, umi=False)
    assert (adata.layers["cleaned"] != adata.X).nnz == 0
    assert "UMIs" in adata.uns["cleaned"]["declined"]


def test_values_describe_the_cells_own_molecules():
    adata = sit.tl.fit_factors(tissue(), copy=True)
    counts, is_off = dense(adata.X), lacks(adata)
    own, counted = (sit.get.denoised(adata, adata.var_names, keep_ambient=keep).X for keep in (False, True))
    assert own[is_off].sum() < 0.03 * counts[is_off].sum()
    assert counted[is_off].sum() == pytest.approx(counts[is_off].sum(), rel=0.1)
    imputed = sit.get.imputed(adata, adata.var_names).X
    np.testing.assert_array_equal(imputed[counts > 0], counts[counts > 0])
    assert np.mean(imputed[is_off & (counts == 0)] > 0) < 0.01
    on_floor = is_off & (counts == 0)
    counted = sit.pp.impute(adata, dropouts="all", keep_ambient=True, copy=True).layers["imputed"]
    assert np.mean(dense(counted)[on_floor] > 0) > 0.99


def empty_droplets(n_droplets, foreign, run=0):
    counts = np.random.default_rng(3).poisson(40 * soup_profile(run, foreign), (n_droplets, N_GENES))
    droplets = as_adata(sp.csr_matrix(counts, dtype=np.float32))
    droplets.obs_names = [f"droplet{number}" for number in range(n_droplets)]
    return droplets


def foreign_left(adata):
    genes = adata.var_names[FOREIGN]
    return sit.get.denoised(adata, genes).X.sum() / adata[:, genes].X.sum()


@pytest.mark.parametrize("given_as", ["an object", "a file", "a flag", "barcodes among the cells"])
def test_empty_droplets_show_the_soup_of_cells_that_the_data_lack(given_as, tmp_path):
    adata = tissue(foreign=0.2)
    unfiltered = ad.concat([adata, empty_droplets(15_000, 0.2)])
    path = write(unfiltered[:, ::-1].copy(), tmp_path / "raw.h5ad")
    if given_as == "a flag":
        assert command("fit", write(adata, tmp_path / "in.h5ad"), tmp_path / "out.h5ad", "--empty-droplets", path) == 0
        adata = read(tmp_path / "out.h5ad")
    elif given_as == "barcodes among the cells":
        adata = sit.tl.fit_factors(unfiltered, copy=True)[: adata.n_obs]
    else:
        sit.tl.fit_factors(adata, empty_droplets=unfiltered if given_as == "an object" else path)
    assert foreign_left(adata) < 0.1
    assert adata.obs["factors_ambient"].mean() == pytest.approx(0.1, rel=0.15)
    write(adata.copy(), tmp_path / "stored.h5ad")


def test_without_empty_droplets_such_genes_pass_for_the_cells_own():
    assert foreign_left(sit.tl.fit_factors(tissue(foreign=0.2), copy=True)) > 0.9


def test_a_matrix_without_empty_droplets_or_of_other_genes_is_refused():
    adata = tissue(sizes=(300,))
    with pytest.raises(ValueError, match="no barcode"):
        sit.tl.fit_factors(adata, empty_droplets=adata.copy())
    with pytest.raises(ValueError, match="lacks the genes"):
        sit.tl.fit_factors(adata, empty_droplets=empty_droplets(100, 0)[:, :200])
    assert "factors" not in adata.uns


def test_the_report_has_each_runs_share_and_leading_genes(tmp_path):
    adata = tissue((0.2, 0.04), (500, 500))
    adata.var_names = [f"<i>{name}" for name in adata.var_names]
    sit.tl.assess(adata, "denoise")
    record = adata.uns["assessment"]
    assert record["scores"].loc["denoise", "bias"] == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(record["ambient"]["runs"]["share"], [0.2, 0.04], rtol=0.25)
    assert command("assess", write(adata, tmp_path / "in.h5ad"), "--report", tmp_path / "report.html") == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"<td>{record['ambient']['runs']['share'][0]:.1%}</td><td>&lt;i&gt;gene" in page
    assert "<i>" not in page


def test_a_stray_count_is_denoised_to_what_hidden_molecules_say(shared):
    whole = read(shared / "data" / "kang_donors.h5ad")
    seen, genes = whole.copy(), ["CXCL10", "CCL8", "CCL2", "IL8"]
    seen.X.data = np.random.default_rng(0).binomial(seen.X.data.astype(int), 0.5).astype(seen.X.dtype)
    seen.X.eliminate_zeros()
    sit.tl.fit_factors(seen)
    ones = whole.obs["label"].str.contains(" T").to_numpy()[:, None] & (dense(seen[:, genes].X) == 1)
    hidden = dense(whole[:, genes].X)[ones] - 1
    assert 1 / 1.6 < sit.get.denoised(seen, genes, keep_ambient=True).X[ones].sum() / hidden.sum() < 1.6


def test_denoised_reads_keep_each_genes_total(shared):
    adata = sit.pp.denoise(read(shared / "data" / "pollen.h5ad"), copy=True)
    common = adata.X.getnnz(axis=0) > 0.2 * adata.n_obs
    kept = dense(adata.layers["denoised"])[:, common].sum(0) / adata.X[:, common].sum(0).A1
    assert 0.85 < np.median(kept) < 1.15


def test_sorted_populations_lose_next_to_nothing(shared):
    adata = read(shared / "data" / "zheng_sorted.h5ad")
    assert removed(sit.pp.remove_ambient(adata, batch_key="label", copy=True)) < 0.005
    for _, cells in adata.obs.groupby("label", observed=True):
        assert removed(sit.pp.remove_ambient(adata[cells.index], copy=True)) < 0.005


def test_a_cell_line_loses_next_to_nothing(shared):
    assert removed(sit.pp.remove_ambient(read(shared / "data" / "papalexi_crispr.h5ad"), copy=True)) < 0.005


@pytest.mark.parametrize("name", ["starmap_mpfc", "xenium_breast"])
def test_the_fills_on_a_slide_are_what_was_hidden(shared, name):
    scores = sit.tl.assess(read(shared / "data" / f"{name}.h5ad"), n_cells=3000).loc["impute"]
    assert scores["fill_bias"] == pytest.approx(1, abs=0.2)
    assert scores["verdict"] == ("helps" if name == "xenium_breast" else "no gain")
