"""What the panel's held-out genes tell: how to blend the estimates, and how far to believe each gene and cell."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from .._numerics.components import orthonormal
from .._numerics.dense import correlations, reciprocal, unit_rows, z_scores

#: Every way to share out ten tenths among three estimates, so that each has some.
BLENDS = np.array([shares for shares in product(range(1, 9), repeat=3) if sum(shares) == 10], np.float32) / 10

#: Shuffled references transfer up to half of this share. Below it, no gene is called reliable.
MIN_TRANSFERRED = 0.2
#: The most of the panel's mean correlation that is put down to its choice. Imprecise strengths give an intercept too.
MAX_OF_CHOICE = 1 / 3


class Scores(NamedTuple):
    """Per held-out gene."""

    r: np.ndarray  # between the square roots of the predicted and the measured rates
    r_chance: np.ndarray  # the same for the mean of all predictors: cells that detect more genes detect any gene more
    r_own: np.ndarray  # the same for a regression that was trained on the gene itself, on this slide
    strength: np.ndarray
    evidence: np.ndarray

    @property
    def earned(self) -> np.ndarray:
        """The correlations that took a reference to reach. Negative ones stay, so that luck cancels."""
        return np.where(np.abs(self.r) > self.r_chance, self.r, 0)

    @property
    def transferred(self) -> float:
        """The share of what can be predicted on this slide that the reference does predict."""
        return float(np.clip(self.earned.mean() / max(self.r_own.mean(), 1e-9), 0, 1))

    @property
    def of_choice(self) -> float:
        """The part of the panel's correlations that is due to its genes having been chosen for this slide.

        A gene of no strength should reach nothing. Genes that were picked because they vary here do, and that
        intercept does not carry over to other genes. It is shrunk by its error, as by James and Stein.
        """
        design = np.c_[np.ones(len(self.r)), self.strength]
        inverse = np.linalg.pinv(design)
        fitted = inverse @ self.earned
        variance = np.var(self.earned - design @ fitted, ddof=2) * np.sum(inverse[0] ** 2)
        if fitted[0] <= np.sqrt(variance):
            return 0.0
        return float(min(fitted[0] - variance / fitted[0], MAX_OF_CHOICE * self.earned.mean()))

    def reliability(self, strength: np.ndarray, on_panel: np.ndarray | bool) -> np.ndarray:
        """The correlation to expect of genes of this `strength`."""
        if self.transferred < MIN_TRANSFERRED:
            return np.zeros_like(strength)
        of_others = self._curve(self.earned - self.of_choice, strength)
        return np.where(on_panel, self._curve(self.earned, strength), of_others)

    def _curve(self, reached: np.ndarray, strength: np.ndarray) -> np.ndarray:
        """A parabola that rises from the origin, fitted to what the held-out genes `reached`."""
        slope, curve = nnls(np.c_[self.strength, self.strength**2].astype(float), reached.astype(float))[0]
        return np.clip(slope * strength + curve * strength**2, 0, self.earned.max())


def blend_scores(parts: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """For each of BLENDS, the sum over the genes of the correlation between the blend of `parts` and `measured`."""
    parts = parts - parts.mean(axis=1, keepdims=True)
    among = np.einsum("acg,bcg->abg", parts, parts) / len(measured)
    variance = np.einsum("wa,wb,abg->wg", BLENDS, BLENDS, among).clip(0)
    return np.sum(BLENDS @ np.mean(parts * z_scores(measured), axis=1) * reciprocal(np.sqrt(variance)), axis=1)


def own_correlations(points: np.ndarray, measured: np.ndarray) -> np.ndarray:
    """Of the least-squares fit of each measured gene to the points, adjusted for its degrees of freedom."""
    basis = orthonormal(points - points.mean(axis=0))
    explained = correlations(basis @ (basis.T @ measured), measured) ** 2
    by_chance = points.shape[1] / (len(points) - 1)
    return np.sqrt(np.maximum(explained - by_chance, 0) / max(1 - by_chance, 0.1))


def unlike_any(pooled: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Per cell: does no state of the reference explain how its similar cells differ from the slide's mean.

    That is so if the closest explains under a sixth of what it does in well-matched cells; or under a third of the
    difference, where what is left is twice the usual.
    """
    explained = (unit_rows(pooled) @ unit_rows(centroids).T).max(axis=1).clip(0) ** 2
    left = (1 - explained) * np.sum(pooled**2, axis=1)
    return (explained < np.quantile(explained, 0.9) / 6) | ((explained < 1 / 3) & (left > 2 * np.median(left)))
