"""What a total owes to the depth of its sample, and to the scatter between its cells."""

from __future__ import annotations

import numpy as np

from ..changes import typical_genes


def size_factors(totals: np.ndarray) -> np.ndarray:
    """Samples × 1, with a mean of one: each sample's mean multiple of the abundant genes.

    DESeq's median of ratios would be too low in a sample of few cells, whose totals are skewed and often zero.
    """
    abundant = totals.take(typical_genes(totals.sum(axis=0)), axis=1)
    size = abundant @ (1 / abundant.sum(axis=0))[:, None]
    return (size / size.mean()).clip(1e-6)


def cell_dispersions(totals: np.ndarray, squares: np.ndarray, n_cells: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Each gene's variance over its mean, among the cells of a sample. `squares` sums count² / depth in each arm.

    It is that of all cells, or that which the contrast between the arms has, whichever is larger. The second is the
    larger if an outlying cell is in a small arm.
    """
    arms, depth = np.eye(len(squares))[:, arm], totals.sum(axis=1, keepdims=True, dtype=float)
    rates = totals / depth
    scatter, poisson = squares - arms @ (totals * rates), (arms * (n_cells - 1)) @ rates
    pooled, in_contrast = np.ones(len(arms)), 1 / (arms @ depth)[:, 0] / (arms @ (n_cells - 1))
    return np.maximum(*(weights @ scatter / (weights @ poisson + 1e-300) for weights in (pooled, in_contrast)))
