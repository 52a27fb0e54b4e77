"""DrImpute (Gong et al. 2018): a zero becomes the gene's mean in the cell's cluster, averaged over many clusterings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, places_in, unlogged
from .._engine.dataset import Dataset
from .._engine.model import Estimate, Fit, status_of
from .._numerics.hartigan import kmeans
from .._numerics.neighbors import nearest
from .._numerics.sparse import averaging, per_entry, row_sums, scale_rows, with_data
from .._numerics.workers import slices

#: Cells that are clustered. The others join the nearest cluster.
N_LANDMARKS = 3000


@dataclass(frozen=True)
class _Embedding:
    """Places further cells among the landmarks, by their correlations with them."""

    transform: Callable[[sp.csr_matrix, int], sp.csr_matrix]
    n_genes: int
    loadings: np.ndarray  # genes × dimensions
    offset_loadings: np.ndarray
    stretch: np.ndarray  # per dimension

    def __call__(self, logged: sp.csr_matrix) -> np.ndarray:
        values, offsets = _standardised(self.transform(logged, self.n_genes), self.n_genes)
        return _unit_rows(values @ self.loadings - np.outer(offsets, self.offset_loadings)) * self.stretch


@dataclass(frozen=True)
class ClusterMeans:
    genes: np.ndarray
    rows: np.ndarray  # of the landmarks
    clusters: np.ndarray  # landmarks × clusterings; numbered through all the clusterings
    means: np.ndarray  # clusters × genes: logged values, or with `linear`, counts per unit of depth
    linear: bool
    centres: list[tuple[_Embedding, list[np.ndarray]]]  # of each clustering in each embedding

    def predict(self, cells: Cells) -> Estimate:
        places = places_in(self.rows, cells.rows)
        clusters = self.clusters[places]
        if (unseen := places < 0).any():
            clusters[unseen] = self._assign(cells[unseen].log_normalized())
        shares = np.zeros((len(cells), len(self.means)), np.float32)
        np.put_along_axis(shares, clusters, 1 / clusters.shape[1], axis=1)
        if self.linear:
            return Estimate((shares * cells.depth[:, None].astype(np.float32)) @ self.means)
        return Estimate(unlogged(shares @ self.means, cells.to_normalized))

    def _assign(self, logged: sp.csr_matrix) -> np.ndarray:
        clusters, first = [], 0
        for embedding, clusterings in self.centres:
            points = embedding(logged)
            for centres in clusterings:
                clusters.append(first + nearest(points, centres, 1))
                first += len(centres)
        return np.hstack(clusters)


def fit_drimpute(dataset: Dataset, ks: Sequence[int], linear: bool) -> Fit:
    """With `linear`, the clusters' means are taken of the counts and not of their logarithms."""
    dataset.require(max(ks) + 1, 3)
    sample = dataset.sample(max(N_LANDMARKS, 2 * max(ks)))
    logged, n_genes = sample.log_normalized(), int(dataset.reader.is_expression.sum())
    embedded = dataset.workers.map(lambda kind: _embed(logged, kind, n_genes, dataset.rng()), [_ranks, _as_given])
    n_starts = int(np.clip(1_000_000 // embedded[0][1].size, 5, 100))  # many on small data, where they are cheap
    tasks = [(points, k) for _, points in embedded for k in ks]
    labels = dataset.workers.map(lambda task: kmeans(*task, n_starts, dataset.rng()), tasks, "Clustering")
    averagers = [averaging(own) for own in labels]
    centres = [own @ points for own, (points, _) in zip(averagers, tasks, strict=True)]
    by_embedding = [(embedded[0][0], centres[: len(ks)]), (embedded[1][0], centres[len(ks) :])]

    genes = np.flatnonzero(dataset.wanted & (sample.counts.getnnz(axis=0) > 0))
    every = sp.vstack(averagers, format="csr")
    means = (every @ (sample.counts if linear else logged)[:, genes]).toarray()
    if linear:
        means /= (every @ sample.depth)[:, None]
    clusters = np.column_stack(labels) + np.cumsum([0, *(k for _, k in tasks[:-1])])
    model = ClusterMeans(genes, sample.rows, clusters, means, linear, by_embedding)
    chosen = {"n_dims": tasks[0][0].shape[1], "n_starts": n_starts}
    return Fit(model, status_of(genes, dataset.wanted, "too rare"), chosen=chosen)


def _embed(
    logged: sp.csr_matrix,
    transform: Callable[[sp.csr_matrix, int], sp.csr_matrix],
    n_genes: int,
    rng: np.random.Generator,
) -> tuple[_Embedding, np.ndarray]:
    """The leading right singular vectors of the landmarks' correlations, each column of which is standardised."""
    values, offsets = _standardised(transform(logged, n_genes), n_genes)
    profiles = _gram(values) - np.outer(offsets, offsets)
    profiles = _unit_rows(profiles - profiles.mean(axis=1, keepdims=True))
    n_dims = max(1, round(0.05 * len(profiles)))
    # The spectrum is flat where it is cut off, so the iteration needs many spare vectors.
    basis = rng.standard_normal((len(profiles), min(len(profiles), 2 * n_dims + 100)), np.float32)
    for _ in range(4):
        basis = np.linalg.qr(profiles @ (profiles.T @ basis))[0]
    reduced = (profiles.T @ basis).astype(np.float64)
    squares, rotation = np.linalg.eigh(reduced.T @ reduced)
    singular, rotation = np.sqrt(np.maximum(squares[::-1][:n_dims], 1e-12)), rotation[:, ::-1][:, :n_dims]
    points, left = basis @ rotation, (reduced @ rotation / singular).astype(np.float32)
    stretch = np.median(np.linalg.norm(points * singular, axis=1)) / singular
    return _Embedding(transform, n_genes, values.T @ left, offsets @ left, stretch), points


def _as_given(logged: sp.csr_matrix, n_genes: int) -> sp.csr_matrix:
    return logged


def _ranks(logged: sp.csr_matrix, n_genes: int) -> sp.csr_matrix:
    """Ranks within each cell, ties averaged, less the rank of its zeros."""
    # Positive floats sort like their bits, so one sort ranks all the cells.
    keys = per_entry(logged, np.arange(logged.shape[0]) << 32) | logged.data.view(np.int32)
    _, tie, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    offsets = (n_genes - np.diff(logged.indptr)) / 2 - logged.indptr[:-1]
    return with_data(logged, ((np.cumsum(sizes) - sizes / 2)[tie] + per_entry(logged, offsets)).astype(np.float32))


def _standardised(values: sp.csr_matrix, n_genes: int) -> tuple[sp.csr_matrix, np.ndarray]:
    """Rows and offsets such that two cells' correlation is the product of their rows less that of their offsets."""
    offsets = row_sums(values) / np.sqrt(n_genes)
    squares = row_sums(with_data(values, values.data.astype(np.float64) ** 2))
    varies = squares - offsets**2 > 1e-9 * squares  # a constant cell correlates with nothing
    factor = varies / np.sqrt(np.where(varies, squares - offsets**2, 1))
    return scale_rows(values, factor), (offsets * factor).astype(np.float32)


def _gram(values: sp.csr_matrix) -> np.ndarray:
    """`values @ values.T`: by dense products over the common genes, and a sparse one over the many rare ones."""
    columns = values.tocsc()
    is_common = np.diff(columns.indptr) > 0.02 * values.shape[0]
    rare, common = columns[:, ~is_common], columns[:, is_common]
    gram = (rare @ rare.T).toarray(order="C")
    for part in slices(common.shape[1], 4096):
        block = common[:, part].toarray()
        gram += block @ block.T
    return gram


def _unit_rows(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-6)
