"""Agreement between known types and clusters."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def ari(labels: ArrayLike, clusters: ArrayLike) -> float:
    """The adjusted Rand index: 1 for the same partition, about 0 for an unrelated one.

    Parameters
    ----------
    labels, clusters
        Each cell's known type and its cluster, in the same order.
    """
    from sklearn.metrics import adjusted_rand_score

    return float(adjusted_rand_score(*_codes(labels, clusters)))


def jaccard(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Of the pairs of cells that share a type or a cluster, the share that share both.

    Parameters
    ----------
    labels, clusters
        Each cell's known type and its cluster, in the same order.
    """
    from sklearn.metrics import pair_confusion_matrix

    pairs = pair_confusion_matrix(*_codes(labels, clusters))
    together = pairs.sum() - pairs[0, 0]
    return float(pairs[1, 1] / together) if together else 1.0


def purity(labels: ArrayLike, clusters: ArrayLike) -> float:
    """The share of cells that are of their cluster's most common type. More clusters raise it.

    Parameters
    ----------
    labels, clusters
        Each cell's known type and its cluster, in the same order.
    """
    from sklearn.metrics.cluster import contingency_matrix

    table = contingency_matrix(*_codes(labels, clusters), sparse=True)
    return float(table.max(axis=0).sum() / table.sum())


def _codes(labels: ArrayLike, clusters: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    if np.ndim(labels) != 1 or np.shape(labels) != np.shape(clusters) or np.size(labels) == 0:
        raise ValueError(
            f"labels and clusters need one value per cell each, such as two columns of obs. Their shapes are "
            f"{np.shape(labels)} and {np.shape(clusters)}."
        )
    first, second = (pd.factorize(pd.Series(values))[0] for values in (labels, clusters))
    if n_missing := np.count_nonzero((first < 0) | (second < 0)):
        raise ValueError(f"{n_missing} cells have a missing label or cluster. Leave them out.")
    return first, second
