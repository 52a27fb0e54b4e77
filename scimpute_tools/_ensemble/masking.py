"""The three ways of hiding values from the members."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._assess.trial import Trial, renormalised, split_counts
from .._engine.cells import Cells
from .._engine.scale import Scale
from .._engine.sparse import column_sums, row_sums, scale_rows
from .._holdout import split_entries

MASKINGS = ("auto", "molecules", "uniform", "expression")

#: The default share to hide. With more, the members would be judged on data much shallower than those they impute.
SHARES = {"molecules": 0.2, "uniform": 0.1}


def holds_molecules(scale: Scale) -> bool:
    return scale.umi


def hide(cells: Cells, columns: np.ndarray, masking: str, share: float | None, rng: np.random.Generator) -> Trial:
    """The `columns` of `cells` with values hidden. The trial's `hidden` holds only what lies behind a zero."""
    scale, counts, molecules = cells.scale, cells.counts[:, columns], masking == "molecules"
    chance = _dropout_rates(cells)[columns] if share is None else share
    seen, hidden = split_counts(counts, scale, float(chance), rng) if molecules else split_entries(counts, chance, rng)
    depth = np.maximum(cells.depth - row_sums(hidden), 1e-3 * cells.depth)
    # Whoever had only the seen molecules would have normalised those.
    unit = renormalised(cells, depth) if molecules else cells.unit
    given = scale_rows(seen, unit)
    scale.apply_log(given.data)
    if molecules:
        factor = 1 / unit
        hidden = (hidden - hidden.multiply(seen > 0)) * np.float32((1 - chance) / chance)
    else:
        to_logged = replace(cells, depth=depth).to_normalized
        factor = to_logged / unit
        seen, hidden = (scale_rows(part, to_logged).log1p() for part in (seen, hidden))
    batch = np.zeros(len(cells), np.int32)
    depth, factor = depth.astype(np.float32), factor.astype(np.float32)
    is_relative = molecules or scale.kind == "counts" or scale.total is not None
    return Trial(given, seen, hidden, cells.rows, columns, batch, depth, factor, scale, molecules, is_relative)


def _dropout_rates(cells: Cells) -> np.ndarray:
    """Per gene, the share of zeros that is usual at its mean: a cubic spline with knots at the deciles."""
    logged = cells.log_normalized()
    means = column_sums(logged) / len(cells)
    zeros, detected = 1 - logged.getnnz(axis=0) / len(cells), means > 0
    knots = np.quantile(means[detected], np.arange(1, 10) / 10)
    basis = np.hstack([np.vander(means, 4), np.maximum(means[:, None] - knots, 0) ** 3])
    return np.clip(basis @ np.linalg.lstsq(basis[detected], zeros[detected])[0], 0, 1)
