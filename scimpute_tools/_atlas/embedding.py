"""Principal components of a sparse matrix, from a chosen set of its genes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.products import aligned_zeros, product
from .._engine.sparse import per_entry, row_sums, with_data
from .signal import Signal

N_COMPONENTS = 32
POWER_ITERATIONS = 3
#: Counts are damped from about this many standard deviations on, so that single cells do not take over components.
DAMPING = 4.0


@dataclass(frozen=True)
class Features:
    """Molecule counts in units of their Poisson noise, damped. Zeros stay zeros, so the matrix stays sparse."""

    gene_scale: np.ndarray | None  # None for logarithms, which serve as they are

    def __call__(self, signal: Signal) -> sp.csr_matrix:
        values = signal.values
        if self.gene_scale is None:
            return values
        scaled = values.data / per_entry(values, signal.size)
        scaled *= self.gene_scale[values.indices]
        return with_data(values, np.log1p(scaled, out=scaled))


def fit_features(signal: Signal, by_gene: sp.csr_matrix) -> Features:
    if not signal.umi:
        return Features(None)
    typical = np.median(signal.size)
    expected = np.maximum(row_sums(by_gene), 1) * typical / signal.size.sum(dtype=np.float64)
    return Features((typical / np.sqrt(expected) / DAMPING).astype(np.float32))


@dataclass(frozen=True)
class Projection:
    axes: np.ndarray  # genes × components
    centre: np.ndarray

    def __call__(self, features: sp.csr_matrix) -> np.ndarray:
        return product(features, self.axes) - self.centre


def fit_projection(
    features: sp.csr_matrix, by_gene: sp.csr_matrix, used: np.ndarray, rng: np.random.Generator
) -> Projection:
    """Leading components of the `used` genes, by subspace iteration. `by_gene` is `features` transposed."""
    by_gene = by_gene[used]
    axes = aligned_zeros((len(used), N_COMPONENTS))
    points = rng.standard_normal((features.shape[0], N_COMPONENTS), np.float32)
    for _ in range(POWER_ITERATIONS + 1):
        axes[used] = _orthonormal(product(by_gene, _orthonormal(points - points.mean(axis=0))))
        points = product(features, axes)
    return Projection(axes, points.mean(axis=0))


def _orthonormal(vectors: np.ndarray) -> np.ndarray:
    """Left singular vectors, leading first. Beyond the rank they are zero."""
    wide = vectors.astype(np.float64)
    squares, rotation = np.linalg.eigh(wide.T @ wide)
    real = squares > max(1e-9 * squares[-1], 1e-9)
    return (wide @ (rotation * real / np.sqrt(np.where(real, squares, 1)))[:, ::-1]).astype(np.float32)
