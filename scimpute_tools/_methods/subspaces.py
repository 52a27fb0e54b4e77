"""Perturbation clustering: the number of clusters is the one whose partition best survives noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import scipy.sparse as sp

from .._numerics.components import principal_components
from .._numerics.kmeans import kmeans, nearest_centre
from .._numerics.workers import Workers

N_COMPONENTS = 20
MAX_GENES = 2000  # that are clustered; the rest join the nearest cluster


@dataclass(frozen=True)
class Subspaces:
    labels: np.ndarray  # per gene, numbered by falling size
    centroids: np.ndarray  # subspaces × cells
    ks: np.ndarray
    agreement: np.ndarray  # ks × perturbations: the share of gene pairs that kept their connectivity
    noise: float

    def assign(self, genes: np.ndarray | sp.spmatrix) -> np.ndarray:
        """The subspace whose centroid is nearest to each column of cells × genes."""
        centroids = self.centroids.astype(np.float64)
        return ((centroids**2).sum(axis=1) - 2 * (genes.T @ centroids.T)).argmin(axis=1)

    def summary(self) -> dict[str, object]:
        return {
            "k": len(self.centroids),
            "k_tried": self.ks,
            "stability": self.agreement.mean(axis=1),
            "agreement": self.agreement,
            "noise": self.noise,
        }


def ks_of(k_range: tuple[int, int]) -> range:
    """The numbers of clusters to try, from the user's inclusive range."""
    ends = list(k_range) if isinstance(k_range, Sequence | np.ndarray) else []
    if len(ends) != 2 or not all(isinstance(end, Integral) for end in ends) or not 1 <= ends[0] <= ends[1] <= 50:
        raise ValueError(f"k_range must be (smallest, largest), whole numbers from 1 to 50, not {k_range!r}.")
    if ends[0] == 1 < ends[1]:
        raise ValueError(
            "One subspace is always perfectly stable. Start k_range at 2, or pass (1, 1) to have just one."
        )
    return range(ends[0], ends[1] + 1)


def find_subspaces(
    values: np.ndarray, ks: Sequence[int], rng: np.random.Generator, workers: Workers, n_perturbations: int = 20
) -> Subspaces:
    """Cluster the columns of cells × genes, with the smallest of the rising `ks` that has the highest stability."""
    n_genes = values.shape[1]
    tried = np.array([k for k in ks if k <= n_genes] or [n_genes])
    clustered = np.sort(rng.permutation(n_genes)[:MAX_GENES])
    all_points, noise = _embed(values, clustered, rng)
    points = all_points[clustered]
    # The unperturbed partition is the best of many starts, since it is the one that is kept.
    originals = [kmeans(points, k, rng, n_starts=10) for k in tried]

    def perturb(own_rng: np.random.Generator) -> list[float]:
        noisy = points + np.float32(noise) * own_rng.standard_normal(points.shape, np.float32)
        # Partitions that fit about equally well are equally likely to come up, so that a k with several is unstable.
        again = [kmeans(noisy, k, own_rng, n_starts=3, margin=0.05)[0] for k in tried]
        return [pair_agreement(labels, other) for (labels, _), other in zip(originals, again, strict=True)]

    agreement = np.array(workers.map(perturb, rng.spawn(n_perturbations))).T
    labels = nearest_centre(all_points, originals[agreement.mean(axis=1).argmax()][1])
    labels = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
    members = labels == np.arange(labels.max() + 1)[:, None]
    centroids = (members / members.sum(axis=1, keepdims=True)).astype(values.dtype) @ values.T
    return Subspaces(labels, centroids, tried, agreement, noise)


def pair_agreement(first: np.ndarray, second: np.ndarray) -> float:
    """The share of entries on which two partitions' connectivity matrices agree, from their contingency table.

    Its mean over perturbations is the area under the distribution function of |original - mean perturbed| connectivity.
    """
    both = first * (second.max() + 1) + second
    in_first, in_second, in_both = ((np.bincount(labels) ** 2).sum() for labels in (first, second, both))
    return float(1 - (in_first + in_second - 2 * in_both) / len(first) ** 2)


def _embed(values: np.ndarray, clustered: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """All genes on the principal components of the `clustered` ones, and the size of a perturbation."""
    centred = values.take(clustered, axis=1).astype(np.float32, copy=False)
    centre = centred.mean(axis=1)
    centred -= centre[:, None]
    noise = np.median(np.sqrt(np.einsum("ij,ij->i", centred, centred) / max(len(clustered) - 1, 1)))
    axes = principal_components(centred.T, N_COMPONENTS, rng, n_rounds=3)[0].axes
    return np.ascontiguousarray(values.T @ axes - centre @ axes, np.float32), float(noise)
