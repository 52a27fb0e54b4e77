"""get.predicted and its command."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from panel_helpers import ASKED, N_PANEL, panel_of, tissue
from scipy.optimize import nnls

import scimpute_tools as sit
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
