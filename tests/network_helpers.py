"""Networks with planted answers."""

import numpy as np
import scipy.sparse as sp
from helpers import as_adata


def attach_ring(adata):
    """Each gene predicts its two neighbours."""
    step = sp.csr_matrix(np.roll(np.eye(adata.n_vars, dtype=np.float32), 1, axis=1))
    adata.varp["gene_network"] = 0.3 * (step + step.T)


def planted(n_samples=300, n_genes=600, n_targets=40, seed=0):
    """Centred log expression in which each of the first genes follows two of its own, and the true weights."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(n_samples, n_genes))
    weights = np.zeros((n_genes, n_genes))
    for target in range(n_targets):
        weights[target, n_targets + 2 * target + np.arange(2)] = np.random.default_rng(target).choice([-0.8, 0.7], 2)
    values[:, :n_targets] = 0.5 * values[:, :n_targets] + values @ weights[:n_targets].T
    return as_adata(values.astype(np.float32)), weights
