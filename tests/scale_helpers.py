"""Counts of several protocols, the steps that users put them through, and what a call makes of the result."""

import numpy as np
import scipy.sparse as sp
from helpers import as_adata

from scimpute_tools._anndata.options import Options
from scimpute_tools._anndata.prepared import prepare


def umis(n_cells=200, n_genes=1200, depth=900, seed=0):
    rng = np.random.default_rng(seed)
    rates = np.random.default_rng(0).lognormal(0, 1.7, n_genes) * rng.lognormal(0, 0.4, (3, n_genes))
    rates /= rates.sum(1, keepdims=True)
    sizes = depth * rng.lognormal(0, 0.35, (n_cells, 1))
    return rng.poisson(rates[rng.integers(3, size=n_cells)] * sizes).astype(float)


def reads(n_cells=100, n_genes=1200, seed=1):
    molecules, rng = umis(n_cells, n_genes, 3000, seed), np.random.default_rng(seed)
    return np.ceil(molecules * rng.lognormal(2.5, 1.5, molecules.shape))


def tpm(counts):
    return normalised(counts / np.random.default_rng(0).uniform(0.5, 5, counts.shape[1]), 1e6)


def normalised(values, total=1e4):
    return values * total / values.sum(1, keepdims=True)


def logged(values, total=1e4):
    return np.log1p(normalised(values, total))


def without_ambient(counts, seed=0):
    return counts * np.random.default_rng(seed).beta(8, 2, counts.shape)


def droplets(counts, depths, rng):
    soup = np.asarray(counts.sum(0), float).ravel()
    genes = rng.choice(len(soup), depths.sum(), p=soup / soup.sum())
    entries = np.ones(len(genes)), (np.repeat(np.arange(len(depths)), depths), genes)
    return sp.csr_matrix(entries, shape=(len(depths), len(soup)))


def data(values, batch=None, **slots):
    adata = as_adata(sp.csr_matrix(values, dtype=np.float32), **slots)
    if batch is not None:
        adata.obs["batch"] = np.repeat([f"sample {number}" for number in range(len(batch))], batch)
    return adata


def inspected(values, batch=None, note=None, **options):
    adata = data(values, batch, uns={} if note is None else {"log1p": note})
    return prepare(adata, Options(batch_key=None if batch is None else "batch", rng=0, **options))


def cells_of(values, **options):
    call = inspected(values, **options)
    return call.reader(call.adata.X, np.arange(call.adata.n_obs))
