"""Principal components of a sparse matrix, which is never centred in memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

_SPARE_AXES = 10  # they speed up the convergence of the others


@dataclass(frozen=True)
class Components:
    axes: np.ndarray  # genes × components
    centre: np.ndarray  # of the scores

    def scores(self, values: sp.csr_matrix) -> np.ndarray:
        return values @ self.axes - self.centre


def principal_components(
    values: sp.csr_matrix, n_comps: int, rng: np.random.Generator, n_iter: int = 4, guess: np.ndarray | None = None
) -> tuple[Components, np.ndarray]:
    """At most `n_comps` components and the cells' scores, by subspace iteration. `guess` is scores to start from."""
    basis = rng.standard_normal((values.shape[0], min(n_comps + _SPARE_AXES, *values.shape)), np.float32)
    if guess is not None:
        basis[:, : guess.shape[1]] = guess
    for _ in range(n_iter):
        basis = values @ (values.T @ (basis - basis.mean(axis=0)))
        basis = np.linalg.qr(basis - basis.mean(axis=0))[0]
    loadings = (values.T @ (basis - basis.mean(axis=0))).astype(np.float64)
    axes = loadings @ np.linalg.eigh(loadings.T @ loadings)[1][:, ::-1][:, :n_comps]
    axes = np.ascontiguousarray(axes / np.maximum(np.linalg.norm(axes, axis=0), 1e-30), np.float32)
    scores = values @ axes
    centre = scores.mean(axis=0)
    return Components(axes, centre), scores - centre
