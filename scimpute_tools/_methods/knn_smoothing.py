"""kNN-smoothing (Wagner, Yan & Yanai 2018): pool each cell with ever more neighbours, found among the pooled cells."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, places_in
from .._engine.dataset import SAMPLE_SIZE, Dataset
from .._engine.fill import add_columns
from .._engine.model import NOT_SELECTED, Estimate, Fit, status_of
from .._jit import kernel
from .._numerics.components import Components, principal_components
from .._numerics.neighbors import nearest, neighbor_graph
from .._numerics.products import Csr, rows_of, sparse_product
from .._numerics.sparse import row_sums
from .._numerics.workers import slices, spaced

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
    sample = dataset.sample(max(SAMPLE_SIZE, 2 * k))
    rng = dataset.rng()
    workers = dataset.workers
    counts = sample.counts
    totals = row_sums(sample.counts)
    places = np.arange(len(sample))
    fitted = spaced(places, max(PCA_CELLS, 2 * n_comps))
    others = np.delete(places, fitted)
    blocks = [others[part] for part in slices(len(others), _BLOCK_CELLS)]
    order = np.argsort(np.r_[fitted, others])
    neighbors = np.empty((len(sample), 0), np.int32)
    guess = None
    rounds: list[_Round] = []

    def project(components: Components, total: float, neighbors: np.ndarray, cells: np.ndarray) -> np.ndarray:
        return components.scores(_stabilised(counts[cells], counts, neighbors[cells], total))

    while (size := neighbors.shape[1] + 1) < k:
        total = float(np.median(totals + totals[neighbors].sum(axis=1)))
        values = _stabilised(counts[fitted], counts, neighbors[fitted], total)
        # Later rounds start from the scores of the round before, and so need fewer power iterations.
        components, guess = principal_components(values, n_comps, rng, 2 if rounds else 6, guess=guess, workers=workers)
        scores = np.vstack([guess, *workers.map(partial(project, components, total, neighbors), blocks)])[order]
        points = (scores + dither * np.ptp(scores, axis=0) * rng.uniform(-0.5, 0.5, scores.shape)).astype(np.float32)
        rounds.append(_Round(total, components, points, min(2 * size, k) - 1))
        neighbors = nearest(points, points, rounds[-1].n_others, places, workers)[0]
    genes = np.flatnonzero(dataset.wanted)
    model = Smoother(genes, sample, counts[:, genes], neighbors, rounds)
    return Fit(model, status_of(genes, dataset.wanted, NOT_SELECTED))


def _stabilised(counts: sp.csr_matrix, sample: sp.csr_matrix, neighbors: np.ndarray, total: float) -> sp.csr_matrix:
    """Each cell plus its `neighbors` in the `sample`, scaled to `total`, under Freeman and Tukey's transform."""
    reach = np.diff(counts.indptr) + np.diff(sample.indptr)[neighbors].sum(axis=1)
    room = int(np.minimum(reach, counts.shape[1]).sum()) + 1
    pooled = np.empty(room, np.float32), np.empty(room, np.int32), np.zeros(len(reach) + 1, np.int64)
    end = _pool(rows_of(counts), rows_of(sample), neighbors, counts.shape[1], total, pooled)
    return sp.csr_matrix((pooled[0][:end], pooled[1][:end], pooled[2]), shape=counts.shape)


@kernel
def _pool(block: Csr, sample: Csr, neighbors: np.ndarray, n_genes: int, total: float, out: Csr) -> np.uint64:
    """Returns the number of entries. A row's genes come out in no order."""
    data, indices, indptr = out
    sums = np.zeros(n_genes, np.float32)
    end = np.uint64(0)
    one = np.float32(1)
    for cell in range(len(neighbors)):
        start = end
        end = _add_cell(block, cell, sums, indices, end)
        for other in neighbors[cell]:
            end = _add_cell(sample, other, sums, indices, end)
        depth = np.float32(0)
        for entry in range(start, end):
            gene = np.uint32(indices[entry])
            data[entry] = sums[gene]
            sums[gene] = 0
            depth += data[entry]
        factor = np.float32(total / depth)
        values = data[start:end]
        for entry in range(len(values)):
            scaled = values[entry] * factor
            values[entry] = np.sqrt(scaled) + np.sqrt(scaled + one) - one  # less 1, which keeps the matrix sparse
        indptr[cell + 1] = end
    return end


@kernel
def _add_cell(counts: Csr, cell: int, sums: np.ndarray, listed: np.ndarray, end: np.uint64) -> np.uint64:
    """Add to `sums`, list from `end` on the genes that were still zero there, and return the new end."""
    data, indices, indptr = counts
    for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
        gene = indices[entry]
        before = sums[gene]
        listed[end] = gene
        sums[gene] = before + data[entry]
        end += np.uint64((before == 0) & (data[entry] > 0))
    return end
