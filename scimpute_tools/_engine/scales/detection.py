"""The scale of a set of cells, inferred from a sample. A few cells that disagree are outliers, and many an error."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from ..._numerics.sparse import column_sums, keep_columns
from ..._numerics.workers import spaced
from ..survey import CellStats, Survey
from .scale import LINEAR, Lattices, Scale, examine
from .transforms import (
    ADVICE,
    LOG_MILLION,
    MAX_LOG,
    UMI_ONES,
    Hints,
    Verdict,
    are_molecules,
    are_umis,
    has_set_totals,
    infer_transform,
    two_protocols,
)

PROBE_CELLS = 500
PROBE_VALUES = 500_000
_MIN_GENES = 30  # with fewer, a cell without a lattice has no shape to go by
_FEW_FRACTIONS = 0.05  # of the non-zeros of counts

_MAX_DEPTH = 200_000  # counts; beyond this, float32 cannot show that a depth is whole


class MixedScales(Exception):
    """Two sets of rows that one scale does not describe: on different scales, or else UMIs and reads."""

    def __init__(self, these: np.ndarray, those: np.ndarray, of_protocols: bool = False) -> None:
        super().__init__()
        self.these = these
        self.those = those
        self.of_protocols = of_protocols


@dataclass(frozen=True)
class CellSubset:
    """Some non-empty cells of a surveyed matrix."""

    survey: Survey
    rows: np.ndarray

    def __getitem__(self, which: np.ndarray) -> CellSubset:
        return replace(self, rows=self.rows[which])

    @property
    def n_genes(self) -> np.ndarray:
        return self.survey.genes_per_cell[self.rows]

    @property
    def groups(self) -> np.ndarray:
        return self.survey.group_of[self.rows]

    @property
    def stats(self) -> CellStats:
        return CellStats(*(part[self.rows] for part in self.survey.stats))

    def probe(self) -> sp.csr_matrix:
        """An evenly spaced sample of the cells."""
        size = int(np.clip(PROBE_VALUES // self.n_genes.mean(), 60, PROBE_CELLS))
        return keep_columns(self.survey.matrix.take(spaced(self.rows, size)), self.survey.is_expression)

    def examine(self, transform: float) -> Lattices:
        matrix, is_expression = self.survey.matrix, self.survey.is_expression  # the survey is not sent to a cluster

        def of_block(block: sp.csr_matrix, rows: np.ndarray) -> Lattices:
            return examine(keep_columns(block, is_expression), transform)

        return Lattices(*np.hstack(list(matrix.map(of_block, self.rows, self.survey.workers, "Checking"))))

    def are_many(self, which: np.ndarray, share: float = 0.02) -> bool:
        """Ten cells or more that are over this share of all, or else three or more that are most of a group."""
        per_group = np.bincount(self.groups, which)
        is_a_group = (per_group >= 3) & (per_group > np.bincount(self.groups) / 2)
        return bool((which.sum() >= 10 and which.mean() > share) or which.mean() > 1 / 3 or is_a_group.any())


def detect_scales(survey: Survey, hints: Hints) -> tuple[list[Scale], np.ndarray]:
    """Each group's scale, and the few rows that it does not describe.

    All have one scale, unless some hold UMIs and others reads. Raises `MixedScales` if the cells need more scales than
    that, and `ValueError` if they show none.
    """
    values = CellSubset(survey, np.flatnonzero(survey.genes_per_cell))
    n_groups = len(survey.cells_per_gene)
    try:
        scale, odd = _detect(values, hints)
        return [scale] * n_groups, np.unique(odd)
    except (MixedScales, ValueError):
        if n_groups == 1:
            raise
        groups = values.groups
        umi = np.array([_detect(values[groups == group], hints)[0].umi for group in range(n_groups)])
        if len(set(umi[groups])) == 1:
            raise
    scales, odds = zip(*(_detect(values[umi[groups] == kind], hints) for kind in (False, True)), strict=True)
    return [scales[kind] for kind in umi.tolist()], np.union1d(*odds)


def _detect(values: CellSubset, hints: Hints) -> tuple[Scale, np.ndarray]:
    if len(values.rows) == 0:
        return Scale("counts" if hints.kind == "auto" else hints.kind, bool(hints.umi)), values.rows
    stats = values.stats
    if hints.kind == "log" and (largest := np.quantile(stats.highest, 0.98)) > MAX_LOG:
        raise ValueError(f"scale='log', but the values reach {largest:g}, too high for logged expression.")
    if hints.kind == "counts" or (hints.kind == "auto" and _are_whole_counts(values)):
        return _counts(values, hints)
    probe = values.probe()
    verdict = infer_transform(probe, hints)
    cells = values.examine(verdict.transform)
    if not are_molecules(probe, verdict.transform, examine(probe, verdict.transform)):
        cells = cells._replace(ones=np.where(cells.fits, cells.ones, 0), few=np.where(cells.fits, cells.few, 0))
    odd = _disagree(values, hints, verdict, cells) if hints.kind == "auto" else np.zeros(len(values.rows), bool)
    if odd.all():
        raise ValueError(f"These values fit no scale of expression. {ADVICE}")
    if values.are_many(odd):
        raise MixedScales(values.rows[~odd], values.rows[odd])
    scale, foreign = _describe(values[~odd], hints, verdict, Lattices(*(part[~odd] for part in cells)))
    return scale, np.r_[values.rows[odd], foreign]


def _are_whole_counts(values: CellSubset) -> bool:
    """Whole numbers are counts, unless one molecule is worth more than 1, and not the same in all cells."""
    stats = values.stats
    # Pipelines that share out ambiguous reads leave a few fractions. A cell on another scale has little else.
    if (
        stats.fractional.sum() > _FEW_FRACTIONS * values.n_genes.sum()
        or (stats.fractional > values.n_genes / 2 + 1).any()
    ):
        return False
    is_low = stats.highest.max() <= LOG_MILLION
    lacks_ones = (stats.lowest > 1) & (stats.tied >= 8) & (stats.highest > stats.lowest)
    if is_low and (_are_too_even(values.probe()) or lacks_ones.mean() > 0.1):
        raise ValueError(f"These whole numbers vary too little to be counts, like rounded logarithms. {ADVICE}")
    suspects = (stats.lowest > 1) | has_set_totals(stats.total, 0.02)
    if not values.are_many(suspects) or stats.lowest.min() == stats.lowest.max() > 1:  # as when ones were dropped
        return True
    probe = values[suspects].probe()
    cells = examine(probe, LINEAR)
    is_raised = (cells.unit > 1.4) & (cells.ones * np.diff(probe.indptr) >= 8) & (cells.ones >= UMI_ONES)
    return not (is_raised.mean() > 0.3 and are_molecules(probe, LINEAR, cells))


def _are_too_even(probe: sp.csr_matrix) -> bool:
    """The counts of a gene vary at least as much as their mean. Its logarithms vary far less."""
    means = column_sums(probe) / probe.shape[0]
    top = np.argsort(means)[-5:]
    if probe.shape[0] < 20 or probe.shape[1] < 100 or means[top[0]] < 2 or np.median(means) > 1:
        return False
    return bool(0 < np.median(probe[:, top].toarray().var(axis=0) / means[top]) < 0.4)  # copies of a cell show nothing


def _disagree(values: CellSubset, hints: Hints, verdict: Verdict, cells: Lattices) -> np.ndarray:
    """The cells that contradict the verdict. Those that only fail to confirm it are judged on their own."""
    stats = values.stats
    is_log = verdict.transform != LINEAR
    is_informative = values.n_genes >= _MIN_GENES
    odd = cells.distorted > 0
    if is_log:
        odd |= stats.highest * max(verdict.transform / np.log(2), 1) > MAX_LOG
        odd |= (stats.fractional == 0) & (stats.highest > stats.lowest + 2) & is_informative
    distance = abs(np.log(cells.total / np.quantile(cells.total, 0.5, method="lower")))
    has_target = np.mean(distance < 0.02) > 0.4
    is_umi = cells.few.mean() > 0.5
    is_proven = has_target or verdict.rule == "lattices"
    doubted = ~odd & (cells.evidence == 0) & (cells.fits == 0) & (distance > (0.05 if has_target else 0))
    if not is_proven:  # then only logarithms among unlogged values stand out
        doubted &= (stats.highest < np.quantile(stats.highest, 0.98) / 4) & (not is_log)
    doubted &= stats.highest <= MAX_LOG
    if not doubted.any() or doubted.all():
        return odd
    try:
        theirs = infer_transform(values[doubted].probe(), replace(hints, noted=verdict.transform or hints.noted))
    except ValueError:
        return odd | doubted
    if theirs.rule == "shape" and not is_proven and _are_the_low_end(stats.highest, doubted):
        return odd  # low values look logged, which is no news of cells that were chosen for them
    if theirs.rule in ("peaks", "shape"):  # which say little of few genes; the shape nothing of the shallowest UMIs
        doubted &= is_informative & (is_proven or not is_umi or theirs.rule == "peaks")
    # Without a factor per cell to divide out, logarithms at two levels cannot be brought to one.
    is_apart = (distance > 1) & (is_log and verdict.rule == "totals" and has_target and not is_umi)
    return odd | (doubted & (is_apart | (abs(theirs.transform - verdict.transform) > 0.01)))


def _are_the_low_end(highest: np.ndarray, chosen: np.ndarray) -> bool:
    """Whether the chosen cells shade into the rest. Those on another scale leave a gap."""
    just_above = ~chosen & (highest < 2 * highest[chosen].max())
    return bool(just_above.sum() >= chosen.sum() / 2)


def _counts(values: CellSubset, hints: Hints) -> tuple[Scale, np.ndarray]:
    stats, n_genes = values.stats, values.n_genes
    ones = stats.ones / n_genes
    umi, foreign = _protocol(values, hints, ones, np.where(stats.fractional > 0, ones, stats.few / n_genes))
    return Scale("counts", umi), foreign


def _protocol(values: CellSubset, hints: Hints, ones: np.ndarray, few: np.ndarray) -> tuple[bool, np.ndarray]:
    """Whether the cells hold UMIs, and the rows of a few reads among them."""
    if hints.umi is not None:
        return bool(hints.umi), values.rows[:0]
    if (both := two_protocols(ones, few, values.n_genes, int(values.survey.is_expression.sum()))) is None:
        return are_umis(ones, few, values.n_genes), values.rows[:0]
    umis, reads = both
    if not values.are_many(umis, share=1 / 4):  # the failed wells of a plate look like UMIs
        return False, values.rows[:0]
    if values.are_many(reads):
        raise MixedScales(values.rows[umis], values.rows[reads], of_protocols=True)
    return True, values.rows[reads]


def _describe(values: CellSubset, hints: Hints, verdict: Verdict, cells: Lattices) -> tuple[Scale, np.ndarray]:
    has_counts = verdict.rule == "lattices" and cells.fits.mean() >= 0.9
    if hints.kind == "auto" and verdict.transform == LINEAR and _are_unnormalised(values, cells):
        return _counts(values, hints)
    umi, foreign = _protocol(values, hints, cells.ones, cells.few)
    base = float(np.exp(verdict.transform or 1.0))
    base = float(round(base)) if abs(base - round(base)) < 1e-9 else base
    scale = Scale("linear" if verdict.transform == LINEAR else "log", umi, base)
    if not (has_counts or umi):
        return scale, foreign
    low, high = np.quantile(cells.unit, [0.1, 0.9])
    normalised = high / low > (1.003 if cells.exact.mean() > 0.5 else 1.3)
    target = _common_target(cells) if normalised and has_counts else None
    total = target or (_common_total(cells.total) if normalised else None)
    return replace(scale, recovered=True, estimated=not has_counts, total=total, target=target), foreign


def _are_unnormalised(values: CellSubset, cells: Lattices) -> bool:
    """Whether one molecule is worth about 1 in every cell, as in whole or corrected counts."""
    is_peaked = (cells.ones >= UMI_ONES) & (cells.ones * values.n_genes >= 8)
    if has_set_totals(cells.total, 2e-3):
        return False
    if is_peaked.mean() < 0.5:
        return bool(np.quantile(values.stats.ones / values.n_genes, 0.1) > 0.3 and cells.fits.mean() < 0.9)
    unit = cells.unit[is_peaked]
    is_counted = cells.fits[is_peaked] > 0
    return bool(0.5 < np.median(unit) < 1.2 and unit.max() < 1.6 and (abs(unit[is_counted] - 1) < 0.1).all())


def _common_total(totals: np.ndarray) -> float:
    """The user's own. Samples with different totals have none, and are brought to CPM, as counts are."""
    low, middle, high = np.quantile(totals, [0.05, 0.5, 0.95], method="lower")
    return 1e6 if high > 1.2 * low and has_set_totals(totals, 0.01) else float(middle)


def _common_target(cells: Lattices) -> float | None:
    """The one total to which cells were normalised before genes were dropped, which still tells their depths.

    None where each cell's own counts are the better measure: with all genes, size factors, or several targets.
    """
    unit, total = cells.unit, cells.total
    if has_set_totals(total, 3e-3) or np.count_nonzero(abs(unit - 1) < 1e-5) > 2 + 0.02 * len(unit):
        return None
    if cells.exact.mean() > 0.9 and np.median(total / unit) < _MAX_DEPTH / 10:
        sure = (cells.exact > 0) & (cells.evidence > 0)
        return _whole_depths(*np.unique([unit[sure], total[sure]], axis=1))  # copies of a cell are no evidence
    # Under one target, a cell with twice the counts has half the unit, and no total stands apart.
    depths = -np.log(unit)
    distance = abs(np.log(total / np.median(total)))
    (variance, shared), _ = np.cov(depths, np.log(total / unit))
    is_alike = distance.max() < max(np.log(1.7), 5 * np.median(distance))
    follows = shared > 0.7 * variance and depths.std() < np.log(total / unit).std() + 0.25
    return float(np.quantile(total, 0.99)) if follows and is_alike and not has_set_totals(total, 0.02) else None


def _whole_depths(unit: np.ndarray, total: np.ndarray) -> float | None:
    """The least target that gives the cells whole depths, no smaller than the counts that they still hold."""
    if len(unit) < 5:
        return None
    # The shallowest cells have the most exact depths. Those of few counts may show twos and fours as ones and twos.
    distinct = np.unique(unit[total / unit >= np.median(total / unit) / 2])[::-1]
    targets = np.arange(np.ceil(total.max() / distinct[0] * (1 - 1e-5)), _MAX_DEPTH) * distinct[0]
    misses = np.zeros(len(targets))
    for other in distinct[1:60]:
        misses += ~_is_whole(targets / other)
        targets = targets[misses <= 3]
        misses = misses[misses <= 3]
    for target in targets[np.argsort(misses, kind="stable")[:5]]:
        depths = target / unit
        if np.median(depths) < _MAX_DEPTH and np.mean(_is_whole(depths) & (depths < 20 * np.median(depths))) > 0.97:
            return None if _share_a_divisor(depths.round()) else float(target)
    return None


def _share_a_divisor(depths: np.ndarray) -> bool:
    """A common multiple of two targets gives whole depths too, but those of one sample are all multiples."""
    chance = 1 / np.arange(2, 101)
    found = np.array([(depths % divisor == 0).sum() for divisor in range(2, 101)])
    return bool((found > len(depths) * chance + 5 * np.sqrt(len(depths) * chance * (1 - chance)) + 2).any())


def _is_whole(depth: np.ndarray) -> np.ndarray:
    return np.abs(depth - depth.round()) < 1e-3 + 1.5e-6 * depth
