"""Components for a response that only some of a group's cells show, such as a knock-down in one of two close types.

A few genes that vary together are lost in the noise of a PCA of all genes. The difference between the groups names
them, and their counts then tell which cells responded.
"""

from __future__ import annotations

import numpy as np

from .._numerics.products import product, sparse_product
from .._numerics.sparse import averaging, membership, row_sums, take_rows, with_data
from .sample import N_COMPONENTS, Sample

#: A gene differs between the groups from this many standard errors on.
LEAST_Z = 3.0
#: The fewest and the most genes of a response.
MIN_GENES, MAX_GENES = 5, 64
#: The most responses, each of which takes the place of one weak component.
MAX_RESPONSES = 2
#: Within the groups, a response must vary this many times as much as it would if its genes were independent.
LEAST_EXCESS = 1.5
#: A response's component is stretched to the size of the leading one, so that landmarks resolve it; at most this much.
MOST_STRETCH = 3.0


def with_responses(sample: Sample, axes: np.ndarray, signal_share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The axes of a PCA and their shares of signal, with those of any responses in place of the weakest."""
    group = np.unique(sample.group, return_inverse=True)[1]
    if not group.any() or sample.features.excluded is not None:
        return axes, signal_share
    genes, directions = _group_differences(sample, group)
    if len(genes) < MIN_GENES:
        return axes, signal_share
    # What all cells of a group share is left to the group's effects.
    values = _within(take_rows(sample.features.by_gene, genes).toarray().T, group)
    scores = values @ directions
    is_partial = scores.var(axis=0) > LEAST_EXCESS * values.var(axis=0) @ directions**2
    if not is_partial.any():
        return axes, signal_share
    leading = product(sample.features.by_cell, axes[:, :1]).std()
    stretch = np.minimum(MOST_STRETCH, leading / scores.std(axis=0))
    added = np.zeros((len(axes), np.count_nonzero(is_partial)), np.float32)
    added[genes] = (directions * stretch)[:, is_partial]
    n_kept = N_COMPONENTS - added.shape[1]
    return np.c_[added, axes[:, :n_kept]], np.r_[np.ones(added.shape[1], np.float32), signal_share[:n_kept]]


def _group_differences(sample: Sample, group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The genes that differ most between the groups, and those genes × the leading directions in which they do."""
    features = sample.features
    n_cells = np.bincount(group)[:, None]
    means = sparse_product(membership(group), features.by_cell) / n_cells
    differences = (means - sample.feature_means) * np.sqrt(n_cells)
    squares = row_sums(with_data(features.by_gene, features.by_gene.data**2))
    variance = squares / len(group) - sample.feature_means**2
    freedom = len(n_cells) - 1
    ratio = (differences**2).sum(axis=0) / freedom / (variance + 1e-9)
    # Wilson and Hilferty's cube root makes a ratio of variances nearly normal.
    z = (np.cbrt(ratio) - 1 + 2 / (9 * freedom)) / np.sqrt(2 / (9 * freedom))
    best = np.argsort(-z, kind="stable")[:MAX_GENES]
    genes = np.sort(best[z[best] > LEAST_Z])
    leading = np.linalg.svd(differences[:, genes], full_matrices=False)[2]
    return genes, leading[: min(freedom, MAX_RESPONSES)].T


def _within(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Less the mean of each cell's group."""
    return values - (averaging(group) @ values)[group]
