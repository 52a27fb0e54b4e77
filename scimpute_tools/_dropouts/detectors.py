"""The detectors: which zeros are dropouts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.matrix import Matrix
from .._engine.memory import require_memory
from .._engine.model import IMPUTED
from .._numerics.workers import Workers
from .._problems import check_choice
from .hypergeometric import fit_hypergeometric_detector
from .mixture.fit import fit_mixture_detector
from .neighbors import NeighborDetector, fit_neighbor_detector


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
