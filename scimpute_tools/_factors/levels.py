"""Each group's own level of each gene, shrunk towards the common one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Groups
from .._numerics.kmeans import nearest_centre
from .._numerics.sparse import membership
from .._numerics.workers import Workers, slices, spaced
from .genes import GeneModel, multiples
from .loadings import Metacells
from .shrinkage import learned_prior, share_likelihoods, trusted_share
from .signal import Signal

#: Of a group's level over the common one.
RATIO_VARIANCES = np.array([1e-4, 0.01, 0.06, 0.4, 3])
#: A group lacks a gene by more than chance if its share of the cells that detect the gene would be this many.
SURELY_MISSED = 10


@dataclass(frozen=True)
class GroupTotals:
    """What the levels need to know of some cells."""

    observed: sp.coo_matrix  # groups × genes
    exposure: sp.coo_matrix  # groups × metacells
    shift: np.ndarray  # groups × factors: the cells' offsets from their metacells, weighted by exposure and summed

    @classmethod
    def of(
        cls, signal: Signal, factors: np.ndarray, group: np.ndarray, n_groups: int, metacells: Metacells
    ) -> GroupTotals:
        members, assignment = membership(group, n_groups), nearest_centre(factors, metacells.centres)
        exposure = sp.coo_matrix((signal.exposure, (group, assignment)), shape=(n_groups, len(metacells.centres)))
        shift = members @ ((factors - metacells.centres[assignment]) * signal.exposure[:, None].astype(np.float64))
        return cls((members @ signal.values).tocoo(), exposure, shift)


def not_measured(groups: Groups) -> np.ndarray:
    """Groups × genes: knocked out, or never measured as after an outer join. Such zeros say nothing of other groups."""
    detections = groups.detections * (groups.n_cells > 0)[:, None]
    total = detections.sum(axis=0)
    return (detections == 0) & (np.outer(groups.n_cells, total) > SURELY_MISSED * groups.n_cells.sum())


def group_ratios(
    blocks: Iterable[GroupTotals],
    genes: GeneModel,
    metacells: Metacells,
    missed: np.ndarray,
    umi: bool,
    workers: Workers,
) -> np.ndarray:
    """Genes × groups: what a group holds over what the factors expect of it, less what chance accounts for."""
    observed, exposure = np.zeros(missed.shape), np.zeros((len(missed), len(metacells.centres)))
    shift = np.zeros((len(missed), metacells.centres.shape[1]))
    for block in blocks:
        observed[block.observed.row, block.observed.col] += block.observed.data
        np.add.at(exposure, (block.exposure.row, block.exposure.col), block.exposure.data)
        shift += block.shift
    shift /= np.maximum(exposure.sum(axis=1, keepdims=True), 1e-9)
    exposure, shift = exposure.astype(np.float32), shift.astype(np.float32)

    def expected_of(own: slice) -> np.ndarray:
        loadings = genes.loadings[own].T
        totals = exposure @ multiples(metacells.centres @ loadings, genes.ceiling[own], umi)
        totals = (
            totals * np.exp(shift @ loadings) if umi else totals + exposure.sum(axis=1)[:, None] * (shift @ loadings)
        )
        totals = np.maximum(totals, 0) * ~missed[:, own]
        return totals * (observed[:, own].sum(axis=0) / (totals.sum(axis=0) + 1e-20)).astype(np.float32)

    expected = np.hstack(workers.map(expected_of, slices(missed.shape[1], 1024)))
    return shrunk_ratios(observed.astype(np.float32), expected, umi + genes.dispersion, workers) * ~missed.T


def shrunk_ratios(observed: np.ndarray, expected: np.ndarray, noise: np.ndarray, workers: Workers) -> np.ndarray:
    """From totals, groups × genes, to their ratios, genes × groups. `noise` is a gene's variance over its mean."""

    def compare(own: np.ndarray | slice) -> tuple[np.ndarray, ...]:
        ratio = observed[:, own] / (expected[:, own] + 1e-9)
        # The square root makes a count's noise nearly normal, except where next to nothing is expected.
        return ratio, 2 * np.sqrt(ratio).ravel() - 2, ((noise[own] + 1e-3) / (expected[:, own] + 1e-9)).ravel()

    _, deviation, chance = compare(spaced(np.arange(len(noise)), max(300, 50_000 // len(observed))))
    prior = learned_prior(share_likelihoods(deviation[chance < 0.2], chance[chance < 0.2], RATIO_VARIANCES))

    def shrunk(own: slice) -> np.ndarray:
        ratio, deviation, chance = compare(own)
        return (1 + trusted_share(deviation, chance, RATIO_VARIANCES, prior).reshape(ratio.shape) * (ratio - 1)).T

    return np.ascontiguousarray(np.vstack(workers.map(shrunk, slices(len(noise), 512))), np.float32)
