"""The cells that one model is fitted on, and the stratified sample that stands for them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.elementary import log
from .._numerics.products import product, rows_of, widened
from .._numerics.sparse import row_sums, take_rows, transposed, with_data
from .._numerics.workers import Workers
from .._problems import Declined
from .cells import Cells, Reader
from .matrix import Matrix, Result
from .scales.scale import Scale

#: Cells that a method learns from, unless it asks for another number.
SAMPLE_SIZE = 10_000

PILOT_CELLS = 3000
N_PROFILES = 24
#: Of the sample: the least that a profile gets, and the most that unexplained cells get.
PROFILE_SHARE, UNEXPLAINED_SHARE = 0.01, 0.1
#: The robust z-score of surprisal from which a cell is an outlier.
UNEXPLAINED = 3.5


@dataclass(frozen=True)
class Groups:
    """The `batch_key` groups of a dataset. Without that argument there is one."""

    of_cell: np.ndarray  # per cell of the whole matrix
    n_cells: np.ndarray  # per group; zero for one outside this dataset
    detections: np.ndarray  # groups × genes: how many cells detect each, in outside groups too
    are_named: bool = True  # by the user. Those that "auto" found may be sorted types or cell lines

    @property
    def are_several(self) -> bool:
        return bool(np.count_nonzero(self.n_cells) > 1)

    def named(self, group: np.ndarray) -> np.ndarray:
        """Some cells' groups if the user named them, and otherwise one group for all."""
        return group if self.are_named else np.zeros_like(group)


@dataclass(frozen=True)
class Dataset:
    """The non-empty cells of one `batch_key` group, or of several. They need not fit in memory."""

    matrix: Matrix
    reader: Reader
    rows: np.ndarray  # positions in the whole matrix, rising
    genes_per_cell: np.ndarray  # detected genes, for each of `rows`
    cells_per_gene: np.ndarray  # how many of these cells detect each gene
    wanted: np.ndarray  # per gene: asked for and detected here. A method may skip the rest, if no answer changes
    workers: Workers
    seed: int
    groups: Groups
    #: The samples drawn so far, by size.
    samples: dict[int, Cells] = field(default_factory=dict)
    #: A method may lower this, to bound the samples of all its parts.
    max_sample: int = sys.maxsize
    #: If this is one group of several, all of them together.
    parent: Dataset | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def scale(self) -> Scale:
        return self.reader.scale

    @property
    def joint(self) -> Dataset:
        """The cells on which to choose the genes and the zeros to fill, so that all groups are treated alike."""
        return self if self.parent is None else self.parent

    def require(self, n_cells: int, n_genes: int) -> None:
        """Decline unless there are this many cells and detected genes."""
        if len(self) < n_cells:
            raise Declined(f"too few cells to learn from (only {len(self)}).", "too few cells")
        if (detected := np.count_nonzero(self.cells_per_gene)) < n_genes:
            raise Declined(f"too few detected genes to learn from (only {detected}).", "too few genes")

    def part(self, chosen: np.ndarray) -> Dataset:
        """Some of the cells, by a mask over the whole matrix. The genes' detections stay those of all of them."""
        is_kept = chosen[self.rows]
        return replace(self, rows=self.rows[is_kept], genes_per_cell=self.genes_per_cell[is_kept], samples={})

    def rng(self) -> np.random.Generator:
        """A fresh generator, so that no step's draws depend on which steps came before."""
        return np.random.default_rng(self.seed)

    def take(self, rows: np.ndarray) -> Cells:
        """Load the cells at these rising positions of the whole matrix."""
        return self.reader(self.matrix.take(rows), rows)

    def sample(self, size: int = SAMPLE_SIZE) -> Cells:
        """All cells if there are at most `size`, and otherwise that many, among them those of rare types."""
        size = min(size, self.max_sample, len(self))
        if size not in self.samples:
            self.samples[size] = self.take(self.rows if size == len(self) else draw_rows(self, size))
        return self.samples[size]

    def map(self, function: Callable[[Cells], Result], label: str = "", stretch: int = 1) -> Iterator[Result]:
        """One pass over all the cells, in order: `function` of each block. It may run in another process."""
        reader = self.reader  # so that the dataset itself is not sent there
        return self.matrix.map(lambda *block: function(reader(*block)), self.rows, self.workers, label, stretch)


def draw_rows(dataset: Dataset, size: int) -> np.ndarray:
    """Exactly `size` of the dataset's rows, rising: a uniform draw, topped up so that rare types are not lost.

    A multinomial mixture is fitted to a pilot sample, and one pass assigns every cell to a profile. Each profile gets
    a least share of the sample, and outliers that no profile explains are drawn first.
    """
    rng = dataset.rng()
    order = rng.permutation(len(dataset))
    pilot = dataset.take(dataset.rows[np.sort(order[: min(size, PILOT_CELLS)])])
    profiles = _fit_profiles(pilot, rng, dataset.workers)
    profile, surprisal = _joined(dataset.map(profiles.match, "Sampling", stretch=4))
    score = _standardised(surprisal, profile, dataset.genes_per_cell)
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
        return self.match_capped(_capped(cells))

    def match_capped(self, counts: sp.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
        profile = product(counts, self.log_shares)[:, :N_PROFILES].argmax(axis=1)
        return profile.astype(np.int8), _surprisal(*rows_of(counts), self.by_profile, profile)


@kernel
def _surprisal(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, log_shares: np.ndarray, profile: np.ndarray
) -> np.ndarray:
    surprisal, shares = np.empty(len(profile), np.float32), np.empty(log_shares.shape[1], np.float32)
    for cell in range(len(profile)):
        counts = data[indptr[cell] : indptr[cell + 1]]
        genes = indices[indptr[cell] : indptr[cell + 1]]
        of_profile = log_shares[profile[cell]]
        depth = np.float32(0)
        total = np.float32(0)
        for at in range(len(counts)):
            shares[at] = of_profile[genes[at]]
            depth += counts[at]
        offset = log(depth) + np.float32(1)
        for at in range(len(counts)):
            # Chernoff's bound on the Poisson tail, as minus its log. Ordinary counts score nothing.
            total += max(counts[at] * (log(counts[at]) - shares[at] - offset) - np.float32(3), np.float32(0))
        surprisal[cell] = np.sqrt(total)
    return surprisal


def _fit_profiles(cells: Cells, rng: np.random.Generator, workers: Workers) -> _Profiles:
    counts = _capped(cells)
    blocks = [take_rows(counts, rows) for rows in np.array_split(np.arange(len(cells)), workers.count)]
    by_gene = transposed(counts, workers)
    overall = row_sums(by_gene) + 0.5
    profile = rng.integers(N_PROFILES, size=len(cells))
    typical = np.arange(len(cells)) % 2 == 0
    for _ in range(6):
        members = np.eye(N_PROFILES)[profile] * typical[:, None]
        pooled = product(by_gene, members, workers) + 0.1 / N_PROFILES * overall[:, None]
        log_shares = np.log(pooled / pooled.sum(axis=0)).astype(np.float32)
        profiles = _Profiles(widened(log_shares), np.ascontiguousarray(log_shares.T))
        profile, surprisal = _joined(workers.map(profiles.match_capped, blocks))
        # Odd cells are left out, or a few of a rare type would teach their profile to expect its markers.
        score = _standardised(surprisal, profile, np.diff(counts.indptr))
        typical = score <= np.quantile(score, 0.95)
    return profiles


def _joined(matches: Iterable[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    profiles, surprisals = zip(*matches, strict=True)
    return np.concatenate(profiles), np.concatenate(surprisals)


def _capped(cells: Cells) -> sp.csr_matrix:
    data = cells.counts.data
    return with_data(cells.counts, data.clip(1, 4) if cells.scale.umi else np.ones_like(data))


def _standardised(surprisal: np.ndarray, profile: np.ndarray, genes_per_cell: np.ndarray) -> np.ndarray:
    """Residuals of surprisal on log depth within each profile, as z-scores by the median absolute deviation."""
    excess = np.zeros(len(surprisal))
    for kind in np.unique(profile):
        is_member = profile == kind
        depth = np.vander(np.log(genes_per_cell[is_member]), 2)
        excess[is_member] = surprisal[is_member] - depth @ np.linalg.lstsq(depth, surprisal[is_member])[0]
    return excess / max(1.48 * np.median(np.abs(excess)), 0.1)
