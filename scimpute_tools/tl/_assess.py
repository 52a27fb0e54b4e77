"""Does a method help on these data, and does it invent anything."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import numpy as np
import pandas as pd
from anndata import AnnData

from .. import pp
from .._anndata import candidates, keys
from .._anndata.arguments import Seed, groups_of
from .._anndata.call import Call
from .._assess.groups import MIN_GROUP, Clusters
from .._assess.scores import Examiner, Markers, Scores
from .._assess.trial import MIN_CELLS, Trial, set_trial
from .._assess.verdict import SCORES, conclude, judge, limits
from .._docs import documented
from .._engine.cells import Cells
from .._engine.workers import serial_libraries
from .._problems import check_count
from .._table import METHODS

logger = logging.getLogger(__name__)

_CELLS_PER_BATCH = 1000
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

    Half of the molecules are hidden (of reads or TPM, up to a tenth of the non-zeros), and decoy genes of pure noise
    are added. Each method imputes that, and is scored on the hidden values and the decoys.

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
        A column of `obs`. It is passed to the functions of `pp`, and all scores are taken within its groups.
    {key_added, n_jobs, rng, umi}
    n_cells
        Larger data are sampled down to about this many cells.

    Returns
    -------
    A table with a row for doing nothing and one for each method: `verdict`, `recovery`, `bias`, `false_markers`,
    `false_correlations`, `marker_zeros_kept` and `zeros_filled`. Sets `uns[key_added]`, with that table as `scores`,
    the overall `verdict` as a sentence, each method's `reasons`, and the `genes` that each recovers best.
    """
    call = Call("assess", locals())
    functions = candidates.named(methods, {name: getattr(pp, name) for name in METHODS})
    call.params["methods"] = list(functions)
    check_count("n_cells", n_cells, MIN_CELLS)
    labels, label_names = groups_of(adata, groupby, "groupby")
    with serial_libraries():
        cells = _sample(call, n_cells)
        trial = set_trial(cells, call.group_of[cells.rows], np.random.default_rng([call.seed, 1]))
        clusters = Clusters(trial, call.seed)
        groups = clusters.labels if groupby is None else labels[trial.rows]
        if groupby is None:
            label_names = [f"cluster {number + 1}" for number in range(groups.max() + 1)]
        elif np.count_nonzero(np.bincount(groups) >= MIN_GROUP) < 2:
            raise ValueError(f"obs[{groupby!r}] needs two groups of {MIN_GROUP} cells or more. Or leave groupby out.")
        markers = Markers.find(trial, groups, are_real=groupby is not None or clusters.are_real)
        examiner = Examiner(trial, groups, markers, call.workers)
        nothing = examiner.score(None)

    def has_structure() -> bool:
        with serial_libraries():
            return clusters.are_real

    data = candidates.trial_data(call, trial)
    scores, notes = {}, {}
    for name, function in functions.items():
        answer, notes[name] = candidates.answer_of(name, function, data, call)
        with serial_libraries():
            scores[name] = examiner.score(answer)
        del answer
    verdicts = {name: judge(found, nothing, trial.molecules, has_structure) for name, found in scores.items()}
    rows = {keys.NOTHING: nothing, **scores}
    table = pd.DataFrame(
        {"verdict": ["", *(verdict.short for verdict in verdicts.values())]}
        | {column: [round(float(getattr(found, column)), 4) + 0.0 for found in rows.values()] for column in SCORES},
        index=pd.Index(list(rows), name="method"),
    )
    conclusion = conclude(verdicts, scores, has_structure)
    logger.info("assess: %s", conclusion)
    highest = np.array(label_names, object)[markers.highest]
    details = {
        "verdict": conclusion,
        "scores": table.copy(),
        "reasons": [verdict.reason for verdict in verdicts.values()],
        "notes": [" ".join(map(str, own)) for own in notes.values()],
        "limits": limits(nothing, trial.molecules),
        "genes": _best_genes(scores, np.array(data.var_names[: trial.n_real], object), highest),
    }
    call.finish(details | _described(trial))
    return table


def _sample(call: Call, n_cells: int) -> Cells:
    """Of many batches, some are taken at a fair size, since a sliver of each would leave a method nothing to learn."""
    populations = [population for population in call.populations() if len(population)]
    if not populations:
        raise ValueError("There is nothing to assess a method on: all cells are empty.")
    total, room, rows = sum(map(len, populations)), n_cells, []
    for number in np.random.default_rng(call.seed).permutation(len(populations)):
        population = populations[number]
        size = min(len(population), n_cells, max(_CELLS_PER_BATCH, n_cells * len(population) // total))
        if room > 0:
            rows.append(population.sample(size).rows)
            room -= size
    return population.sample(size) if len(populations) == 1 else population.take(np.sort(np.concatenate(rows)))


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
        "n_decoys": len(trial.columns) - trial.n_real,
    }
