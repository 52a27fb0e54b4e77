"""Telling what the values are."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import dense
from scale_helpers import cells_of, data, inspected, logged, normalised, reads, tpm, umis, without_ambient

import scimpute_tools as sit

COUNTS = umis()


def scale_of(values, kind="auto", note=None):
    return inspected(values, note=note, scale=kind).scale


@pytest.mark.parametrize("seed", range(8))
def test_counts_come_back_from_any_normalisation_in_the_usual_bases(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(np.outer(rng.lognormal(0, 0.5, 80), rng.lognormal(-1, 2, 300)))
    base = rng.choice([np.e, 2, 10])
    given = sp.csr_matrix(np.log1p(counts * rng.lognormal(1, 1, (80, 1))) / np.log(base), dtype=np.float32)
    scale = scale_of(given)
    assert (scale.kind, scale.umi, scale.base) == ("log", True, pytest.approx(base, rel=1e-4))
    np.testing.assert_array_equal(cells_of(given).counts.toarray(), counts)


def test_a_cell_whose_smallest_count_is_not_one():
    counts = np.array([[1, 2, 5]] * 20 + [[2, 3, 7]])
    given = sp.csr_matrix(counts * 0.37)
    np.testing.assert_array_equal(cells_of(given).counts.toarray(), counts)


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
        *[(name, "counts", True) for name in ("pbmc3k", "cellbench_celseq2_5cl", "cite_malt", "paul15")],
        *[(name, "counts", False) for name in ("goolam", "pollen", "ipsc_cardio")],
        ("yan", "linear", False),
        ("chu_time_100_genes", "log", False),
        ("bulk_meso_cnv", "log", False),
        ("bulk_gtex_tcga", "log", False),
    ],
)
def test_real_data(name, kind, umi, shared):
    found = scale_of(ad.read_h5ad(shared / "data" / f"{name}.h5ad").X)
    assert (found.kind, found.umi) == (kind, umi)


def test_logarithms_saved_with_three_decimals():
    import scanpy as sc

    found = scale_of(sc.datasets.pbmc68k_reduced().raw.X)
    assert (found.kind, found.recovered, found.umi, round(found.base, 2)) == ("log", True, True, 2.72)


SECOND = np.arange(len(COUNTS))[:, None] >= 120
SIZE_FACTORS = np.random.default_rng(0).lognormal(0, 0.2, (len(COUNTS), 1))
RECOVERABLE = {
    "two targets": logged(COUNTS, np.where(SECOND, 1e6, 1e4)),
    "two medians": logged(COUNTS, np.where(SECOND, 700, 1000)),
    "counts and normalised": np.where(SECOND, COUNTS, normalised(COUNTS)),
    "size factors": logged(COUNTS, 900 * SIZE_FACTORS),
    "Seurat's CLR": np.log1p(COUNTS / np.exp(np.log1p(COUNTS).mean(1, keepdims=True))),
    "logged counts": np.log2(COUNTS + 1),
    "two decimals": logged(COUNTS).round(2),
    "float16": logged(COUNTS).astype(np.float16).astype(float),
    "whole CPM": normalised(COUNTS, 1e6).round(),
    "whole per 10,000": normalised(COUNTS).round(),
    "rounded, then logged": np.log1p(normalised(COUNTS).round()),
}


@pytest.mark.parametrize("form", RECOVERABLE)
def test_each_cell_gets_its_own_molecules_and_depth_back(form):
    cells = cells_of(RECOVERABLE[form])
    assert cells.scale.umi
    np.testing.assert_array_equal(dense(cells.counts)[COUNTS < 20], COUNTS[COUNTS < 20])
    np.testing.assert_allclose(cells.depth, COUNTS.sum(1), rtol=0.01)


def test_a_cell_is_read_alike_in_any_block():
    call = inspected(np.where(SECOND, logged(without_ambient(COUNTS)), logged(COUNTS))[:, :500].round(3), note={})
    rows = np.arange(len(COUNTS))
    whole, part = call.reader(call.adata.X, rows), call.reader(call.adata.X[110:130], rows[110:130])
    np.testing.assert_array_equal(dense(whole.counts[110:130]), dense(part.counts))
    np.testing.assert_array_equal(whole.depth[110:130], part.depth)


def test_the_depth_includes_genes_that_were_dropped_after_normalising():
    np.testing.assert_allclose(cells_of(logged(COUNTS)[:, :300]).depth, COUNTS.sum(1), rtol=1e-4)


@pytest.mark.parametrize("form", ["two targets", "two medians", "size factors"])
def test_without_one_target_a_subset_has_the_depth_of_its_own_counts(form):
    np.testing.assert_allclose(cells_of(RECOVERABLE[form][:, :300]).depth, COUNTS[:, :300].sum(1))


CORRECTED = {
    "decontX": without_ambient(COUNTS),
    "SoupX": (COUNTS - 0.1 * np.outer(COUNTS.sum(1), COUNTS.sum(0)) / COUNTS.sum()).clip(0),
}


@pytest.mark.parametrize("umi", [None, True])
@pytest.mark.parametrize("step", [np.asarray, normalised, logged, lambda x: normalised(x, 1e6).round()])
@pytest.mark.parametrize("tool", CORRECTED)
def test_corrected_counts_stay_shallow(tool, step, umi):
    cells = cells_of(step(CORRECTED[tool]), umi=umi)
    assert cells.scale.umi
    np.testing.assert_allclose(cells.depth, COUNTS.sum(1), rtol=0.3)


@pytest.mark.parametrize("function", [sit.pp.impute, sit.pp.baseline])
def test_fills_do_not_depend_on_the_form(function):
    def fills(values, total):
        result = dense(function(data(values), key_added="result", copy=True).layers["result"])
        return ((result if total is None else np.expm1(result) / total * COUNTS.sum(1)[:, None]) * (COUNTS == 0)).sum(1)

    due = fills(COUNTS, None)
    np.testing.assert_allclose(fills(RECOVERABLE["two targets"], np.where(SECOND, 1e6, 1e4)), due, rtol=0.02)
    assert fills(logged(CORRECTED["decontX"]), 1e4).sum() == pytest.approx(due.sum(), rel=0.15)


@pytest.mark.parametrize("values", [RECOVERABLE["two targets"], logged(CORRECTED["decontX"])], ids=["two", "corrected"])
def test_assessment_hides_molecules_on_these_forms_too(values):
    due, found = (sit.tl.assess(data(each), "impute").loc["impute"] for each in (COUNTS, values))
    assert found["recovery"] == pytest.approx(due["recovery"], abs=0.1)
    assert found["verdict"] == due["verdict"]


DETECTED = COUNTS[:, COUNTS.any(0)]
EXPECTED = np.outer(DETECTED.sum(1), DETECTED.sum(0)) / DETECTED.sum()
UNREADABLE = {
    "roots": (np.sqrt(normalised(COUNTS)), "square roots"),
    "roots of TPM": (np.sqrt(tpm(reads())), "square roots"),
    "arcsinh": (np.arcsinh(normalised(COUNTS)), "arcsinh"),
    "scaled": (logged(DETECTED) / logged(DETECTED).std(0), "scaled one by one"),
    "residuals": (((DETECTED - EXPECTED) / np.sqrt(EXPECTED)).clip(0, 14), "scaled one by one"),
    "logged twice": (np.log1p(logged(COUNTS)), "scale="),
    "normalised after logging": (normalised(logged(COUNTS)), "scale="),
}


@pytest.mark.parametrize("note", [None, {"base": None}])
@pytest.mark.parametrize("form", UNREADABLE)
def test_other_transforms_are_refused(form, note):
    values, message = UNREADABLE[form]
    with pytest.raises(ValueError, match=message):
        inspected(values, note=note)


MANY = umis(1500, 600, 500)
FORMS = {
    "counts": MANY,
    "normalised": normalised(MANY),
    "logged": logged(MANY),
    "log2": logged(MANY) / np.log(2),
    "roots": np.sqrt(normalised(MANY)),
    "corrected": normalised(without_ambient(MANY)),
    "logged corrected": logged(without_ambient(MANY)),
}


@pytest.mark.parametrize(
    ("most", "odd"),
    [
        *[("logged", odd) for odd in ("counts", "normalised", "log2", "roots", "corrected")],
        *[(most, "logged") for most in ("counts", "normalised", "corrected")],
        *[(most, "logged corrected") for most in ("counts", "corrected")],
        ("logged corrected", "counts"),
    ],
)
def test_one_cell_on_another_scale_is_set_aside_and_many_are_refused(most, odd):
    values = FORMS[most].copy()
    values[1] = FORMS[odd][1]
    with pytest.warns(sit.ImputationWarning, match=r"1 cell .*'cell1'.* left as measured"):
        call = inspected(values)
    assert (list(np.flatnonzero(~call.usable)), call.notes["n_odd"]) == ([1], 1)
    assert (call.scale.kind, call.scale.umi) == (scale_of(FORMS[most][:200]).kind, True)
    values[:200] = FORMS[odd][:200]
    with pytest.raises(ValueError, match="different scales"):
        inspected(values[:700])


def test_odd_cells_change_nothing_for_the_others_unless_they_are_a_group():
    values = np.vstack([logged(COUNTS), COUNTS[:4]])
    with pytest.warns(sit.ImputationWarning, match="4 cells"):
        result = dense(sit.pp.impute(data(values), copy=True).layers["imputed"])
    np.testing.assert_array_equal(result[200:], COUNTS[:4])
    alone = dense(sit.pp.impute(data(values[:200]), copy=True).layers["imputed"])
    np.testing.assert_allclose(result[:200], alone, atol=1e-4)
    with pytest.raises(ValueError, match="different scales"):
        inspected(values, batch=[200, 4])


@pytest.mark.parametrize("genes", [slice(None), slice(300)], ids=["all", "some"])
@pytest.mark.parametrize("n_logged", [20, 50, 80])
def test_tpm_joined_to_its_logarithms_is_refused(n_logged, genes):
    values = tpm(reads())[:, genes]
    values[:n_logged] = np.log2(values[:n_logged] + 1)
    with pytest.raises(ValueError, match="different scales"):
        inspected(values)


@pytest.mark.parametrize("base", [np.e, 2, 10])
@pytest.mark.parametrize("divisor", [1, 10])
def test_a_subset_of_tpm_shows_its_base(base, divisor):
    found = scale_of(np.log1p(tpm(reads())[:, :400] / divisor) / np.log(base))
    assert (found.kind, found.base, found.umi) == ("log", pytest.approx(base), False)


@pytest.mark.parametrize("seed", range(4))
def test_where_nothing_shows_the_base_every_base_gives_the_same_values(seed):
    rng = np.random.default_rng(seed)
    n_genes = rng.choice([30, 300])
    values = rng.normal(rng.uniform(3, 9, n_genes), rng.uniform(0.3, 1.5), (100, n_genes)).clip(0)
    first, *others = (cells_of(values / np.log(base)) for base in (np.e, 2, 10))
    assert (first.scale.kind, first.scale.umi) == ("log", False)
    for cells in others:
        np.testing.assert_allclose(dense(cells.counts), dense(first.counts), rtol=1e-4)


def test_fpkm_gives_no_numpy_warning():
    values = tpm(reads()) * np.random.default_rng(0).uniform(0.3, 0.8, (100, 1))
    values[3] = 0
    cells = cells_of(values)
    assert (cells.scale.kind, cells.scale.umi) == ("linear", False)
    with np.errstate(all="raise"):
        factors = cells_of(np.vstack([COUNTS, 0 * COUNTS[:1]])).to_normalized
    np.testing.assert_allclose(factors[: len(COUNTS)] * COUNTS.sum(axis=1), 1e6, rtol=1e-5)
    assert np.isfinite(factors[-1])


@pytest.mark.parametrize("name", ["pbmc3k", "xenium_breast", "papalexi_crispr", "pollen", "ipsc_cardio"])
def test_real_counts_come_back_from_their_usual_forms(name, shared):
    import scanpy as sc

    adata = ad.read_h5ad(shared / "data" / f"{name}.h5ad")
    counts, umi = sp.csr_matrix(adata.X, copy=True), scale_of(adata.X).umi
    for step in (sc.pp.normalize_total, sc.pp.log1p):
        step(adata)
        cells = cells_of(adata.X)
        assert cells.scale.umi == umi
        np.testing.assert_allclose(cells.depth, counts.sum(1).A1, rtol=1e-3)


@pytest.mark.parametrize("simulate", [sit.datasets.simulate_uniform_dropout, sit.datasets.simulate_normal_dropout])
def test_crowded_low_values_are_no_molecules_in_genes_without_zeros(simulate):
    found = scale_of(simulate(300, 600).X, note={"base": 2})
    assert (found.kind, found.umi, found.recovered) == ("log", False, False)


@pytest.mark.parametrize("store", [lambda x: x.round(2), lambda x: x.astype(np.float16)])
def test_a_rounded_cell_without_twos_is_not_taken_for_another_scale(store):
    counts = COUNTS.copy()
    counts[7] = np.r_[[1] * 30, [3] * 5, 4, np.zeros(counts.shape[1] - 36)]
    np.testing.assert_array_equal(dense(cells_of(store(logged(counts))).counts[7])[0], counts[7])


def test_copies_of_cells_keep_the_depth_of_a_subset():
    copies = np.tile(COUNTS, (30, 1))
    np.testing.assert_allclose(cells_of(logged(copies)[:, :300]).depth, copies.sum(1), rtol=1e-4)


@pytest.mark.parametrize("name", ["pollen", "goolam", "ipsc_cardio"])
def test_real_tpm_and_fpkm_as_tables_hold_them(name, shared):
    counts = dense(ad.read_h5ad(shared / "data" / f"{name}.h5ad").X)
    per_length = counts / np.random.default_rng(0).lognormal(0.7, 0.7, counts.shape[1])
    saved = normalised(per_length, 1e6).round(2)
    for values, kind in [
        (saved, "linear"),
        (np.log2(saved + 1), "log"),
        (per_length * 1e6 / counts.sum(1)[:, None], "linear"),
    ]:
        found = scale_of(values.round(2))
        assert (found.kind, found.umi) == (kind, False)


@pytest.mark.parametrize("step", [np.asarray, normalised, logged])
def test_heavily_corrected_counts_are_still_molecules(step):
    cells = cells_of(step(COUNTS * np.random.default_rng(0).beta(2, 2, COUNTS.shape)))
    assert cells.scale.umi
    assert 0.45 < np.median(cells.depth / COUNTS.sum(1)) < 1.2


def test_a_corrected_panel_is_of_one_protocol(shared):
    counts = dense(ad.read_h5ad(shared / "data" / "xenium_breast.h5ad").X)
    assert scale_of(logged(counts * np.random.default_rng(0).beta(4, 2, counts.shape))).umi


@pytest.mark.parametrize("values", [logged(COUNTS, 900), np.log2(COUNTS + 1)], ids=["normalised", "counts"])
def test_whole_logarithms_do_not_pass_for_counts(values):
    with pytest.raises(ValueError, match="vary too little"):
        inspected(values.round())


def test_logarithms_with_one_decimal_give_about_the_counts():
    cells = cells_of(logged(COUNTS).round(1))
    assert (cells.scale.base, cells.scale.umi) == (np.e, True)
    np.testing.assert_allclose(cells.depth, COUNTS.sum(1), rtol=0.1)


@pytest.mark.parametrize(("base", "total"), [(5, 1e4), (1.5, 1e6), (3.3, 900)])
@pytest.mark.parametrize("is_noted", [False, True])
def test_counts_come_back_from_an_unusual_base(base, total, is_noted):
    cells = cells_of(logged(COUNTS, total) / np.log(base), note={"base": base} if is_noted else None)
    np.testing.assert_array_equal(dense(cells.counts), COUNTS)


@pytest.mark.parametrize("genes", [slice(None), slice(400)], ids=["all", "some"])
def test_heavily_corrected_logarithms_need_no_scale(genes):
    found = scale_of(logged(COUNTS * np.random.default_rng(0).beta(2, 2, COUNTS.shape))[:, genes])
    assert (found.kind, found.base, found.umi) == ("log", np.e, True)


@pytest.mark.parametrize("name", ["zheng_sorted", "yan"])
def test_logarithms_of_fractions_and_joined_subsets_are_not_refused(name, shared):
    values = dense(ad.read_h5ad(shared / "data" / f"{name}.h5ad").X[:1500])
    assert scale_of(logged(values, 1), note={}).umi == (name != "yan")
    rng = np.random.default_rng(0)
    halves = np.array_split(values[rng.permutation(len(values))], 2)
    joined = np.vstack([normalised(half, np.median(half.sum(1))) for half in halves])
    assert scale_of(joined[:, np.random.default_rng(0).permutation(values.shape[1])[:200]]).kind == "linear"


def test_rounded_logarithms_of_a_shallow_panel_are_refused():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.gamma(0.3, 1, (500, 300)) * rng.lognormal(0, 0.8, (500, 1)))
    counts = counts[counts.sum(axis=1) > 0]
    rounded = np.rint(np.log1p(counts * (160 / counts.sum(axis=1, keepdims=True))))
    with pytest.raises(ValueError, match="rounded"):
        inspected(rounded)
    assert inspected(counts).scale.kind == "counts"
