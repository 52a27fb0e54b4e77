"""Whether a gene's UMI counts vary with the state of the cell, or with depth and chance alone.

Whatever is filled into a gene of the second kind differs a little between cell types, which makes it a false marker.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
from scipy.special import chdtri

from ..._engine.cells import Cells

N_COMPONENTS = 10
MAX_GENES = 1000  # that describe the cells
LEVEL = 1e-4


def follows_cell_state(cells: Cells, genes: np.ndarray, others: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Per gene: a score test of its counts against the principal components of the genes `others`, given depth."""
    states = _cell_states(cells, np.sort(rng.permutation(others)[:MAX_GENES]), rng)
    counts, depth = sp.csr_matrix(cells.counts[:, genes], dtype=np.float64).T, cells.depth[:, None]
    rates = counts @ np.ones_like(depth) / depth.sum()
    # The sum of (count - rate × depth)² × state², expanded to stay sparse. It holds for overdispersed genes too.
    squares = states**2
    variances = counts.power(2) @ squares - 2 * rates * (counts @ (depth * squares)) + rates**2 * (depth.T**2 @ squares)
    statistics = ((counts @ states) ** 2 / np.maximum(variances, 1e-12)).sum(axis=1)
    return statistics > chdtri(states.shape[1], LEVEL)


def _cell_states(cells: Cells, genes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cells × components. Weighted by depth, they have a mean of zero and are uncorrelated."""
    from sklearn.utils.extmath import randomized_svd

    values = np.sqrt(cells.counts[:, genes].toarray())
    root = np.sqrt(cells.depth / cells.depth.sum()).astype(np.float32)
    values -= np.outer(root, root @ values)
    components = randomized_svd(values, N_COMPONENTS, n_iter=2, random_state=int(rng.integers(2**31)))[0]
    return components.astype(np.float64) / root[:, None]
