"""get.predicted and its command."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from panel_helpers import ASKED, N_PANEL, panel_of, tissue
from scipy.optimize import nnls

import scimpute_tools as sit
from scimpute_tools._panels.calibration import Scores
from scimpute_tools._panels.donors import DonorEffects
from scimpute_tools._panels.reference import nonnegative_ridge
from scimpute_tools.cli import main

GENES = [*ASKED, "gene3"]


@pytest.fixture(scope="module")
def whole():
    return tissue(500, 0)


@pytest.fixture(scope="module")
def reference():
    return tissue(400, 1)


@pytest.fixture(scope="module")
def panel(whole):
    return panel_of(whole)


@pytest.fixture(scope="module")
def result(panel, reference):
    return sit.get.predicted(panel, GENES, reference=reference)


def rates(adata):
    return np.expm1(adata.to_df())


def written(adata, path):
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.copy().write_h5ad(path)
    return str(path)


def test_nonnegative_ridge_is_scipys():
    rng = np.random.default_rng(0)
    design, targets = rng.normal(size=(50, 12)) + rng.normal(size=(50, 1)), rng.normal(size=(4, 50))
    stacked = np.vstack([design, 5 * np.eye(12)])
    found = nonnegative_ridge((stacked.T @ stacked).astype(np.float32), (targets @ design).astype(np.float32))
    np.testing.assert_allclose(found, [nnls(stacked, np.r_[row, np.zeros(12)])[0] for row in targets], atol=2e-3)


def test_patterns_and_levels_are_the_true_ones(whole, result):
    truth, found = whole.to_df("truth")[ASKED], rates(result)[ASKED]
    assert (found.corrwith(truth)[:5] > 0.8).all()
    np.testing.assert_allclose(found.mean(), truth.mean(), rtol=0.2)
    assert list(result.var["on_panel"]) == [False] * 6 + [True]
    assert result.obs["unlike_reference"].mean() < 0.02
    np.testing.assert_array_equal(result.obsm["spatial"], whole.obsm["spatial"])


def test_reliability_is_the_correlation_with_a_measurement(whole, result):
    measured = np.sqrt(whole.to_df()[ASKED] / np.asarray(whole.X.sum(axis=1)))
    actual = np.sqrt(rates(result)[ASKED]).corrwith(measured)
    np.testing.assert_allclose(result.var["reliability"][:6], actual, atol=0.2)
    held_out = result.uns["predicted"]["held_out"]
    assert list(held_out["gene"]) == list(whole.var_names[:N_PANEL])
    assert f"median r of {held_out['r'].median():.2f}" in result.uns["predicted"]["summary"]


def test_a_panel_gene_is_predicted_without_itself(panel, reference, result):
    spoiled = panel.copy()
    spoiled.X[:, 3] = np.random.default_rng(0).permutation(spoiled.X[:, 3])
    again = sit.get.predicted(spoiled, "gene3", reference=reference)
    assert np.corrcoef(again.X[:, 0], result.X[:, -1])[0, 1] > 0.995
    assert abs(np.corrcoef(again.X[:, 0], spoiled.X[:, 3])[0, 1]) < 0.12


def test_a_type_that_the_slide_lacks_is_not_painted_in(reference):
    found = sit.get.predicted(panel_of(tissue(300, 2, types=[0])), ASKED, reference=reference)
    in_own_type = reference.to_df("truth")[ASKED[:4]].max()
    assert (rates(found)[ASKED[1:4]].max() < 0.1 * in_own_type[1:]).all()
    assert found.obs["unlike_reference"].mean() < 0.1


def with_donors(reference, donor):
    """The noise gene is now one that only the first of three donors has."""
    counts = reference.to_df()
    counts[ASKED[5]] *= 3 * (donor == 0)
    return ad.AnnData(counts.astype(np.float32), obs=pd.DataFrame({"donor": donor}, reference.obs_names))


def test_a_gene_that_follows_the_donors_is_not_reliable(panel, reference, result):
    """The donors hold the types in unlike shares, so the gene looks like a marker."""
    rng = np.random.default_rng(0)
    donor = np.where(rng.random(400) < np.where(reference.obs["type"] == "0", 0.8, 0.1), 0, rng.integers(1, 3, 400))
    named = with_donors(reference, donor)
    found = sit.get.predicted(panel, ASKED, reference=named).var["reliability"]
    unaware = sit.get.predicted(panel, ASKED, reference=ad.AnnData(named.to_df())).var["reliability"]
    assert found[ASKED[5]] < 0.08 < 0.3 < unaware[ASKED[5]]
    np.testing.assert_allclose(found[:5], result.var["reliability"][:5], atol=0.1)


def test_samples_that_are_sorted_types_keep_their_markers(panel, reference, result):
    by_type = reference.copy()
    by_type.obs["sample"] = by_type.obs["type"]
    found = sit.get.predicted(panel, GENES, reference=by_type)
    assert (rates(found).corrwith(rates(result))[:5] > 0.97).all()
    np.testing.assert_allclose(found.var["reliability"], result.var["reliability"], atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_blind_design_sees_no_donors(seed):
    rng = np.random.default_rng(seed)
    donor, kind, weights = rng.integers(5, size=600), rng.integers(4, size=600), rng.dirichlet(np.full(600, 5))
    of_kinds, design = rng.normal(size=(4, 3))[kind], rng.normal(size=(600, 7))
    values = of_kinds + rng.normal(size=(5, 3))[donor]
    effects = DonorEffects.of(donor, kind, weights.astype(np.float32))
    kinds_left, values_left, blind = of_kinds.copy(), values.copy(), design.copy()
    effects.remove(kinds_left)
    effects.remove(values_left)
    effects.blind(blind)
    np.testing.assert_allclose(kinds_left, of_kinds, atol=1e-4)
    assert (values_left - of_kinds).std(axis=0).max() < 0.1
    np.testing.assert_allclose(values.T @ blind, values_left.T @ design, atol=1e-3)


def test_genes_that_were_chosen_for_the_slide_promise_no_more_for_others():
    rng = np.random.default_rng(0)
    strength = rng.beta(1, 5, 5000)
    r = 0.7 * strength + rng.normal(0, 0.1, 5000)

    def stated(panel):
        scores = Scores(r[panel], np.zeros(250), r[panel], strength[panel], np.ones(250))
        return scores.reliability(strength, on_panel=False).mean() / r.mean()

    assert 0.8 < stated(np.argsort(-r)[:250]) < 1.15
    assert 0.85 < stated(np.arange(250)) < 1.15


def test_a_type_that_the_reference_lacks_is_flagged(panel):
    flagged = sit.get.predicted(panel, ASKED, reference=tissue(400, 1, types=[0, 1, 2])).obs["unlike_reference"]
    assert flagged[panel.obs["type"] == "3"].mean() > 0.7
    assert flagged[panel.obs["type"] != "3"].mean() < 0.05


def test_a_shuffled_reference_has_no_reliability(panel, reference):
    shuffled = ad.AnnData(np.random.default_rng(0).permuted(reference.X.toarray(), axis=0), var=reference.var)
    with pytest.warns(sit.ImputationWarning, match="do not predict each other"):
        found = sit.get.predicted(panel, reference=shuffled)
    assert found.n_vars == reference.n_vars
    assert found.var["reliability"].max() < 0.05


def test_refusals(panel, reference):
    with pytest.raises(ValueError, match="another tissue"):
        sit.get.predicted(panel, ASKED, reference=tissue(400, 1, biology=1))
    with pytest.raises(ValueError, match="orthologues"):
        sit.get.predicted(panel, ASKED, reference=ad.AnnData(reference.to_df().rename(columns=str.upper)))
    with pytest.raises(ValueError, match="reference lacks 'nope'"):
        sit.get.predicted(panel, "nope", reference=reference)
    with pytest.raises(ValueError, match="needs 50 cells"):
        sit.get.predicted(panel[:20], ASKED, reference=reference)
    with pytest.raises(ValueError, match="In the reference: Unknown layer"):
        sit.get.predicted(panel, ASKED, reference=reference, reference_layer="nope")


def test_slides_are_kept_apart(panel, reference, result):
    other, wrong = panel_of(tissue(250, 4, types=[1, 2])), panel_of(tissue(250, 5, biology=1))
    joined = ad.concat({"a": panel, "b": other, "wrong": wrong, "tiny": panel_of(tissue(5, 6))}, label="slide")
    with pytest.warns(sit.ImputationWarning, match="does not fit the slides 'wrong'"):
        found = sit.get.predicted(joined, GENES, reference=reference, batch_key="slide")
    np.testing.assert_allclose(found[: panel.n_obs].X, result.X, atol=1e-4)
    np.testing.assert_allclose(found.varm["reliability_by_slide"][:, 0], result.var["reliability"], atol=1e-4)
    assert found.obs["unlike_reference"][joined.obs["slide"] == "wrong"].all()


def test_controls_names_and_scales_change_nothing(panel, reference, result):
    controls = pd.DataFrame(5.0, panel.obs_names, ["BLANK_0001", "NegControlProbe_00002", "Intergenic_Region_1000"])
    probes = ad.AnnData(panel.to_df().join(controls).astype(np.float32))
    atlas = ad.AnnData(sp.csr_matrix(reference.X.multiply(1e4 / reference.X.sum(axis=1))).log1p())
    atlas.var = pd.DataFrame({"feature_name": reference.var_names}, [f"ENSG{at:011}" for at in range(atlas.n_vars)])
    atlas.raw = atlas
    atlas = atlas[:, :20].copy()
    np.testing.assert_allclose(sit.get.predicted(probes, GENES, reference=atlas, n_jobs=1).X, result.X, atol=0.01)


def test_the_command_gives_the_same(panel, reference, result, tmp_path, small_blocks, capsys):
    paths = [written(panel, tmp_path / "panel.h5ad"), written(reference, tmp_path / "reference.h5ad")]
    assert main(["predict", *paths, str(tmp_path / "out.h5ad"), "--genes", *GENES]) == 0
    found = ad.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_allclose(found[:, GENES].X, result.X, atol=1e-3)
    assert list(found.obs) == ["type", "unlike_reference"]
    assert "spatial" in found.obsm
    assert found.uns["predicted"]["summary"] in capsys.readouterr().out
    assert main(["predict", *paths, paths[1], "--force"]) == 1
    backed = ad.read_h5ad(paths[0], backed="r")
    np.testing.assert_allclose(sit.get.predicted(backed, GENES, reference=paths[1]).X, result.X, atol=1e-3)
    backed.file.close()
    assert ad.read_h5ad(written(result, tmp_path / "saved.h5ad")).uns["predicted"]["held_out"].shape[0] == N_PANEL


def test_the_other_functions_point_here(panel):
    with pytest.raises(ValueError, match="positions in the tissue"):
        sit.tl.fit_factors(panel, use_rep="spatial", copy=True)
    with pytest.raises(ValueError, match=r"get\.predicted"):
        sit.get.imputed(sit.tl.fit_factors(panel, copy=True), ASKED)


def test_real_slides(shared):
    slide, pancreas, blood = (
        ad.read_h5ad(shared / "data" / f"{name}.h5ad") for name in ("xenium_pancreas", "baron_human", "pbmc3k")
    )
    found = sit.get.predicted(slide, "CFTR", reference=pancreas)
    measured = np.sqrt(slide.to_df()["CFTR"] / np.asarray(slide.X.sum(axis=1)).ravel())
    assert np.corrcoef(np.sqrt(rates(found)["CFTR"]), measured)[0, 1] > 0.5
    with pytest.raises(ValueError, match="another tissue"):
        sit.get.predicted(slide, "CD3E", reference=blood)


def test_insulin_is_in_the_islets_and_sex_is_unknown(shared):
    slide, pancreas = (ad.read_h5ad(shared / "data" / f"{name}.h5ad") for name in ("xenium_pancreas", "baron_human"))
    found = sit.get.predicted(slide, ["INS", "GCG", "XIST", "RPS4Y1", "DDX3Y"], reference=pancreas)
    for hormone in ("INS", "GCG"):
        detected = (slide.to_df()[hormone] > 0).groupby(slide.obs["label"], observed=True).transform("mean")
        values = found.to_df()[hormone]
        assert values[detected < 0.03].quantile(0.7) < values[detected > 0.3].median() / 4
    assert found.var["reliability"][2:].max() < 0.08


def test_a_reference_lends_no_ambient_molecules(shared):
    """In pbmc3k half of the naive T cells detect LYZ, from the monocytes around them. This slide has none."""
    blood = ad.read_h5ad(shared / "data" / "pbmc3k.h5ad")
    slide, reference = blood[::2], blood[1::2].copy()
    slide = slide[~slide.obs["label"].str.contains("mono|DC|dendr|platelet", case=False)]
    genes = slide.var_names[np.argsort(-slide.X.getnnz(axis=0))[:600]].drop("LYZ", errors="ignore")
    found = rates(sit.get.predicted(slide[:, genes].copy(), "LYZ", reference=reference))["LYZ"]
    assert found.mean() < 1e4 * slide[:, "LYZ"].X.sum() / slide.X.sum() / 2
