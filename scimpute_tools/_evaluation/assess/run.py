"""Running an assessment: set the trial, let each method impute it, and put the scores into words."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._anndata import keys
from ..._anndata.arguments import groups_of
from ..._anndata.prepared import Input
from ..._numerics.workers import serial_libraries
from ..masking import Masking
from ..methods import Functions, answer_of, common_options, how_to_call, sample_of, split_data, trial_data
from ..trial import Trial, split_cells
from .blurring import RandomSplit
from .groups import MIN_GROUP, Clusters
from .scores import Markers, Scores, TrialScorer
from .verdict import SCORES, Verdict, advise, conclude, judge, limits

logger = logging.getLogger(__name__)

MIN_CELLS = 30
MIN_GENES = 10
HIDDEN_MOLECULES = 0.5
_BEST_GENES = 10


def run_assessment(data: Input, functions: Functions, groupby: str | None, n_cells: int) -> dict[str, Any]:
    """The entries of the record."""
    labels, label_names = groups_of(data.adata, groupby, "groupby")
    with serial_libraries():
        scorer, clusters = _set_trial(data, groupby, labels, n_cells)
    trial = scorer.trial
    if groupby is None:
        label_names = [f"cluster {number + 1}" for number in range(scorer.groups.max() + 1)]

    def has_structure() -> bool:
        with serial_libraries():
            return clusters.are_real

    given = trial_data(data, trial)
    nothing, scores, notes = _score_methods(data, functions, scorer, given)
    verdicts = {name: judge(found, nothing, trial.molecules, has_structure) for name, found in scores.items()}
    table = _table({keys.NOTHING: nothing, **scores}, verdicts)
    calls = {name: how_to_call(name, function) for name, function in functions.items()}
    advice = advise(verdicts, scores, nothing, calls)
    conclusion = "\n".join([conclude(verdicts, scores, has_structure), *advice.values()])
    logger.info("assess: %s", conclusion)
    highest = np.array(label_names, object)[scorer.markers.highest]
    details = {
        "verdict": conclusion,
        "advice": advice,
        "scores": table,
        "reasons": [verdict.reason for verdict in verdicts.values()],
        "notes": notes,
        "limits": limits(nothing, trial.molecules),
        "genes": _best_genes(scores, np.array(given.var_names[: trial.n_real], object), highest),
    }
    return details | _described(trial)


def _set_trial(data: Input, groupby: str | None, labels: np.ndarray, n_cells: int) -> tuple[TrialScorer, Clusters]:
    """Sets the trial, with the user's groups or else with clusters."""
    rng, cells = np.random.default_rng([data.seed, 1]), sample_of(data, n_cells)
    split = split_cells(cells, data.group_of[cells.rows], Masking.of(data.scale, HIDDEN_MOLECULES), rng)
    if len(split.cells) < MIN_CELLS or len(split.genes) < MIN_GENES:
        raise ValueError(
            f"Too little to assess a method on: {len(split.cells)} cells and {len(split.genes)} genes that several of "
            f"them detect. It takes {MIN_CELLS} and {MIN_GENES}."
        )
    clusters = Clusters(split.without_decoys(), data.seed)
    groups = clusters.labels if groupby is None else labels[split.cells.rows]
    if groupby is not None and np.count_nonzero(np.bincount(groups) >= MIN_GROUP) < 2:
        raise ValueError(f"obs[{groupby!r}] needs two groups of {MIN_GROUP} cells or more. Or leave groupby out.")
    are_real = groupby is not None or clusters.are_real
    # Markers of clusters that chance has drawn would give structure to data that have none.
    trial = split.with_decoys(groups if are_real else np.zeros_like(groups), rng)
    return TrialScorer(trial, groups, Markers.find(trial, groups, are_real), data.workers), clusters


def _score_methods(
    data: Input, functions: Functions, scorer: TrialScorer, given: AnnData
) -> tuple[Scores, dict[str, Scores], list[str]]:
    """The scores of doing nothing, and each method's scores and warnings."""
    with serial_libraries():
        nothing = scorer.score(None)
    scores, notes, common = {}, [], common_options(data, data.scale)
    for name, function in functions.items():
        answer, warned = answer_of(name, function, given, common)
        with serial_libraries():
            scores[name] = scorer.score(answer)
        notes.append(" ".join(map(str, warned)))
        del answer
    if len(data.group_names) > 1:
        split = RandomSplit.draw(scorer.trial, scorer.groups, np.random.default_rng([data.seed, 2]))
        nothing = replace(nothing, false_changes=split.false_changes(scorer.trial.given))
        if not np.isnan(nothing.false_changes):
            given = split_data(data, given, split.treated)
            for name, function in functions.items():
                changes = split.false_changes(answer_of(name, function, given, common)[0])
                scores[name] = replace(scores[name], false_changes=changes)
    return nothing, scores, notes


def _table(rows: Mapping[str, Scores], verdicts: Mapping[str, Verdict]) -> pd.DataFrame:
    return pd.DataFrame(
        {"verdict": ["", *(verdict.short for verdict in verdicts.values())]}
        | {column: [round(float(getattr(found, column)), 4) + 0.0 for found in rows.values()] for column in SCORES},
        index=pd.Index(list(rows), name="method"),
    )


def _best_genes(scores: Mapping[str, Scores], names: np.ndarray, highest: np.ndarray) -> pd.DataFrame:
    tables = [
        pd.DataFrame({"method": method, "gene": names, "highest_in": highest, "recovery": found.gene_recovery})
        for method, found in scores.items()
    ]
    best = pd.concat([table.dropna().nlargest(_BEST_GENES, "recovery") for table in tables], ignore_index=True)
    return best.astype(dict.fromkeys(["method", "gene", "highest_in"], "category"))


def _described(trial: Trial) -> dict[str, object]:
    return {
        "held_out": "molecules" if trial.molecules else "entries",
        "n_cells": len(trial.rows),
        "n_batches": len(np.unique(trial.batch)),
        "n_genes": trial.n_real,
        "n_decoys": trial.n_noise,
        "n_marker_decoys": len(trial.marked),
    }
