"""Telling what the values are."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp

from scimpute_tools._engine.scale import as_counts, detect_scale


def scale_of(values, kind="auto", note=None):
    return detect_scale(sp.csr_matrix(values, dtype=np.float32), kind, None, note)


@pytest.mark.parametrize("seed", range(8))
def test_counts_come_back_from_any_normalisation_and_base(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(np.outer(rng.lognormal(0, 0.5, 80), rng.lognormal(-1, 2, 300)))
    base = rng.choice([np.e, 2, 10, rng.uniform(2, 12)])
    given = sp.csr_matrix(np.log1p(counts * rng.lognormal(1, 1, (80, 1))) / np.log(base), dtype=np.float32)
    scale = detect_scale(given, "auto", None, None)
    assert (scale.kind, scale.umi, scale.base) == ("log", True, pytest.approx(base, rel=1e-4))
    np.testing.assert_array_equal(as_counts(given, scale)[0].toarray(), counts)


def test_a_cell_whose_smallest_count_is_not_one():
    counts = np.array([[1, 2, 5]] * 20 + [[2, 3, 7]])
    given = sp.csr_matrix(counts * 0.37)
    np.testing.assert_array_equal(as_counts(given, scale_of(given))[0].toarray(), counts)


@pytest.mark.parametrize("note", [None, {}, {"base": 2}])
def test_tpm_and_its_logarithm(note):
    rng = np.random.default_rng(0)
    values = rng.lognormal(0, 2, (50, 2000)) * (rng.random((50, 2000)) < 0.4)
    tpm = values * (1e6 / values.sum(1, keepdims=True))
    assert scale_of(tpm, note=note).kind == "linear"
    found = scale_of(np.log1p(tpm), note=note)
    assert (found.kind, found.base, found.umi) == ("log", np.e, False)


def test_a_wrong_claim_of_logarithms_is_refused():
    with pytest.raises(ValueError, match="too high"):
        scale_of([[1, 500]], "log")


@pytest.mark.parametrize(
    ("name", "kind", "umi"),
    [
        *[(name, "counts", True) for name in ("pbmc3k", "cellbench_celseq2_5cl", "cite_malt")],
        *[(name, "counts", False) for name in ("goolam", "pollen", "ipsc_cardio")],
        ("yan", "linear", False),
        ("chu_time_100_genes", "log", False),
        ("bulk_meso_cnv", "log", False),
    ],
)
def test_real_data(name, kind, umi, shared):
    found = scale_of(ad.read_h5ad(shared / "data" / f"{name}.h5ad").X[:300])
    assert (found.kind, found.umi) == (kind, umi)


def test_logarithms_saved_with_three_decimals():
    import scanpy as sc

    found = scale_of(sc.datasets.pbmc68k_reduced().raw.X)
    assert (found.kind, found.recovered, found.umi, round(found.base, 2)) == ("log", True, True, 2.72)
