"""Running an assessment: set the trial, let each method impute it, and put the scores into words."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._anndata import keys
from ..._anndata.arguments import groups_of
from ..._anndata.batches import columns_of
from ..._anndata.factors.cleaning import ambient_of
from ..._anndata.prepared import Input
from ..._numerics.workers import serial_libraries
from ..methods import Functions, as_by_default, how_to_call, quiet_copy, run_on_copy, sample_of, trial_data
from ..trial import Split, Trial, draw_decoys, masking_for
from .groups import MIN_GROUP, Clusters
from .scores import RandomSplit, Scorer, Scores
from .verdict import DECIMALS, SCORES, advise, conclude, judge, limits

logger = logging.getLogger(__name__)

MIN_CELLS = 30
MIN_GENES = 10
HIDDEN_MOLECULES = 0.5
N_BEST_GENES = 10


def run_assessment(data: Input, functions: Functions, groupby: str | None, n_cells: int) -> dict[str, Any]:
    """The entries of the record."""
    labels, group_names = groups_of(data.adata, groupby, "groupby")
    rng = np.random.default_rng([data.seed, 1])
    with serial_libraries():
        split = _split(data, n_cells, rng)
        clusters = Clusters(split, data.seed)
        has_structure = clusters.has_structure
        if groupby is None:
            groups = clusters.labels()
            are_real = has_structure
            fine_groups = clusters.subclusters(groups) if are_real and split.molecules else groups
            group_names = [f"cluster {number + 1}" for number in range(groups.max() + 1)]
        else:
            groups = labels[split.cells.rows]
            are_real = True
            fine_groups = groups
            if np.count_nonzero(np.bincount(groups) >= MIN_GROUP) < 2:
                raise ValueError(f"obs[{groupby!r}] needs two groups of at least {MIN_GROUP} cells. Or leave it out.")
        # Markers of clusters that chance has drawn would give structure to data that have none.
        trial = Trial(split, draw_decoys(split, groups if are_real else np.zeros_like(groups), rng))
        del split, clusters
        given = trial_data(data, trial)
        samples = np.unique(data.group_of[trial.rows], return_inverse=True)[1]
        genes = np.array(given.var_names[: trial.n_real], object)
        scorer = Scorer(trial, genes, groups, samples, are_real, data.workers)
        nothing = scorer.score(trial.given, fine_groups).table

    scores = {}
    notes = []
    for name, function in functions.items():
        answer, warned, _ = run_on_copy(name, function, given, as_by_default(data, function))
        with serial_libraries():
            scores[name] = scorer.score(answer, fine_groups)
        notes.append(warned)
        del answer
    if len(data.group_names) > 1:
        conditions = RandomSplit(trial, groups, are_real, np.random.default_rng([data.seed, 2]))
        nothing["false_changes"] = conditions.false_changes(conditions.given)
        if not np.isnan(nothing["false_changes"]):
            _score_conditions(data, functions, conditions, given, scores)

    ranges = limits(nothing, trial.molecules)
    verdicts, reasons = zip(*(judge(found, nothing, ranges, has_structure) for found in scores.values()), strict=True)
    rows = [nothing, *(found.table for found in scores.values())]
    index = pd.Index([keys.NOTHING, *scores], name="method")
    table = pd.DataFrame(rows, index, list(SCORES), float).round(DECIMALS) + 0.0  # which turns −0 into 0
    table.insert(0, "verdict", ["", *verdicts])
    advice = advise(table, lambda name: f"call {how_to_call(name, functions[name])}")
    conclusion = "\n".join([conclude(table, scores, has_structure), *advice.values()])
    logger.info("assess: %s", conclusion)
    return {
        "verdict": conclusion,
        "advice": advice,
        "scores": table,
        "reasons": reasons,
        "notes": notes,
        "limits": ranges,
        "genes": _best_genes(scores, genes, np.array(group_names, object)[scorer.markers.highest]),
        "samples": _sample_table(data, trial.rows, scores) if len(data.group_names) > 1 else None,
        keys.AMBIENT: ambient_of(data, trial.rows),
        "held_out": "molecules" if trial.molecules else "entries",
        "n_cells": len(trial.rows),
        "n_batches": len(np.unique(trial.batch)),
        "n_genes": trial.n_real,
        "n_decoys": trial.n_noise,
        "n_marker_decoys": len(trial.marked),
    }


def _split(data: Input, n_cells: int, rng: np.random.Generator) -> Split:
    cells = sample_of(data, n_cells)
    # Samples that nobody named may be sorted types, so the scores are not taken within them.
    batch = np.zeros(len(cells), data.group_of.dtype) if data.options.auto_batches else data.group_of[cells.rows]
    split = Split(cells, batch, masking_for(data.scale, HIDDEN_MOLECULES), rng)
    if len(split.cells) < MIN_CELLS or len(split.genes) < MIN_GENES:
        raise ValueError(
            f"Too little to assess a method on: {len(split.cells)} cells and {len(split.genes)} genes that several of "
            f"them detect. It takes {MIN_CELLS} and {MIN_GENES}."
        )
    return split


def _score_conditions(
    data: Input, functions: Functions, conditions: RandomSplit, given: AnnData, scores: Mapping[str, Scores]
) -> None:
    """Add to the `scores` those of a second run. The conditions bear the batches' names, as a function may expect."""
    given = quiet_copy(given)
    treated = conditions.treated
    given.X = conditions.given
    for key in columns_of(data.options.batch_key):
        names = data.adata.obs[key].dropna().drop_duplicates()
        labels = names.iloc[treated.astype(int)] if len(names) > 1 else pd.Series(treated.astype(str), dtype="category")
        given.obs[key] = labels.set_axis(given.obs.index)
    for name, function in functions.items():
        if (common := as_by_default(data, function))["batch_key"] is not None:
            answer = run_on_copy(name, function, given, common).values
            scores[name].table["false_changes"] = conditions.false_changes(answer)
            scores[name].table["change_spread"] = conditions.spread(answer)
            del answer


def _best_genes(scores: Mapping[str, Scores], names: np.ndarray, highest: np.ndarray) -> pd.DataFrame:
    tables = [
        pd.DataFrame({"method": method, "gene": names, "highest_in": highest, "recovery": found.gene_recovery})
        for method, found in scores.items()
    ]
    best = pd.concat([table.dropna().nlargest(N_BEST_GENES, "recovery") for table in tables], ignore_index=True)
    return best.astype(dict.fromkeys(["method", "gene", "highest_in"], "category"))


def _sample_table(data: Input, rows: np.ndarray, scores: Mapping[str, Scores]) -> pd.DataFrame:
    """A row for each method and each sample that was drawn."""
    detected = pd.Series(data.survey.genes_per_cell[rows]).groupby(data.group_of[rows])
    described = {
        "sample": np.array(data.group_names, object)[detected.size().index],
        "n_cells": detected.size().to_numpy(),
        "genes_per_cell": detected.median().to_numpy(),
    }
    tables = []
    for method, found in scores.items():
        crossed = [", ".join(found.crossed.columns[is_crossed]) for is_crossed in found.crossed.to_numpy(bool)]
        tables.append(pd.DataFrame({"method": method, **described, **found.by_sample, "crossed": crossed}))
    return pd.concat(tables, ignore_index=True).astype(dict.fromkeys(["method", "sample", "crossed"], "category"))
