"""The default method, against planted answers and on real data."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import as_adata, cell_types, dense

import scimpute_tools as sit

may_fill_nothing = pytest.mark.filterwarnings("ignore:.*filled .*nothing")


def logged(counts, base=np.e, target=1e4):
    return (np.log1p(counts * (target / counts.sum(1, keepdims=True))) / np.log(base)).astype(np.float32)


@may_fill_nothing
@pytest.mark.parametrize("dispersion", [0, 0.5, 3])
@pytest.mark.parametrize(("log_mean", "spread"), [(-1, 1), (0.5, 1.8), (3.5, 1)], ids=["sparse", "skewed", "reads"])
def test_independent_genes_are_left_alone(dispersion, log_mean, spread):
    rng = np.random.default_rng(0)
    means = np.outer(rng.lognormal(0, 0.7, 1500), rng.lognormal(log_mean, spread, 600))
    counts = rng.poisson(means * rng.gamma(1 / dispersion, dispersion, means.shape) if dispersion else means)
    adata = as_adata(sp.csr_matrix(counts))
    sit.pp.impute(adata)
    assert (dense(adata.layers["imputed"]) != counts).any(0).mean() <= 0.01


@pytest.mark.parametrize("reads_per_molecule", [1, 80])
def test_in_tpm_genes_that_follow_only_the_depth_have_no_evidence(reads_per_molecule):
    rng, types = np.random.default_rng(0), cell_types((600, 500, 400), n_genes=200, n_markers=20)
    depth = types.layers["truth"].sum(axis=1, keepdims=True)
    rates = depth / depth.mean() * rng.lognormal(-1.5, 1, 1500) * rng.gamma(2, 0.5, (types.n_obs, 1500))
    molecules = np.hstack([dense(types.X), rng.poisson(rates)])
    reads = np.ceil(molecules * rng.exponential(reads_per_molecule, molecules.shape)) / rng.lognormal(0, 0.6, 1700)
    adata = as_adata(np.float32(1e6 * reads / reads.sum(axis=1, keepdims=True)))
    evidence = sit.tl.fit_factors(adata, copy=True).var["factors_evidence"].to_numpy()
    assert evidence[:60].mean() > 0.9
    assert evidence[200:].sum() <= 6  # 1.5 are expected


@pytest.mark.parametrize(("n_cells", "n_markers"), [(30, 20), (15, 20), (30, 10)])
def test_a_rare_type_gets_its_markers_and_no_other_does(n_cells, n_markers):
    adata = cell_types((1500, 900, 570, n_cells), n_genes=1500, n_markers=n_markers)
    sit.pp.impute(adata)
    markers, rare = adata[:, adata.var["marker_of"] == 3], (adata.obs["label"] == "3").to_numpy()
    zero, filled = dense(markers.X) == 0, dense(markers.layers["imputed"]) > 0
    assert filled[rare][zero[rare]].mean() >= 0.8
    assert filled[~rare][zero[~rare]].mean() <= 0.002


def test_estimates_match_the_planted_means():
    adata = cell_types((500, 300, 200), n_genes=400, n_markers=40)
    sit.pp.impute(adata)
    sit.pp.denoise(adata)
    truth, counts, imputed = adata.layers["truth"], dense(adata.X), dense(adata.layers["imputed"])
    filled = (counts == 0) & (imputed > 0)
    assert imputed[filled].sum() / truth[filled].sum() == pytest.approx(1, abs=0.1)
    assert np.mean((adata.layers["denoised"] - truth) ** 2) < 0.05 * np.mean((counts - truth) ** 2)
    is_marker = adata.var["marker_of"] >= 0
    assert adata.var["imputed_reliability"][is_marker].min() > 0.4 > adata.var["imputed_reliability"][~is_marker].max()
    flat = adata.layers["denoised"][:, adata.var["denoised_status"] == "no evidence"] / counts.sum(1, keepdims=True)
    assert flat.shape[1] >= 275
    assert np.median(flat.std(0) / flat.mean(0)) < 0.05


def test_denoising_keeps_what_no_other_gene_shares():
    adata = cell_types((500, 300, 200), n_genes=400, n_markers=40)
    counts, rng = dense(adata.X), np.random.default_rng(0)
    clone = rng.random(len(counts)) < 0.03
    counts[:, -1] = rng.poisson(np.where(clone, 12, 0.02))
    adata.X = counts
    sit.pp.denoise(adata)
    receptor = adata.layers["denoised"][:, -1]
    assert adata.var["denoised_status"].iloc[-1] == "no evidence"
    assert receptor[clone].mean() > 0.75 * counts[clone, -1].mean()
    silent = receptor[counts[:, -1] == 0] / counts[counts[:, -1] == 0].sum(1)
    np.testing.assert_allclose(silent, silent[0], rtol=1e-4)  # so nothing is borrowed from similar cells


def test_denoising_reads_leaves_genes_without_evidence_as_measured():
    counts = dense(cell_types().X)
    adata = as_adata(np.ceil(counts * np.random.default_rng(0).gamma(3, 20, counts.shape)).astype(np.float32))
    sit.pp.denoise(adata)
    alone = (adata.var["denoised_status"] == "no evidence").to_numpy()
    assert 60 < alone.sum() < 90
    np.testing.assert_array_equal(adata.layers["denoised"][:, alone], adata.X[:, alone])


@pytest.mark.parametrize("function", [sit.pp.impute, sit.pp.denoise])
@pytest.mark.parametrize(("base", "target"), [(None, 1e4), (np.e, 1e4), (2, 1e6), (10, 137.0), (3.3, 1e4)])
def test_counts_give_the_same_answer_on_every_scale(function, base, target):
    counts = dense(cell_types().X)
    factor = target / counts.sum(1, keepdims=True)
    expected = function(as_adata(counts), key_added="result", copy=True).layers["result"] * factor
    given = counts * factor if base is None else logged(counts, base, target)
    result = function(as_adata(given), key_added="result", copy=True).layers["result"]
    np.testing.assert_allclose(result if base is None else base**result - 1, expected, rtol=5e-3, atol=1e-4)


def test_a_gene_subset_of_logged_data_keeps_the_users_normalisation():
    """The subset's total differs between types, and must not turn genes without structure into markers."""
    adata = cell_types((400, 300, 200), n_genes=400, n_markers=60)
    keep = (adata.var["marker_of"] == 0).to_numpy() | (np.arange(400) >= 340)
    subset = as_adata(logged(dense(adata.X))[:, keep])
    sit.pp.denoise(subset)
    assert subset.uns["denoised"]["counts_recovered"]
    plain = subset.layers["denoised"][:, 60:]
    assert (plain.std(0) < 0.1).mean() > 0.95


def test_the_users_embedding_is_used_but_is_no_evidence():
    adata = cell_types((300, 300, 300))
    counts = dense(adata.X)
    adata.obsm["two types as one"] = (adata.obs[["label"]] == "0").astype(float)
    sit.pp.impute(adata, use_rep="two types as one")
    markers = adata[adata.obs["label"] == "2", adata.var["marker_of"] == 1]
    assert (dense(markers.layers["imputed"]) > 0).all()
    adata.obsm["made of noise genes"] = counts[:, 60:70]
    with pytest.warns(sit.ImputationWarning, match="filled nothing"):
        sit.pp.impute(adata, use_rep="made of noise genes", mask_var=list(adata.var_names[60:70]))


def test_any_detector_combines_with_it():
    adata = cell_types()
    mask = np.random.default_rng(0).random(adata.shape) < 0.5
    everywhere = dense(sit.pp.impute(adata, dropouts="all", copy=True).layers["imputed"])
    assert (everywhere[:, adata.var["marker_of"] >= 0] > 0).all()
    sit.pp.impute(adata, dropouts=mask)
    np.testing.assert_array_equal(dense(adata.layers["imputed"]), np.where(mask, everywhere, dense(adata.X)))


def test_the_bundled_counts_are_exact():
    import scanpy as sc

    adata = sit.datasets.pbmc68k_counts()
    counts = dense(adata.X)
    assert (counts == counts.round()).all()
    restored = np.log1p(counts * 1e4 / adata.obs[["n_counts"]].to_numpy())
    np.testing.assert_allclose(restored, dense(sc.datasets.pbmc68k_reduced().raw.X), atol=2e-3)


#: A few percent under what the model gives, as room for noise.
TARGETS = {"pbmc3k": (0.042, 0.16), "zheng_sorted": (0.051, 0.106), "kang_celltypes": (0.11, 0.27)}


def test_held_out_molecules_of_real_data(shared, yardstick):
    ari_gains = []
    for name, (recovery, recovery_all) in TARGETS.items():
        trial = yardstick.deal(ad.read_h5ad(shared / "data" / f"{name}.h5ad"))
        before = yardstick.score(trial, trial.seen.X)
        imputed, denoised = (yardstick.score(trial, yardstick.product(f)(trial.seen)) for f in ("impute", "denoise"))
        assert imputed["recovery"] >= recovery
        assert denoised["recovery_all"] >= recovery_all
        assert imputed["off_kept"] >= 0.95
        assert imputed["on_filled"] >= 0.78
        for scores in (imputed, denoised):
            assert scores["false_markers"] <= before["false_markers"] + 0.01
            assert scores["false_pairs"] <= 0.001
            assert 0.8 <= scores["bias"] <= 1.25
        ari_gains.append(imputed["ari"] - before["ari"])
    assert np.mean(ari_gains) >= 0


def test_compartments_cost_a_shallow_slide_little(shared, monkeypatch):
    slide = ad.read_h5ad(shared / "data" / "xenium_pancreas.h5ad")
    refined = sit.tl.assess(slide, n_cells=9000).loc["impute", "recovery"]
    monkeypatch.setattr("scimpute_tools._factors.fit.may_be_divided", lambda *_: False)
    assert refined > 0.8 * sit.tl.assess(slide, n_cells=9000).loc["impute", "recovery"]


# Unlogged, the mean gain in ARI is zero, and moves by 0.015 with the seed of the fit.
@pytest.mark.parametrize(("unlogged", "gain"), [(False, 0.01), (True, -0.03)])
def test_real_reads_and_rpkm(unlogged, gain, shared, yardstick):
    paths = [shared / "data" / f"{name}.h5ad" for name in ("goolam", "yan", "pollen", "ipsc_cardio")]
    scores = [yardstick.score_whole(ad.read_h5ad(path), yardstick.product(), 0, unlogged) for path in paths]
    assert np.mean([found["ari"] - found["ari_before"] for found in scores]) >= gain
    assert min(found["silhouette_gain"] for found in scores) > 0.01
    assert max(found["false_markers"] for found in scores) <= 0.01


def test_real_counts_on_every_scale(shared):
    import scanpy as sc

    adata = ad.read_h5ad(shared / "data" / "pbmc3k.h5ad")
    expected = sit.pp.impute(adata, copy=True).layers["imputed"]
    sc.pp.normalize_total(adata)
    factor = np.asarray(adata.X.sum(1) / ad.read_h5ad(shared / "data" / "pbmc3k.h5ad").X.sum(1))
    expected = sp.csr_matrix(expected.multiply(factor))
    assert abs(sit.pp.impute(adata, copy=True).layers["imputed"] - expected).max() < 0.01
    sc.pp.log1p(adata)
    assert abs(sit.pp.impute(adata, copy=True).layers["imputed"] - expected.log1p()).max() < 0.01
    adata.layers["from all genes"] = expected.log1p()
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
    sit.pp.impute(adata)
    assert adata.uns["imputed"]["counts_recovered"]
    subset, full = (dense(adata.layers[key])[dense(adata.X) == 0] for key in ("imputed", "from all genes"))
    assert subset.sum() == pytest.approx(full.sum(), rel=0.1)
    assert np.corrcoef(subset[subset * full > 0], full[subset * full > 0])[0, 1] > 0.9


@may_fill_nothing
def test_copies_of_cells_are_no_evidence():
    counts = np.random.default_rng(0).poisson(0.5, (300, 1000))
    adata = as_adata(np.vstack([counts, counts]))
    sit.pp.impute(adata)
    assert (adata.var["imputed_status"] == "imputed").mean() <= 0.01


def test_a_series_as_mask_goes_by_its_index():
    adata = cell_types()
    sit.pp.impute(adata, mask_var=pd.Series(np.arange(adata.n_vars) < 3, adata.var_names)[::-1])
    assert list(adata.var_names[adata.var["imputed_status"] == "imputed"]) == ["gene0", "gene1", "gene2"]
    sit.pp.impute(adata, mask_var="gene1")
    assert list(adata.var_names[adata.var["imputed_status"] == "imputed"]) == ["gene1"]
    with pytest.raises(ValueError, match="index"):
        sit.pp.impute(adata, mask_var=pd.Series(True, "other " + adata.var_names))


def test_counts_joined_to_logged_cells_are_refused():
    counts = dense(cell_types().X)
    with pytest.raises(ValueError, match="different scales"):
        sit.pp.impute(as_adata(np.vstack([counts, logged(counts)])))


def test_a_network_lends_rare_genes_the_loadings_of_their_predictors():
    rng = np.random.default_rng(0)
    rates = rng.lognormal(0, 1, (8, 150))[rng.integers(8, size=1000)]
    truth = np.hstack([rates * 0.025, rates * 2])
    adata = as_adata(sp.csr_matrix(rng.poisson(truth)))
    plain, names = sit.pp.denoise(adata, copy=True), adata.var_names
    sit.tl.add_network(adata, pd.DataFrame({"source": names[150:], "target": names[:150], "weight": 1.0}))
    sit.pp.denoise(adata)
    rare = np.flatnonzero(adata.var["denoised_status"][:150] == "imputed")
    errors = [np.mean((np.sqrt(one.layers["denoised"]) - np.sqrt(truth))[:, rare] ** 2) for one in (plain, adata)]
    assert errors[1] < 0.9 * errors[0]


def test_subspaces_are_further_factors():
    adata = cell_types((300, 200, 100))
    plain, more = (sit.pp.denoise(adata, subspaces=flag, copy=True) for flag in (False, True))
    assert 2 <= more.uns["denoised"]["n_factors"] - plain.uns["denoised"]["n_factors"] <= 5
    errors = [np.mean((one.layers["denoised"] - adata.layers["truth"]) ** 2) for one in (plain, more)]
    assert errors[1] != errors[0]
    assert errors[1] < 1.2 * errors[0]


def test_real_conditions_and_markers_stay_apart(shared, questions):
    adata = ad.read_h5ad(shared / "data" / "pbmc3k.h5ad")
    assert questions.leak(adata, questions.product_denoised)["leak"] <= 1.08
    for function in ("impute", "baseline"):
        scores = questions.conditions(adata, partial(questions.product_conditions, function=function))
        assert scores["false_changes"] <= scores["false_changes_before"] + 0.01
        assert scores["knocked_out_filled"] == 0


def test_real_markers_stay_off_despite_ambient_molecules(shared):
    adata = ad.read_h5ad(shared / "data" / "pbmc3k.h5ad")
    sit.pp.impute(adata, mask_var=["MS4A1", "CD3D", "LYZ"])
    for gene, on, off in [("MS4A1", "B", "CD4 T"), ("CD3D", "CD4 T", "B"), ("LYZ", "Mono", "CD4 T")]:
        parts = (adata[adata.obs["label"].str.endswith(kind), gene] for kind in (on, off))
        where_on, where_off = (dense(part.layers["imputed"]) > 0 for part in parts)
        assert where_on.mean() > 0.95
        assert where_off[dense(adata[adata.obs["label"].str.endswith(off), gene].X) == 0].mean() < 0.05


def test_dropouts_of_none_is_refused_and_does_not_denoise():
    adata = sit.datasets.pbmc68k_counts()
    with pytest.raises(ValueError, match="dropouts mask must be boolean"):
        sit.pp.impute(adata, dropouts=None)
    assert "imputed" not in adata.layers


@pytest.mark.parametrize("scenario", ["uniform_dropout", "normal_dropout", "correlated_groups"])
def test_on_simulated_dropouts_the_warning_names_a_call_that_fills_them(scenario):
    adata = getattr(sit.datasets, f"simulate_{scenario}")(200, 600)
    with pytest.warns(sit.ImputationWarning, match=r"filled .*nothing.*pp\.scisr\(adata, force=True\)"):
        sit.pp.impute(adata)
    sit.pp.scisr(adata, force=True)
    assert adata.uns["scisr"]["n_filled"] > 0.9 * np.count_nonzero(adata.X == 0)


def test_it_warns_as_well_if_only_a_stray_gene_is_filled():
    adata = cell_types(n_genes=600)
    marker_of = adata.var["marker_of"].to_numpy()
    with pytest.warns(sit.ImputationWarning, match=r"next to nothing.*pp\.scisr\(adata, force=True\)"):
        sit.pp.impute(adata, mask_var=(marker_of < 0) | (np.arange(600) == 0))
