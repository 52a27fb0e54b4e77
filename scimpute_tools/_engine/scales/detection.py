"""The scale of a set of cells. Some of them suggest it, and every one of them must bear it out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from ..._numerics.sparse import keep_columns
from ..._numerics.workers import Workers, spaced
from ..matrix import Matrix
from ..survey import Sketch, Survey
from .depth import common_target
from .protocols import are_umis, two_protocols
from .recovery import BENT, LINEAR, LOOSE, MAX_LOG, PEAKED, RIVAL, ROOT, SILENT, SURE, Ladders, examine
from .scale import Scale
from .transforms import (
    LOGS,
    OVERRULE,
    START_OVER,
    Claims,
    are_too_even,
    by_ladders,
    by_shape,
    could_be_molecules,
    fits_another,
    has_set_totals,
    spread,
)

PROBE_CELLS = 500
PROBE_VALUES = 500_000
_HIGHEST_LOG = 20  # log2 of a million
_TELLING_GENES = 30  # with fewer, a cell without a ladder has no shape to go by


class Mixture(Exception):
    """Two sets of rows that one scale does not describe: on different scales, or else UMIs and reads."""

    def __init__(self, these: np.ndarray, those: np.ndarray, of_protocols: bool = False) -> None:
        super().__init__()
        self.these, self.those, self.of_protocols = these, those, of_protocols


@dataclass(frozen=True)
class Values:
    """Some non-empty cells of a surveyed matrix."""

    matrix: Matrix
    is_expression: np.ndarray
    survey: Survey
    workers: Workers
    rows: np.ndarray

    def __getitem__(self, which: np.ndarray) -> Values:
        return replace(self, rows=self.rows[which])

    @property
    def n_genes(self) -> np.ndarray:
        return self.survey.genes_per_cell[self.rows]

    @property
    def sketch(self) -> Sketch:
        return Sketch(*(part[self.rows] for part in self.survey.sketch))

    def probe(self) -> sp.csr_matrix:
        size = int(np.clip(PROBE_VALUES // self.n_genes.mean(), 60, PROBE_CELLS))
        return keep_columns(self.matrix.take(spaced(self.rows, size)), self.is_expression)

    def examine(self, transform: float) -> Ladders:
        blocks = self.matrix.map(partial(_examine, self.is_expression, transform), self.rows, self.workers, "Checking")
        return Ladders(*np.hstack(list(blocks)))

    def refuse(self, odd: np.ndarray) -> None:
        if odd.any() and not odd.all():
            raise Mixture(self.rows[~odd], self.rows[odd])


def _examine(is_expression: np.ndarray, transform: float, block: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
    return np.array(examine(keep_columns(block, is_expression), transform, (LINEAR, *LOGS, ROOT)))


def detect_scale(values: Values, claims: Claims) -> Scale:
    """Raises `Mixture` if the cells need more than one scale, and `ValueError` if they show none."""
    if len(values.rows) == 0:
        return Scale("counts" if claims.kind == "auto" else claims.kind, bool(claims.umi), _base(claims.logs[0]))
    sketch = values.sketch
    if claims.kind == "log" and (largest := sketch.highest.max()) > MAX_LOG:
        raise ValueError(f"scale='log', but the values reach {largest:g}, too high for logged expression.")
    whole = claims.kind == "auto" and not sketch.fractional.any()
    if whole and sketch.highest.max() <= _HIGHEST_LOG and are_too_even(values.probe()):
        raise ValueError(
            "These whole numbers vary too little between cells to be counts. They may be logarithms that were "
            f"rounded. {START_OVER} {OVERRULE}"
        )
    if claims.kind == "counts" or (whole and not _may_be_normalised(sketch, values.n_genes)):
        return _counts(values, claims)
    transform, cells = (LINEAR, values.examine(LINEAR)) if whole else _transform(values, claims)
    if claims.kind == "auto" and transform == LINEAR and _are_counts(values, cells, whole):
        return _counts(values, claims)
    if whole:
        _refuse_bent(values, cells)
        # Normalised single cells have a longer tail.
        if sketch.highest.max() <= _HIGHEST_LOG and np.median(values.n_genes) < values.is_expression.sum() / 2:
            raise ValueError(
                "These whole numbers start above 1 in many cells, and yet are all small. They may be logarithms that "
                f"were rounded. {START_OVER} {OVERRULE}"
            )
    scale = _describe(values, claims, transform, cells)
    if claims.kind == "auto" and scale.kind == "log" and scale.umi:
        _refuse_coarse(cells)
    return scale


def _refuse_coarse(cells: Ladders) -> None:
    """With one decimal, roots and other bases fit as well as the true transform."""
    # A few distinct values can all end in zero by chance.
    if (cells.coarse >= 3).mean() > 0.5 or (cells.coarse >= 9).any():
        raise ValueError(
            "These values seem to be logarithms of UMI counts, but some were rounded to one decimal or less, which is "
            f"too coarse to be sure. {START_OVER} {OVERRULE}"
        )


def _may_be_normalised(sketch: Sketch, n_genes: np.ndarray) -> bool:
    """Whole numbers may have been rounded, if some cell has a crowded floor above one, or all have one total."""
    raised = (sketch.lowest > 1) & (sketch.tied >= np.maximum(8, 0.15 * n_genes))
    return bool(raised.any() or np.median(sketch.lowest) > 1 or has_set_totals(sketch.total, 0.02))


def _are_counts(values: Values, cells: Ladders, whole: bool) -> bool:
    """Whether one molecule, or one read, is worth about 1 in every cell."""
    sketch, n_genes, loose = values.sketch, values.n_genes, cells.state >= LOOSE
    peaked = (cells.ones >= PEAKED) & (n_genes >= _TELLING_GENES)
    if whole:
        # Where ones were dropped from counts, the floor is raised too, but it is the same in all cells.
        if np.ptp(sketch.lowest) == 0 and loose.mean() > 0.5 and sketch.highest.max() > 20:
            return True
        raised = (cells.unit > 1.4) & (sketch.tied >= 8) & (cells.ones >= PEAKED) & (sketch.lowest > 1)
        return not (raised.any() or (peaked & loose).mean() > 0.3)
    rescaled = (cells.state == SURE) & (sketch.tied >= 20) & (abs(np.log(cells.unit)) > 0.3) & (cells.exact > 0)
    if loose.mean() < 0.1 or rescaled.any() or has_set_totals(cells.total, 2e-3):
        return False
    if peaked.mean() < 0.5:
        return bool(np.quantile(sketch.ones / n_genes, 0.1) > 0.3)
    return bool(
        0.5 < np.median(cells.unit[peaked]) < 1.2
        and (cells.unit[peaked | (cells.few > 0.5) & (n_genes >= 100)] < 1.6).all()
    )


def _counts(values: Values, claims: Claims) -> Scale:
    sketch, n_genes = values.sketch, values.n_genes
    ones = sketch.ones / n_genes
    return Scale("counts", _umi(values, claims, ones, np.where(sketch.fractional > 0, ones, sketch.few / n_genes)))


def _umi(values: Values, claims: Claims, ones: np.ndarray, few: np.ndarray) -> bool:
    if claims.umi is not None:
        return bool(claims.umi)
    if both := two_protocols(ones, few, values.n_genes):
        raise Mixture(values.rows[both[0]], values.rows[both[1]], of_protocols=True)
    return are_umis(ones, few, values.n_genes)


def _transform(values: Values, claims: Claims) -> tuple[float, Ladders]:
    probe = values.probe()
    from_ladders = by_ladders(probe, claims)
    transform = by_shape(probe, claims) if from_ladders is None else from_ladders
    cells = values.examine(transform)
    if from_ladders is None and not could_be_molecules(probe, transform):
        fits = cells.state <= SILENT
        cells = cells._replace(ones=cells.ones * fits, few=cells.few * fits, skewed=cells.skewed * fits)
    if claims.kind == "auto" or (cells.state == SURE).any():
        values.refuse(cells.state == RIVAL)
    if claims.kind == "auto":
        _refuse_bent(values, cells)
        if transform != LINEAR:
            sketch = values.sketch
            are_whole = (sketch.fractional == 0) & (sketch.highest > sketch.lowest + 2) & (cells.state != SURE)
            values.refuse((sketch.highest > MAX_LOG) | (are_whole & (values.n_genes >= _TELLING_GENES)))
        _check_loose(values, claims, transform, cells, from_ladders is not None)
    return transform, cells


def _refuse_bent(values: Values, cells: Ladders) -> None:
    # Without zeros, a crowded floor is the zero of a transform such as DESeq2's, and no count.
    bent = (cells.state >= BENT) & (values.n_genes < values.is_expression.sum())
    if bent.mean() > 0.5 or (bent.any() and not (cells.state == SURE).any()):
        raise ValueError(
            "These values were counts, but neither a factor per cell nor log(1 + x) leads back to them. They may be "
            f"arcsinh values, or have been transformed or rounded more than once. {START_OVER} {OVERRULE}"
        )
    values.refuse(bent)


def _check_loose(values: Values, claims: Claims, transform: float, cells: Ladders, from_ladders: bool) -> None:
    """A cell without a ladder must have the total of the others, or show the same transform with those like it."""
    telling, totals = values.n_genes >= _TELLING_GENES, np.log(cells.total)
    sure = (cells.state == SURE) & (from_ladders | (telling & (cells.ones >= 0.04)))
    usual = totals[sure] if sure.any() else totals
    centre = np.quantile(usual, 0.5, method="lower")
    has_target = (abs(usual - centre) < 0.02).mean() > 0.4
    odd = (cells.state == LOOSE) & telling
    if has_target:
        odd &= abs(totals - centre) > 0.05
    elif not sure.any():
        odd &= _stand_out(values, transform, cells) | (cells.skewed > 0)
    _refuse_compressed(values, transform, cells, (cells.state == LOOSE) & telling & (odd | (not has_target)))
    if not odd.any() or odd.all():
        return
    if not _shows(values[odd], claims, transform):
        values.refuse(odd)
    if transform == LINEAR:
        return
    # A few cells pass for logarithms of any base, unless they have a total of their own to prove it.
    far = odd & ((totals < usual.min() - 1) | (totals > usual.max() + 1))
    if sure.any() and not (odd.sum() >= 3 and has_set_totals(cells.total[odd], 0.01)):
        values.refuse(far)
    # Without a factor per cell to divide out, logarithms at two levels cannot be brought to one.
    if has_target and np.median(cells.ones) < PEAKED:
        values.refuse(odd & (abs(totals - centre) > 1))


def _refuse_compressed(values: Values, transform: float, cells: Ladders, suspect: np.ndarray) -> None:
    """Logarithms that are read as unlogged, or in too low a base, have a far shorter tail than the other cells."""
    highest = values.sketch.highest.astype(np.float64)
    top = (highest if transform == LINEAR else np.expm1(np.minimum(highest, MAX_LOG) * transform)) / cells.unit
    short = suspect & (highest < _HIGHEST_LOG) & (top < np.quantile(top, 0.75) / 3)
    if short.any() and fits_another(values[short].probe(), transform):
        values.refuse(short)
    if transform == LINEAR and np.median(top) > 10:
        # Of so many genes, some would have a second molecule.
        values.refuse(short & (values.n_genes >= 100) & (top < 2) & (cells.unit > 1.5))


def _shows(values: Values, claims: Claims, transform: float) -> bool:
    try:
        return abs(_transform(values, claims)[0] - transform) < 1e-3
    except ValueError:
        return False


def _stand_out(values: Values, transform: float, cells: Ladders) -> np.ndarray:
    """Among logarithms, cells with absurd totals. Among unlogged values, cells with the short tail of logarithms."""
    if transform != LINEAR:
        return np.log(cells.total / np.median(cells.total)) > max(4, 8 * spread(cells.total))
    sketch = values.sketch
    tail = sketch.highest * values.n_genes / sketch.total
    like_counts = (cells.ones >= PEAKED) & (cells.unit < 1.15)
    short = (sketch.highest < 20) & (tail < min(7, np.quantile(tail, 0.99) / 5))
    return short & (values.n_genes >= 200) & ~like_counts


def _describe(values: Values, claims: Claims, transform: float, cells: Ladders) -> Scale:
    fits = cells.state <= SILENT
    has_counts = fits.mean() >= 0.9 and (cells.state == SURE).mean() >= 0.3
    umi = _umi(values, claims, cells.ones, cells.few)
    scale = Scale("linear" if transform == LINEAR else "log", umi, _base(transform or 1.0))
    if not (has_counts or umi):
        return scale
    normalised = bool(spread(cells.unit) > (1e-3 if cells.exact.mean() > 0.5 else 0.1))
    target = common_target(cells) if normalised and has_counts else None
    total = target or (_common_total(cells.total) if normalised else None)
    return replace(scale, recovered=True, estimated=not has_counts, total=total, target=target)


def _common_total(totals: np.ndarray) -> float:
    """The user's own. Samples with different totals have none, and are brought to CPM, as counts are."""
    low, middle, high = np.quantile(totals, [0.05, 0.5, 0.95], method="lower")
    return 1e6 if high > 1.2 * low and has_set_totals(totals, 0.01) else float(middle)


def _base(transform: float) -> float:
    base = float(np.exp(transform))
    return float(round(base)) if abs(base - round(base)) < 1e-9 else base
