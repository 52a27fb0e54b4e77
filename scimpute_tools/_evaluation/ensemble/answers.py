"""The members' finished answers, as models that the engine can merge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..._engine.cells import Cells
from ..._engine.model import Estimate, Model


@dataclass(frozen=True)
class Answer:
    genes: np.ndarray
    rows: np.ndarray  # positions in the whole matrix, rising
    values: np.ndarray | sp.csr_matrix  # `rows` × `genes`, on the user's scale

    def predict(self, cells: Cells) -> Estimate:
        block: Any = self.values[np.searchsorted(self.rows, cells.rows)]
        block = np.asarray(block.toarray() if sp.issparse(block) else block, np.float32)
        return Estimate(cells.scale.undo_log(block) / cells.unit[:, None].astype(np.float32))


class Joined:
    """Models of different genes, as one."""

    def __init__(self, parts: Sequence[Model]) -> None:
        genes = np.concatenate([np.empty(0, np.int64), *(part.genes for part in parts)])
        self.parts, self.order, self.genes = parts, np.argsort(genes), np.sort(genes)

    def predict(self, cells: Cells) -> Estimate:
        return Estimate(np.hstack([part.predict(cells).values for part in self.parts]).take(self.order, axis=1))
