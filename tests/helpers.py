"""Data with planted answers, and small conveniences."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp

from scimpute_tools.cli import main


def dense(matrix):
    matrix = matrix.compute() if hasattr(matrix, "compute") else matrix
    return matrix.toarray() if sp.issparse(matrix) else np.asarray(matrix)


def as_adata(values, **slots):
    obs = pd.DataFrame(index=[f"cell{i}" for i in range(values.shape[0])])
    var = pd.DataFrame(index=[f"gene{i}" for i in range(values.shape[1])])
    return ad.AnnData(values, obs=obs, var=var, **slots)


def cell_types(sizes=(60, 50, 40), n_genes=120, n_markers=15, seed=0):
    """UMI counts of types that each have markers of their own. `layers["truth"]` holds the expected counts."""
    rng = np.random.default_rng(seed)
    label = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    marker_of = np.full(n_genes, -1)
    marker_of[: n_markers * len(sizes)] = np.repeat(np.arange(len(sizes)), n_markers)
    rates = np.tile(rng.lognormal(-0.7, 1.0, n_genes), (len(sizes), 1))
    for kind in range(len(sizes)):
        rates[:, marker_of == kind] = 0.003
        rates[kind, marker_of == kind] = rng.uniform(0.7, 2.5, n_markers)
    rates *= rates.sum(1).mean() / rates.sum(1, keepdims=True)
    truth = rates[label] * rng.lognormal(0, 0.3, (len(label), 1))
    adata = as_adata(sp.csr_matrix(rng.poisson(truth).astype(np.float32)), layers={"truth": truth.astype(np.float32)})
    adata.obs["label"] = pd.Categorical(label.astype(str))
    adata.var["marker_of"] = marker_of
    return adata


def write(adata, path):
    with ad.settings.override(allow_write_nullable_strings=True), warnings.catch_warnings(action="ignore"):
        (adata.write_zarr if path.suffix == ".zarr" else adata.write_h5ad)(path)
    return path


def read(path):
    with warnings.catch_warnings(action="ignore"):
        return (ad.read_zarr if path.suffix == ".zarr" else ad.read_h5ad)(path)


def command(*words):
    """Run the command line in this process, and return its exit status."""
    return main([str(word) for word in words])


def contents(folder):
    """Every file below a folder, hidden ones too, with its bytes."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
