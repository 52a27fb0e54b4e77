"""Does a gene vary with a map that was drawn without it?

The statistic is the sum, over pairs of different cells, of their similarity on the map times the product of their
residuals. If the gene's values are independent from cell to cell, its mean is zero however overdispersed they are. Its
variance and skewness follow from the residuals' moments, and a gamma distribution with those gives the p-value.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
from scipy.special import gammaincc

from .._engine.products import product
from .._engine.sparse import per_entry, row_sums, with_data
from .._jit import kernel
from .signal import Signal

#: The share of genes without any structure that are taken to have some.
SIGNIFICANCE = 0.001
#: In molecules, errors in the cells' sizes could account for a rate that varies by less than this share of its mean.
MIN_VARIATION = 0.08
#: Values are capped at this many times the gene's usual non-zero.
SPIKE = 3.0


def with_evidence(genes: np.ndarray, by_gene: sp.csr_matrix, signal: Signal, points: np.ndarray) -> np.ndarray:
    """Those of `genes` that vary with the map `points`. `by_gene` is the signal, transposed."""
    sizes = [signal.size]
    if signal.umi:
        # When an abundant gene is high by chance, all others are a smaller share of that cell. So a gene must also
        # vary against a size in which no gene counts for much.
        sizes.append(signal.values @ (1 / (1 + row_sums(by_gene) / len(points))).astype(np.float32))
    # Logarithms follow the depth in any gene, which is no evidence.
    log_depth = None if signal.umi else np.log(signal.depth)
    for size in sizes:
        genes = genes[structure_pvalues(by_gene[genes], size, points, log_depth) < SIGNIFICANCE]
    return genes


def structure_pvalues(
    by_gene: sp.csr_matrix, size: np.ndarray, points: np.ndarray, log_depth: np.ndarray | None = None
) -> np.ndarray:
    """One p-value for each row of `by_gene`. For logarithms, give `log_depth`: what follows it does not count."""
    size = size / size.mean(dtype=np.float64)
    factors, strengths = _similarity(points, size, log_depth)
    if len(strengths) == 0:
        return np.ones(by_gene.shape[0])
    leverage = (factors**2).sum(axis=1)
    by_gene = _without_spikes(by_gene, size)
    means = row_sums(by_gene) / len(size)
    # The factors are orthogonal to the expected values, so only the non-zeros enter this product.
    scores = product(with_data(by_gene, by_gene.data / np.sqrt(size)[by_gene.indices]), factors).astype(np.float64)
    second, third, fourth, sixth = _moments(by_gene.data, by_gene.indices, by_gene.indptr, means, size, leverage)
    statistic = (scores**2).sum(axis=1) - second

    # Sums over the pairs, and the triples, of different cells.
    pairs = (strengths**2).sum() - (leverage**2).sum()
    variance = 2 * pairs * (second**2 - fourth) / (leverage.sum() ** 2 - (leverage**2).sum())
    triples = 8 * (strengths**3).sum() * (second**3 - 3 * second * fourth + 2 * sixth) / leverage.sum() ** 3
    cumulant = np.maximum(triples, 0) + 4 * _mean_cubed_cosine(factors, leverage) * np.maximum(third**2 - sixth, 0)

    usable = (variance > 0) & (cumulant > 0) & (second > 1e-8 * means**2 * leverage.sum())
    if log_depth is None:
        usable &= statistic > (MIN_VARIATION * means) ** 2 * len(size)
    variance, cumulant = np.where(usable, variance, 1), np.where(usable, cumulant, 1)
    shape, rate = 4 * variance**3 / cumulant**2, 2 * variance / cumulant
    return np.where(usable, gammaincc(shape, np.maximum(shape + rate * statistic, 0)), 1.0)


def _without_spikes(by_gene: sp.csr_matrix, size: np.ndarray) -> sp.csr_matrix:
    """Cap values far above the gene's other non-zeros: one of them would drown all the rest of its evidence."""
    scale = 1 + per_entry(by_gene, row_sums(by_gene) / len(size)) * size[by_gene.indices]
    usual = row_sums(with_data(by_gene, by_gene.data / scale)) / np.diff(by_gene.indptr)
    return with_data(by_gene, np.minimum(by_gene.data, SPIKE * scale * per_entry(by_gene, usual), dtype=np.float32))


def _similarity(points: np.ndarray, size: np.ndarray, log_depth: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Cells × components whose product with itself is the similarity, and that matrix's eigenvalues."""
    points = points - size @ points / len(size)
    # Far-out cells are drawn in, so that no single pair of cells can decide the test.
    lengths = np.linalg.norm(points, axis=1, keepdims=True)
    points = points * np.sqrt(size)[:, None] / np.maximum(lengths, max(np.quantile(lengths, 0.8), 1e-6))
    nuisance = np.sqrt(size)[:, None] * (1 if log_depth is None else np.vander(log_depth - log_depth.mean(), 4))
    points = points - nuisance @ np.linalg.lstsq(nuisance, points, rcond=1e-6)[0]
    squares, rotation = np.linalg.eigh(points.T @ points)
    real = squares > max(1e-8 * squares[-1], 1e-8)
    squares, rotation = squares[real], rotation[:, real]
    # The weakest component shows how much of each is noise.
    strengths = (1 - 0.8 * squares[:1] / squares) ** 2
    return points @ (rotation * np.sqrt(strengths / squares)), strengths


def _mean_cubed_cosine(factors: np.ndarray, leverage: np.ndarray) -> float:
    step = 1 + len(factors) // 400
    directions = factors[::step] / np.sqrt(leverage[::step, None] + 1e-30)
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, 0)
    return max(float((cosines * cosines * cosines).mean()), 0.0)


@kernel
def _moments(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, means: np.ndarray, size: np.ndarray, leverage: np.ndarray
) -> np.ndarray:
    """Per gene, the sums over all cells of the 2nd, 3rd, 4th and 6th power of residual × sqrt(leverage)."""
    weight = np.sqrt(leverage / size)
    z2 = z3 = z4 = z6 = 0.0  # the sums for a gene of mean 1, were it zero everywhere
    for cell in range(len(size)):
        zero = -size[cell] * weight[cell]
        z2, z3, z4, z6 = z2 + zero**2, z3 + zero**3, z4 + zero**4, z6 + zero**6
    sums = np.empty((4, len(means)))
    for gene in range(len(means)):
        mean = means[gene]
        s2, s3, s4, s6 = z2 * mean**2, z3 * mean**3, z4 * mean**4, z6 * mean**6
        for entry in range(indptr[gene], indptr[gene + 1]):
            cell = indices[entry]
            zero = -mean * size[cell] * weight[cell]
            residual = data[entry] * weight[cell] + zero
            s2 += residual**2 - zero**2
            s3 += residual**3 - zero**3
            s4 += residual**4 - zero**4
            s6 += residual**6 - zero**6
        sums[0, gene], sums[1, gene], sums[2, gene], sums[3, gene] = s2, s3, s4, s6
    return sums
