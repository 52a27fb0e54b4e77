"""What a method does to the differences between groups of cells, and between conditions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._engine.matrix import block_rows
from ..._numerics.sparse import column_sums, membership, non_zeros
from ..._numerics.workers import slices
from ..decoys import MIN_COMPARED, group_sizes
from ..trial import Trial
from .groups import rank_test

#: A marker is low in a group that has under this share of its top level.
LOW = 0.15
#: Detections added to a group's, so that a few by chance make no large fold change.
PRIOR = 5.0
TREATED_SHARE = 0.35


def low_markers(detected: np.ndarray, level: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """Groups × genes, as are `detected` and `level`: the gene is common in some group, and low in this one."""
    is_large = n_cells >= 50
    common = (detected * is_large).max(axis=0) > 0.2
    return is_large & common & (level < LOW * (level * is_large).max(axis=0))


class EqualGroups:
    """Compares, for each marker decoy, the groups in which it is truly equal."""

    def __init__(self, trial: Trial, groups: np.ndarray, decoys: np.ndarray) -> None:
        self.trial, self.groups = trial, groups
        is_large = group_sizes(groups, trial.batch) >= MIN_COMPARED
        self.is_compared = is_large[trial.batch, groups]
        self.detections = np.count_nonzero(decoys, axis=0)

    def share_called(self, tested: np.ndarray) -> float:
        """The share that a rank test calls different. `tested` is log-normalised."""
        marked, called = self.trial.marked, 0
        for group in np.unique(marked):
            cells = self.is_compared & (self.groups != group)
            p = rank_test(tested[cells][:, marked == group], self.groups[cells], self.trial.batch[cells])
            called += int(np.count_nonzero(p < 0.05 / len(marked)))
        return called / len(marked) if len(marked) else np.nan

    def fold(self, decoys: np.ndarray) -> float:
        """The highest group's level over the lowest's: a geometric mean over decoys and batches."""
        values, logs = decoys if self.trial.molecules else np.expm1(decoys), []
        values = values * (self.detections / values.sum(axis=0).clip(1e-9))  # so that no method's scale counts
        for batch in np.unique(self.trial.batch[self.is_compared]):
            cells = self.is_compared & (self.trial.batch == batch)
            present, groups = np.unique(self.groups[cells], return_inverse=True)
            is_equal = present[:, None] != self.trial.marked
            sums, sizes = membership(groups) @ values[cells], np.bincount(groups, self.trial.size[cells])[:, None]
            rate = (sums * is_equal).sum(axis=0) / (sizes * is_equal).sum(axis=0).clip(1e-9)
            levels = np.ma.array(np.log((sums + PRIOR) / (sizes * rate + PRIOR)), mask=~is_equal)
            logs += list((levels.max(axis=0) - levels.min(axis=0))[is_equal.sum(axis=0) >= 2])
        return float(np.exp(np.mean(logs))) if logs else np.nan


@dataclass(frozen=True)
class RandomSplit:
    """Two conditions that differ in nothing. They are compared within the largest group, on its common genes."""

    trial: Trial
    treated: np.ndarray  # per cell
    cells: np.ndarray  # of the largest group
    genes: np.ndarray

    @classmethod
    def draw(cls, trial: Trial, groups: np.ndarray, rng: np.random.Generator) -> RandomSplit:
        treated = rng.random(len(groups)) < TREATED_SHARE
        cells = np.flatnonzero(groups == np.bincount(groups).argmax())
        return cls(trial, treated, cells, np.flatnonzero(column_sums(non_zeros(trial.seen[cells])) > 0.1 * len(cells)))

    def false_changes(self, answer: np.ndarray | sp.csr_matrix) -> float:
        """The share of the genes that change twofold, by scanpy's fold change."""
        sides = [self.cells[self.treated[self.cells] == side] for side in (True, False)]
        if not len(self.genes) or min(map(len, sides)) < MIN_COMPARED:
            return np.nan
        first, second = (np.expm1(self._mean_log(answer, cells)) + 1e-9 for cells in sides)
        return float(np.mean(np.abs(np.log2(first / second)) > 1))

    def _mean_log(self, answer: np.ndarray | sp.csr_matrix, cells: np.ndarray) -> np.ndarray:
        total = np.zeros(len(self.genes))
        for part in slices(len(cells), block_rows(answer.shape[1])):
            block = answer[cells[part]][:, self.genes]
            values = np.maximum(block.toarray() if sp.issparse(block) else block, 0).astype(np.float32)
            total += self.trial.logged(self.trial.signal(values, cells[part]), cells[part]).sum(axis=0)
        return total / len(cells)
