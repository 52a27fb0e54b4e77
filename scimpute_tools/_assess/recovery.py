"""How well the values filled in foretell the hidden molecules, as the benchmarks score it."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._engine.sparse import membership, row_sums
from .trial import Trial

#: The share of the baseline in every prediction, so that one hidden molecule at a kept zero is no catastrophe.
FLOOR = 0.05


class Baseline:
    """A gene's mean in the cell's batch, times the cell's depth. `hidden`, `cell` and `gene` list what zeros hide."""

    def __init__(
        self, trial: Trial, measured: sp.csr_matrix, hidden: np.ndarray, cell: np.ndarray, gene: np.ndarray
    ) -> None:
        batch, depth = np.unique(trial.batch, return_inverse=True)[1], row_sums(trial.seen)
        member, batch_depth = membership(batch), np.bincount(batch, depth)[:, None]
        rates = (member @ trial.seen).toarray().clip(0.5) / batch_depth
        at_zeros = batch_depth - (member @ sp.diags(depth) @ measured).toarray()
        self.hidden, self.gene, self.expected = hidden, gene, rates[batch[cell], gene] * depth[cell]
        #: Per gene, summed over its zeros.
        self.totals, self.hidden_totals = (rates * at_zeros).sum(axis=0), np.bincount(gene, hidden, trial.n_real)

    def score(self, fills: np.ndarray, filled: np.ndarray) -> tuple[float, float]:
        """Recovery and bias, from the `fills` over the hidden values and each gene's total fill."""
        claimed = filled > 0  # a gene that was left alone is scored as the baseline
        found = self.hidden_totals[claimed].sum()
        if not found:
            return 0.0, np.nan
        bias = filled.sum() / found
        guess = np.where(claimed[self.gene], (1 - FLOOR) * fills / bias + FLOOR * self.expected, self.expected)
        total = (1 - FLOOR) * found + self.totals @ np.where(claimed, FLOOR, 1)
        flat = self._deviance(self.expected * self.hidden.sum() / self.totals.sum(), self.hidden.sum())
        return 1 - self._deviance(guess, total) / max(flat, 1e-9), bias

    def _deviance(self, expected: np.ndarray, total: float) -> float:
        return float(self.hidden @ np.log(self.hidden / expected) + total - self.hidden.sum())
