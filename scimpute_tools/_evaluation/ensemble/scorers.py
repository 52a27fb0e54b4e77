"""Reducing a member's answer to sums, which add up over rounds: sums × parts of the cells × genes.

The first three sums count the values that were hidden, compared and filled. The others depend on the criterion.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from ..._numerics.sparse import column_sums, membership, row_sums, with_data
from ..._numerics.workers import Workers
from ..recovery import HiddenValues
from ..trial import Trial
from .scores import N_PARTS

#: As in `tl.assess`, a member is forgiven one common factor on all its fills of UMIs. But its values go into the
#: result as they are, so that factor is at most this.
MAX_BIAS = 1.5


class RecoveryScorer:
    """`tl.assess`'s recovery, gene by gene. The further sums are the gain, and that of a perfect answer."""

    def __init__(self, trial: Trial, genes: np.ndarray, part_of: np.ndarray, workers: Workers) -> None:
        self.hidden, self.genes, self.workers = HiddenValues(trial), genes, workers
        self.place = part_of[self.hidden.cell] * trial.n_real + self.hidden.gene
        self.n_hidden, values = self._by_part(None), self.hidden.values
        # Every zero is compared, whether or not something is hidden there.
        detections = (membership(part_of, N_PARTS) @ self.hidden.measured)[:, genes].toarray()
        self.n_zeros = np.bincount(part_of, minlength=N_PARTS)[:, None] - detections
        if (baseline := self.hidden.baseline) is None:
            self.possible = self._by_part(self.hidden.possible)
        else:
            self.possible = self._likelihood_gain(values, baseline.hidden_totals)

    def answer(self, values: np.ndarray | sp.csr_matrix) -> np.ndarray:
        """`values` is a member's result, on the user's scale."""
        hidden = self.hidden
        blocks = self.workers.map(lambda cells: hidden.summed(hidden.fills_in(values, cells), cells), hidden.blocks)
        fills, totals = hidden.joined(blocks)
        filled = totals.sum(axis=0)
        if (baseline := hidden.baseline) is None:
            gain = self._by_part(hidden.pattern_gains(fills, totals))
        else:
            bias = np.clip(np.nan_to_num(baseline.bias(filled), nan=1), 1 / MAX_BIAS, MAX_BIAS)
            gain = self._likelihood_gain(*baseline.prediction(fills / bias, filled / bias))
        return np.array([self.n_hidden, self.n_zeros, self.n_zeros * (filled[self.genes] > 0), gain, self.possible])

    def control(self) -> np.ndarray:
        """Recovery is what is gained beyond a gene's mean and a cell's depth, so those gain nothing."""
        return np.array([self.n_hidden, self.n_zeros, self.n_zeros, np.zeros_like(self.possible), self.possible])

    def _likelihood_gain(self, predicted: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Of a Poisson prediction over the baseline's. `totals` are its sums over each gene's zeros."""
        baseline = self.hidden.baseline
        assert baseline is not None
        at_hidden = self._by_part(self.hidden.values * np.log(predicted / baseline.expected))
        return at_hidden - (totals - baseline.totals)[self.genes] / N_PARTS

    def _by_part(self, weights: np.ndarray | None) -> np.ndarray:
        sums = np.bincount(self.place, weights, N_PARTS * self.hidden.trial.n_real)
        return sums.reshape(N_PARTS, -1)[:, self.genes].astype(np.float64)


class ErrorScorer:
    """For the error and the correlation. The further sums total x, x², y, y² and xy of answer x and truth y.

    Molecules are compared at every zero, whether or not something is hidden there. Masked entries are compared alone.
    """

    def __init__(self, trial: Trial, genes: np.ndarray, part_of: np.ndarray, workers: Workers) -> None:
        self.trial, self.genes, self.workers = trial, genes, workers
        self.parts = [np.flatnonzero(part_of == part) for part in range(N_PARTS)]
        self.seen, hidden = trial.seen[:, genes], trial.hidden[:, genes]
        self.hidden = hidden - hidden.multiply(self.seen > 0)

    def answer(self, values: np.ndarray | sp.csr_matrix) -> np.ndarray:
        """`values` is a member's result, on the user's scale."""

        def predict(cells: np.ndarray) -> np.ndarray:
            block = values[cells][:, self.genes]
            block = block.toarray() if sp.issparse(block) else block
            return self.trial.signal(np.maximum(block, 0, dtype=np.float32, order="C"), cells)

        return self._sums(predict)

    def control(self) -> np.ndarray:
        """The gene's mean plus the cell's offset, in logarithms. For molecules, that is mean times depth."""
        seen, depth = self.trial.seen, self.trial.depth
        totals = column_sums(seen)
        if self.trial.molecules:
            rates = (totals[self.genes] / depth.sum(dtype=np.float64)).astype(np.float32)
            return self._sums(lambda cells: np.outer(depth[cells], rates))
        means = totals / seen.getnnz(axis=0).clip(1)
        offsets = row_sums(with_data(seen, seen.data - means[seen.indices])) / seen.getnnz(axis=1).clip(1)
        return self._sums(lambda cells: np.maximum(offsets[cells, None] + means[self.genes], 0))

    def _sums(self, predict: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        def of_part(cells: np.ndarray) -> np.ndarray:
            guess, hidden = predict(cells), self.hidden[cells].tocoo()
            x, y = guess[hidden.row, hidden.col].astype(np.float64), hidden.data.astype(np.float64)
            terms = np.ones_like(y), x > 0, x, x * x, y, y * y, x * y
            n_hidden, *sums = (np.bincount(hidden.col, term, len(self.genes)) for term in terms)
            n_compared = n_hidden
            if self.trial.molecules:
                seen = self.seen[cells]
                guess[seen.nonzero()] = 0
                n_compared = len(cells) - seen.getnnz(axis=0)
                sums[:3] = (term.sum(axis=0, dtype=np.float64) for term in (guess > 0, guess, guess * guess))
            return np.array([n_hidden, n_compared, *sums])

        return np.stack(self.workers.map(of_part, self.parts), axis=1)
