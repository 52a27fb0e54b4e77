"""Running the ensemble: settle the choice, run each member for its genes, and join the answers."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._dropouts.guard import guarded
from ..._engine.model import Fit, Model, status_of
from ..._engine.population import Population
from ..._ensemble.answers import Answer, Joined
from ..._problems import Declined, listing
from .. import candidates
from ..call import Call
from ..imputation import run_method
from .choice import Choice, as_table, check_choice_key, kinds_of, overall_scores, record_of, store_choice, stored_choice
from .evaluation import Plan, evaluate
from .members import Functions, Members, members_of, of_kind, own_members

#: A member gets a copy of the values and answers with at least as many, and each takes a float and an index.
_BYTES_PER_VALUE = 3 * 8

_ADVICE = "Try undecided='baseline', dropouts='all', or tl.evaluate_methods with more n_rounds."


def run_ensemble(call: Call, methods: candidates.Candidates | None, key: str, undecided: str) -> AnnData | None:
    if key == call.key:
        raise ValueError(f"key_added and choice_key must differ, but both are {key!r}.")
    functions = members_of(methods, call.adata)
    stored: dict[bool, Choice] = {}
    if key in call.adata.var and (methods is None or _describes(functions, call.adata, key)):
        stored = {umi: stored_choice(call, key, umi) for umi in kinds_of(call)}
        functions = _functions_for(stored.values(), {} if methods is None else functions, call.adata, key)
    else:
        check_choice_key(call.target, key)
    call.params["methods"] = list(functions)
    call.check_room(int(call.survey.genes_per_cell.sum()) * _BYTES_PER_VALUE)
    judged, plan = Members(call, functions), Plan().settled(call.scale)
    members = Members(call, {"baseline": own_members()["baseline"], **functions})
    # Every gene is scored, so that the stored choice serves any mask_var.
    found = (
        []
        if stored
        else call.fit(lambda own: evaluate(replace(own, wanted=own.cells_per_gene > 0), judged, plan), quietly=True)
    )
    scores = {group: own for group, own in enumerate(found) if not isinstance(own, Declined)}
    choices = stored or {
        umi: Choice.by(as_table(overall_scores(judged, scores, umi), judged), plan.criterion) for umi in kinds_of(call)
    }

    def fit(population: Population) -> Fit:
        own = [each for each, reader in zip(found, call.readers, strict=False) if reader is population.reader]
        if own and all(isinstance(each, Declined) for each in own):
            raise next(why for why in own if isinstance(why, Declined))
        return _fit(
            population, members, choices[population.reader.scale.umi], "baseline" if undecided == "baseline" else None
        )

    def conclude() -> dict[str, pd.DataFrame]:
        judged.require_one()
        members.require_one()
        members.problems = judged.problems | members.problems
        members.report()
        return {"problems": members.problem_table()}

    result = run_method(call.joined(), fit, details=conclude, advice=_ADVICE)
    if scores:
        store_choice(call.target if result is None else result, False, judged, key, plan, scores)
    return result


def _describes(given: Functions, adata: AnnData, key: str) -> bool:
    """Are these the members of the stored choice, or just those of them that could not be stored."""
    record = record_of(adata, key)
    return not record or set(given) in (set(record["params"]["methods"]), set(record["functions"]))


def _functions_for(choices: Collection[Choice], given: Functions, adata: AnnData, key: str) -> Functions:
    custom = set(record_of(adata, key).get("functions", ()))
    known = {name: function for name, function in own_members().items() if name not in custom} | dict(given)
    winners = dict.fromkeys(name for choice in choices for name in choice.best if name is not None)
    if missing := [name for name in winners if name not in known]:
        raise ValueError(
            f"var[{key!r}] gives genes to {listing(missing)}. Your own functions and options are not stored: pass them "
            f"again as methods=. Known by name: {listing(known)}."
        )
    scored = [name for choice in choices for name in choice.scores.columns if name in known]
    return {name: known[name] for name in [*scored, *winners]}


def _fit(population: Population, members: Members, choice: Choice, otherwise: str | None) -> Fit:
    call, columns = of_kind(members.call, population.reader), members.columns
    values = population.matrix.take(population.rows)[:, columns]
    data = candidates.as_data(call, values, population.rows, columns, len(columns))
    memo = population.memo if data.shape == call.adata.shape else {}
    choice = replace(choice, scores=choice.scores.filter(list(members.functions)))
    source = np.full(len(population.wanted), None, object)
    status = np.where(pd.isna(choice.best), "undecided", "member failed").astype(object)
    parts: list[Model] = []
    while True:
        due = np.where(pd.isna(choice.best), np.array(otherwise, object), choice.best)
        due[~population.wanted | pd.notna(source)] = None
        if (name := next((name for name in members.functions if (due == name).any()), None)) is None:
            return Fit(Joined(parts), status, var={"method": source})
        genes = np.flatnonzero(due == name)
        own = np.searchsorted(columns, genes)
        if (answer := members.answer(name, data, population.reader, own, memo)) is None:
            choice, otherwise = choice.without(name), None if otherwise == name else otherwise
            continue
        answer = answer[:, own]
        fit = guarded(partial(_as_fit, genes, answer, values[:, own]), members.guard_for(name))(population)
        source[genes], status[genes] = name, fit.status[genes]
        parts.append(fit.model)


def _as_fit(genes: np.ndarray, answer: np.ndarray | sp.csr_matrix, given: sp.csr_matrix, population: Population) -> Fit:
    positive = answer > 0
    n_filled = np.asarray(positive.sum(axis=0) - (given > 0).multiply(positive).sum(axis=0)).ravel()
    status = status_of(genes[n_filled > 0], len(population.wanted), "no evidence")
    return Fit(Answer(genes, population.rows, answer), status)
