"""DrImpute (Gong et al. 2018): a zero becomes the gene's mean in the cell's cluster, averaged over many clusterings."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, places_in, unlogged
from .._engine.dataset import SAMPLE_SIZE, Dataset
from .._engine.model import Estimate, Fit, status_of
from .._jit import kernel
from .._numerics.components import principal_components
from .._numerics.dense import unit_rows
from .._numerics.kmeans import hartigan_kmeans, nearest_centre
from .._numerics.neighbors import neighbor_graph
from .._numerics.products import product, sparse_product, widened
from .._numerics.sparse import averaging, keep_columns, row_sums, scale_rows, transposed, with_data
from .._numerics.workers import Workers, slices, spaced

#: Cells that are clustered. The others join the nearest cluster, and up to `SAMPLE_SIZE` count towards its means.
N_LANDMARKS = 1500
#: A gene that this share of the cells detect is multiplied faster as a dense column.
_COMMON = 0.1


@dataclass(frozen=True)
class _Embedding:
    """Projects further cells by their correlations with the landmarks (a Nyström extension)."""

    ranked: bool  # Spearman's correlation, or else Pearson's
    n_genes: int
    loadings: np.ndarray  # genes × dimensions
    offset_loadings: np.ndarray
    stretch: np.ndarray  # per dimension

    def __call__(self, logged: sp.csr_matrix) -> np.ndarray:
        values, offsets = _standardised(logged, self.ranked, self.n_genes)
        points = product(values, self.loadings)[:, : len(self.stretch)] - np.outer(offsets, self.offset_loadings)
        return unit_rows(points) * self.stretch


@dataclass(frozen=True)
class _Clusterings:
    """Gives cells × clusterings. Clusters are numbered through all the clusterings."""

    rows: np.ndarray  # of the cells whose clusters are known
    clusters: np.ndarray  # those cells × clusterings
    embeddings: tuple[_Embedding, ...]
    centres: list[tuple[int, np.ndarray]]  # per clustering: its embedding, and its centres there
    first: np.ndarray  # per clustering: the number of its first cluster

    def __call__(self, cells: Cells) -> np.ndarray:
        places = places_in(self.rows, cells.rows)
        clusters = self.clusters[places]
        if (unseen := places < 0).any():
            logged = cells[unseen].log_normalized()
            points = [np.asfortranarray(embedding(logged), np.float32) for embedding in self.embeddings]
            labels = [nearest_centre(points[embedding], centres) for embedding, centres in self.centres]
            clusters[unseen] = np.column_stack(labels) + self.first
        return clusters


@dataclass(frozen=True)
class ClusterMeans:
    genes: np.ndarray
    clusters_of: _Clusterings
    means: np.ndarray  # clusters × genes: logged values, or with `linear`, counts per unit of depth
    linear: bool

    def predict(self, cells: Cells) -> Estimate:
        clusters = self.clusters_of(cells)
        weights = np.full(clusters.shape, 1 / clusters.shape[1]) * (cells.depth[:, None] if self.linear else 1)
        values = product(neighbor_graph(clusters, len(self.means), weights), self.means)
        return Estimate(values if self.linear else unlogged(values, cells.to_normalized))


def fit_drimpute(dataset: Dataset, ks: Sequence[int], linear: bool) -> Fit:
    """With `linear`, the clusters' means are taken of the counts and not of their logarithms."""
    dataset.require(max(ks) + 1, 3)
    clusters_of, chosen = _cluster(dataset.sample(max(N_LANDMARKS, 2 * max(ks))), ks, dataset)
    cells = dataset.take(np.union1d(clusters_of.rows, spaced(dataset.rows, min(SAMPLE_SIZE, dataset.max_sample))))
    clusters = np.vstack(dataset.workers.map(lambda part: clusters_of(cells[part]), slices(len(cells), 500)))
    members = neighbor_graph(clusters, 2 * sum(ks)).T.tocsr()
    values, sizes = (cells.counts, members @ cells.depth) if linear else (cells.log_normalized(), row_sums(members))
    values = values[:, dataset.wanted]
    sums = np.vstack(dataset.workers.map(lambda part: sparse_product(members[part], values), slices(len(sizes), 16)))
    genes = np.flatnonzero(dataset.wanted)[detected := sums.any(axis=0)]
    means = sums.compress(detected, axis=1) / sizes[:, None].astype(np.float32)
    model = ClusterMeans(genes, replace(clusters_of, rows=cells.rows, clusters=clusters), means, linear)
    return Fit(model, status_of(genes, dataset.wanted, "too rare"), chosen=chosen)


def _cluster(landmarks: Cells, ks: Sequence[int], dataset: Dataset) -> tuple[_Clusterings, dict[str, int]]:
    logged = landmarks.log_normalized()
    n_genes = int(dataset.reader.is_expression.sum())
    workers = dataset.workers
    embedded = workers.map(lambda ranked: _embed(logged, ranked, n_genes, dataset.rng()), [True, False])
    embeddings, points = zip(*embedded, strict=True)
    n_starts = int(np.clip(600_000 // points[0].size, 5, 100))  # many on small data, where they are cheap
    tasks = [(space, k) for space in points for k in ks]
    labels = workers.map(lambda task: hartigan_kmeans(*task, n_starts, dataset.rng()), tasks, "Clustering")
    centres = [(at // len(ks), averaging(clusters) @ tasks[at][0]) for at, clusters in enumerate(labels)]
    first = np.cumsum([0, *(k for _, k in tasks[:-1])])
    clusterings = _Clusterings(landmarks.rows, np.column_stack(labels) + first, embeddings, centres, first)
    return clusterings, {"n_dims": points[0].shape[1], "n_starts": n_starts}


def _embed(
    logged: sp.csr_matrix, ranked: bool, n_genes: int, rng: np.random.Generator
) -> tuple[_Embedding, np.ndarray]:
    """The leading right singular vectors of the landmarks' correlations, each column of which is standardised."""
    values, offsets = _standardised(logged, ranked, n_genes)
    by_gene = transposed(values, Workers(1))
    profiles = _correlations(values, by_gene, offsets)
    profiles = unit_rows(profiles - profiles.mean(axis=1, keepdims=True))
    n_dims = max(1, round(0.05 * len(profiles)))
    # The spectrum is flat where it is cut off, so the iteration needs much oversampling.
    components, scores = principal_components(profiles.T, n_dims, rng, n_rounds=3, n_spare=100)
    singular = np.maximum(np.linalg.norm(scores, axis=0), 1e-6)
    points = components.axes
    left = scores / singular
    stretch = np.median(np.linalg.norm(points * singular, axis=1)) / singular
    return _Embedding(ranked, n_genes, widened(product(by_gene, left)), offsets @ left, stretch), points


def _ranks(logged: sp.csr_matrix, n_genes: int) -> sp.csr_matrix:
    """Ranks within each cell, ties averaged, less the rank of its zeros."""
    ranks = np.empty(logged.nnz, np.float32)
    # Positive floats sort like their bits. The low half of a key tells where the value stood.
    keys = logged.data.view(np.int32).astype(np.int64) << 32 | np.arange(logged.nnz)
    for start, end in pairwise(logged.indptr.tolist()):
        keys[start:end].sort()
    _average_ties(keys, logged.indptr, n_genes, ranks)
    return with_data(logged, ranks)


@kernel
def _average_ties(keys: np.ndarray, indptr: np.ndarray, n_genes: int, ranks: np.ndarray) -> None:
    for cell in range(len(indptr) - 1):
        cell_keys = keys[indptr[cell] : indptr[cell + 1]]
        first = 0
        for end in range(1, len(cell_keys) + 1):
            if end == len(cell_keys) or cell_keys[end] >> 32 != cell_keys[first] >> 32:
                for at in range(first, end):
                    ranks[cell_keys[at] & 0xFFFFFFFF] = (first + end + n_genes - len(cell_keys)) / 2
                first = end


def _standardised(logged: sp.csr_matrix, ranked: bool, n_genes: int) -> tuple[sp.csr_matrix, np.ndarray]:
    """Rows and offsets such that two cells' correlation is the product of their rows less that of their offsets."""
    values = _ranks(logged, n_genes) if ranked else logged
    offsets = row_sums(values) / np.sqrt(n_genes)
    squares = row_sums(with_data(values, values.data.astype(np.float64) ** 2))
    varies = squares - offsets**2 > 1e-9 * squares  # a constant cell correlates with nothing
    factor = varies / np.sqrt(np.where(varies, squares - offsets**2, 1))
    return scale_rows(values, factor), (offsets * factor).astype(np.float32)


def _correlations(values: sp.csr_matrix, by_gene: sp.csr_matrix, offsets: np.ndarray) -> np.ndarray:
    """Of standardised cells: by dense products over the common genes, and a sparse one over the many rare ones."""
    is_common = np.diff(by_gene.indptr) > _COMMON * len(offsets)
    result = sparse_product(keep_columns(values, ~is_common), by_gene)
    common = np.flatnonzero(is_common)
    for part in slices(len(common), 4096):
        block = by_gene[common[part]].toarray()
        result += block.T @ block
    return result - np.outer(offsets, offsets)
