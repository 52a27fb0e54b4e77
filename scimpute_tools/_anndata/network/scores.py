"""Scoring a network in one pass over the data."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from ..._engine.cells import Reader
from ..._network.graph import Network, without_diagonal
from .. import keys
from ..prepared import Input
from .profiles import CopyNumber, copy_numbers, log_values


def scores_of(data: Input, network: Network, copy_number: CopyNumber) -> dict[str, np.ndarray]:
    """Per gene: `correlation` and `mse`, and both again for a randomised network."""
    copies = copy_numbers(data, copy_number)
    own = None
    if copies is not None:
        if network.copy_number is None:
            raise ValueError(
                "The network has no weights for copy number. Learn it with copy_number, or leave that out."
            )
        own = copies[0], copies[1] * network.copy_number[copies[0]]
    usable = data.wanted.any(axis=0) & (network.is_target | (network.weights.getnnz(axis=0) > 0))
    shuffled = _randomized(network.weights, usable, data.seed)
    rows = np.flatnonzero(data.survey.genes_per_cell)
    sums = np.zeros((2, len(data.group_names), 5, data.adata.n_vars))
    summed = partial(_block_moments, data.readers, data.group_of, (network.weights, shuffled), own)
    for block in data.matrix.map(summed, rows, data.workers, "Scoring"):
        for place, moments in block.items():
            sums[place] += moments
    if len(rows) < 3:
        raise ValueError(f"Too few samples to score a network ({len(rows)}; it takes 3).")
    sizes = np.bincount(data.group_of[rows], minlength=len(data.group_names))
    found = np.array([*_scores(sums[0], sizes), *_scores(sums[1], sizes)], np.float32)
    found[:, np.isnan(found[0])] = np.nan
    return dict(zip(keys.NETWORK_SCORES, found, strict=True))


def _block_moments(
    readers: list[Reader],
    group_of: np.ndarray,
    networks: tuple[sp.csr_matrix, ...],
    own: tuple[np.ndarray, np.ndarray] | None,
    block: sp.csr_matrix,
    rows: np.ndarray,
) -> dict[tuple[int, int], np.ndarray]:
    """By network and group, the genes' sums of x, y, x², y² and xy. `own` is genes, and what copy number adds."""
    values, groups, found = log_values(readers, group_of, block, rows).astype(np.float64), group_of[rows], {}
    for group in np.unique(groups):
        x = values[groups == group].T.toarray(order="C")
        for number, weights in enumerate(networks):
            y = weights @ x
            if own is not None:
                y[own[0]] += own[1][rows[groups == group]].T
            products = [np.einsum("ij,ij->i", *pair) for pair in [(x, x), (y, y), (x, y)]]
            found[number, group] = np.array([x.sum(axis=1), y.sum(axis=1), *products])
    return found


def _randomized(weights: sp.csr_matrix, usable: np.ndarray, seed: int) -> sp.csr_matrix:
    """The same targets and weights, with the `usable` genes trading their roles as predictors."""
    order = np.arange(len(usable))
    order[usable] = np.random.default_rng(seed).permutation(order[usable])
    return without_diagonal(weights[:, order])


def _scores(sums: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Correlation and mean squared error, after centring within each group. `sums` is groups × 5 × genes.

    The correlation is NaN where either side is constant.
    """
    x, y, xx, yy, xy = sums.transpose(1, 0, 2)
    n = np.maximum(sizes, 1)[:, None]
    observed, predicted, shared = ((raw - a * b / n).sum(axis=0) for raw, a, b in [(xx, x, x), (yy, y, y), (xy, x, y)])
    varies = (observed > 1e-12 * xx.sum(axis=0)) & (predicted > 1e-12 * yy.sum(axis=0))
    correlation = np.full(len(shared), np.nan)
    correlation[varies] = np.clip(shared[varies] / np.sqrt(observed[varies] * predicted[varies]), -1, 1)
    return correlation, np.maximum(observed + predicted - 2 * shared, 0) / sizes.sum()
