"""Does a gene vary with a PCA that was fitted without it?

The statistic is the sum, over pairs of different cells, of their similarity in the PCA times the product of their
residuals. If the gene's values are independent from cell to cell, its mean is zero however overdispersed they are. Its
variance and skewness follow from the residuals' moments, and a gamma distribution with those gives the p-value.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.special import gammaincc

from .._jit import kernel
from .._numerics.products import product, rows_of, widened
from .._numerics.sparse import membership, scale_rows, take_rows, with_data
from .._numerics.workers import slices

#: The share of genes without any structure that are taken to have some.
SIGNIFICANCE = 1e-4
#: The same for reads, whose plates of a few hundred cells would leave too few genes at the stricter level.
READ_SIGNIFICANCE = 1e-3
#: In molecules, errors in the cells' sizes could account for a rate that varies by less than this share of its mean.
MIN_VARIATION = 0.08
#: Values are capped at this many times the gene's usual non-zero.
SPIKE = 3.0


def with_evidence(
    by_gene: sp.csr_matrix,
    genes: np.ndarray,
    size: np.ndarray,
    points: np.ndarray,
    group: np.ndarray,
    log_depth: np.ndarray | None,
    error_share: float,
) -> np.ndarray:
    """Those of `genes` that pass one of the two forms of the test, each at half this share of the level."""
    level = (SIGNIFICANCE if log_depth is None else READ_SIGNIFICANCE) * error_share / 2
    similarity = Similarity.of(points, size, group, log_depth)
    pvalues = structure_pvalues(by_gene, genes, similarity)
    if (near := (pvalues >= level) & (pvalues < 0.2)).any():
        pvalues[near] = structure_pvalues(by_gene, genes[near], similarity, leading=True)
    return genes[pvalues < level]


@dataclass(frozen=True)
class Similarity:
    """The cells' components, without what does not count: their groups, and for logarithms their depth."""

    points: np.ndarray
    squares: np.ndarray  # along the principal axes of the points, rising
    rotation: np.ndarray  # to those axes
    size: np.ndarray  # with a mean of one
    group: np.ndarray
    umi: bool

    @classmethod
    def of(cls, points: np.ndarray, size: np.ndarray, group: np.ndarray, log_depth: np.ndarray | None) -> Similarity:
        """`log_depth` is given for logarithms only."""
        size = size / size.mean(dtype=np.float64)
        group = np.unique(group, return_inverse=True)[1].astype(np.uint32)
        points = _adjusted(points, size, group, log_depth)
        squares, rotation = np.linalg.eigh((points.T @ points).astype(np.float64))
        real = squares > max(1e-6 * squares[-1], 1e-8)
        return cls(points, squares[real], rotation[:, real], size, group, log_depth is None)

    def factors(self, leading: bool) -> tuple[np.ndarray, np.ndarray]:
        """Cells × components whose product with itself is the similarity, and that matrix's eigenvalues."""
        squares = self.squares
        # The weakest component shows how much of each is noise.
        strengths = (1 - 0.8 * squares[:1] / squares) ** 2 * (squares / squares[-1:] if leading else 1)
        return self.points @ (self.rotation * np.sqrt(strengths / squares)).astype(np.float32), strengths


def structure_pvalues(
    by_gene: sp.csr_matrix, genes: np.ndarray, similarity: Similarity, leading: bool = False
) -> np.ndarray:
    """A p-value for the rows `genes` of `by_gene`.

    With `leading`, components count by their variance, which suits faint genes that follow the main types. Otherwise
    all count alike, as rare types need.
    """
    size, group = similarity.size, similarity.group
    factors, strengths = similarity.factors(leading)
    if len(strengths) == 0:
        return np.ones(len(genes))
    leverage = np.einsum("ij,ij->i", factors, factors).astype(np.float64)
    group_size = np.bincount(group, size)
    # A residual from its own group's mean is too small, by the cell's share of that group.
    weight = np.sqrt(leverage / size / np.maximum(1 - size / group_size[group], 0.01))
    zero = -size * weight
    at_zero = np.array(
        [np.bincount(group, power) for power in (zero**2, zero**2 * zero, (zero**2) ** 2, (zero**2 * zero) ** 2)]
    )
    table = widened(factors / np.sqrt(size, dtype=np.float32)[:, None])
    arguments = size.astype(np.float32), weight, group, group_size, at_zero
    sums = np.empty((5, len(genes)))
    explained = np.empty(len(genes))
    for part in slices(len(genes), 1024):  # few enough to stay in the cache
        values = take_rows(by_gene, genes[part])
        capped = with_data(values, np.empty(values.nnz, np.float32))
        sums[:, part] = _cap_and_sum(*rows_of(values), *arguments, capped.data)
        # The table is orthogonal to the expected values, so only the non-zeros enter this product.
        explained[part] = np.square(product(capped, table), dtype=np.float64).sum(axis=1)
    means, second, third, fourth, sixth = sums
    statistic = explained - second

    # Sums over the pairs, and the triples, of different cells.
    pairs = (strengths**2).sum() - (leverage**2).sum()
    variance = 2 * pairs * (second**2 - fourth) / (leverage.sum() ** 2 - (leverage**2).sum())
    triples = 8 * (strengths**3).sum() * (second**3 - 3 * second * fourth + 2 * sixth) / leverage.sum() ** 3
    cumulant = np.maximum(triples, 0) + 4 * _mean_cubed_cosine(factors, leverage) * np.maximum(third**2 - sixth, 0)

    usable = (variance > 0) & (cumulant > 0) & (second > 1e-8 * means**2 * leverage.sum())
    if similarity.umi:
        usable &= statistic > (MIN_VARIATION * means) ** 2 * len(size)
    variance, cumulant = np.where(usable, variance, 1), np.where(usable, cumulant, 1)
    shape, rate = 4 * variance**3 / cumulant**2, 2 * variance / cumulant
    return np.where(usable, gammaincc(shape, np.maximum(shape + rate * statistic, 0)), 1.0)


def _adjusted(points: np.ndarray, size: np.ndarray, group: np.ndarray, log_depth: np.ndarray | None) -> np.ndarray:
    members = membership(group)
    means = scale_rows(with_data(members, size[members.indices]), 1 / np.bincount(group, size))
    points = np.subtract(points, (means @ points).astype(np.float32)[group], dtype=np.float32)
    # The lengths are winsorised, so that no single pair of cells can decide the test.
    lengths = np.sqrt(np.einsum("ij,ij->i", points, points))[:, None]
    points /= np.maximum(lengths, max(np.quantile(lengths, 0.8), 1e-6))
    points -= product(means, points)[group]
    points *= np.sqrt(size, dtype=np.float32)[:, None]
    if log_depth is not None:
        nuisance = np.vander(log_depth - log_depth.mean(), 4)[:, :-1]
        nuisance = (nuisance - (means @ nuisance)[group]) * np.sqrt(size)[:, None]
        points -= nuisance @ np.linalg.lstsq(nuisance, points, rcond=1e-6)[0]
    return points


def _mean_cubed_cosine(factors: np.ndarray, leverage: np.ndarray) -> float:
    step = 1 + len(factors) // 400
    directions = factors[::step] / np.sqrt(leverage[::step, None] + 1e-30, dtype=np.float32)
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, 0)
    return max(float((cosines * cosines * cosines).mean()), 0.0)


@kernel
def _cap_and_sum(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    size: np.ndarray,
    weight: np.ndarray,
    group: np.ndarray,
    group_size: np.ndarray,
    at_zero: np.ndarray,
    capped: np.ndarray,
) -> np.ndarray:
    """Writes `capped`. Returns each gene's mean, and its sums of residual × weight to the power 2, 3, 4 and 6.

    `at_zero` has those sums in each group for a gene of mean 1, were it zero everywhere.
    """
    sums = np.empty((5, len(indptr) - 1))
    means = np.empty(len(group_size))
    limits = np.empty(len(size), np.float32)
    for gene in range(len(indptr) - 1):
        start, end = indptr[gene], indptr[gene + 1]
        values, cells = data[start:end], indices[start:end]
        # One value far above the gene's other non-zeros would drown all the rest of its evidence.
        total = usual = np.float32(0)
        for entry in range(len(values)):
            total += values[entry]
        mean = np.float32(total / len(size))
        for entry in range(len(values)):
            limits[entry] = np.float32(1) + mean * size[cells[entry]]
            usual += values[entry] / limits[entry]
        usual *= np.float32(SPIKE / len(values))
        given = values
        values = capped[start:end]
        capped_total = 0.0
        for entry in range(len(values)):
            values[entry] = min(given[entry], usual * limits[entry])
            capped_total += values[entry]
        if len(means) == 1:
            means[0] = capped_total
        else:
            for number in range(len(means)):
                means[number] = 0
            for entry in range(len(values)):
                means[group[cells[entry]]] += values[entry]
        s2 = s3 = s4 = s6 = 0.0
        for number in range(len(means)):
            means[number] = rate = means[number] / group_size[number]
            s2 += at_zero[0, number] * rate**2
            s3 += at_zero[1, number] * rate**3
            s4 += at_zero[2, number] * rate**4
            s6 += at_zero[3, number] * rate**6
        for entry in range(len(values)):
            cell = cells[entry]
            zero = -means[group[cell]] * size[cell] * weight[cell]
            residual = values[entry] * weight[cell] + zero
            s2 += residual**2 - zero**2
            s3 += residual**3 - zero**3
            s4 += residual**4 - zero**4
            s6 += residual**6 - zero**6
        sums[0, gene] = capped_total / len(size)
        sums[1, gene], sums[2, gene], sums[3, gene], sums[4, gene] = s2, s3, s4, s6
    return sums
