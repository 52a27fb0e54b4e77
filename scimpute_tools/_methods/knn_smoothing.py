"""kNN-smoothing (Wagner, Yan & Yanai 2018): pool each cell with ever more neighbours, found among the pooled cells."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, places_in
from .._engine.dataset import SAMPLE_SIZE, Dataset
from .._engine.fill import add_columns
from .._engine.model import Estimate, Fit, status_of
from .._jit import kernel
from .._numerics.components import Components, principal_components
from .._numerics.neighbors import nearest, neighbor_graph
from .._numerics.products import rows_of, sparse_product
from .._numerics.sparse import row_sums
from .._numerics.workers import Workers, slices, spaced

#: Pooled cells that each round's components are fitted on. All cells are projected on them.
PCA_CELLS = 3000
_BLOCK_CELLS = 256


@dataclass(frozen=True)
class _Round:
    total: float  # to which cells are rescaled
    components: Components
    points: np.ndarray  # of the sampled cells
    n_others: int


@dataclass(frozen=True)
class Smoother:
    genes: np.ndarray
    sample: Cells
    poolable: sp.csr_matrix  # the sample's counts of `genes`
    neighbors: np.ndarray  # of the sampled cells
    rounds: list[_Round]

    def predict(self, cells: Cells) -> Estimate:
        places = places_in(self.sample.rows, cells.rows)
        neighbors = self.neighbors[places]
        if (unseen := places < 0).any():
            neighbors[unseen] = self._replay(cells.counts[unseen])
        pooled = sparse_product(neighbor_graph(neighbors, len(self.sample)), self.poolable)
        add_columns(pooled, cells.counts, self.genes, np.ones(len(self.genes), np.float32), kept=1)
        pooled *= (cells.depth / (cells.depth + self.sample.depth[neighbors].sum(axis=1))).astype(np.float32)[:, None]
        return Estimate(pooled)

    def _replay(self, counts: sp.csr_matrix) -> np.ndarray:
        """Take further cells through the sample's rounds."""
        neighbors = np.empty((counts.shape[0], 0), np.int32)
        for step in self.rounds:
            scores = step.components.scores(_stabilised(counts, self.sample.counts, neighbors, step.total))
            neighbors = nearest(scores, step.points, step.n_others)[0]
        return neighbors


def fit_knn_smoothing(dataset: Dataset, k: int, n_comps: int, dither: float) -> Fit:
    dataset.require(k, 2)
    sample, rng, workers = dataset.sample(max(SAMPLE_SIZE, 2 * k)), dataset.rng(), dataset.workers
    totals, places = row_sums(sample.counts), np.arange(len(sample))
    neighbors, scores, rounds = np.empty((len(sample), 0), np.int32), None, []
    while (size := neighbors.shape[1] + 1) < k:
        total = float(np.median(totals + totals[neighbors].sum(axis=1)))
        components, scores = _embed(sample.counts, neighbors, total, n_comps, scores, rng, workers)
        points = scores + dither * np.ptp(scores, axis=0) * rng.uniform(-0.5, 0.5, scores.shape)
        rounds.append(_Round(total, components, points.astype(np.float32), min(2 * size, k) - 1))
        neighbors = nearest(rounds[-1].points, rounds[-1].points, rounds[-1].n_others, places, workers)[0]
    genes = np.flatnonzero(dataset.wanted)
    model = Smoother(genes, sample, sample.counts[:, genes], neighbors, rounds)
    return Fit(model, status_of(genes, dataset.wanted, "not selected"))


def _embed(
    counts: sp.csr_matrix,
    neighbors: np.ndarray,
    total: float,
    n_comps: int,
    earlier: np.ndarray | None,
    rng: np.random.Generator,
    workers: Workers,
) -> tuple[Components, np.ndarray]:
    """The principal components of the pooled cells, and their scores. `earlier` is those of the round before."""
    fitted = spaced(np.arange(len(neighbors)), max(PCA_CELLS, 2 * n_comps))
    values = _stabilised(counts[fitted], counts, neighbors[fitted], total)
    n_rounds, guess = (6, None) if earlier is None else (2, earlier[fitted])
    components, known = principal_components(values, n_comps, rng, n_rounds, guess=guess, workers=workers)
    scores, others = (
        np.empty((len(neighbors), known.shape[1]), np.float32),
        np.delete(np.arange(len(neighbors)), fitted),
    )
    scores[fitted] = known

    def project(part: slice) -> None:
        cells = others[part]
        scores[cells] = components.scores(_stabilised(counts[cells], counts, neighbors[cells], total))

    workers.map(project, slices(len(others), _BLOCK_CELLS))
    return components, scores


def _stabilised(counts: sp.csr_matrix, sample: sp.csr_matrix, neighbors: np.ndarray, total: float) -> sp.csr_matrix:
    """Each cell plus its `neighbors` in the `sample`, scaled to `total`, under Freeman and Tukey's transform."""
    reach = np.diff(counts.indptr) + np.diff(sample.indptr)[neighbors].sum(axis=1)
    room = int(np.minimum(reach, counts.shape[1]).sum()) + 1
    data, indices, indptr = np.empty(room, np.float32), np.empty(room, np.int32), np.zeros(len(reach) + 1, np.int64)
    _pool(*rows_of(counts), *rows_of(sample), neighbors, counts.shape[1], total, data, indices, indptr)
    return sp.csr_matrix((data[: indptr[-1]], indices[: indptr[-1]], indptr), shape=counts.shape)


@kernel
def _pool(
    own_data: np.ndarray,
    own_indices: np.ndarray,
    own_indptr: np.ndarray,
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    neighbors: np.ndarray,
    n_genes: int,
    total: float,
    out_data: np.ndarray,
    out_indices: np.ndarray,
    out_indptr: np.ndarray,
) -> None:
    """A row's genes come out in no order."""
    sums, end = np.zeros(n_genes, np.float32), np.uint64(0)
    for cell in range(len(neighbors)):
        start, first, last = end, own_indptr[cell], own_indptr[cell + 1]
        end = _add_cell(own_data[first:last], own_indices[first:last], sums, out_indices, end)
        for other in neighbors[cell]:
            first, last = indptr[other], indptr[other + 1]
            end = _add_cell(data[first:last], indices[first:last], sums, out_indices, end)
        for entry in range(start, end):
            gene = np.uint32(out_indices[entry])
            out_data[entry], sums[gene] = sums[gene], 0
        _freeman_tukey(out_data[start:end], total)
        out_indptr[cell + 1] = end


@kernel
def _add_cell(values: np.ndarray, genes: np.ndarray, sums: np.ndarray, listed: np.ndarray, end: np.uint64) -> np.uint64:
    """Add to `sums`, list from `end` on the genes that were still zero there, and return the new end."""
    for entry in range(len(genes)):
        gene = genes[entry]
        before = sums[gene]
        listed[end], sums[gene] = gene, before + values[entry]
        end += np.uint64((before == 0) & (values[entry] > 0))
    return end


@kernel
def _freeman_tukey(values: np.ndarray, total: float) -> None:
    """In place, and less 1, which keeps the zeros and leaves the components as they are."""
    own, one = np.float32(0), np.float32(1)
    for at in range(len(values)):
        own += values[at]
    factor = np.float32(total / own)
    for at in range(len(values)):
        scaled = values[at] * factor
        values[at] = np.sqrt(scaled) + np.sqrt(scaled + one) - one
