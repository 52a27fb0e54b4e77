"""What sets the reference's donors apart. A slide is of one person, so none of that can be predicted on it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._numerics.dense import reciprocal
from .._numerics.sparse import membership, scale_rows
from .._numerics.workers import slices

#: A difference between donors is half removed if this share of it lies within kinds of cells. One that lies between
#: kinds, as where each sample is a sorted type, is a difference between those types, and stays.
HALF_REMOVED = 0.2
#: Down to this geometric mean, donors differ in a gene's level, as they do in most genes, and none lacks it.
USUAL_CONSISTENCY = 0.85
#: The tables of a large panel take most of the memory, so they are changed for this many cells at a time.
BLOCK_CELLS = 128


@dataclass(frozen=True)
class DonorEffects:
    """The weighted least-squares fit of a level for each kind of cell, plus an effect for each donor."""

    donor: np.ndarray  # per cell
    estimator: np.ndarray  # donors × cells: a product with it gives the effects
    by_donor: sp.csr_matrix  # cells × donors, with the cells' weights
    by_kind: sp.csr_matrix
    mix: np.ndarray  # donors × kinds: each donor's share of each kind

    @classmethod
    def of(cls, donor: np.ndarray, kind: np.ndarray, weights: np.ndarray) -> DonorEffects:
        by_donor, by_kind = (scale_rows(membership(labels).T.tocsr(), weights) for labels in (donor, kind))
        table = (membership(donor) @ by_kind).toarray().astype(np.float64)
        of_donor = table.sum(axis=1)
        mix = table * reciprocal(table.sum(axis=0))
        scale = np.outer(of_donor, of_donor) ** -0.5
        within, axes = np.linalg.eigh((np.diag(of_donor) - mix @ table.T) * scale)
        inverse = (axes * (within / (within**2 + HALF_REMOVED**2))) @ axes.T * scale
        estimator = (inverse[:, donor] - (inverse @ mix)[:, kind]).astype(np.float32) * weights
        return cls(donor, estimator, by_donor, by_kind, mix)

    def remove(self, values: np.ndarray) -> None:
        """Takes the donors' effects out of cells × columns, in place."""
        effects = self.estimator @ values
        for part in slices(len(values), BLOCK_CELLS):
            values[part] -= effects[self.donor[part]]

    def blind(self, design: np.ndarray) -> None:
        """Changes a design in place, so that its product with any values is as if `remove` had been applied to them."""
        totals = membership(self.donor) @ design
        for part in slices(len(design), BLOCK_CELLS):
            design[part] -= np.dot(self.estimator[:, part].T, totals)

    def consistency(self, values: sp.csr_matrix, typical: np.ndarray) -> np.ndarray:
        """Per row of genes × cells: one if all donors have the gene alike, and near zero if some lack it.

        It follows the geometric mean of the donors' totals over what their kinds of cells hold on average. Both
        get one cell with the gene's `typical` value, so that a rare gene is not taken to be lacking.
        """
        observed = (values @ self.by_donor).toarray()
        expected = (values @ self.by_kind).toarray() @ self.mix.T
        one_cell = typical[:, None] / len(self.donor) + 1e-30
        logs = np.sum(expected * np.log((observed + one_cell) / (expected + one_cell)), axis=1)
        mean = np.exp(logs * reciprocal(expected.sum(axis=1)))
        return np.minimum(mean / USUAL_CONSISTENCY, 1).astype(np.float32)
