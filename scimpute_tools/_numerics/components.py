"""Principal components by randomised subspace iteration (Halko et al. 2011). Centring is implicit."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .products import STRIP, aligned_zeros, product
from .sparse import transposed
from .workers import Workers

_OVERSAMPLING = 10  # further axes, which speed up the convergence of the others


@dataclass(frozen=True)
class Components:
    axes: np.ndarray  # genes × components
    centre: np.ndarray  # of the scores

    def scores(self, values: sp.csr_matrix) -> np.ndarray:
        return product(values, self.axes) - self.centre


def principal_components(
    values: sp.csr_matrix | np.ndarray,
    n_comps: int,
    rng: np.random.Generator,
    n_rounds: int = 4,
    *,
    n_spare: int = _OVERSAMPLING,
    guess: np.ndarray | None = None,
    workers: Workers | None = None,
) -> tuple[Components, np.ndarray]:
    """At most `n_comps` components and the rows' scores; zero beyond the rank. `guess` is scores to start from."""
    width = n_comps + n_spare
    if isinstance(values, np.ndarray):
        by_column = values.T
    else:
        by_column, width = transposed(values, workers or Workers(1)), width + -width % STRIP  # whole strips come free
    start = rng.standard_normal((values.shape[0], min(width, *values.shape)), np.float32)
    if guess is not None:
        start[:, : guess.shape[1]] = guess
    axes, points = leading_subspace(values, by_column, start, n_rounds, workers)
    rotation = np.ascontiguousarray(principal_rotation(points)[1][:, :n_comps], np.float32)
    scores = points @ rotation
    centre = scores.mean(axis=0, dtype=np.float64).astype(np.float32)
    return Components(axes @ rotation, centre), scores - centre


def leading_subspace(
    by_row: sp.csr_matrix | np.ndarray,
    by_column: sp.csr_matrix | np.ndarray,
    start: np.ndarray,
    n_rounds: int,
    workers: Workers | None = None,
    is_used: np.ndarray | None = None,
    excluded: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Axes, and the rows' uncentred points on them, from the points `start`. `is_used` masks the columns.

    `by_column` is the transposed matrix, since each sparse product is fastest along rows. The axes are orthogonal to
    the `excluded` ones, columns × any number.
    """
    used = None if is_used is None else np.flatnonzero(is_used)
    columns = slice(None) if used is None else used
    forbidden = None if excluded is None else orthonormal(excluded[columns])
    axes = aligned_zeros((by_row.shape[1], start.shape[1]))
    points = start
    for _ in range(n_rounds):
        loadings = _times(by_column, orthonormal(points - points.mean(axis=0)), workers, used)
        if forbidden is not None:
            loadings -= forbidden @ (forbidden.T @ loadings)
        axes[columns] = orthonormal(loadings)
        points = _times(by_row, axes, workers)
    return axes, points


def _times(
    matrix: sp.csr_matrix | np.ndarray, table: np.ndarray, workers: Workers | None, rows: np.ndarray | None = None
) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return (matrix if rows is None else matrix[rows]) @ table
    return product(matrix, table, workers, rows)


def principal_rotation(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The falling variances along the principal axes of points in few dimensions, and those axes as columns."""
    variances, rotation = np.linalg.eigh(np.atleast_2d(np.cov(points.T, ddof=int(len(points) > 1))))
    return variances[::-1], rotation[:, ::-1]


def residuals(values: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Of each column's least-squares regression on the covariates and an intercept, in float64."""
    basis = orthonormal(covariates - covariates.mean(axis=0, dtype=np.float64))
    centred = values - values.mean(axis=0, dtype=np.float64)
    return centred - basis @ (basis.T @ centred)


def orthonormal(vectors: np.ndarray) -> np.ndarray:
    """Left singular vectors, leading first. Beyond the rank, as far as the type can tell it, they are zero."""
    relative, absolute = (1e-12, 1e-20) if vectors.dtype == np.float64 else (3e-7, 1e-9)
    squares, rotation = np.linalg.eigh((vectors.T @ vectors).astype(np.float64))
    real = squares > max(relative * squares[-1], absolute)
    return vectors @ (rotation * real / np.sqrt(np.where(real, squares, 1)))[:, ::-1].astype(vectors.dtype)
