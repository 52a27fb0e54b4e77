"""From a cell's panel counts to the features that the reference's regressions are applied to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._numerics.components import principal_components
from .._numerics.dense import reciprocal, unit_rows
from .._numerics.neighbors import nearest, neighbor_graph
from .._numerics.products import product

N_COMPONENTS = 30
N_NEIGHBORS = 20
#: The share of a gene's value that is kept outside the slide's principal axes.
RESIDUAL = 1 / 3
#: The kernel falls by e to this power between cells at right angles.
SHARPNESS = 4


@dataclass(frozen=True)
class Denoiser:
    """Standardises the square roots of a cell's shares, and shrinks them towards the slide's principal axes."""

    centre: np.ndarray
    scale: np.ndarray
    weights: np.ndarray  # per gene: the standard deviation that it is given
    axes: np.ndarray  # genes × components
    shrinkage: np.ndarray  # per component
    rescale: np.ndarray  # per gene: restores that standard deviation

    @classmethod
    def of(cls, counts: np.ndarray, rng: np.random.Generator) -> Denoiser:
        roots = np.sqrt(as_shares(counts))
        centre, scale = roots.mean(axis=0), reciprocal(roots.std(axis=0))
        values = (roots - centre) * scale
        weights = np.maximum(communalities(values, rng), 0.01) ** 0.25
        weights /= np.sqrt(np.mean(weights**2))
        values *= weights
        axes, points = _principal_axes(values, rng)
        variance = points.var(axis=0)
        shrinkage = np.maximum(variance / (variance + 1.5), RESIDUAL)
        shrunk = RESIDUAL * values + (points * (shrinkage - RESIDUAL)) @ axes.T
        return cls(centre, scale * weights, weights, axes, shrinkage, weights * reciprocal(shrunk.std(axis=0)))

    def __call__(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The denoised values, and each cell's direction among the axes."""
        values = (np.sqrt(as_shares(counts)) - self.centre) * self.scale
        points = product(values, self.axes)
        shrunk = RESIDUAL * values + product(points * (self.shrinkage - RESIDUAL), self.axes.T)
        return shrunk * self.rescale, unit_rows(points * self.shrinkage)


class Features(NamedTuple):
    own: np.ndarray  # cells × genes, denoised
    pooled: np.ndarray  # the same, averaged over the slide's most similar cells
    kernel: np.ndarray  # cells × states: those cells' similarity to each state of the reference


@dataclass(frozen=True)
class Encoder:
    """Holds a sample of the slide's cells, the anchors, among which each cell finds its most similar."""

    denoiser: Denoiser
    directions: np.ndarray  # of the anchors
    values: np.ndarray
    kernel: np.ndarray

    @classmethod
    def of(cls, denoiser: Denoiser, counts: np.ndarray, landmarks: np.ndarray) -> Encoder:
        values, directions = denoiser(counts)
        kernel = similarity(unit_rows(values @ denoiser.axes), landmarks)
        return cls(denoiser, directions, values, kernel - kernel.mean(axis=0))

    def __call__(self, counts: np.ndarray) -> tuple[Features, sp.csr_matrix]:
        """The cells' features, and the cells × anchors weights that pooled them."""
        values, directions = self.denoiser(counts)
        n_anchors = len(self.directions)
        n_neighbors = min(N_NEIGHBORS, 1 + n_anchors // N_NEIGHBORS)
        graph = neighbor_graph(nearest(directions, self.directions, n_neighbors)[0], n_anchors)
        graph.data /= n_neighbors
        return Features(values, product(graph, self.values), product(graph, self.kernel)), graph


def similarity(directions: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    exponents = directions @ (SHARPNESS * landmarks.T)
    return np.exp(exponents, out=exponents)


def communalities(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Per standardised gene, the share of its variance that it has in common with the others."""
    axes, points = _principal_axes(values, rng)
    variance = np.maximum(points.var(axis=0), 1)
    return axes**2 @ ((variance - 1) ** 2 / variance)


def as_shares(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), np.float32(1e-30))


def _principal_axes(values: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    components, points = principal_components(values, min(N_COMPONENTS, values.shape[1] // 2), rng, n_rounds=2)
    return components.axes, points
