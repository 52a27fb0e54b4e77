"""What a method hands to the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import scipy.sparse as sp

from .cells import Cells
from .dataset import Dataset

IMPUTED = "imputed"
NOT_SELECTED = "not selected"


@dataclass
class Estimate:
    """A model's answer for one block."""

    #: Cells × `Model.genes`, dense, in the units of `Cells.counts`. Zero leaves a zero. The caller may overwrite it.
    values: np.ndarray
    #: Events to count over all blocks and report in `uns`.
    tallies: dict[str, int] = field(default_factory=dict)
    #: The cells' total counts, if the model knows them better than `Cells.depth`.
    depth: np.ndarray | None = None


class Model(Protocol):
    """A cell's estimate depends on the model and that cell alone. Threads share the model, and dask pickles it."""

    @property
    def genes(self) -> np.ndarray:
        """The columns that it estimates, rising."""

    def predict(self, cells: Cells) -> Estimate: ...


@dataclass
class Fit:
    """A fitted model, and what users are told about it."""

    model: Model
    #: Per gene: IMPUTED, or a few words on why not.
    status: np.ndarray
    #: Stored as `var[f"{key_added}_{name}"]`, and likewise `varp`.
    var: dict[str, np.ndarray] = field(default_factory=dict)
    varp: dict[str, sp.csr_matrix] = field(default_factory=dict)
    #: Like `var`, but with `batch_key` the groups' values are averaged rather than kept apart.
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    #: What was chosen on the way, stored in `uns`.
    chosen: dict[str, Any] = field(default_factory=dict)
    #: Further dense layers, stored as `layers[f"{key_added}_{name}"]`: from some cells to cells × all genes.
    layers: dict[str, Callable[[Cells], np.ndarray]] = field(default_factory=dict)
    #: The name of the object's stored factor model, if that was used in place of a new one.
    stored_model: str | None = None


#: Fits one `batch_key` group. It may raise `Declined`.
Estimator = Callable[[Dataset], Fit]
#: Given all groups together, fits what they share, such as the detector, and returns the estimator for each.
Method = Callable[[Dataset], Estimator]


def status_of(genes: np.ndarray, wanted: np.ndarray, otherwise: str) -> np.ndarray:
    """A status that is IMPUTED for `genes`. The other `wanted` genes get `otherwise`."""
    status = np.where(wanted, otherwise, NOT_SELECTED).astype(object)
    status[genes] = IMPUTED
    return status
