"""Agreement of partitions and of embeddings, and errors per gene. Values are taken as they are: the papers use logs."""

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from numpy.typing import ArrayLike

from .._anndata.arguments import groups_of, open_matrix
from .._docs import documented
from .._engine.matrix import block_rows
from .._jit import kernel
from .._numerics.sparse import column_sums, membership
from .._numerics.workers import Workers, slices

_QUARTILES = ["Q1", "Q2", "Q3", "Q4"]


def ari(labels: ArrayLike, clusters: ArrayLike) -> float:
    """The adjusted Rand index: 1 for the same partition, about 0 for an unrelated one.

    Parameters
    ----------
    labels, clusters
        Each cell's known type and its cluster, in the same order.
    """
    from sklearn.metrics import adjusted_rand_score

    return float(adjusted_rand_score(*_codes(labels, clusters)))


def jaccard(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Of the pairs of cells that share a type or a cluster, the share that share both.

    Parameters
    ----------
    labels, clusters
        Each cell's known type and its cluster, in the same order.
    """
    from sklearn.metrics import pair_confusion_matrix

    pairs = pair_confusion_matrix(*_codes(labels, clusters))
    together = pairs.sum() - pairs[0, 0]
    return float(pairs[1, 1] / together) if together else 1.0


def purity(labels: ArrayLike, clusters: ArrayLike) -> float:
    """The share of cells that are of their cluster's most common type. More clusters raise it.

    Parameters
    ----------
    labels, clusters
        Each cell's known type and its cluster, in the same order.
    """
    from sklearn.metrics.cluster import contingency_matrix

    table = contingency_matrix(*_codes(labels, clusters), sparse=True)
    return float(table.max(axis=0).sum() / table.sum())


def _codes(labels: ArrayLike, clusters: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    if np.ndim(labels) != 1 or np.shape(labels) != np.shape(clusters) or np.size(labels) == 0:
        raise ValueError(
            f"labels and clusters need one value per cell each, such as two columns of obs. Their shapes are "
            f"{np.shape(labels)} and {np.shape(clusters)}."
        )
    first, second = (pd.factorize(pd.Series(values))[0] for values in (labels, clusters))
    if n_missing := np.count_nonzero((first < 0) | (second < 0)):
        raise ValueError(f"{n_missing} cells have a missing label or cluster. Leave them out.")
    return first, second


@documented
def dispersion(adata: AnnData, groupby: str, *, layer: str | None = None, n_jobs: int | None = None) -> pd.Series:
    """Each gene's pooled standard deviation within cell types, divided by its standard deviation in all cells.

    It runs from 0, where the types explain everything, to 1. Smoothing lowers it whether or not it is right.

    Parameters
    ----------
    {adata}
    groupby
        A column of `obs` with the cell types.
    {layer, n_jobs}

    Returns
    -------
    A value for each gene; NaN for a constant one.
    """
    matrix = open_matrix(adata, layer)
    groups, names = groups_of(adata, groupby, "groupby")
    sums, squares = np.zeros((len(names), adata.n_vars)), np.zeros(adata.n_vars)
    add_up = partial(_group_sums, membership(groups).tocsc())
    for own_sums, own_squares in matrix.map(add_up, np.arange(adata.n_obs), Workers(n_jobs), "Dispersion"):
        sums += own_sums
        squares += own_squares
    within = squares - (sums**2 / np.bincount(groups)[:, None]).sum(axis=0)
    overall = squares - sums.sum(axis=0) ** 2 / adata.n_obs
    ratio = within.clip(0) / np.where(overall > 1e-12 * squares, overall, np.nan)
    return pd.Series(np.sqrt(ratio), adata.var_names, name="dispersion")


def _group_sums(member: sp.csc_matrix, block: sp.csr_matrix, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    block = block.astype(np.float64)
    return (member[:, rows] @ block).toarray(), np.bincount(block.indices, block.data**2, block.shape[1])


def gene_errors(
    adata: AnnData,
    *,
    truth: str | None = "truth",
    imputed: str | None = "imputed",
    layer: str | None = None,
    filled_only: bool = True,
    min_values: int = 10,
) -> pd.DataFrame:
    """Per gene, how close imputed values are to the true ones, at the entries that were lost or masked.

    Parameters
    ----------
    adata
        Cells × genes.
    truth, imputed, layer
        The layers with the true values, the method's result and the method's input; None for `X`. An entry is scored
        if it is zero in the input and not in the truth.
    filled_only
        Score only the entries that the method filled, as the ADImpute paper does. With False, a zero that was left
        counts as an estimate of zero.
    min_values
        Genes with fewer scored entries get NaN.

    Returns
    -------
    For each gene: `n_values`, `mse`, Pearson's `correlation`, and the `quartile` of its mean in the input among the
    detected genes, from `"Q1"` (lowest) to `"Q4"`.
    """
    matrices = [open_matrix(adata, name) for name in (layer, truth, imputed)]
    totals, sums = np.zeros(adata.n_vars), np.zeros((6, adata.n_vars))
    for part in slices(adata.n_obs, block_rows(adata.n_vars)):
        given, true, filled = (matrix.take(np.arange(part.start, part.stop)) for matrix in matrices)
        totals += column_sums(given)
        scored = (true != 0) > (given != 0)
        cell, gene = (scored.multiply(filled != 0) if filled_only else scored).nonzero()
        x, y = (values.toarray()[cell, gene].astype(np.float64) for values in (true, filled))
        sums += [np.bincount(gene, term, adata.n_vars) for term in (None, x, y, x * x, y * y, x * y)]
    x, y, xx, yy, xy = sums[1:] / np.where(sums[0] >= max(min_values, 1), sums[0], np.nan)
    spread_x, spread_y = (np.where(s - m**2 > 1e-12 * s, s - m**2, np.nan) for m, s in [(x, xx), (y, yy)])
    rank = pd.Series(np.where(totals != 0, totals, np.nan)).rank(pct=True).to_numpy()
    columns = {
        "n_values": sums[0].astype(np.int64),
        "mse": (xx - 2 * xy + yy).clip(0),
        "correlation": ((xy - x * y) / np.sqrt(spread_x * spread_y)).clip(-1, 1),
        "quartile": pd.cut(rank, np.linspace(0, 1, 5), labels=_QUARTILES),
    }
    return pd.DataFrame(columns, index=adata.var_names)


def errors_by_quartile(errors: pd.DataFrame) -> pd.DataFrame:
    """For each expression quartile, the number of scored genes and their median `mse` and `correlation`.

    Parameters
    ----------
    errors
        The result of :func:`gene_errors`.
    """
    return errors.groupby("quartile", observed=False).agg(
        n_genes=("mse", "count"), mse=("mse", "median"), correlation=("correlation", "median")
    )


@documented
def distance_correlation(first: ArrayLike, second: ArrayLike, *, n_jobs: int | None = None) -> float:
    """How alike two embeddings of the same cells are, from 0 to 1, whatever their rotation, position and size.

    It is exact. No cells × cells array is formed, but the time grows with the square of the number of cells.

    Parameters
    ----------
    first, second
        Cells × dimensions, such as two entries of `obsm`. Their numbers of dimensions may differ.
    {n_jobs}
    """
    x, y = _by_dimension(first), _by_dimension(second)
    if (n := x.shape[1]) != y.shape[1]:
        raise ValueError(f"The embeddings must be of the same cells, but have {n} and {y.shape[1]} rows.")
    sums, products = np.zeros((2, n)), np.zeros((2, 2))
    for own_sums, own_products in Workers(n_jobs).stream(
        lambda part: _pair_sums(x, y, part.start, part.stop), slices(n, 512), "Distances"
    ):
        sums += own_sums
        products += own_products
    # The mean product of two doubly centred matrices follows from their own mean product and their row means.
    means = sums / n
    covariance = 2 * products / n**2 - 2 * means @ means.T / n + np.outer(means.mean(axis=1), means.mean(axis=1))
    spread = np.sqrt(covariance[0, 0] * covariance[1, 1])
    return float(np.sqrt(np.clip(covariance[0, 1] / spread, 0, 1))) if spread > 0 else 0.0


def _by_dimension(embedding: ArrayLike) -> np.ndarray:
    points = np.asarray(embedding, np.float64)
    if points.ndim not in (1, 2) or points.size == 0:
        raise ValueError(f"An embedding must be cells × dimensions, not of shape {points.shape}.")
    if not np.isfinite(points).all():
        raise ValueError("An embedding holds NaN or infinity.")
    return np.array(points.reshape(len(points), -1).T, order="C")


@kernel
def _pair_sums(x: np.ndarray, y: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Over the pairs whose later cell is in this range: each cell's summed distances, and the summed products."""
    sums, products = np.zeros((2, x.shape[1])), np.zeros((2, 2))
    a, b = np.empty(stop), np.empty(stop)
    for cell in range(start, stop):
        _distances_to_earlier(x, cell, a, sums[0])
        _distances_to_earlier(y, cell, b, sums[1])
        aa = ab = bb = 0.0
        for other in range(cell):
            aa, ab, bb = aa + a[other] * a[other], ab + a[other] * b[other], bb + b[other] * b[other]
        products[0, 0] += aa
        products[0, 1] += ab
        products[1, 1] += bb
    products[1, 0] = products[0, 1]
    return sums, products


@kernel
def _distances_to_earlier(points: np.ndarray, cell: int, out: np.ndarray, sums: np.ndarray) -> None:
    out[:cell] = 0
    for values in points:
        cell_values = values[cell]
        for other in range(cell):
            out[other] += (values[other] - cell_values) ** 2
    total = 0.0
    for other in range(cell):
        out[other] = np.sqrt(out[other])
        sums[other] += out[other]
        total += out[other]
    sums[cell] += total
