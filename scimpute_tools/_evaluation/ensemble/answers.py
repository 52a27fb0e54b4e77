"""The members' finished answers, as models that the engine can merge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._engine.cells import Cells
from ..._engine.matrix import Matrix
from ..._engine.model import Estimate, Model
from ..._numerics.sparse import scale_rows, with_data


@dataclass(frozen=True)
class Answer:
    genes: np.ndarray
    rows: np.ndarray  # positions in the whole matrix, rising
    values: Matrix  # of `rows`, on the user's scale
    columns: np.ndarray  # of `genes` in it

    def predict(self, cells: Cells) -> Estimate:
        block = self.values.take(np.searchsorted(self.rows, cells.rows))[:, self.columns]
        block = with_data(block, cells.scale.undo_log(block.data.astype(np.float32)))
        return Estimate(scale_rows(block, 1 / cells.unit).toarray())


class Joined:
    """Models of different genes, as one."""

    def __init__(self, parts: Sequence[Model]) -> None:
        self.parts, self.genes = parts, np.sort(np.concatenate([np.empty(0, np.int64), *(own.genes for own in parts)]))

    def predict(self, cells: Cells) -> Estimate:
        values = np.empty((len(cells), len(self.genes)), np.float32)
        for part in self.parts:
            values[:, np.searchsorted(self.genes, part.genes)] = part.predict(cells).values
        return Estimate(values)
