"""Each run's soup, from the summed counts of a sample of cells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.cluster import hierarchy

from ..._numerics.sparse import select_columns
from ..._numerics.workers import spaced
from .floors import GENE_ERROR, Floors, deepest_floors, purity, slope_of_floors, sum_where
from .spill import MAX_WEIGHT, FloorCounts, Spill, fit_spill
from .strata import Strata

#: The states are joined into so many kinds, each of which may burst more or less readily than the others.
N_KINDS = 24
#: Only a gene with this many molecules can show a floor. It takes so many such markers, and each kind gives its best.
MIN_MOLECULES, MIN_MARKERS, MARKERS_PER_KIND = 200, 5, 10
#: Floors are not soup if their `slope_of_floors` reaches this.
SLOPED = 1.8
#: Nor are they if their `_evenness` is below this.
EVEN = 0.7
#: Nor if less than this share of the cells are of states that several of those markers come from.
MIN_SOURCE_CELLS, MARKERS_OF_A_SOURCE = 0.22, 3
#: A marker that gets this many times as high as its floor is taken to be off there, without further proof, provided
#: that this share of all markers lie on the same floor.
PLAIN_HEIGHT, PLAIN_SHARE = 60, 0.3
#: Most of a soup is inferred from the share of it that lies on floors. Below these shares, that would be a guess, and
#: it fades out. In a library of one type, nothing shows that its main genes spill at all.
SEEN = 0.005, 0.01
#: The cells' account of a run's soup counts as much as this many molecules of empty droplets.
PRIOR_MOLECULES = 10_000
#: A gene that is this many times as frequent in the empty droplets as in the cells is a marker of cells that are gone.
FOREIGN = 5


@dataclass(frozen=True)
class Soup:
    molecules: np.ndarray  # runs × genes: the ambient ones in the sampled cells
    dose_rates: np.ndarray  # runs × states: a cell's dose over its exposure
    is_ambient: np.ndarray  # states × genes: where a marker has nothing but soup, so that it shows a cell's dose
    totals: np.ndarray  # states × genes: the counts
    is_plain: bool  # whether some markers fall so far that their floors can hardly be their own expression


@dataclass(frozen=True)
class _Sources:
    """What the soup is made of: each kind of cell, and last the empty droplets. Each run has its own."""

    kind: np.ndarray  # per state
    trust: np.ndarray  # per run: the cells' weight beside the empty droplets
    cells: np.ndarray  # runs × genes: the molecules of all kinds
    droplets: np.ndarray  # runs × genes: the droplets' profile, scaled to the cells' molecules, times its weight

    @classmethod
    def of(cls, strata: Strata, droplets: np.ndarray) -> _Sources:
        kind = hierarchy.fcluster(hierarchy.ward(strata.centres), N_KINDS, "maxclust") - 1
        cells = strata.sums(strata.run, strata.n_runs)
        evidence = droplets.sum(axis=1) + PRIOR_MOLECULES
        scaled = droplets * (cells.sum(axis=1) / evidence)[:, None]
        return cls(kind, PRIOR_MOLECULES / evidence, cells, scaled.astype(np.float32))

    @property
    def n_kinds(self) -> int:
        return int(self.kind.max()) + 1

    @property
    def together(self) -> np.ndarray:
        """Runs × genes."""
        return self.trust[:, None] * self.cells + self.droplets

    def apart(self, strata: Strata, genes: np.ndarray) -> np.ndarray:
        """Runs × sources × genes. `strata` holds these `genes` alone."""
        labels = strata.run * self.n_kinds + self.kind[strata.state]
        kinds = strata.sums(labels, strata.n_runs * self.n_kinds, self.trust[strata.run])
        return np.hstack([kinds.reshape(strata.n_runs, self.n_kinds, -1), self.droplets[:, None, genes]])

    def mixed(self, strata: Strata, weights: np.ndarray) -> np.ndarray:
        """Runs × genes, from the `weights` of runs × sources."""
        of_cell = weights[strata.run, self.kind[strata.state]] * self.trust[strata.run]
        return strata.sums(strata.run, strata.n_runs, of_cell) + weights[:, -1:] * self.droplets


def fit_soup(strata: Strata, droplets: np.ndarray) -> Soup | None:
    """None if the cells show no floors. `droplets` is runs × genes: the summed empty ones, or zeros."""
    sources = _Sources.of(strata, droplets)
    n_states = len(strata.centres)
    halves = strata.sums(strata.half * n_states + strata.state, 2 * n_states).reshape(2, n_states, -1)
    totals = halves.sum(axis=0)
    genes = np.flatnonzero(totals.sum(axis=0) >= MIN_MOLECULES)
    is_foreign = sources.droplets.sum(axis=0) > FOREIGN * sources.cells.sum(axis=0)
    refit = partial(_spill, strata, sources, halves[..., genes], genes, is_foreign[genes])
    # The second time, the floors are chosen with the doses that the first has found.
    if (first := refit(None)) is None or (spill := refit(first)) is None:
        return None
    molecules = sources.mixed(strata, spill.weights)
    doses = spill.doses(strata.exposures).sum(axis=0)

    # Where a marker's floor is soup alone, it is a better measure of that gene in the soup than the mixture is.
    scale = (doses.T @ molecules[:, genes]).astype(np.float32) + np.float32(1e-9)
    floors = Floors.of(totals[:, genes], scale, strata.share_of_cells).with_foreign(is_foreign[genes])
    observed, expected = (sum_where(own, floors.on_floor) for own in (totals[:, genes], scale))
    is_pure = purity(observed, expected) * floors.is_marker
    molecules[:, genes] *= 1 + is_pure * (observed - expected) / (expected + GENE_ERROR**-2)
    is_ambient = np.zeros(totals.shape, bool)
    is_ambient[:, genes] = floors.on_floor & (is_pure > 0.5)
    # A programme that a few cells raise from its resting level, as in a cell line, also has a floor and a peak.
    is_source = floors.at_peak[:, is_pure > 0.5].sum(axis=1) >= MARKERS_OF_A_SOURCE
    if strata.share_of_cells[is_source].sum() < MIN_SOURCE_CELLS and not is_foreign[genes][is_pure > 0.5].any():
        return None

    at_peak = np.zeros(totals.shape, bool)
    at_peak[:, genes] = floors.at_peak
    on_floors, at_peaks = strata.workers.map(strata.masked_sums, [is_ambient, at_peak])
    has_source = _has_source(on_floors, at_peaks + sources.droplets)
    seen = (doses @ is_ambient) * molecules * has_source
    molecules *= np.interp(seen.sum(axis=1) / (molecules.sum(axis=1) + 1e-9), SEEN, (0, 1))[:, None]

    exposure = strata.exposures.sum(axis=0) @ spill.of_state
    if _evenness(strata, is_ambient, molecules / (exposure[:, None] + 1e-9), spill.of_state) < EVEN:
        return None
    dose_rates = np.outer(molecules.sum(axis=1) / (exposure + 1e-9), spill.of_state)
    heights = floors.height[is_pure > 0.5]
    return Soup(molecules, dose_rates, is_ambient, totals, _is_plain(heights, floors.is_marker.sum()))


def _evenness(strata: Strata, is_ambient: np.ndarray, rates: np.ndarray, of_state: np.ndarray) -> float:
    """The detections on the floors, over those that soup would give. `rates` is runs × genes, for an exposure of one.

    Bursts of expression and pieces of other cells bring several molecules at once, and so leave more zeros.
    """
    genes = spaced(np.flatnonzero(is_ambient.any(axis=0)), 400)
    cells = spaced(np.arange(len(strata.run)), 2000)
    state = strata.state[cells]
    expected = (strata.exposure[cells] * of_state[state])[:, None] * rates[:, genes][strata.run[cells]]
    # Where several molecules are expected, zeros say more about the spread of the doses.
    is_used = is_ambient[:, genes][state] & (expected < 0.5)
    n_detected = np.count_nonzero(select_columns(strata.counts, cells, genes).toarray()[is_used])
    upper_limit = n_detected + 2 * np.sqrt(n_detected) + 4
    return upper_limit / max(-np.expm1(-expected[is_used]).sum(), upper_limit)


def _is_plain(heights: np.ndarray, n_markers: int) -> bool:
    """`heights` are those of the markers on the soup's floor. Among random levels, only a few fall there by chance."""
    are_deep = np.count_nonzero(heights > PLAIN_HEIGHT) >= MIN_MARKERS
    return bool(np.isinf(heights).any() or (are_deep and len(heights) > PLAIN_SHARE * n_markers))


def _spill(
    strata: Strata,
    sources: _Sources,
    halves: np.ndarray,
    genes: np.ndarray,
    is_foreign: np.ndarray,
    start: Spill | None,
) -> Spill | None:
    """`halves` is halves × states × `genes`."""
    spill = start or Spill.even(strata.n_runs, sources.n_kinds + 1, len(strata.centres))
    profiles = spill.of_run[:, None] * sources.together[:, genes]
    scale = (spill.doses(strata.exposures).swapaxes(1, 2) @ profiles).astype(np.float32) + np.float32(1e-9)
    floors = Floors.of(halves.sum(axis=0), scale.sum(axis=0), strata.share_of_cells).with_foreign(is_foreign)
    if floors.is_marker.sum() < MIN_MARKERS and not (floors.is_marker & is_foreign).any():
        return None
    markers = np.flatnonzero(floors.is_candidate)
    halves, scale = halves[..., markers], scale[..., markers]
    source = (np.eye(sources.n_kinds, dtype=np.float32)[:, sources.kind] @ halves.sum(axis=0)).argmax(axis=0)
    source[is_foreign[markers]] = sources.n_kinds

    def chosen_by(half: int) -> np.ndarray:
        return deepest_floors(halves[half], scale[half], source, MARKERS_PER_KIND)

    # Floors that are chosen for being low are too low, unless other cells measure them.
    on_floor = np.array(strata.workers.map(chosen_by, [1, 0]))
    chosen = np.flatnonzero(on_floor.any(axis=(0, 1)))
    halves, scale, on_floor = halves[..., chosen], scale[..., chosen], on_floor[..., chosen]
    counts = _floor_counts(strata, sources, genes[markers[chosen]], on_floor, floors.at_peak[:, markers[chosen]])
    if start is not None:
        return fit_spill(counts, start)[0]
    levels = (counts.by_state.sum(axis=0) + 0.5) / (scale * on_floor).sum(axis=(0, 1))
    spill, gene_weights = fit_spill(counts, replace(spill, common=np.quantile(levels, 0.25)))
    distances = ((strata.centres[:, None] - strata.centres) ** 2).sum(axis=2)
    widest = floors.on_floor[:, markers[chosen]]
    slope = slope_of_floors(halves.sum(axis=0), scale.sum(axis=0), widest, distances, gene_weights)
    return spill if slope < SLOPED else None


def _floor_counts(
    strata: Strata, sources: _Sources, genes: np.ndarray, on_floor: np.ndarray, at_peak: np.ndarray
) -> FloorCounts:
    strata = strata.with_genes(genes)
    counts = strata.sums(strata.stratum, int(np.prod(strata.shape))).reshape(*strata.shape, -1)
    counts *= on_floor[:, None]
    at_peaks = strata.masked_sums(at_peak) + sources.droplets[:, genes]
    has_source = _has_source(counts.sum(axis=(0, 2)), at_peaks)[:, None]
    counts *= has_source
    by_run, by_state = counts.sum(axis=(0, 2)), counts.sum(axis=(0, 1))
    apart = sources.apart(strata, genes) * has_source
    return FloorCounts(on_floor.astype(float), by_run, by_state, strata.exposures, apart)


def _has_source(on_floors: np.ndarray, at_peaks: np.ndarray) -> np.ndarray:
    """From runs × genes of molecules. A floor can have spilled only from a large enough peak in its own run."""
    return on_floors < MAX_WEIGHT * (on_floors + at_peaks)
