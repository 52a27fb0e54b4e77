"""What users get from joined samples and unfiltered matrices, beside what each sample gets alone."""

import anndata as ad
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import as_adata, dense
from scale_helpers import data, droplets, logged, normalised, reads, tpm, umis

import scimpute_tools as sit
from scimpute_tools._anndata import keys
from scimpute_tools._anndata.options import Options
from scimpute_tools._anndata.prepared import prepare
from scimpute_tools._engine.scales.scale import Scale

UMIS, READS = umis(150, 1200, 900), reads(120, 1200)
JOINED = {"counts": (UMIS, READS), "counts and log2 TPM": (UMIS, np.log2(tpm(READS) + 1))}


def result(function, adata, **options):
    return dense(getattr(sit.pp, function)(adata, key_added="result", copy=True, **options).layers["result"])


def joined(form):
    return data(np.vstack(JOINED[form]), [len(UMIS), len(READS)])


def fills(answer, given):
    return answer[dense(given) == 0].sum()


@pytest.mark.slow
@pytest.mark.parametrize("form", JOINED)
@pytest.mark.parametrize("function", ["impute", "denoise", "baseline", "ensemble"])
def test_umis_and_reads_get_the_fills_that_they_get_alone(function, form):
    parts = np.split(result(function, joined(form), batch_key="batch"), [len(UMIS)])
    for part, given in zip(parts, JOINED[form], strict=True):
        due = fills(result(function, data(given)), given)
        assert due > 0
        assert fills(part, given) == pytest.approx(due, rel=0.05)


@pytest.mark.slow
def test_a_stored_choice_has_one_for_umis_and_one_for_reads():
    adata = joined("counts and log2 TPM")
    direct = result("ensemble", adata, batch_key="batch")
    sit.tl.evaluate_methods(adata, batch_key="batch", key_added="choice")
    np.testing.assert_array_equal(result("ensemble", adata, batch_key="batch", choice_key="choice"), direct)
    assert "choice_reads" in adata.var
    droplet_cells = adata[: len(UMIS)].copy()
    sit.tl.evaluate_methods(droplet_cells, key_added="choice")
    assert "choice_reads" not in droplet_cells.var


@pytest.mark.slow
@pytest.mark.parametrize("pool", [False, True])
def test_a_network_is_the_same_whatever_the_scale_of_each_kind(pool):
    def learned(plate):
        adata = data(np.vstack([UMIS, plate])[order])
        adata.obs["batch"] = np.where(order < len(UMIS), "droplets", "plate")
        adata.obs["pool"] = (order // 2).astype(str)
        genes, groupby = UMIS.mean(0) > 2, "pool" if pool else None
        sit.tl.learn_network(adata, batch_key="batch", mask_var=genes, pfer=1, pool=pool, groupby=groupby)
        sit.tl.score_network(adata, batch_key="batch")
        return dense(adata.varp[keys.NETWORK]), adata.var["network_score_mse"].to_numpy()

    order = np.random.default_rng(0).permutation(len(UMIS) + len(READS))
    due = learned(tpm(READS))
    assert due[0].any()
    for found, expected in zip(learned(np.log1p(tpm(READS))), due, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("function", ["impute", "denoise", "baseline"])
def test_genes_missing_from_one_sample_are_filled_in_the_other_as_if_it_were_alone(function, shared):
    counts = dense(ad.read_h5ad(shared / "data" / "pbmc3k.h5ad").X[:1200])
    counts = counts[:, (counts > 0).sum(0) >= 40]
    missing = np.random.default_rng(0).random(counts.shape[1]) < 0.25
    complete = result(function, data(counts, [600, 600]), batch_key="batch")
    counts[600:, missing] = 0
    outer, alone = result(function, data(counts, [600, 600]), batch_key="batch"), result(function, data(counts[:600]))
    assert not outer[600:, missing].any()

    def total(answer, genes):
        return fills(answer[:600, genes], counts[:600, genes])

    assert total(outer, missing) == pytest.approx(total(alone, missing), rel=0.15)
    # Genes that both samples measured have the evidence of twice the cells, as in a complete join.
    bounds = total(alone, ~missing), total(complete, ~missing)
    assert 0.85 * min(bounds) < total(outer, ~missing) < 1.15 * max(bounds)


def test_an_unfiltered_matrix_gives_the_cells_what_they_get_alone(shared):
    cells, rng = ad.read_h5ad(shared / "data" / "pbmc3k.h5ad")[:900], np.random.default_rng(0)
    empty = droplets(cells.X, rng.geometric(0.2, 100_000), rng)
    genes = ["CD3D", "MS4A1", "LYZ"]
    unfiltered = ad.AnnData(sp.vstack([cells.X, empty], "csr", np.float32), var=cells.var[[]])
    # The empty droplets rightly change the soup, and nothing else.
    options = {"mask_var": genes, "keep_ambient": True, "copy": True}
    due = dense(sit.pp.impute(cells.copy(), **options)[:, genes].layers["imputed"])
    direct = sit.pp.impute(unfiltered, **options)[:, genes].layers["imputed"]
    sit.tl.fit_factors(unfiltered)
    for found in (dense(direct), dense(sit.get.imputed(unfiltered, genes, keep_ambient=True).X)):
        np.testing.assert_allclose(found[:900], due, atol=0.02, rtol=0.02)
        np.testing.assert_array_equal(found[900:], dense(unfiltered[900:, genes].X))


def fpkm_with_traces(counts, share=0.03, lowest=-42):
    """As Cufflinks writes them: a few values lie many orders of magnitude below one read."""
    rng = np.random.default_rng(0)
    values = normalised(counts, 1e6) / rng.lognormal(0.7, 0.5, counts.shape[1])
    return np.where(
        (values > 0) & (rng.random(values.shape) < share), 10 ** rng.uniform(lowest, -4, values.shape), values
    )


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -45), (np.float64, -300)])
@pytest.mark.parametrize("share", [0.003, 0.03, 0.1])
@pytest.mark.parametrize("form", ["linear", "log", "normalised log"])
def test_traces_do_not_decide_the_scale(form, share, dtype, lowest):
    values = fpkm_with_traces(reads(60, 6000), share, lowest)
    values = {"linear": values, "log": np.log1p(values), "normalised log": logged(values)}[form]
    call = prepare(as_adata(sp.csr_matrix(values.astype(dtype))), Options(rng=0))
    assert call.scale == Scale(form.split()[-1])
    assert call.usable.all()
    assert call.reader(call.adata.X, np.arange(60)).counts.data.min() > 0
