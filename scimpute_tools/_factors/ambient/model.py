"""What the model holds about ambient RNA."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..._numerics.sparse import take_rows


@dataclass(frozen=True)
class Ambient:
    soup: np.ndarray  # genes × runs: each gene's share of the run's ambient molecules
    only_below: np.ndarray  # per gene: it is ambient alone where the model expects under this multiple of the soup
    run: np.ndarray  # per cell of the matrix
    share: np.ndarray  # per cell: its dose, which is its number of ambient molecules, over all its molecules
    usual_share: np.ndarray  # per cell: that of similar cells, which is what the model's expectation contains
    run_names: list[str]
    run_share: np.ndarray  # per run: the mean of its cells' shares

    @classmethod
    def none(cls, n_genes: int, n_cells: int) -> Ambient:
        soup = np.zeros((n_genes, 1), np.float32)
        share = np.zeros(n_cells, np.float32)
        return cls(soup, np.zeros(n_genes, np.float32), np.zeros(n_cells, np.int32), share, share, [], np.zeros(1))

    @property
    def is_found(self) -> bool:
        return bool(self.run_names)

    @cached_property
    def by_run(self) -> np.ndarray:
        """The soup as runs × genes."""
        return np.ascontiguousarray(self.soup.T)

    def with_genes(self, places: np.ndarray) -> Ambient:
        return replace(self, soup=take_rows(self.soup, places), only_below=take_rows(self.only_below, places))
