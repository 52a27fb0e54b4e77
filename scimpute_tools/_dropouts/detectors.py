"""The detectors: which zeros are dropouts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.matrix import Matrix
from .._engine.memory import require_memory
from .._engine.model import IMPUTED
from .._factors.fit import fit_factor_model
from .._factors.model import FittedModel
from .._factors.sample import common_size
from .._numerics.sparse import column_sums, per_entry, row_sums, with_data
from .._numerics.workers import Workers, spaced
from .._problems import check_choice
from .hypergeometric import IMPUTABLE, ZeroTest, fit_hypergeometric_detector
from .mixture import fit_mixture_detector

#: Standard deviations between zero and a typical gene's measured logarithms. Sequencing gives two or three.
LEAST_GAP = 5
#: Each group may ask for other genes, and each choice of genes is a copy of the model.
_KEPT_CHOICES = 4


@runtime_checkable
class Detector(Protocol):
    """It is fitted on all groups together. Were each to decide which zeros to fill, they would come to differ."""

    @property
    def status(self) -> np.ndarray:
        """Per gene: IMPUTED if some of its zeros can be dropouts, or else why none is."""

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        """Boolean, cells × `genes`: would a zero there be a dropout. Its value at a measured entry is ignored."""


#: A detector's name; a boolean mask in NumPy, scipy or dask; or a detector that was fitted on the same data.
Dropouts: TypeAlias = str | np.ndarray | sp.spmatrix | sp.sparray | Detector


@dataclass(frozen=True)
class NeighborDetector:
    """A zero stays where the factor model has the gene off, and in genes that show no structure."""

    model: FittedModel
    overall: np.ndarray  # per gene, the share of all cells that detect it
    to_detection: np.ndarray  # per gene: from its rate to minus the log of the chance of a zero, or else to a share
    stored_name: str | None = None  # that of the model, if it was not fitted in this call
    #: The model over the genes that were asked for, since every block asks for the same.
    _chosen: dict[bytes, FittedModel] = field(default_factory=dict, repr=False)

    @property
    def has_evidence(self) -> np.ndarray:
        return self.model.genes.evidence

    @property
    def status(self) -> np.ndarray:
        return np.where(self.has_evidence, IMPUTED, "no evidence")

    def detection_rate(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        """Cells × `genes`: the share of similar cells, of typical depth, that detect the gene.

        It is zero where the gene is off. A gene without evidence has one rate everywhere.
        """
        values = self._rates(cells, genes, -self.to_detection[genes] * self.has_evidence[genes])
        values = np.expm1(values, out=values) if self.model.umi else np.maximum(values, -1, out=values)
        return np.subtract(self.overall[genes] * ~self.has_evidence[genes], values, out=values)

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        return self._rates(cells, genes, self.has_evidence[genes].astype(np.float32)) > 0

    def _rates(self, cells: Cells, genes: np.ndarray, per_gene: np.ndarray) -> np.ndarray:
        if (chosen := self._chosen.get(key := genes.tobytes())) is None:
            if len(self._chosen) >= _KEPT_CHOICES:
                self._chosen.clear()
            chosen = self._chosen[key] = self.model.with_genes(genes)
        return chosen.rates(self.model.place(cells), per_gene=per_gene, keep_off=True)


def fit_neighbor_detector(joint: Dataset) -> NeighborDetector:
    return neighbor_detector(fit_factor_model(joint), joint)


def neighbor_detector(model: FittedModel, joint: Dataset, stored_name: str | None = None) -> NeighborDetector:
    is_cell = model.usable[model.known.rows] | ~model.usable.any()
    overall = (joint.cells_per_gene / len(joint)).astype(np.float32)
    if model.umi:
        phi = np.maximum(model.genes.dispersion, 1e-6)
        to_detection = np.median(model.known.size[is_cell]) * np.log1p(phi) / phi
    else:
        mean = model.genes.level * (1 + model.genes.loadings @ model.known.factors[is_cell].mean(axis=0))
        to_detection = overall / np.maximum(mean, 1e-9)
    return NeighborDetector(model, overall, to_detection.astype(np.float32), stored_name)


DETECTORS: dict[str, Callable[[Dataset], Detector]] = {
    "neighbors": fit_neighbor_detector,
    "hypergeometric": fit_hypergeometric_detector,
    "mixture": fit_mixture_detector,
}


def detector_fitter(dropouts: str | Detector) -> Callable[[Dataset], Detector | None]:
    """For `"all"`, the detector is None."""
    if not isinstance(dropouts, str):
        return lambda joint: dropouts
    if (threshold := mixture_threshold(dropouts)) is not None:
        return partial(fit_mixture_detector, threshold=threshold)
    check_choice("dropouts", dropouts, [*DETECTORS, "all"])
    return DETECTORS.get(dropouts, lambda joint: None)


def is_named(dropouts: object, name: str) -> bool:
    return isinstance(dropouts, str) and dropouts == name


def uses_neighbors(dropouts: object) -> bool:
    return is_named(dropouts, "neighbors") or isinstance(dropouts, NeighborDetector)


def mixture_threshold(dropouts: object) -> float | None:
    """The number in `"mixture:0.2"`, and None for any other kind of `dropouts`."""
    if not (isinstance(dropouts, str) and dropouts.startswith("mixture:")):
        return None
    with suppress(ValueError):
        if 0 <= (threshold := float(dropouts.removeprefix("mixture:"))) <= 1:
            return threshold
    raise ValueError(f"dropouts={dropouts!r} needs a threshold between 0 and 1, as in 'mixture:0.2'.")


@dataclass(frozen=True)
class MaskDetector:
    """The user's own mask, at one bit for each entry."""

    bits: np.ndarray  # cells × bytes
    n_genes: int

    @classmethod
    def of(cls, mask: Matrix, columns: np.ndarray | None, n_genes: int, workers: Workers) -> MaskDetector:
        """`columns` are the places of the mask's genes, if it has only some of the `n_genes`."""
        require_memory(mask.shape[0] * n_genes // 4, "The dropouts mask", "Name a detector instead.")
        pack = partial(_packed, slice(None) if columns is None else columns, n_genes)
        return cls(np.vstack(list(mask.map(pack, np.arange(mask.shape[0]), workers, "Reading the mask"))), n_genes)

    @property
    def status(self) -> np.ndarray:
        return np.full(self.n_genes, IMPUTED)

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        return np.unpackbits(self.bits[cells.rows], axis=1).take(genes, axis=1).view(bool)


def _packed(columns: np.ndarray | slice, n_genes: int, block: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
    mask = np.zeros((len(rows), n_genes), bool)
    mask[:, columns] = block.toarray()
    return np.packbits(mask, axis=1)


def gap_above_zero(joint: Dataset, test: ZeroTest) -> float:
    """How far the measured logarithms stay from zero, in standard deviations. A wide gap shows artificial zeros.

    This is the median over the genes with dropouts, once each cell's own offset is taken out. It is 0 unless those
    offsets are signal, as in logarithms that someone has put on a common scale. In counts they are depth, and a gene
    that only follows them must not be filled.
    """
    cells = joint.take(spaced(joint.rows, 500))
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
