"""An AnnData whose matrices stay in their file, and whose new layers go straight into another."""

from __future__ import annotations

import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import joblib
import numpy as np
from anndata import AnnData

from .._engine.cells import Cells
from .._engine.model import Estimate, Fit

if TYPE_CHECKING:
    from .._engine.cluster import ClusterWorkers


@dataclass(frozen=True)
class Destination:
    scratch: Path  # a folder on the output's disk, removed afterwards
    #: Given a layer's name, the group of the output to write it into. The first call copies the input.
    open_layers: Callable[[str], Any]
    input_bytes: int
    cluster: ClusterWorkers | None = None
    compression: str = "auto"  # of new layers, as `write_blocks` takes it

    def check_room(self, result_bytes: int) -> None:
        needed, free = self.input_bytes + result_bytes, shutil.disk_usage(self.scratch).free
        if needed > free:
            raise OSError(
                f"The output would take about {needed / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free. "
                "Write to another disk, or impute fewer genes with --genes."
            )

    def set_aside(self, fit: Fit) -> Fit:
        """Move a model to disk, so that memory does not grow with the number of groups."""
        path = self.scratch / f"model-{uuid.uuid4().hex}"
        joblib.dump(fit.model, path)
        return replace(fit, model=_ModelOnDisk(path, fit.model.genes))


class StreamedData(AnnData):
    """Passed to a public function, it makes that function stream."""

    destination: Destination


def destination_of(adata: AnnData) -> Destination | None:
    return adata.destination if isinstance(adata, StreamedData) else None


@dataclass(frozen=True)
class _ModelOnDisk:
    path: Path
    genes: np.ndarray

    def predict(self, cells: Cells) -> Estimate:
        # Copy-on-write maps count as writable arrays, which the kernels are compiled for.
        return joblib.load(self.path, mmap_mode="c").predict(cells)
