"""Scoring the members on each group of cells."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._dropouts.neighbors import fit_neighbor_detector
from ..._engine.population import Population
from ..._engine.scale import Scale
from ..._ensemble.masking import MASKINGS, SHARES, hide, holds_molecules
from ..._ensemble.scores import CRITERIA, N_PARTS, Scorer, scores_of
from ..._problems import Declined, check_choice, check_count, check_number
from .. import candidates
from .members import Members, of_kind

MIN_CELLS = 20
MIN_GENES = 2


@dataclass(frozen=True)
class Plan:
    """The arguments of `tl.evaluate_methods` that say how to evaluate."""

    criterion: str = "error"
    masking: str = "auto"
    share: float | None = None
    min_entries: int = 10
    shrink: float = 2.0
    n_cells: int = 5000
    n_rounds: int = 1
    asked: Plan | None = None  # before it was settled, since UMIs and reads settle it differently

    def settled(self, scale: Scale) -> Plan:
        """Checked, and with the masking and its share chosen for these data."""
        if self.asked:
            return self.asked.settled(scale)
        check_choice("criterion", self.criterion, CRITERIA)
        check_choice("masking", self.masking, MASKINGS)
        check_count("min_entries", self.min_entries)
        check_number("shrink", self.shrink)
        check_count("n_cells", self.n_cells, MIN_CELLS)
        check_count("n_rounds", self.n_rounds)
        if self.masking == "molecules" and not holds_molecules(scale):
            raise ValueError("masking='molecules' needs UMI counts. Use masking='uniform', or umi=True if they are.")
        masking = self.masking if self.masking != "auto" else "molecules" if holds_molecules(scale) else "uniform"
        if self.share is not None:
            if masking == "expression":
                raise ValueError("masking='expression' takes each gene's share from the data. Leave share out.")
            check_number("share", self.share, positive=True, most=0.9)
        return replace(self, masking=masking, share=self.share or SHARES.get(masking), asked=self)


def evaluate(population: Population, members: Members, plan: Plan) -> np.ndarray:
    """The user's genes × the members and then the control: scores, or NaN. Only `population.wanted` are scored."""
    population.require(MIN_CELLS, MIN_GENES)
    reader = population.reader
    call, plan = of_kind(members.call, reader), plan.settled(reader.scale)
    cells, rng = population.sample(plan.n_cells), np.random.default_rng([population.seed, 2])
    detections = cells.counts.getnnz(axis=0)
    genes = np.flatnonzero((population.wanted & (detections >= plan.min_entries))[members.columns])
    scores = np.full((len(detections), len(members.functions) + 1), np.nan, np.float32)
    if len(genes) == 0:
        return scores
    part_of = rng.permutation(len(cells)) % N_PARTS
    sums: dict[str, np.ndarray] = {}
    names, control = list(members.functions), 0
    for _ in range(plan.n_rounds):
        trial = hide(cells, members.columns, plan.masking, plan.share, rng)
        scorer, data = Scorer(trial, genes, part_of, population.workers), candidates.trial_data(call, trial)
        control += scorer.control()
        memo: dict[Any, Any] = {}
        for name in list(names):
            if (answer := members.answer(name, data, reader, genes, memo)) is None:
                names.remove(name)
            else:
                sums[name] = sums.get(name, 0) + scorer.answer(answer)
            del answer
    stacked = np.stack([*(sums[name] for name in names), control], axis=-1)
    rows, ran = members.columns[genes], np.array([*(name in names for name in members.functions), True])
    fillable = _fillable(population, members.dropouts, plan)[rows]
    found = scores_of(stacked, plan.criterion, plan.min_entries, plan.shrink, detections[rows], fillable)
    scores[np.ix_(rows, ran)] = found
    idle = [name for name in names if not sums[name][2].any()]
    if len(idle) < len(names):  # else it is the data, and the call says so
        members.problems = dict.fromkeys(idle, "filled none of the hidden values") | members.problems
    return scores


def _fillable(population: Population, dropouts: str | None, plan: Plan) -> np.ndarray:
    """Hiding values costs some genes their evidence, so that the members fill them in the real data alone."""
    fillable = np.zeros(len(population.wanted), bool)
    if plan.shrink and dropouts in (None, "neighbors"):
        with suppress(Declined):
            fillable = fit_neighbor_detector(population).has_evidence
    return fillable
