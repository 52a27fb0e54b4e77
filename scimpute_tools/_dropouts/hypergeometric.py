"""scISR's hypergeometric test: a zero is a dropout where its gene has significantly more zeros than its cell.

A zero lies in a gene that has x zeros in n cells, and in a cell that has y zeros in m genes. Without the entry that the
two share, the gene's x - 1 zeros are compared with n - 1 draws from n + m - 1 entries, x + y - 1 of which are zero.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.model import IMPUTED
from .._jit import kernel
from .._numerics.products import rows_of
from .._numerics.sparse import column_sums, non_zeros
from .._problems import check_number

ALPHA = 0.01
#: Above this many cells, the authors' package tests the deepest ones, and decides by gene rather than by entry.
LARGE = 10_000

NOT_TESTED = "not tested"
TRAINING = "training"  # all its zeros are trustworthy
IMPUTABLE = "imputable"  # at least one is imputable
TOO_SPARSE = "too sparse"  # imputable in more than half of the cells
UNDECIDED = "undecided"

#: One pass over some cells: the results of a function of each block, in order.
Pass = Callable[[Callable[[Cells], Any]], Iterable[Any]]


@dataclass(frozen=True)
class ZeroTest:
    """The outcome of the test. Arrays are per gene, and a cell enters by its number of zeros among `compared`."""

    n_cells: int
    compared: np.ndarray  # the genes among which a cell's zeros are counted
    classes: np.ndarray
    n_zeros: np.ndarray
    n_imputable: np.ndarray
    imputable_up_to: np.ndarray  # a zero is imputable in a cell with at most this many zeros
    trustworthy_from: np.ndarray  # and trustworthy in a cell with at least this many
    by_gene: bool = False  # every zero of an imputable or undecided gene is a dropout

    @property
    def tested(self) -> np.ndarray:
        return self.classes != NOT_TESTED

    @property
    def status(self) -> np.ndarray:
        has_dropouts = np.isin(self.classes, [IMPUTABLE, UNDECIDED] if self.by_gene else [IMPUTABLE])
        return np.where(has_dropouts, IMPUTED, self.classes)

    def cell_zeros(self, cells: Cells) -> np.ndarray:
        return _cell_zeros(self.compared, cells)

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        classes = self.classes[genes]
        if self.by_gene:
            return np.tile((classes == IMPUTABLE) | (classes == UNDECIDED), (len(cells), 1))
        return self.cell_zeros(cells)[:, None] <= np.where(classes == IMPUTABLE, self.imputable_up_to[genes], -1)

    def p_values(self, cells: Cells, over: bool) -> np.ndarray:
        """Cells × genes. NaN at measured entries, and in genes that were not tested."""
        gene_zeros, column = np.unique(self.n_zeros * self.tested, return_inverse=True)
        cell_zeros, row = np.unique(self.cell_zeros(cells), return_inverse=True)
        table = p_values(gene_zeros, cell_zeros, self.n_cells, int(self.compared.sum()), over)
        table[:, gene_zeros == 0] = np.nan
        result = table[row].take(column, axis=1)
        result[cells.counts.nonzero()] = np.nan
        return result


def check_alpha(alpha: float) -> None:
    # Above one half, a zero could be both imputable and trustworthy.
    check_number("alpha", alpha, most=0.5, positive=True)


def fit_hypergeometric_detector(dataset: Dataset, alpha: float = ALPHA, force: bool = False) -> ZeroTest:
    """The test as scISR runs it, on a bounded number of cells."""
    # Which zeros are imputable follows a cell's depth, so filling by entry would sort droplet cells by depth.
    if by_gene := len(dataset) > LARGE:
        deepest = np.argsort(-dataset.genes_per_cell, kind="stable")[: working_size(len(dataset))]
        cells = dataset.take(np.sort(dataset.rows[deepest]))
    else:
        cells = dataset.sample(LARGE)
    return run_test(lambda function: [function(cells)], alpha, force, by_gene)


def run_test(over_cells: Pass, alpha: float, force: bool, by_gene: bool = False) -> ZeroTest:
    """Test every zero, in two passes and with no cells × genes array. With `force`, no gene is too sparse or faint."""
    n_cells, detections, totals = _add_up(over_cells(_gene_totals))
    detected = detections > max(2, 0.01 * n_cells)
    compared = detected & (totals > 0.1 * totals.mean())
    # Heavy dropout itself makes a gene faint. Forcing tests those as well, and changes no other gene's p-values.
    tested = detected if force else compared
    n_zeros = n_cells - detections
    distinct, which = np.unique(n_zeros * tested, return_inverse=True)
    imputable_up_to, trustworthy_from = (
        thresholds(distinct, n_cells, int(compared.sum()), float(alpha), over)[which] for over in (True, False)
    )
    count = partial(_count_zeros_up_to, compared, (imputable_up_to, trustworthy_from - 1))
    n_imputable, n_doubtful = _add_up(over_cells(count))
    n_imputable *= tested
    classes = np.select(
        [~tested, n_doubtful == 0, n_imputable == 0, (n_imputable > n_cells / 2) & (not force)],
        [NOT_TESTED, TRAINING, UNDECIDED, TOO_SPARSE],
        IMPUTABLE,
    )
    return ZeroTest(n_cells, compared, classes, n_zeros, n_imputable, imputable_up_to, trustworthy_from, by_gene)


def working_size(n_cells: int) -> int:
    """How many of `n_cells` scISR tests, and learns from."""
    return n_cells if n_cells <= LARGE else 5_000 if n_cells <= 50_000 else 10_000


def _add_up(blocks: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
    return reduce(lambda totals, block: tuple(map(add, totals, block)), blocks)


def _gene_totals(cells: Cells) -> tuple[int, np.ndarray, np.ndarray]:
    logged = cells.logged(cells.unit)
    return len(cells), column_sums(non_zeros(logged)).astype(np.int64), column_sums(logged)


def _cell_zeros(compared: np.ndarray, cells: Cells) -> np.ndarray:
    return compared.sum() - _detected_among(compared, *rows_of(cells.counts)[1:])


def _count_zeros_up_to(compared: np.ndarray, limits: tuple[np.ndarray, ...], cells: Cells) -> tuple[np.ndarray, ...]:
    """For each of `limits`, per gene: its zeros in cells that have at most so many zeros."""
    cell_zeros = _cell_zeros(compared, cells)
    ordered = np.sort(cell_zeros)
    entries = rows_of(cells.counts)[1:]
    return tuple(
        np.searchsorted(ordered, limit, side="right") - _detections_up_to(limit, cell_zeros, *entries)
        for limit in limits
    )


@kernel
def _detected_among(genes: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(indptr) - 1, np.int64)
    for cell in range(len(counts)):
        count = 0
        for gene in indices[indptr[cell] : indptr[cell + 1]]:
            count += genes[gene]
        counts[cell] = count
    return counts


@kernel
def _detections_up_to(limit: np.ndarray, cell_zeros: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(limit), np.int64)
    for cell in range(len(cell_zeros)):
        for gene in indices[indptr[cell] : indptr[cell + 1]]:
            counts[gene] += cell_zeros[cell] <= limit[gene]
    return counts


@kernel
def p_values(gene_zeros: np.ndarray, cell_zeros: np.ndarray, n_cells: int, n_genes: int, over: bool) -> np.ndarray:
    """`cell_zeros` × `gene_zeros`: the p-value that zeros are over-represented in the gene, or under-represented."""
    table = np.empty((len(cell_zeros), len(gene_zeros)))
    for row in range(len(cell_zeros)):
        for column in range(len(gene_zeros)):
            table[row, column] = _p_value(gene_zeros[column], cell_zeros[row], n_cells, n_genes, over)
    return table


@kernel
def thresholds(gene_zeros: np.ndarray, n_cells: int, n_genes: int, alpha: float, over: bool) -> np.ndarray:
    """Per gene, the y at which significance ends. It holds up to that y if `over`, and otherwise from that y on.

    Both p-values are monotone in y, so bisection finds it. Where no y is significant, it is -1 or `n_genes` + 1.
    """
    found = np.empty(len(gene_zeros), np.int64)
    for gene in range(len(gene_zeros)):
        low = -1
        high = n_genes + 1
        while high - low > 1:
            middle = (low + high) // 2
            if (_p_value(gene_zeros[gene], middle, n_cells, n_genes, over) < alpha) == over:
                low = middle
            else:
                high = middle
        found[gene] = low if over else high
    return found


@kernel
def _p_value(x: int, y: int, n: int, m: int, over: bool) -> float:
    return _upper_tail(x - 1, n - x, y, m - y) if over else _upper_tail(n - x, x - 1, m - y, y)


@kernel
def _upper_tail(a: int, b: int, c: int, d: int) -> float:
    """Among the tables with the margins of [[a, b], [c, d]], the probability of a first entry of at least `a`."""
    if a <= 0 or d <= 0:
        return 1.0
    # Only the tail that leads away from the mean is summed: its terms shrink, and a tiny sum keeps its precision.
    if a * d > b * c:
        return _outward_sum(a, b, c, d)
    return 1 - _outward_sum(b + 1, a - 1, d - 1, c + 1)


@kernel
def _outward_sum(a: int, b: int, c: int, d: int) -> float:
    log_first = _log_choose(a + b, a) + _log_choose(c + d, c) - _log_choose(a + b + c + d, a + c)
    total = term = 1.0
    for step in range(min(b, c)):
        term *= (b - step) * (c - step) / ((a + step + 1.0) * (d + step + 1.0))
        total += term
        if term < 1e-13 * total:
            break
    return math.exp(log_first + math.log(total))


@kernel
def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1.0) - math.lgamma(k + 1.0) - math.lgamma(n - k + 1.0)
