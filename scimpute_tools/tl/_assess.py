"""Does a method help on these data, and does it invent anything."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import pp
from .._anndata import candidates, keys
from .._anndata.arguments import Seed, groups_of
from .._anndata.call import Call
from .._assess.blurring import RandomSplit
from .._assess.groups import MIN_GROUP, Clusters
from .._assess.scores import Examiner, Markers, Scores
from .._assess.trial import MIN_CELLS, Trial, split_cells
from .._assess.verdict import SCORES, Verdict, advise, conclude, judge, limits
from .._docs import documented
from .._engine.workers import serial_libraries
from .._problems import check_count
from .._table import METHODS

logger = logging.getLogger(__name__)

_BEST_GENES = 10


@documented
def assess(
    adata: AnnData,
    methods: candidates.Candidates = "impute",
    *,
    groupby: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    key_added: str = keys.ASSESSMENT,
    n_jobs: int | None = None,
    rng: Seed = 0,
    umi: bool | None = None,
    n_cells: int = 5000,
) -> pd.DataFrame:
    """Test whether imputation helps on these data, and whether it invents anything.

    Half of the molecules are hidden (of reads or TPM, up to a tenth of the non-zeros), and decoy genes are added:
    pure noise, and markers of one group that are equal in the others. Each method imputes that, and is scored on the
    hidden values and the decoys.

    Parameters
    ----------
    {adata}
    methods
        The name of a function of `pp`, a function, a list of those, or a dict that names them. Give options with
        `functools.partial(sit.pp.baseline, dropouts="all")`. Your own function gets an AnnData whose `X` is on the
        scale of your data, and answers on that scale: it returns a matrix, or changes `X`, or adds one layer.
    groupby
        A column of `obs` with cell types, between which markers are sought. By default, the cells are clustered.
    {layer, use_raw, scale}
    batch_key
        A column of `obs`. It is passed to the functions of `pp`, and all scores are taken within its groups. Each
        method is also run on a random split of the cells, to see whether it makes changes between conditions.
    {key_added, n_jobs, rng, umi}
    n_cells
        Larger data are sampled down to about this many cells.

    Returns
    -------
    A table with a row for doing nothing and one for each method: `verdict`, `recovery`, `bias`, `false_markers`,
    `false_correlations`, `marker_zeros_kept`, `zeros_filled`, `fill_bias`, `invented_markers`, `false_differences`,
    `false_fold`, `marker_leak` and `false_changes`. Sets `uns[key_added]`, with that table as `scores`, the overall
    `verdict` in words, the `advice` for each use, each method's `reasons`, and the `genes` that each recovers best.
    """
    call = Call("assess", locals())
    functions = candidates.named(methods, {name: getattr(pp, name) for name in METHODS})
    call.params["methods"] = list(functions)
    check_count("n_cells", n_cells, MIN_CELLS)
    labels, label_names = groups_of(adata, groupby, "groupby")
    with serial_libraries():
        examiner, clusters = _examiner(call, None if groupby is None else labels)
    trial = examiner.trial
    if groupby is None:
        label_names = [f"cluster {number + 1}" for number in range(examiner.groups.max() + 1)]

    def has_structure() -> bool:
        with serial_libraries():
            return clusters.are_real

    data = candidates.trial_data(call, trial)
    nothing, scores, notes = _examine(call, functions, examiner, data)
    verdicts = {name: judge(found, nothing, trial.molecules, has_structure) for name, found in scores.items()}
    table = _table({keys.NOTHING: nothing, **scores}, verdicts)
    calls = {name: candidates.how_to_call(name, function) for name, function in functions.items()}
    advice = advise(verdicts, scores, nothing, calls)
    conclusion = "\n".join([conclude(verdicts, scores, has_structure), *advice.values()])
    logger.info("assess: %s", conclusion)
    highest = np.array(label_names, object)[examiner.markers.highest]
    details = {
        "verdict": conclusion,
        "advice": advice,
        "scores": table.copy(),
        "reasons": [verdict.reason for verdict in verdicts.values()],
        "notes": notes,
        "limits": limits(nothing, trial.molecules),
        "genes": _best_genes(scores, np.array(data.var_names[: trial.n_real], object), highest),
    }
    call.finish(details | _described(trial))
    return table


def _examiner(call: Call, labels: np.ndarray | None) -> tuple[Examiner, Clusters]:
    """Sets the trial, with the user's groups or else with clusters."""
    rng, cells = np.random.default_rng([call.seed, 1]), candidates.sample_of(call, call.params["n_cells"])
    split = split_cells(cells, call.group_of[cells.rows], rng)
    clusters = Clusters(split.without_decoys(), call.seed)
    groups = clusters.labels if labels is None else labels[split.cells.rows]
    if labels is not None and np.count_nonzero(np.bincount(groups) >= MIN_GROUP) < 2:
        column = call.params["groupby"]
        raise ValueError(f"obs[{column!r}] needs two groups of {MIN_GROUP} cells or more. Or leave groupby out.")
    are_real = labels is not None or clusters.are_real
    # Markers of clusters that chance has drawn would give structure to data that have none.
    trial = split.with_decoys(groups if are_real else np.zeros_like(groups), rng)
    return Examiner(trial, groups, Markers.find(trial, groups, are_real), call.workers), clusters


def _examine(
    call: Call, functions: Mapping[str, Callable[..., Any]], examiner: Examiner, data: AnnData
) -> tuple[Scores, dict[str, Scores], list[str]]:
    """The scores of doing nothing, and each method's scores and warnings."""
    with serial_libraries():
        nothing = examiner.score(None)
    scores, notes = {}, []
    for name, function in functions.items():
        answer, warned = candidates.answer_of(name, function, data, call)
        with serial_libraries():
            scores[name] = examiner.score(answer)
        notes.append(" ".join(map(str, warned)))
        del answer
    if len(call.group_names) > 1:
        split = RandomSplit.draw(examiner.trial, examiner.groups, np.random.default_rng([call.seed, 2]))
        nothing = replace(nothing, false_changes=split.false_changes(examiner.trial.given))
        if not np.isnan(nothing.false_changes):
            data = candidates.split_data(call, data, split.treated)
            for name, function in functions.items():
                changes = split.false_changes(candidates.answer_of(name, function, data, call)[0])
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
