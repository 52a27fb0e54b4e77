"""Methods with known faults, and data without structure."""

from functools import partial

import numpy as np
import scipy.sparse as sp
from helpers import as_adata, cell_types, dense
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph

import scimpute_tools as sit

published_baseline = partial(sit.pp.baseline, dropouts="all", calibrate=False)


def smoother(adata, k=15):
    """The mean of each cell's neighbours."""
    values, is_logged = dense(adata.X), "log1p" in adata.uns
    depth = np.ones((adata.n_obs, 1)) if is_logged else values.sum(1, keepdims=True) / 1e4
    points = PCA(10, random_state=0).fit_transform(values if is_logged else np.log1p(values / depth))
    return kneighbors_graph(points, k, include_self=True) @ (values / depth) / k * depth


def typed(seed=0):
    return cell_types((200, 150, 100), n_genes=400, n_markers=30, seed=seed)


def noise(depth_sd=0.3, dispersion=0.0, seed=0):
    rng = np.random.default_rng(seed)
    rates = np.outer(rng.lognormal(0, depth_sd, 600), rng.lognormal(-1, 1.2, 500))
    rates *= rng.gamma(1 / dispersion, dispersion, rates.shape) if dispersion else 1
    return as_adata(sp.csr_matrix(rng.poisson(rates).astype(np.float32)))


def on_scale(adata, form):
    """A copy whose UMI counts have been turned into another kind of value."""
    rng, counts = np.random.default_rng(0), dense(adata.X)
    reads = np.ceil(counts * rng.gamma(3, 20, counts.shape))
    per_length = reads / rng.uniform(0.5, 4, adata.n_vars)
    fractional = counts * rng.uniform(0.85, 1, counts.shape)

    def normalised(values, total):
        return values * total / values.sum(1, keepdims=True)

    values = {
        "counts": counts,
        "normalised": normalised(counts, 1e4),
        "logged": np.log2(1 + normalised(counts, 1e4)),
        "fractional": fractional,
        "logged fractional": np.log1p(normalised(fractional, 1e4)),
        "reads": reads,
        "logged reads": np.log1p(normalised(reads, 1e6)),
        "tpm": normalised(per_length, 1e6),
        "logged tpm": np.log2(1 + normalised(per_length, 1e6)),
    }[form]
    result = adata.copy()
    result.X = sp.csr_matrix(values.astype(np.float32))
    return result
