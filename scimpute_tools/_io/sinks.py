"""Sinks for data whose matrices stay in their file."""

import shutil
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .._anndata.sinks import Sink
from .._engine.cells import Cells
from .._engine.disk import StripedMatrix
from .._engine.layer import Layer
from .._engine.matrix import Matrix
from .._engine.memory import size_text
from .._engine.model import Estimate, Fit
from .._numerics.sparse import dense
from .copy import Copy
from .matrices import write_blocks

#: With more groups than this, their models wait on disk.
MODELS_IN_MEMORY = 8


def require_disk(n_bytes: int, folder: Path) -> None:
    if n_bytes > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"The output would take about {size_text(n_bytes)}, and its disk has {size_text(free)} free. "
            "Write to another disk, or choose fewer genes with --genes."
        )


@dataclass(frozen=True)
class ScratchSink(Sink):
    """Keeps results in memory, but has a folder in which to sort a file's CSC matrix by cells."""

    scratch: Path  # removed afterwards

    def open(self, array: Any) -> Matrix:
        is_by_gene = hasattr(array, "group") and array.format == "csc"
        return StripedMatrix(array.group, str(self.scratch)) if is_by_gene else super().open(array)


@dataclass(frozen=True)
class ColumnSink(ScratchSink):
    """Keeps only some columns of each layer."""

    columns: np.ndarray
    layers: dict[str, np.ndarray] = field(default_factory=dict)

    def check_room(self, n_bytes: int) -> None:
        pass  # no whole layer is held

    def write(self, name: str, layer: Layer) -> None:
        self.layers[name] = np.vstack([dense(block[:, self.columns]) for block in layer.blocks()])


@dataclass(frozen=True)
class FileSink(ScratchSink):
    """Writes layers block by block into the output file, on whose disk `scratch` lies."""

    output: Copy

    def check_room(self, n_bytes: int) -> None:
        require_disk(n_bytes + (0 if self.output.draft.exists() else self.output.n_bytes), self.scratch)

    def set_aside(self, fit: Fit, n_groups: int) -> Fit:
        if n_groups <= MODELS_IN_MEMORY:
            return fit
        on_disk = _FitOnDisk(fit, self.scratch / f"model-{uuid.uuid4().hex}")
        return replace(fit, model=on_disk, layers={name: partial(on_disk.layer, name) for name in fit.layers})

    def write(self, name: str, layer: Layer) -> None:
        nnz = layer.expected_nnz()
        self.check_room(layer.n_bytes(nnz, wide_index=8))
        self._write(self.output.open_layers(name), name, layer, nnz)

    def _write(self, parent: Any, name: str, layer: Layer, nnz: int | None) -> None:
        write_blocks(parent, name, layer.blocks(), layer.shape, layer.dtype, nnz, self.output.compression)


class _FitOnDisk:
    def __init__(self, fit: Fit, path: Path) -> None:
        import joblib  # which few runs need

        joblib.dump((fit.model, fit.layers), path)
        # Copy-on-write maps count as writable arrays, which the kernels are compiled for.
        self.load, self.genes = partial(joblib.load, path, mmap_mode="c"), fit.model.genes

    def predict(self, cells: Cells) -> Estimate:
        return self.load()[0].predict(cells)

    def layer(self, name: str, cells: Cells) -> np.ndarray:
        return self.load()[1][name](cells)
