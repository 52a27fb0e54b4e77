"""Clusters that owe nothing to any method, and the tests for signal that are run on groups of cells."""

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.special import chdtrc

from ..._engine.cells import Cells
from ..._numerics.components import orthonormal, principal_components
from ..._numerics.kmeans import kmeans
from ..._numerics.sparse import column_sums, membership, scale_rows, with_data
from ..trial import Split, Trial

MIN_GROUP = 5
N_VARIABLE = 2000
FINE_CELLS = 60


class Clusters:
    """k-means on the principal components of the observed values."""

    def __init__(self, split: Split, seed: int) -> None:
        trial = Trial(split)
        self.logged = trial.observed
        self.batch = trial.batch
        self.seed = seed
        if trial.molecules:
            self.logged = scale_rows(trial.observed, np.median(trial.depth) / trial.depth).log1p()
        self.variable = _variable_genes(self.logged)
        self.has_structure = _has_structure(self.variable, trial.depth_bands(15, 100), split.is_relative, seed)

    def labels(self) -> np.ndarray:
        return self._clustered(self.variable, self.batch, int(np.clip(len(self.variable) // 20, 2, 10)))

    def subclusters(self, labels: np.ndarray) -> np.ndarray:
        """Each from a PCA of its own cluster, in which a rare type rises above the noise."""
        fine = labels * len(labels)
        for cluster in np.flatnonzero(np.bincount(labels) >= 2 * FINE_CELLS):
            cells = np.flatnonzero(labels == cluster)
            values = _variable_genes(self.logged[cells])
            fine[cells] += self._clustered(values, self.batch[cells], min(len(cells) // FINE_CELLS, 15))
        return np.unique(fine, return_inverse=True)[1]

    def _clustered(self, values: np.ndarray, batch: np.ndarray, n_clusters: int) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        points = _components(_clipped(values, batch), 15, rng)
        return np.unique(kmeans(points, n_clusters, rng, n_starts=1)[0], return_inverse=True)[1]


def _has_structure(variable: np.ndarray, depth_bands: np.ndarray, is_relative: bool, seed: int) -> bool:
    """Whether the PCAs of two halves of the genes have a canonical correlation beyond chance, given depth."""
    rng = np.random.default_rng(seed)
    values = _clipped(variable, depth_bands)
    if is_relative:
        # An error in a cell's total moves all its genes at once, the abundant ones most.
        shifts = np.linalg.qr(np.c_[values.sum(axis=1), values @ variable.mean(axis=0)])[0]
        values -= shifts @ (shifts.T @ values)
    n = min(4, values.shape[1] // 4)
    maps = (_components(np.ascontiguousarray(values[:, half::2]), 10, rng)[:, :n] for half in (0, 1))
    first, second = map(orthonormal, maps)
    return bool(np.linalg.norm(first.T @ second, 2) > max(0.3, 3.2 * np.sqrt(n / len(values))))


def principal_map(cells: Cells, seed: int) -> np.ndarray:
    """The cells on two principal components, to draw them by."""
    values = cells.logged(np.median(cells.depth) / cells.depth) if cells.scale.umi else cells.log_normalized()
    values = values[:, values.getnnz(axis=0) >= 3]
    variable = _clipped(_variable_genes(values), np.zeros(len(cells), int))
    return _components(variable, 10, np.random.default_rng(seed))[:, :2]


def _clipped(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Standardised, and cut off at six standard deviations."""
    values = standardised(values, blocks)
    return np.minimum(values, 6 / len(values) ** 0.5, out=values)


def _components(values: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    return principal_components(values, n, rng, n_rounds=5, n_spare=0)[1]


def _variable_genes(values: sp.csr_matrix) -> np.ndarray:
    """The dense columns with the highest variance, relative to genes of a similar mean."""
    mean, square = (column_sums(power) / values.shape[0] for power in (values, with_data(values, values.data**2)))
    variance = square - mean**2
    bins = np.empty(len(mean), int)
    for number, similar in enumerate(np.array_split(np.argsort(mean), max(1, len(mean) // 100))):
        bins[similar] = number
    variance /= pd.Series(variance).groupby(bins).median().to_numpy().clip(1e-12)[bins]
    return values[:, np.argsort(-variance, kind="stable")[:N_VARIABLE]].toarray()


def standardised(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Columns centred within each block, and of unit length."""
    centred = np.empty_like(values)
    for block in np.unique(blocks):
        in_block = values[blocks == block]
        # Summed in float64, or the rounding error of a constant column would be scaled up into a signal.
        in_block -= in_block.mean(axis=0, dtype=np.float64).astype(values.dtype)
        centred[blocks == block] = in_block
    centred /= np.sqrt(np.einsum("ij,ij->j", centred, centred)).clip(1e-3)
    return centred


def rank_test(values: np.ndarray, groups: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Each column's p-value in Kruskal and Wallis's test, with ranks taken within blocks."""
    from scipy.stats import rankdata  # slow to import, and the ensemble has no use for it

    ranks = np.empty(values.shape, np.float32)
    for block in np.unique(blocks):
        cells = blocks == block
        ranks[cells] = rankdata(np.ascontiguousarray(values[cells].T), axis=1).T / cells.sum()
    sizes = np.bincount(groups)
    usable = sizes >= MIN_GROUP
    explained = ((membership(groups) @ standardised(ranks, blocks))[usable] ** 2 / sizes[usable, None]).sum(axis=0)
    # Where small groups are left out, the others' means are no longer tied to the overall one.
    freedom = max(len(sizes) - 1 if usable.all() else usable.sum(), 1)
    spare = max(len(values) - len(np.unique(blocks)), 1)
    return chdtrc(freedom, spare * explained)
