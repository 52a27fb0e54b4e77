"""Running the ensemble: settle the choice, run each member for its genes, and join the answers.

The choice is stored in `var` and `varm`, so that it follows a gene subset.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._anndata import keys
from ..._anndata.arguments import record_in
from ..._anndata.imputation import fit_each, fit_groups, run_method
from ..._anndata.output import Output, reserve
from ..._dropouts.rule import FillRule
from ..._engine.cells import Cells
from ..._engine.dataset import Dataset
from ..._engine.model import Estimate, Fit, Model, status_of
from ..._numerics.sparse import dense
from ..._problems import Declined, listing, warn
from ..._table import PUBLISHED_PLAN
from ..methods import Candidates, Values, as_data
from .members import Given, Imputer, Member, Members, members_of
from .scores import Plan, best_of, evaluate, top_performers

#: A member gets a copy of the values and answers with at least as many, and each takes a float and an index.
_BYTES_PER_VALUE = 3 * 8
_ADVICE = "Try undecided='baseline', dropouts='all', or tl.evaluate_methods with more n_rounds."


def members_for(
    adata: AnnData, methods: Candidates | None, ours: Mapping[str, Imputer], key: str, published: bool
) -> tuple[dict[str, Member], bool]:
    """The members, and whether `var[key]` holds a choice among them."""
    given = members_of(methods, ours, adata, published)
    record = record_in(adata, key, ["evaluate_methods"])  # a column that the user wrote has none
    # Members may be passed again because they are the user's own, which could not be stored.
    are_same = not record or set(given) in (set(record["params"]["methods"]), set(record["functions"]))
    if key not in adata.var or not (methods is None or are_same):
        return given, False
    if record and bool(record["params"].get("published")) != published:
        raise ValueError(
            f"var[{key!r}] was chosen with published={not published}. Pass the same here, or another choice_key."
        )
    custom = set(record.get("functions", ()))
    known: dict[str, Member] = {name: imputer for name, imputer in ours.items() if name not in custom}
    known |= {} if methods is None else given
    columns = [key, *(keys.of_protocol(key, umi) for umi in (True, False) if "umi_by_group" in record)]
    winners = dict.fromkeys(name for column in columns if column in adata.var for name in adata.var[column].dropna())
    if missing := [name for name in winners if name not in known]:
        raise ValueError(
            f"var[{key!r}] gives genes to {listing(missing)}. Your own functions and options are not stored: pass them "
            f"again as methods=. Known by name: {listing(known)}."
        )
    scored = [name for name in adata.varm.get(keys.scores(key), ()) if name in known]
    return {name: known[name] for name in [*scored, *winners]}, True


def run_ensemble(
    members: Members, output: Output, key: str, is_stored: bool, baseline: Imputer | None
) -> AnnData | None:
    """`baseline` takes the undecided genes, whether or not it is a member."""
    data = members.data
    plan = Plan(**PUBLISHED_PLAN) if members.published else Plan()
    if key == output.key:
        raise ValueError(f"key_added and choice_key must differ, but both are {key!r}.")
    choice_output = None if is_stored else _reserve_choice(output.adata, key, members, plan, copy=False)
    output.sink.check_room(int(data.survey.genes_per_cell.sum()) * _BYTES_PER_VALUE)

    def score(dataset: Dataset) -> np.ndarray:
        # Every gene, so that the stored choice serves any mask_var.
        return evaluate(replace(dataset, wanted=dataset.cells_per_gene > 0), members, plan)

    found = [] if is_stored else fit_groups(data, lambda joint: score)
    scores = {group: table for group, table in enumerate(found) if not isinstance(table, Declined)}
    if is_stored:
        record = record_in(data.adata, key, ["evaluate_methods"])
        slots = {"var": data.adata.var, "varm": data.adata.varm}
        is_mixed = "umi_by_group" in record
        criterion = record.get("params", {}).get("criterion", Plan.criterion)
    else:
        slots = _choice_slots(members, key, plan, scores)
        is_mixed = len(data.protocols) > 1
        criterion = plan.criterion

    def fit(joint: Dataset) -> Fit:
        outcomes = [each for each, reader in zip(found, data.readers, strict=False) if reader is joint.reader]
        refusals = [each for each in outcomes if isinstance(each, Declined)]
        if refusals and len(refusals) == len(outcomes):
            raise refusals[0]
        # The overall choice for UMIs, or for reads. Groups that each followed their own would differ by their methods.
        protocol_key = keys.of_protocol(key, joint.scale.umi)
        column = protocol_key if is_mixed and protocol_key in slots["var"] else key
        table = slots["varm"].get(keys.scores(column), pd.DataFrame(index=data.adata.var_names))
        best = pd.Series(slots["var"][column], dtype=object).to_numpy(na_value=None)
        return _fit(joint, members, best, table.filter(list(members.by_name)), criterion, baseline)

    @cache
    def problems() -> dict[str, Any]:
        return {"problems": members.report(output.method)}

    result = run_method(data.joined(), lambda joint: fit, output, details=problems, advice=_ADVICE)
    if choice_output and scores:
        details = _choice_details(members) | problems()
        choice_output.store_in(output.adata if result is None else result, details, **data.narrowed(slots))
    return result


def _fit(
    joint: Dataset, members: Members, best: np.ndarray, scores: pd.DataFrame, criterion: str, baseline: Imputer | None
) -> Fit:
    """`best` has each gene's member, or None. The genes of a member that fails go to the next best by the `scores`."""
    columns = members.columns
    by_name = dict(members.by_name)
    fallback = None  # the member for undecided genes
    if baseline:
        fallback = "baseline"
        by_name.setdefault("baseline", baseline)
    adata = as_data(members.data, joint.scale, joint.matrix.take(joint.rows)[:, columns], joint.rows, columns)
    given = Given(members, adata, joint.scale, is_whole=adata.shape == members.data.adata.shape)
    source = np.full(len(joint.wanted), None, object)
    status = np.where(pd.isna(best), "undecided", "member failed").astype(object)
    parts: list[Model] = []
    while True:
        assigned = np.where(pd.isna(best), np.array(fallback, object), best)
        assigned[~joint.wanted | pd.notna(source)] = None
        if (name := next((name for name in by_name if (assigned == name).any()), None)) is None:
            return Fit(Joined(parts), status, var={"method": source})
        genes = np.flatnonzero(assigned == name)
        places = np.searchsorted(columns, genes)
        if (values := members.answer(name, by_name[name], given, places)) is None:
            scores = scores.drop(columns=name, errors="ignore")
            fallback = None if fallback == name else fallback
            next_best = best_of(scores.to_numpy(), criterion) if scores.shape[1] else -1
            best = np.where(best == name, np.array([*scores.columns, None], object)[next_best], best)
            continue
        values = values[:, places]
        n_filled = (values > 0).sum(axis=0) - (adata.X[:, places] > 0).multiply(values > 0).sum(axis=0)
        answer = Answer(genes, joint.rows, values, np.ravel(n_filled) > 0)
        fit = FillRule(members.detector_for(by_name[name], joint.scale.umi)).fit(answer.fit, joint)(joint)
        source[genes] = name
        status[genes] = fit.status[genes]
        parts.append(fit.model)


class Answer(NamedTuple):
    """A member's result, as a model."""

    genes: np.ndarray
    rows: np.ndarray  # positions in the whole matrix, rising
    values: Values  # `rows` × `genes`, on the user's scale
    is_filled: np.ndarray  # for each of `genes`

    def fit(self, dataset: Dataset) -> Fit:
        return Fit(self, status_of(self.genes[self.is_filled], dataset.wanted, "no evidence"))

    def predict(self, cells: Cells) -> Estimate:
        values = cells.scale.undo_log(dense(self.values[np.searchsorted(self.rows, cells.rows)]).astype(np.float32))
        return Estimate(values * (1 / cells.unit[:, None]).astype(np.float32))


class Joined:
    """Models of different genes, as one."""

    def __init__(self, parts: Sequence[Model]) -> None:
        self.parts = parts
        self.genes = np.sort(np.concatenate([np.empty(0, np.int64), *(part.genes for part in parts)]))

    def predict(self, cells: Cells) -> Estimate:
        values = np.empty((len(cells), len(self.genes)), np.float32)
        for part in self.parts:
            values[:, np.searchsorted(self.genes, part.genes)] = part.predict(cells).values
        return Estimate(values)


def run_evaluation(adata: AnnData, key: str, members: Members, plan: Plan, copy: bool) -> AnnData | None:
    """Score the members, and store the choice."""
    data = members.data
    output = _reserve_choice(adata, key, members, plan, copy)
    scores = fit_each(data, output.method, partial(evaluate, members=members, plan=plan))
    details = _choice_details(members) | {"problems": members.report(output.method)}
    if scores and all(np.isnan(table[:, :-1]).all() for table in scores.values()):
        warn(
            "evaluate_methods decided no gene, since no member filled enough of the hidden values. "
            "Try more n_rounds, a lower min_entries, or dropouts='all'."
        )
    return output.store(details, **data.narrowed(_choice_slots(members, key, plan, scores)))


def _reserve_choice(adata: AnnData, key: str, members: Members, plan: Plan, copy: bool) -> Output:
    data = members.data
    masking = plan.masking_for(data.scale)
    names = "layer", "use_raw", "scale", "umi", "batch_key", "auto_batches", "rng"
    params = {name: getattr(data.options, name) for name in names}
    params |= asdict(plan) | {"masking": masking.kind, "share": masking.share, "methods": list(members.by_name)}
    params |= {"published": members.published, "dropouts": members.dropouts, "calibrate": members.calibrate}
    return reserve(adata, "evaluate_methods", key, params, copy)


def _choice_details(members: Members) -> dict[str, Any]:
    data = members.data
    ours = {name: member.function.__name__ for name, member in members.by_name.items() if isinstance(member, Imputer)}
    return {
        "scale": data.scale.kind,
        "umi": data.scale.umi,
        "functions": [name for name in members.by_name if ours.get(name) != name],  # not to be found by name
        "groups": data.group_names if data.is_grouped else None,
        "umi_by_group": [reader.scale.umi for reader in data.readers] if len(data.protocols) > 1 else None,
    }


def _choice_slots(members: Members, key: str, plan: Plan, scores: Mapping[int, np.ndarray]) -> dict[str, Any]:
    """`var` and `varm` entries, from the scores of each group that was evaluated."""
    data = members.data
    names = list(members.by_name)
    tables = {}
    for umi in {reader.scale.umi for reader in data.readers}:  # the scores of UMIs and of reads have different units
        overall = np.full((data.adata.n_vars, len(names) + 1), np.nan, np.float32)
        if groups := [group for group in scores if data.readers[group].scale.umi == umi]:
            sizes = np.bincount(data.group_of)[groups]
            overall[:] = _mean_of_groups(np.array([scores[group] for group in groups]), sizes)
        tables[key if umi == data.scale.umi else keys.of_protocol(key, umi)] = overall
    if data.is_grouped:
        tables |= {keys.of(key, str(group)): table for group, table in scores.items()}
    var = {
        column: pd.Categorical.from_codes(best_of(table[:, :-1], plan.criterion), names)
        for column, table in tables.items()
    }
    genes = data.adata.var_names
    top = top_performers(tables[key][:, :-1], plan.criterion)
    varm = {keys.scores(column): pd.DataFrame(table, genes, [*names, keys.CONTROL]) for column, table in tables.items()}
    return {"var": var, "varm": varm | {keys.top_performers(key): pd.DataFrame(top, genes, names)}}


def _mean_of_groups(scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Of groups × genes × members, weighted by size. A member counts only if it is scored wherever another is."""
    decided = ~np.isnan(scores[..., :-1]).all(axis=2)
    counted = np.where(decided.any(axis=0), decided, ~np.isnan(scores[..., -1]))
    weights = np.where(counted, sizes[:, None], 0)[..., None]
    with np.errstate(invalid="ignore"):
        complete = np.where(weights > 0, scores * weights, 0).sum(axis=0) / weights.sum(axis=0)
    incomplete = np.ma.filled(np.ma.average(np.ma.masked_invalid(scores), axis=0, weights=sizes), np.nan)
    return np.where(np.isnan(complete[:, :-1]).all(axis=1, keepdims=True), incomplete, complete)
