"""Zero inflation that is plainly artificial, since the measured values come nowhere near zero."""

from dataclasses import dataclass

import numpy as np

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.model import IMPUTED
from .._factors.sample import common_size
from .._numerics.sparse import column_sums, per_entry, row_sums, with_data
from .._numerics.workers import spaced
from .hypergeometric import IMPUTABLE, ZeroTest
from .neighbors import NeighborDetector

#: Standard deviations between zero and a typical gene's measured logarithms. Sequencing gives two or three.
LEAST_GAP = 5
_CELLS = 500


def gap_above_zero(joint: Dataset, test: ZeroTest) -> float:
    """The median over the genes with dropouts, once each cell's own offset is taken out.

    It is 0 unless those offsets are signal, as in logarithms that someone has put on a common scale. In counts they are
    depth, and a gene that only follows them must not be filled.
    """
    cells = joint.take(spaced(joint.rows, _CELLS))
    if common_size(cells) is None:
        return 0.0
    logged = cells.logged(cells.unit)
    detections = logged.getnnz(axis=0)
    means = column_sums(logged) / detections.clip(1)
    deviations = with_data(logged, logged.data - means[logged.indices])
    offsets = per_entry(logged, row_sums(deviations) / np.diff(logged.indptr))
    variances = column_sums(with_data(logged, (deviations.data - offsets) ** 2)) / detections.clip(1)
    genes = (test.classes == IMPUTABLE) & (detections >= 10)
    if not genes.any() or offsets.var() < np.median(variances[genes]):
        return 0.0
    return float(np.median(means[genes] / np.sqrt(variances[genes] + 1e-12)))


@dataclass(frozen=True)
class InflatedZeros:
    """A gene whose zeros follow the cell types keeps them where it is off. In any other, the test finds them."""

    neighbors: NeighborDetector
    test: ZeroTest

    @property
    def status(self) -> np.ndarray:
        return np.where(self.neighbors.has_evidence, IMPUTED, self.test.status)

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        has_evidence = self.neighbors.has_evidence[genes]
        return np.where(has_evidence, self.neighbors.dropouts(cells, genes), self.test.dropouts(cells, genes))
