"""scImpute (Li & Li 2018): regress each cell on the others of its group, over the genes that are not dropouts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._dropouts.mixture import PSEUDOCOUNT, ZERO, Clusters, Embedding, Mixture, embed, log_excess, mixture_sample
from .._engine.cells import Cells, places_in
from .._engine.dataset import Dataset
from .._engine.fill import add_columns
from .._engine.model import Estimate, Fit, status_of
from .._jit import kernel
from .._numerics.neighbors import nearest
from .._numerics.products import Csr, rows_of
from .._numerics.sparse import keep_columns, per_entry, transposed, with_data
from .._numerics.workers import Workers

_SMALLEST = 0.005  # the original rounds to two decimals, and so leaves a zero wherever no neighbour has the gene

_ENTERING = 14  # neighbours that join the fit at a time
_RIDGE = 1e-5  # above the rounding of float32 products, so that identical neighbours do no harm
_COMMON = 0.07  # a gene that this share of the cells detect is summed faster as a dense row
_UNIT = 1e-4  # of those rows, in which 16 bits hold the log10 of any CPM. They only choose who enters


@dataclass(frozen=True)
class _Group:
    """The sampled cells of one group."""

    rows: np.ndarray
    embedding: Embedding
    predictors: Predictors  # without the genes that have no mixture
    wanted: Csr  # log excess of the genes to estimate
    ceiling: np.ndarray  # the largest of each gene


@dataclass(frozen=True)
class Regressions:
    genes: np.ndarray
    mixture: Mixture
    groups: dict[int, _Group]
    threshold: float
    max_neighbors: int
    if_detected: bool
    capped: bool

    def predict(self, cells: Cells) -> Estimate:
        excess = log_excess(cells)
        groups = self.mixture.groups_of(excess, cells.rows)
        measured = per_entry(excess, np.arange(len(cells))), excess.indices
        probabilities = self.mixture.at_measured(excess, groups, self.threshold)
        reliable = (self.mixture.at_zero <= self.threshold)[groups]
        reliable[measured] = probabilities <= self.threshold
        values = np.zeros((len(cells), len(self.genes)), np.float32)
        for label in self.groups.keys() & set(groups):
            group = self.groups[label]
            members = np.flatnonzero(groups == label)
            neighbors, weights = self._regress(group, excess[members], reliable[members], cells.rows[members])
            values[members] = _combine(group.wanted, neighbors, weights, group.ceiling, self.if_detected, self.capped)
        values *= np.float32(np.log(10))
        np.expm1(values, out=values)
        values *= (cells.depth * PSEUDOCOUNT / 1e6).astype(np.float32)[:, None]
        values *= values >= _SMALLEST
        trusted = with_data(cells.counts, np.where(probabilities > self.threshold, 0, cells.counts.data)).copy()
        trusted.eliminate_zeros()
        add_columns(values, trusted, self.genes, np.ones(len(self.genes), np.float32), kept=0)
        return Estimate(values, {"n_cells_without_group": int(np.isin(groups, list(self.groups), invert=True).sum())})

    def _regress(
        self, group: _Group, excess: sp.csr_matrix, reliable: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cells' neighbours in their group, and the weights of those."""
        places = places_in(group.rows, rows)
        n_reliable = np.array([np.count_nonzero(of_cell) for of_cell in reliable])
        n_others = len(group.rows) - 1
        most = self.max_neighbors
        points = group.embedding.components.scores(excess)
        neighbors = nearest(points, group.embedding.points, min(n_others, most), own=places)[0]
        # There must be fewer neighbours than genes to fit them on.
        limit = np.where(n_reliable > most, most, np.rint(2 * n_reliable / 3))
        n_used = np.where(n_others >= np.minimum(most, n_reliable), limit, n_others).astype(np.int64)
        return neighbors, group.predictors.weights(excess, reliable, neighbors, n_used).astype(np.float32)


@kernel
def _combine(
    excess: Csr, neighbors: np.ndarray, weights: np.ndarray, ceiling: np.ndarray, if_detected: bool, capped: bool
) -> np.ndarray:
    """Cells × genes: the neighbours' weighted sum, or their weighted mean where they detect the gene."""
    data, indices, indptr = excess
    out = np.empty((len(neighbors), len(ceiling)), np.float32)
    sums = np.zeros((len(ceiling), 2), np.float32)
    zero = np.float32(0)
    for cell in range(len(out)):
        total = zero
        row = out[cell]
        for place in range(neighbors.shape[1]):
            neighbor = neighbors[cell, place]
            weight = weights[cell, place]
            if weight > 0:
                total += weight
                for entry in range(np.uint64(indptr[neighbor]), np.uint64(indptr[neighbor + 1])):
                    gene = indices[entry]
                    term = weight * data[entry]
                    sums[gene, 0], sums[gene, 1] = sums[gene, 0] + term, sums[gene, 1] + weight
        shift = np.float32(ZERO * (total - 1))
        flat = sums.reshape(-1)
        for at in range(len(row)):
            detected = flat[2 * at] / max(flat[2 * at + 1], np.float32(1e-20))
            summed = flat[2 * at] + shift
            value = detected if if_detected or (capped and summed > detected) else summed
            row[at] = min(max(value, zero), ceiling[at])
            flat[2 * at] = zero
            flat[2 * at + 1] = zero
    return out


def fit_scimpute(
    dataset: Dataset,
    labels: np.ndarray | None,
    mixture: Mixture,
    threshold: float,
    max_donors: int,
    if_detected: bool,
    capped: bool,
) -> Fit:
    """`mixture` is that of all groups.

    With `if_detected`, the estimate is what the gene would read had it been detected, as calibration expects: the mean
    over the neighbours that detect it. The published sum of logarithms counts their zeros, and is too low already.
    With `capped`, that sum is at most this mean. Weights that add up to over 1 would raise a value to their power.
    """
    sample = mixture_sample(dataset, labels)
    excess = log_excess(sample)
    is_valid = np.isfinite(mixture.at_zero)
    genes = np.flatnonzero(dataset.wanted)
    sampled_groups = mixture.groups_of(excess, sample.rows)

    def describe(group: int) -> _Group:
        is_member = sampled_groups == group
        values = excess[is_member]
        if isinstance(clusters := mixture.groups_of, Clusters):
            components = clusters.embedding.components
            is_same = dataset.parent is None
            embedding = Embedding(
                components, clusters.embedding.points[is_member] if is_same else components.scores(values)
            )
        else:
            embedding = embed(values, 3, dataset.rng())
        predictors = Predictors.of(keep_columns(values, is_valid[group]))
        wanted = values[:, genes]
        ceiling = np.zeros(len(genes), np.float32)
        np.maximum.at(ceiling, wanted.indices, wanted.data)
        return _Group(sample.rows[is_member], embedding, predictors, rows_of(wanted), ceiling)

    usable = [group for group in mixture.fitted_groups if np.count_nonzero(sampled_groups == group) > 1]
    groups = dict(zip(usable, dataset.workers.map(describe, usable), strict=True))
    model = Regressions(genes, mixture, groups, threshold, max_donors, if_detected, capped)
    return Fit(model, status_of(genes, dataset.wanted, "no mixture"), chosen={"n_groups": len(groups)})


class Predictors(NamedTuple):
    """The log excess of the cells that others are regressed on, by non-negative least squares.

    The solver is Lawson and Hanson's active set, with several neighbours entering at once. Few are ever active, so
    neither the whole design matrix nor its Gram matrix is formed: the gradient is summed over the cell's genes.
    """

    by_cell: Csr
    rare: Csr  # genes × cells; empty for the common genes
    common: np.ndarray  # those genes × cells, in `_UNIT`
    common_row: np.ndarray  # per gene, or -1

    @classmethod
    def of(cls, excess: sp.csr_matrix) -> Predictors:
        by_gene = transposed(excess, Workers(1))
        is_common = np.diff(by_gene.indptr) > _COMMON * excess.shape[0]
        rare = transposed(keep_columns(excess, ~is_common), Workers(1))
        common_row = np.where(is_common, np.cumsum(is_common) - 1, -1)
        common = by_gene[is_common]
        common = with_data(common, np.rint(common.data / _UNIT).astype(np.uint16)).toarray()
        return cls(rows_of(excess), rows_of(rare), common, common_row)

    def weights(
        self, excess: sp.csr_matrix, reliable: np.ndarray, neighbors: np.ndarray, n_used: np.ndarray
    ) -> np.ndarray:
        """In the shape of `neighbors`, of which each cell of `excess` uses its first `n_used`."""
        weights = np.zeros(neighbors.shape)
        _fit_cells(self, rows_of(excess), reliable, neighbors, n_used, weights)
        return weights


@kernel
def _fit_cells(
    others: Predictors, excess: Csr, reliable: np.ndarray, neighbors: np.ndarray, n_used: np.ndarray, out: np.ndarray
) -> None:
    n_genes = reliable.shape[1]
    genes, place = np.empty(n_genes + 1, np.uint32), np.empty(n_genes, np.uint32)
    for cell in range(len(neighbors)):
        size = 0
        for gene in range(n_genes):  # written first and kept by advancing, which saves a branch
            genes[size] = gene
            place[gene] = 0
            size += reliable[cell, gene]
        for at in range(size):
            place[genes[at]] = at + 1
        response = np.empty(size + 1, np.float32)
        _gather(excess, cell, place, response)
        _nnls(others, response, genes[:size], place, neighbors[cell, : n_used[cell]], out[cell])


@kernel
def _gather(excess: Csr, cell: int, place: np.ndarray, out: np.ndarray) -> None:
    """A cell's log values at their genes' places. The spare place 0 takes all other genes, and is then cleared."""
    data, indices, indptr = excess
    for at in range(len(out)):
        out[at] = ZERO
    for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
        out[place[indices[entry]]] = data[entry] + np.float32(ZERO)
    out[0] = 0


@kernel
def _nnls(
    others: Predictors, response: np.ndarray, genes: np.ndarray, place: np.ndarray, used: np.ndarray, out: np.ndarray
) -> None:
    """Write the weights of the `used` cells, starting with the first few. Their rows are gathered as they enter."""
    n = len(used)
    design = np.empty((n, len(response)), np.float32)
    residual = np.empty_like(response)
    gram = np.empty((n, n), np.float32)
    products = np.empty(n, np.float32)
    active = np.arange(n)
    size = 0
    end = min(n, _ENTERING)
    tolerance = 0.0
    for _ in range(n):
        for at in range(size, end):
            new = active[at]
            _gather(others.by_cell, used[new], place, design[new])
            products[new] = np.dot(design[new], response)
            tolerance = max(tolerance, 1e-4 * products[new])
            _products(design, active[: at + 1], gram[new])
        size = _descend(gram, products, out, active, end)
        for gene in range(len(residual)):
            residual[gene] = response[gene]
        for at in range(size):
            row = design[active[at]]
            weight = np.float32(out[active[at]])
            for gene in range(len(residual)):
                residual[gene] -= weight * row[gene]
        end = size + _steepest(_gradient(others, residual[1:], genes), used, out, tolerance, active[size:])
        if end == size:
            return


@kernel
def _products(design: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Of the last of these `rows` with each of them, four at a time."""
    last = len(rows) - 1
    for at in range(0, len(rows), 4):
        w = rows[at]
        x = rows[min(at + 1, last)]
        y = rows[min(at + 2, last)]
        z = rows[min(at + 3, last)]
        a = b = c = d = np.float32(0)
        newest = rows[last]
        for gene in range(design.shape[1]):
            value = design[newest, gene]
            a, b = a + value * design[w, gene], b + value * design[x, gene]
            c, d = c + value * design[y, gene], d + value * design[z, gene]
        out[w] = a
        out[x] = b
        out[y] = c
        out[z] = d


@kernel
def _gradient(others: Predictors, residual: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """The product of the `residual` with every predictor's log values of these `genes`."""
    _, (data, indices, indptr), common, common_row = others
    rows, shares = np.zeros(len(genes) + 3, np.uint32), np.zeros(len(genes) + 3, np.float32)
    out = np.full(common.shape[1], np.float32(ZERO) * residual.sum())
    n_common = 0
    for at in range(len(genes)):
        gene = genes[at]
        share = residual[at]
        if common_row[gene] >= 0:
            rows[n_common] = common_row[gene]
            shares[n_common] = share * _UNIT
            n_common += 1
        for entry in range(np.uint64(indptr[gene]), np.uint64(indptr[gene + 1])):
            out[indices[entry]] += share * data[entry]
    for at in range(0, n_common, 4):  # four at a time, to spare loads and stores of the sums
        w = common[rows[at]]
        x = common[rows[at + 1]]
        y = common[rows[at + 2]]
        z = common[rows[at + 3]]
        a = shares[at]
        b = shares[at + 1]
        c = shares[at + 2]
        d = shares[at + 3]
        for cell in range(len(out)):
            out[cell] += (
                a * np.float32(w[cell]) + b * np.float32(x[cell]) + c * np.float32(y[cell]) + d * np.float32(z[cell])
            )
    return out


@kernel
def _steepest(
    gradient: np.ndarray, neighbors: np.ndarray, weights: np.ndarray, tolerance: float, entering: np.ndarray
) -> int:
    """List in `entering` the inactive neighbours with the highest gradients, and return their number."""
    highest = np.empty(_ENTERING, np.float32)
    count = 0
    for candidate in range(len(neighbors)):
        slope = gradient[neighbors[candidate]]
        if slope > tolerance and weights[candidate] == 0 and (count < _ENTERING or slope > highest[-1]):
            count = min(count + 1, _ENTERING)
            at = count - 1
            while at > 0 and highest[at - 1] < slope:
                highest[at] = highest[at - 1]
                entering[at] = entering[at - 1]
                at -= 1
            highest[at], entering[at] = slope, candidate
    return count


@kernel
def _descend(gram: np.ndarray, products: np.ndarray, weights: np.ndarray, free: np.ndarray, size: int) -> int:
    """Move the weights `free[:size]` towards the least-squares solution, dropping those that reach zero on the way.

    Returns how many are left. `gram` is read only with the later of two in `free` as the row.
    """
    factor, forward, solution = np.empty((size, size)), np.empty(size), np.empty(size)
    factored = 0  # rows of the Cholesky factor that still hold. Its diagonal is inverted
    while size:
        for row in range(factored, size):
            for column in range(row + 1):
                rest = np.float64(gram[free[row], free[column]])
                for inner in range(column):
                    rest -= factor[row, inner] * factor[column, inner]
                if column < row:
                    factor[row, column] = rest * factor[column, column]
                else:
                    factor[row, row] = 1 / math.sqrt(max(rest, 0.0) + _RIDGE * gram[free[row], free[row]])
            rest = np.float64(products[free[row]])
            for inner in range(row):
                rest -= factor[row, inner] * forward[inner]
            forward[row] = rest * factor[row, row]
        for row in range(size):
            solution[row] = forward[row]
        step = 1.0
        for row in range(size - 1, -1, -1):
            value = solution[row] = solution[row] * factor[row, row]
            for inner in range(row):
                solution[inner] -= factor[row, inner] * value
            if value < 0:
                step = min(step, weights[free[row]] / (weights[free[row]] - value))
        kept = 0
        factored = size
        for row in range(size):
            weights[free[row]] += step * (solution[row] - weights[free[row]])
            if solution[row] <= 0 and weights[free[row]] < 1e-12:
                weights[free[row]] = 0
                factored = min(factored, row)
            else:
                free[kept] = free[row]
                kept += 1
        if kept == size:
            break
        size = kept
    return size
