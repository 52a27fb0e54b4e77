"""The tests of all comparisons, as scanpy's tables and a record of what was compared."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._numerics.workers import serial_libraries
from ..._problems import listing, warn
from ..._statistics.responses.ambient import Ambient
from ..._statistics.responses.compare import compare_samples, shrunk
from ..._statistics.responses.counting import cell_dispersions
from ..rankings import ranking, scanpy_shares, scanpy_tables
from .designs import MAX_LEVELS, MIN_SAMPLES, Layout, layouts_of
from .plan import Comparison, Plan
from .samples import MIN_CELLS, Samples

#: So many genes without a count on one side, where so many counts were due, suggest that they were not measured there.
MIN_ABSENT_GENES, MIN_DUE = 10, 100


class _Tested(NamedTuple):
    columns: dict[str, np.ndarray]  # in the order of the scores
    shares: np.ndarray  # 2 × genes: of the cells that detect each, in the group and in the reference


def find_responses(plan: Plan, samples: Samples) -> dict[str, Any]:
    """scanpy's tables with a field for each comparison that can be tested, and what each comparison had."""
    layouts = layouts_of(plan, samples)
    summary = _summary(plan, samples, layouts)
    _check_replicates(plan, summary)
    study = _study_record(plan, layouts)
    _warn_of_unmeasured_genes(plan, samples)
    jobs = [job for job in zip(plan.comparisons, layouts, strict=True) if job[1].design is not None]
    with serial_libraries():
        ambient = _ambient(samples)
        results = samples.data.workers.map(partial(_test, samples, ambient), jobs, "Testing")
    names = [comparison.name for comparison, _ in jobs]
    tables = scanpy_tables({name: result.columns for name, result in zip(names, results, strict=True)})
    shares = scanpy_shares(np.array([result.shares for result in results]), names, samples.data.adata.var_names)
    return tables | shares | {"samples": summary, "study": study | {"ambient": ambient is not None}}


def _ambient(samples: Samples) -> Ambient | None:
    """Reads are mostly from plates, where cells share no soup."""
    table = samples.table
    if table["kind"].nunique() < 2 or not samples.data.scale.umi:
        return None
    sample = table.groupby(["donor", "condition"]).ngroup().to_numpy()
    kind, side = (pd.factorize(table[name], sort=True)[0] for name in ("kind", "side"))
    # Totals that were summed already do not tell their cells, which are then taken to be equally deep.
    n_cells = samples.totals.sum(axis=1) if samples.is_summed else table["n_cells"].to_numpy()
    return Ambient.of(samples.totals, kind, sample, side, n_cells)


def _test(samples: Samples, ambient: Ambient | None, job: tuple[Comparison, Layout]) -> _Tested:
    (comparison, layout), data = job, samples.data
    assert layout.design is not None
    totals, n_cells = samples.totals[layout.rows], samples.table["n_cells"].to_numpy()[layout.rows]
    arms = np.ix_(comparison.strata, [0, comparison.side])
    is_compared = layout.is_group | layout.is_reference
    tested = totals[is_compared].any(axis=0)
    counts = totals.compress(tested, axis=1)
    if samples.is_summed:
        between_cells = np.ones(counts.shape[1])
    else:
        squares = np.concatenate(samples.squares[arms]).compress(tested, axis=1)
        arm = layout.design.arm[is_compared]
        # Molecules scatter at least as Poisson counts do. Other values have no known unit.
        least = 1 if data.scale.umi else 1e-3
        between_cells = cell_dispersions(counts[is_compared], squares, n_cells[is_compared], arm).clip(least)
    factors = None if ambient is None else ambient.factors(layout.rows, is_compared).compress(tested, axis=1)
    found = compare_samples(counts, between_cells, layout.design, factors)

    sides = np.array([layout.is_group, layout.is_reference], np.float32)
    means = (sides / sides.sum(axis=1, keepdims=True) * (1e4 / totals.sum(axis=1))) @ totals
    shares = (samples.detections[arms].sum(axis=0)[::-1] / (sides @ n_cells)[:, None]).astype(np.float32)
    further = {"logfoldchanges_shrunk": np.zeros(len(tested), np.float32)}
    further["logfoldchanges_shrunk"][tested] = shrunk(found) / (layout.unit * np.log(2))
    further |= {"means": means[0], "means_reference": means[1], "shares": shares[0], "shares_reference": shares[1]}
    found = found._replace(change=found.change / layout.unit, standard_error=found.standard_error / layout.unit)
    return _Tested(ranking(found, tested, data.adata.var_names, data.is_expression, further), shares)


def _summary(plan: Plan, samples: Samples, layouts: list[Layout]) -> pd.DataFrame:
    n_cells = samples.table["n_cells"].to_numpy()
    rows = [
        {
            "cell_type": comparison.cell_type,
            "comparison": comparison.text,
            "n_group": layout.is_group.sum(),
            "n_reference": layout.is_reference.sum(),
            "n_cells": n_cells[layout.rows[layout.is_group | layout.is_reference]].sum(),
            "n_pairs": len(layout.paired),
            "paired": len(layout.paired) > 0,
            "tested": layout.design is not None,
        }
        for comparison, layout in zip(plan.comparisons, layouts, strict=True)
    ]
    names = pd.Index([comparison.name for comparison in plan.comparisons], dtype=object)
    return pd.DataFrame(rows, names).astype({"cell_type": object, "comparison": object})


def _check_replicates(plan: Plan, summary: pd.DataFrame) -> None:
    """Say which comparisons have too little."""
    if summary["tested"].all():
        return
    study = plan.study.record
    need = f"{MIN_SAMPLES} samples of {MIN_CELLS} cells" if study else f"{MIN_SAMPLES * MIN_CELLS} cells"
    where = "among the lower and among the upper values" if plan.is_numeric else "in each condition"
    message = f"{listing(summary.index[~summary['tested']])} cannot be tested: it takes {need} {where}."
    if "summed" in study:
        message += f" Samples of one obs[{study['unit']!r}] count as one, since they share its peculiarities."
    if summary["tested"].any():
        warn(message)
    elif study:
        raise ValueError(f"{message} For a screen without replicates, sample_key=None compares the cells themselves.")
    else:
        raise ValueError(message)


def _study_record(plan: Plan, layouts: list[Layout]) -> dict[str, Any]:
    """Warns of the covariates that could not be allowed for."""

    def covariates(state: str) -> list[str]:
        return list(
            dict.fromkeys(name for layout in layouts for name, its in layout.covariates.items() if its == state)
        )

    for name in covariates("confounded"):
        pairs = zip(plan.comparisons, layouts, strict=True)
        affected = [comparison.name for comparison, layout in pairs if layout.covariates.get(name) == "confounded"]
        warn(
            f"The condition cannot be told from obs[{name!r}] in {listing(affected)}, so a change may be due to either."
        )
    if crowded := covariates("too many levels"):
        warn(f"The test does not allow for {listing(crowded)}: beside pairs, a covariate may have {MAX_LEVELS} levels.")
    n_paired = len(np.unique(np.concatenate([layout.paired for layout in layouts])))
    used = {"n_paired": n_paired, "covariates": covariates("used"), "confounded": covariates("confounded")}
    return plan.study.record | used


def _warn_of_unmeasured_genes(plan: Plan, samples: Samples) -> None:
    """An outer join of two panels or annotations fills in zeros. A gene that is really off has stray counts."""
    detections = samples.detections.sum(axis=0)
    n_cells = np.bincount(samples.table["side"], samples.table["n_cells"], plan.n_sides)
    due = n_cells[:, None] * (detections.sum(axis=0) / (n_cells.sum() - n_cells[:, None]).clip(1))
    is_absent = (detections == 0) & (due >= MIN_DUE)
    if len(genes := np.flatnonzero(is_absent[is_absent.sum(axis=1).argmax()])) >= MIN_ABSENT_GENES:
        warn(
            f"{len(genes):,} genes, such as {listing(samples.data.adata.var_names[genes[:3]])}, are common in one "
            "condition and have no count at all in another. If they were not measured there, as after an outer join of "
            "two panels, their changes are false: keep only the genes that all samples have."
        )
