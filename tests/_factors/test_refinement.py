"""Compartments and groups, against planted rates."""

import os
import re
import subprocess
import sys
from pathlib import Path

import anndata as ad
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import as_adata, cell_types, command, dense, read, write
from sklearn.decomposition import PCA

import scimpute_tools as sit
from scimpute_tools._factors import compartments, fit
from scimpute_tools._numerics.strips import from_strips, narrowed, strips_of, widened_entries

N_TYPES, N_MARKERS, N_DECOYS, N_GENES = 64, 6, 100, 800
MARKER_OF = np.arange(N_TYPES * N_MARKERS) // N_MARKERS
MARKERS = [f"gene{gene}" for gene in range(len(MARKER_OF))]


def families(n_cells=4200, seed=0):
    """Eight families of eight types, which differ by their markers alone. The last genes are the same everywhere."""
    rng = np.random.default_rng(0)
    rates = np.exp(rng.normal(0, 1, N_GENES) + np.repeat(rng.normal(0, 0.8, (8, N_GENES)), 8, axis=0))
    rates[:, : len(MARKER_OF)], rates[:, -N_DECOYS:] = 0.004, 0
    rates *= 700 / rates.sum(1, keepdims=True)
    rates[MARKER_OF, np.arange(len(MARKER_OF))], rates[:, -N_DECOYS:] = 1.5, 0.3
    rng = np.random.default_rng(seed)
    label = rng.integers(N_TYPES, size=n_cells)
    truth = rates[label] * rng.lognormal(0, 0.3, (n_cells, 1))
    adata = as_adata(sp.csr_matrix(rng.poisson(truth), dtype=np.float32), layers={"truth": truth})
    adata.obs["label"], adata.obs["donor"] = label, rng.choice(["a", "b", "c"], n_cells)
    return adata


def in_own_type(adata):
    return adata.obs["label"].to_numpy()[:, None] == MARKER_OF


def kept(adata):
    """The median marker's estimates at the zeros of its own type, over the truth there."""
    zeros = in_own_type(adata) & (dense(adata[:, MARKERS].X) == 0)
    estimates, truth = sit.get.denoised(adata, MARKERS).X, adata[:, MARKERS].layers["truth"]
    return np.nanmedian((estimates * zeros).sum(0) / np.where(zeros.any(0), (truth * zeros).sum(0), np.nan))


def misplaced(adata):
    fills = (sit.get.imputed(adata, MARKERS).X > 0) & (dense(adata[:, MARKERS].X) == 0)
    return (fills & ~in_own_type(adata)).sum() / fills.sum()


def denoised(adata):
    return sit.get.denoised(adata, adata.var_names).X


def assert_same_where_detected(values, fitted):
    genes = fitted.X.getnnz(axis=0) > 0
    np.testing.assert_allclose(values[:, genes], denoised(fitted)[:, genes], rtol=0.01, atol=1e-4)


@pytest.fixture(scope="module")
def atlas():
    return sit.tl.fit_factors(families(), copy=True)


def test_close_types_keep_their_markers_and_fill_fewer_wrong_zeros_than_with_one_map(atlas, monkeypatch):
    monkeypatch.setattr(fit, "may_be_divided", lambda *_: False)
    one_map = sit.tl.fit_factors(families(), copy=True)
    assert kept(atlas) > 0.6
    assert misplaced(atlas) < 0.6 * misplaced(one_map)


def usual_components(adata, n_components):
    logged = np.log1p(dense(adata.X) * (700 / dense(adata.X).sum(1, keepdims=True)))
    return PCA(n_components, random_state=0).fit_transform(logged)


@pytest.mark.parametrize("batch_key", [None, "lab"])
def test_compartments_do_not_bring_back_a_batch_that_the_embedding_lacks(batch_key):
    adata, rng = families(), np.random.default_rng(1)
    lab = rng.random(adata.n_obs) < 0.5
    truth = adata.layers["truth"] * np.where(lab[:, None], rng.lognormal(0, 0.5, N_GENES), 1)
    adata.X, adata.obs["lab"] = sp.csr_matrix(rng.poisson(truth), dtype=np.float32), lab
    corrected, stratum = usual_components(adata, 10), adata.obs["label"].to_numpy() // 8 * 2 + lab
    means = np.array([corrected[stratum == number].mean(0) for number in range(16)])
    adata.obsm["X_corrected"] = corrected - means[stratum] + means[stratum // 2 * 2]

    def explained(fitted):
        """The share of the batch's variance that the compartments' factors predict."""
        local = dense(fitted.obsm["factors_local"])
        return 1 - (lab - local @ np.linalg.lstsq(local, lab, rcond=1e-4)[0]).var() / lab.var()

    fitted = sit.tl.fit_factors(adata, use_rep="X_corrected", batch_key=batch_key, copy=True)
    assert explained(sit.tl.fit_factors(adata, batch_key=batch_key, copy=True)) > 0.8
    assert explained(fitted) < 0.15
    assert kept(fitted) > 0.6


def test_a_marker_keeps_its_total_in_its_type_and_outside(atlas):
    values, counts, own = sit.get.denoised(atlas, MARKERS).X, dense(atlas[:, MARKERS].X), in_own_type(atlas)
    assert np.median((values * own).sum(0) / (counts * own).sum(0)) > 0.85
    assert np.median((values * ~own).sum(0) / (counts * ~own).sum(0)) < 1.6


def test_compartments_give_no_decoy_evidence(atlas):
    assert atlas.var["factors_evidence"].iloc[-N_DECOYS:].sum() <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("use_rep", "most"), [(None, 0.35), ("X_pca", 0.55)])
def test_close_types_in_a_few_thousand_shallow_cells_keep_their_markers(use_rep, most):
    """They leave no trace in the global PCA, nor in the user's own."""
    rng, n_types, n_genes = np.random.default_rng(0), 32, 3000
    changes = rng.normal(size=(4, n_genes)) * (rng.random((4, n_genes)) < 0.15)
    rates = np.exp(rng.normal(0, 1.5, n_genes) + np.repeat(changes, 8, axis=0))
    rates *= 1300 / rates.sum(1, keepdims=True)
    marker_of = np.arange(8 * n_types) // 8
    rates[:, : len(marker_of)] = np.where(np.arange(n_types)[:, None] == marker_of, 0.6, 0.003)
    label = rng.choice(n_types, 2600, p=(sizes := rng.permutation(np.arange(3, n_types + 3) ** -0.8)) / sizes.sum())
    counts = rng.poisson(rates[label])
    adata = as_adata(sp.csr_matrix(counts, dtype=np.float32))
    adata.obsm["X_pca"] = usual_components(adata, 30)
    sit.tl.fit_factors(adata, use_rep=use_rep)
    fills = (sit.get.imputed(adata, adata.var_names[: len(marker_of)]).X > 0) & (counts[:, : len(marker_of)] == 0)
    assert (fills & (label[:, None] != marker_of)).sum() / fills.sum() < most  # one map gives over 0.8


def test_plain_types_get_few_compartments_and_one_that_is_a_whole_type_gets_no_factors():
    adata = sit.tl.fit_factors(cell_types((6000, 4000, 2000), n_genes=800), copy=True)
    compartments = adata.uns["factors"]["compartments"]
    assert len(compartments["parent"]) <= 6
    is_member = adata.obsm["factors_local"][:, ::16].toarray() > 0
    types = [(adata.obs["label"] == label).to_numpy() for label in "012"]
    whole = {str(number) for number, cells in enumerate(is_member.T) if any((cells == kind).all() for kind in types)}
    assert whole
    assert not whole & set(compartments["encoders"])


def test_new_cells_are_placed_in_the_compartments(atlas):
    assert misplaced(sit.tl.fit_factors(families(1500, seed=1), reference=atlas, copy=True)) < 0.4
    again = ad.AnnData(atlas.X[:300], atlas.obs.iloc[:300][["donor"]], atlas.var[[]])
    sit.pp.denoise(again, reference=atlas)
    assert_same_where_detected(again.layers["denoised"], atlas[:300])


@pytest.mark.parametrize("suffix", [".h5ad", pytest.param(".zarr", marks=pytest.mark.slow)])
def test_the_compartments_follow_a_subset_through_a_file(atlas, suffix, tmp_path):
    rng = np.random.default_rng(0)
    cells, genes = rng.permutation(atlas.n_obs)[:200], rng.permutation(atlas.n_vars)[:300]
    part = read(write(atlas[cells][:, genes].copy(), tmp_path / f"part{suffix}"))
    np.testing.assert_allclose(denoised(part), denoised(atlas[cells])[:, genes], rtol=1e-5)


@pytest.mark.slow
def test_threads_files_and_dask_give_one_model(atlas, tmp_path):
    expected, lazy = denoised(atlas), families()
    np.testing.assert_allclose(sit.pp.denoise(families(), n_jobs=1, copy=True).layers["denoised"], expected, rtol=1e-5)
    assert command("fit", write(families(), tmp_path / "in.h5ad"), tmp_path / "out.h5ad") == 0
    np.testing.assert_allclose(denoised(read(tmp_path / "out.h5ad")), expected, rtol=1e-5)
    lazy.X = da.from_array(lazy.X, chunks=(900, -1), asarray=False)
    np.testing.assert_allclose(dense(denoised(sit.tl.fit_factors(lazy, copy=True))), expected, rtol=1e-5)


@pytest.mark.slow
def test_the_run_that_compiles_the_kernels_gives_the_model_of_later_runs(tmp_path):
    code = "import anndata, scimpute_tools, sys; a = anndata.read_h5ad(sys.argv[1]); scimpute_tools.tl.fit_factors(a)"
    words = [sys.executable, "-c", code + "; print(a.uns['factors']['model'])", write(families(), tmp_path / "in.h5ad")]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, later = (subprocess.check_output(words, env=environment) for _ in range(2))
    assert first == later


@pytest.mark.parametrize("has_compartments", [True, False])
def test_the_format_pages_formula(atlas, has_compartments):
    adata = atlas[:300] if has_compartments else sit.tl.fit_factors(cell_types(), copy=True)
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text(encoding="utf-8")
    names = {"adata": adata, "np": np}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    zeros = dense(adata.X) == 0
    np.testing.assert_allclose(names["denoised_zeros"][zeros], denoised(adata)[zeros], rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_a_full_compartment_is_divided_again_and_draws_its_own_sample(monkeypatch):
    for name, value in {"MAX_FIRST": 2, "COMPARTMENT_CELLS": 1000, "SAMPLE_CELLS": 2500}.items():
        monkeypatch.setattr(compartments, name, value)
    adata = sit.tl.fit_factors(families(8000), batch_key=None, copy=True)
    assert (adata.uns["factors"]["compartments"]["parent"] >= 0).any()
    assert kept(adata) > 0.6
    again = sit.tl.fit_factors(as_adata(adata.X[:300]), reference=adata, copy=True)
    np.testing.assert_allclose(dense(again.obsm["factors_local"]), dense(adata.obsm["factors_local"][:300]), atol=1e-3)


@pytest.mark.slow
def test_reads_gain_from_compartments_too(monkeypatch):
    adata = families()
    adata.X.data = np.ceil(adata.X.data * np.random.default_rng(0).gamma(3, 20, adata.X.nnz)).astype(np.float32)
    refined = sit.tl.fit_factors(adata, umi=False, copy=True)
    monkeypatch.setattr(fit, "may_be_divided", lambda *_: False)
    one_map, zeros = sit.tl.fit_factors(adata, umi=False, copy=True), dense(adata[:, MARKERS].X) == 0
    gain = [np.log1p(sit.get.imputed(own, MARKERS).X) * zeros for own in (refined, one_map)]
    assert gain[0][in_own_type(adata)].sum() > 3 * gain[1][in_own_type(adata)].sum()
    assert gain[0][~in_own_type(adata)].sum() < 1.2 * gain[1][~in_own_type(adata)].sum()


def test_a_continuum_shows_no_seam():
    rng, time = np.random.default_rng(0), np.linspace(0, 1, 4200)
    rates = np.exp(
        rng.normal(0, 0.5, 300) + 1.5 * np.sin(np.outer(time, rng.uniform(2, 7, 300)) + rng.uniform(0, 7, 300))
    )
    rates *= 600 / rates.sum(1, keepdims=True)
    adata = sit.tl.fit_factors(as_adata(sp.csr_matrix(rng.poisson(rates), dtype=np.float32)), copy=True)
    compartment = adata.obsm["factors_local"][:, ::16].toarray().argmax(1).reshape(-1, 60)
    at_border = compartment.min(1) != compartment.max(1)
    values = denoised(adata)
    error = np.log(values.reshape(-1, 60, 300).sum(1) / rates.reshape(-1, 60, 300).sum(1))
    steps, crosses = np.diff(error, axis=0).std(1), at_border[1:] | at_border[:-1]
    assert 2 <= crosses.sum() < len(crosses) / 2
    assert steps[crosses].mean() < 1.5 * steps[~crosses].mean()


def conditions():
    adata = cell_types((700, 500, 400), n_genes=300)
    adata.obs["treated"] = np.random.default_rng(1).random(adata.n_obs) < 0.5
    genes = np.flatnonzero((adata.var["marker_of"] < 0) & (adata.layers["truth"].mean(0) > 0.7))
    return adata, genes[:8], genes[8:]


def test_a_response_stays_in_its_type():
    adata, lowered, others = conditions()
    label, treated, counts = adata.obs["label"].to_numpy(), adata.obs["treated"].to_numpy(), dense(adata.X)
    entries = np.ix_(treated & (label == "0"), lowered)
    counts[entries] = np.random.default_rng(2).binomial(counts[entries].astype(int), 0.25)
    adata.X = sp.csr_matrix(counts)
    values = sit.pp.denoise(adata, batch_key="treated", copy=True).layers["denoised"]
    values[:, adata.var["marker_of"] >= 0] = 1  # they are zero in the other types
    rates = [
        [values[(label == kind) & side].sum(0) / counts[(label == kind) & side].sum() for side in (treated, ~treated)]
        for kind in "012"
    ]
    change = np.log2([first / second for first, second in rates])
    assert np.median(change[0, lowered]) < -1.5
    assert np.abs(np.median(change[1:, lowered], axis=1)).max() < 0.15
    assert change[:, others].std() < 0.1


def knock_down_changes(counts, label, lowered):
    """Types × genes: the denoised log2 changes, once the `lowered` genes are quartered in half of type 0's cells."""
    rng = np.random.default_rng(2)
    treated = rng.random(len(counts)) < 0.5
    entries = np.ix_(treated & (label == 0), lowered)
    counts[entries] = rng.binomial(counts[entries].astype(int), 0.25)
    adata = as_adata(sp.csr_matrix(counts, dtype=np.float32))
    adata.obs["treated"] = treated
    values = sit.pp.denoise(adata, batch_key="treated", copy=True).layers["denoised"]
    sides = [[(label == kind) & side for side in (treated, ~treated)] for kind in range(label.max() + 1)]
    rates = np.array([[values[cells].sum(0) / counts[cells].sum() for cells in pair] for pair in sides])
    return np.log2((rates[:, 0] + 1e-12) / (rates[:, 1] + 1e-12))


def test_a_knock_down_stays_in_a_type_that_other_genes_hardly_tell_from_its_relative():
    rng = np.random.default_rng(0)
    levels = np.r_[np.zeros(20), rng.normal(-1.5, 1, 1980)]
    rates = np.exp(levels + rng.normal(0, 0.5, (4, 2000))[[0, 0, 1, 2, 3]])
    rates[1] *= rng.lognormal(0, 0.1, 2000)
    label = rng.choice(5, 2200, p=[0.3, 0.3, 0.2, 0.1, 0.1])
    change = knock_down_changes(rng.poisson(rates[label]), label, np.arange(20))
    assert np.median(change[0, :20]) < -1.6
    assert np.abs(np.median(change[1:, :20], axis=1)).max() < 0.2
    assert change[:2, 20:].std() < 0.15


@pytest.mark.slow
def test_a_knock_down_stays_in_real_naive_t_cells(shared):
    adata = ad.read_h5ad(shared / "data" / "pbmc3k.h5ad")
    label = adata.obs["label"].astype(str)
    label = label.map({name: rank for rank, name in enumerate(label.value_counts().index)}).to_numpy().clip(max=5)
    counts = dense(adata.X[:, adata.X.getnnz(axis=0) >= 20])
    common = np.flatnonzero(((counts[label == 0] > 0).mean(0) > 0.3) & (counts.mean(0) < 3))
    lowered = np.random.default_rng(0).permutation(common)[:20]
    change = np.median(knock_down_changes(counts, label, lowered)[:, lowered], axis=1)
    assert change[0] < -1.6
    assert np.abs(change[1:]).mean() < 0.1


def test_a_gene_stays_off_in_the_donors_that_lack_it_despite_ambient_molecules():
    adata, rng = cell_types((700, 500, 400), n_genes=300), np.random.default_rng(1)
    donor, counts = rng.integers(16, size=adata.n_obs), dense(adata.X)
    lacks = donor % 2 == 0
    counts[lacks, :2] = rng.binomial(counts[lacks, :2].astype(int), 0.02)
    adata.X, adata.obs["donor"] = sp.csr_matrix(counts), donor.astype(str)
    imputed = sit.get.imputed(sit.tl.fit_factors(adata, copy=True), ["gene0", "gene1"]).X
    fills = (imputed > 0) & (counts[:, :2] == 0)
    # Of these 16 pairs of a donor and a gene, one has by chance a tenth of the others' level.
    assert sum(fills[donor == number].any(0).sum() for number in range(0, 16, 2)) <= 2
    assert (imputed[~lacks & (adata.obs["label"] == "0")] > 0).mean() > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_strips_are_the_blocks_of_a_dense_matrix(seed):
    rng = np.random.default_rng(seed)
    inside = rng.random((20, 5)) < [0.3, 0, 0.8, 1, 0.1]
    whole = (rng.normal(size=(20, 5, 4)) * inside[:, :, None]).astype(np.float32)
    strips = strips_of(sp.csr_matrix(whole.reshape(20, -1)), 4)
    for number, (rows, values) in strips.items():
        np.testing.assert_array_equal(values, whole[inside[:, number], number])
        np.testing.assert_array_equal(rows, np.flatnonzero(inside[:, number]))
    np.testing.assert_array_equal(from_strips(strips, 4, (20, 5)).toarray(), whole.reshape(20, -1))
    heads, tails = narrowed(sp.csr_matrix(whole.reshape(20, -1)), 4)
    np.testing.assert_array_equal(heads.toarray(), whole[:, :, 0])
    np.testing.assert_array_equal(tails, whole[inside][:, 1:])
    whole[:, 2, 2:] = 0
    widened = widened_entries(heads, tails, np.array([3, 3, 1, 3, 3]))
    np.testing.assert_array_equal(widened.toarray(), whole.reshape(20, -1))


@pytest.mark.parametrize("seed", range(3))
def test_strips_may_have_gaps_and_unsorted_columns(seed):
    rng = np.random.default_rng(seed)
    whole = (rng.normal(size=(30, 5, 4)) * (rng.random((30, 5, 4)) < 0.4)).astype(np.float32)
    order = rng.permutation(20)
    unsorted = sp.csr_matrix(whole.reshape(30, -1)[:, order])[:, np.argsort(order)]
    assert not unsorted.has_sorted_indices
    for number, (rows, values) in strips_of(unsorted, 4).items():
        np.testing.assert_array_equal(rows, np.flatnonzero(whole[:, number].any(axis=1)))
        np.testing.assert_array_equal(values, whole[rows, number])
