"""Choosing the cells to fit on: a uniform draw, topped up so that rare types are not lost.

Part of the draw is sorted into expression profiles, and one pass matches every cell to them. Profiles that the draw
holds few cells of get more, and so do cells that no profile explains.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.products import product, rows_of, widened
from .._numerics.sparse import row_sums, with_data
from .cells import Cells

if TYPE_CHECKING:
    from .dataset import Dataset

PILOT_CELLS = 3000
N_PROFILES = 24
#: Of the sample: the least that a profile gets, and the most that unexplained cells get.
PROFILE_SHARE, UNEXPLAINED_SHARE = 0.01, 0.1
#: Robust standard deviations of surprise from which a cell is unexplained.
UNEXPLAINED = 3.5


def draw_rows(dataset: Dataset, size: int) -> np.ndarray:
    """Exactly `size` of the dataset's rows, rising."""
    rng = dataset.rng()
    order = rng.permutation(len(dataset))
    profiles = _fit_profiles(dataset.take(dataset.rows[np.sort(order[: min(size, PILOT_CELLS)])]), rng)
    profile, surprise = (np.concatenate(parts) for parts in zip(*dataset.map(profiles.match, "Sampling"), strict=True))
    score = _standardised(surprise, profile, dataset.genes_per_cell)
    unexplained = np.argsort(-score, kind="stable")[: min(int(UNEXPLAINED_SHARE * size), (score > UNEXPLAINED).sum())]
    first = np.zeros(len(dataset), bool)
    first[unexplained] = True
    for kind in range(N_PROFILES):
        first[order[profile[order] == kind][: int(PROFILE_SHARE * size)]] = True
    return dataset.rows[np.sort(order[np.argsort(~first[order], kind="stable")[:size]])]


@dataclass(frozen=True)
class _Profiles:
    log_shares: np.ndarray  # genes × profiles, widened for `product`
    by_profile: np.ndarray  # the same, transposed

    def match(self, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's likeliest profile, and how far its counts rise above what that profile expects."""
        counts = _capped(cells)
        profile = product(counts, self.log_shares)[:, :N_PROFILES].argmax(axis=1)
        log_totals = np.log(row_sums(counts), dtype=np.float32)
        surprise = _surprise(*rows_of(counts), np.log(counts.data), log_totals, self.by_profile, profile)
        return profile.astype(np.int8), surprise


@kernel
def _surprise(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    log_data: np.ndarray,
    log_totals: np.ndarray,
    log_shares: np.ndarray,
    profile: np.ndarray,
) -> np.ndarray:
    surprise = np.empty(len(profile), np.float32)
    for cell in range(len(profile)):
        own, offset, total = log_shares[profile[cell]], log_totals[cell] + np.float32(1), np.float32(0)
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            # About minus the log of the Poisson tail, for a count far above its mean. Ordinary counts score nothing.
            improbable = data[entry] * (log_data[entry] - own[indices[entry]] - offset) - np.float32(3)
            total += max(improbable, np.float32(0))
        surprise[cell] = np.sqrt(total)
    return surprise


def _fit_profiles(cells: Cells, rng: np.random.Generator) -> _Profiles:
    counts = _capped(cells)
    by_gene = counts.T.tocsr()
    overall = row_sums(by_gene) + 0.5
    profile, typical = rng.integers(N_PROFILES, size=len(cells)), np.arange(len(cells)) % 2 == 0
    for _ in range(6):
        pooled = product(by_gene, np.eye(N_PROFILES)[profile] * typical[:, None]) + 0.1 / N_PROFILES * overall[:, None]
        log_shares = np.log(pooled / pooled.sum(axis=0)).astype(np.float32)
        profiles = _Profiles(widened(log_shares), np.ascontiguousarray(log_shares.T))
        profile, surprise = profiles.match(cells)
        # Odd cells are left out, or a few of a rare type would teach their profile to expect its markers.
        score = _standardised(surprise, profile, np.diff(counts.indptr))
        typical = score <= np.quantile(score, 0.95)
    return profiles


def _capped(cells: Cells) -> sp.csr_matrix:
    data = cells.counts.data
    return with_data(cells.counts, data.clip(1, 4) if cells.scale.umi else np.ones_like(data))


def _standardised(surprise: np.ndarray, profile: np.ndarray, genes_per_cell: np.ndarray) -> np.ndarray:
    """Surprise beyond what is usual for the cell's profile and depth, in robust standard deviations."""
    excess = np.zeros(len(surprise))
    for kind in np.unique(profile):
        own = profile == kind
        depth = np.vander(np.log(genes_per_cell[own]), 2)
        excess[own] = surprise[own] - depth @ np.linalg.lstsq(depth, surprise[own])[0]
    return excess / max(1.48 * np.median(np.abs(excess)), 0.1)
