"""How well the values filled in predict held-out ones, by Poisson and multinomial log-likelihood."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.matrix import block_rows
from .._numerics.sparse import membership, non_zeros, row_sums
from .._numerics.workers import Workers, slices
from .trial import Trial

#: The weight of the null model in every prediction, which keeps the deviance finite at a zero that was not filled.
NULL_WEIGHT = 0.05
#: The same for the pattern: the weight of a uniform distribution.
UNIFORM_WEIGHT = 0.1


class Fills(NamedTuple):
    """The signal that an answer has at the real genes' zeros."""

    at_hidden: np.ndarray  # for each of `HiddenValues.values`
    by_band: np.ndarray  # bands of depth × genes
    by_gene: np.ndarray
    by_cell: np.ndarray  # if asked for, two rows: each cell's total, and how many of its zeros were filled


class HiddenValues:
    """What lies behind a trial's zeros, and how well some fills say where it lies.

    The *pattern* asks where, among a gene's zeros in cells of one batch and of similar depth, the hidden signal lies.
    So a method earns nothing for knowing a gene's mean or a cell's depth, and loses nothing for its scale.
    The *null model*, for molecules only, is a gene's rate in the batch times the cell's depth.
    """

    def __init__(self, trial: Trial, workers: Workers) -> None:
        self.trial = trial
        self.workers = workers
        self.measured = non_zeros(trial.observed)
        self.band = trial.depth_bands(40, 8)
        step = block_rows(4 * trial.n_real)
        bands = [np.flatnonzero(self.band == number) for number in range(self.band.max() + 1)]
        self.blocks = [cells[part] for cells in bands for part in slices(len(cells), step)]
        self.behind_zeros = trial.hidden - trial.hidden.multiply(self.measured)
        order = np.concatenate(self.blocks)
        entries = self.behind_zeros[order].tocoo()
        self.values = entries.data.astype(np.float64)
        self.cell = order[entries.row]
        self.gene = entries.col
        self.place = self.band[self.cell] * trial.n_real + self.gene
        self.size = trial.size[self.cell]
        #: Bands × genes: the sizes of the cells with a zero, summed.
        self.exposure = self._at_zeros(self.band, trial.size.astype(np.float64)).clip(1e-9)
        self.flat = self.size / self.exposure.take(self.place)
        perfect = self.values / np.bincount(self.place, self.values)[self.place]
        #: Per hidden value, the gain in the pattern of a perfect answer.
        self.possible = self.values * np.log(perfect / self.flat)
        self.totals = self.by_gene(self.values)
        if trial.molecules:
            batch = np.unique(trial.batch, return_inverse=True)[1]
            depth = row_sums(trial.observed)
            rates = (membership(batch) @ trial.observed).toarray().clip(0.5) / np.bincount(batch, depth)[:, None]
            self.null = rates[batch[self.cell], self.gene] * depth[self.cell]
            self.null_totals = (rates * self._at_zeros(batch, depth)).sum(axis=0)

    def _at_zeros(self, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Labels × genes: the summed weights of the cells that have a zero."""
        at_measured = (membership(labels) @ sp.diags(weights) @ self.measured).toarray()
        return np.bincount(labels, weights)[:, None] - at_measured

    def by_gene(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.gene, values, self.trial.n_real)

    def fills(self, answer: np.ndarray | sp.csr_matrix, by_cell: bool = False) -> Fills:
        """`answer` is on the user's scale, in the shape of `Trial.given`."""
        trial = self.trial
        per_cell = np.zeros((2, len(self.band)))
        if answer is trial.given:
            return Fills(0 * self.values, 0 * self.exposure, np.zeros(trial.n_real), per_cell)

        def read(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            block = trial.signal(answer[cells], cells)[:, : trial.n_real]
            block[trial.observed[cells].nonzero()] = 0
            if by_cell:
                per_cell[:, cells] = block.sum(axis=1), np.count_nonzero(block > 0, axis=1)
            return block[self.behind_zeros[cells].nonzero()], block.sum(axis=0)

        at_hidden, totals = zip(*self.workers.map(read, self.blocks), strict=True)
        by_band = membership(self.band[[cells[0] for cells in self.blocks]]) @ np.array(totals, np.float64)
        return Fills(np.concatenate(at_hidden, dtype=np.float64), by_band, by_band.sum(axis=0), per_cell)

    def pattern_gains(self, fills: Fills) -> np.ndarray:
        """Per hidden value, the log-likelihood ratio of the fills against a spread in proportion to cell size."""
        even = UNIFORM_WEIGHT / (1 - UNIFORM_WEIGHT) * fills.by_gene / self.exposure.sum(axis=0)
        even[even == 0] = 1  # a gene that was left alone
        totals = (fills.by_band + even * self.exposure).take(self.place)
        predicted = (fills.at_hidden + even[self.gene] * self.size) / totals
        return np.where(fills.by_band.take(self.place) > 0, self.values * np.log(predicted / self.flat), 0)

    def bias(self, fills: Fills) -> float:
        """The total fill over what it should be, in the genes that were filled."""
        found = self.totals[fills.by_gene > 0].sum()
        return fills.by_gene.sum() / found if found else np.nan

    def prediction(self, fills: Fills, bias: float) -> tuple[np.ndarray, np.ndarray]:
        """At each hidden value, and per gene over all its zeros. A gene that was left alone gets the null model."""
        weight = (1 - NULL_WEIGHT) / bias
        floor = np.where(fills.by_gene > 0, NULL_WEIGHT, 1)
        at_hidden = weight * fills.at_hidden + floor[self.gene] * self.null
        return at_hidden, weight * fills.by_gene + floor * self.null_totals

    def deviance_explained(self, fills: Fills) -> float:
        """Beyond the null model, once the bias is taken out of both."""
        if np.isnan(bias := self.bias(fills)):
            return 0.0
        predicted, totals = self.prediction(fills, bias)
        total = self.values.sum()
        null = self.values @ np.log(self.values / (self.null * total / self.null_totals.sum()))
        return 1 - (self.values @ np.log(self.values / predicted) + totals.sum() - total) / max(null, 1e-9)
