"""Running the ensemble: settle the choice, run each member for its genes, and join the answers.

The choice is stored in `var` and `varm`, so that it follows a gene subset.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._anndata import keys
from ..._anndata.imputation import fit_groups, run_method
from ..._anndata.output import Output, reserve
from ..._anndata.prepared import Input
from ..._dropouts.rule import FillRule
from ..._engine.cells import Cells
from ..._engine.dataset import Dataset
from ..._engine.matrix import Matrix
from ..._engine.model import Estimate, Fit, Model, status_of
from ..._numerics.sparse import scale_rows, with_data
from ..._problems import Declined, listing
from ..._table import PUBLISHED_PLAN
from ..methods import Candidates, as_data
from .members import Imputer, Member, Members, SharedDetector, members_of
from .scores import Plan, best_of, evaluate, top_performers

#: A member gets a copy of the values and answers with at least as many, and each takes a float and an index.
_BYTES_PER_VALUE = 3 * 8
_ADVICE = "Try undecided='baseline', dropouts='all', or tl.evaluate_methods with more n_rounds."


def members_for(
    adata: AnnData, methods: Candidates | None, ours: Mapping[str, Imputer], key: str, published: bool
) -> tuple[dict[str, Member], bool]:
    """The members, and whether `var[key]` holds a choice among them."""
    given, record = members_of(methods, ours, adata, published), _record_of(adata, key)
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
    winners = dict.fromkeys(name for own in columns if own in adata.var for name in adata.var[own].dropna())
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
    data, plan = members.data, Plan(**PUBLISHED_PLAN) if members.published else Plan()
    if key == output.key:
        raise ValueError(f"key_added and choice_key must differ, but both are {key!r}.")
    choice_output = None if is_stored else reserve_choice(output.adata, key, members, plan, copy=False)
    output.sink.check_room(int(data.survey.genes_per_cell.sum()) * _BYTES_PER_VALUE)
    real = {joint.scale.umi: SharedDetector(joint) for joint in data.protocols}

    def score(dataset: Dataset) -> np.ndarray:
        # Every gene, so that the stored choice serves any mask_var.
        return evaluate(replace(dataset, wanted=dataset.cells_per_gene > 0), members, plan, real[dataset.scale.umi])

    found = [] if is_stored else fit_groups(data, lambda joint: score)
    scores = {group: own for group, own in enumerate(found) if not isinstance(own, Declined)}

    def fit(joint: Dataset) -> Fit:
        umi = joint.scale.umi
        own = [each for each, reader in zip(found, data.readers, strict=False) if reader is joint.reader]
        if own and all(isinstance(each, Declined) for each in own):
            raise next(why for why in own if isinstance(why, Declined))
        if is_stored:
            choice = _stored_choice(data, key, umi)
        else:
            choice = Choice.by(_as_table(_overall_scores(members, scores, umi), members), plan.criterion)
        return _fit(joint, members, choice, baseline, real[umi])

    def conclude() -> dict[str, pd.DataFrame]:
        members.require_one()
        members.report(output.method)
        return {"problems": members.problem_table()}

    result = run_method(data.joined(), lambda joint: fit, output, details=conclude, advice=_ADVICE)
    if choice_output and scores:
        store_choice(output.adata if result is None else result, choice_output, members, plan, scores)
    return result


def _fit(joint: Dataset, members: Members, choice: Choice, baseline: Imputer | None, real: SharedDetector) -> Fit:
    columns = members.columns
    values = joint.matrix.take(joint.rows)[:, columns]
    given = as_data(members.data, joint.scale, values, joint.rows, columns, len(columns))
    shared = real if given.shape == members.data.adata.shape else members.detector_on(given, joint.scale)
    choice = replace(choice, scores=choice.scores.filter(list(members.by_name)))
    by_name, otherwise = dict(members.by_name), "baseline" if baseline else None
    if baseline:
        by_name.setdefault("baseline", baseline)
    source = np.full(len(joint.wanted), None, object)
    status = np.where(pd.isna(choice.best), "undecided", "member failed").astype(object)
    parts: list[Model] = []
    while True:
        due = np.where(pd.isna(choice.best), np.array(otherwise, object), choice.best)
        due[~joint.wanted | pd.notna(source)] = None
        if (name := next((name for name in by_name if (due == name).any()), None)) is None:
            return Fit(Joined(parts), status, var={"method": source})
        genes = np.flatnonzero(due == name)
        own = np.searchsorted(columns, genes)
        if (answer := members.answer(name, by_name[name], given, joint.scale, own, shared)) is None:
            choice, otherwise = choice.without(name), None if otherwise == name else otherwise
            continue
        estimator = partial(_as_fit, Answer(genes, joint.rows, Matrix(answer), own), values)
        fit = FillRule(members.detector_for(by_name[name], real)).fit(estimator, joint)(joint)
        source[genes], status[genes] = name, fit.status[genes]
        parts.append(fit.model)


def _as_fit(answer: Answer, given: sp.csr_matrix, dataset: Dataset) -> Fit:
    def count_fills(block: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
        positive = block > 0
        return positive.getnnz(axis=0) - positive.multiply(given[rows]).getnnz(axis=0)

    n_filled = np.sum(list(answer.values.map(count_fills, np.arange(len(answer.rows)), dataset.workers, "")), axis=0)
    return Fit(answer, status_of(answer.genes[n_filled[answer.columns] > 0], dataset.wanted, "no evidence"))


@dataclass(frozen=True)
class Answer:
    genes: np.ndarray
    rows: np.ndarray  # positions in the whole matrix, rising
    values: Matrix  # of `rows`, on the user's scale
    columns: np.ndarray  # of `genes` in it

    def predict(self, cells: Cells) -> Estimate:
        block = self.values.take(np.searchsorted(self.rows, cells.rows))[:, self.columns]
        block = with_data(block, cells.scale.undo_log(block.data.astype(np.float32)))
        return Estimate(scale_rows(block, 1 / cells.unit).toarray())


class Joined:
    """Models of different genes, as one."""

    def __init__(self, parts: Sequence[Model]) -> None:
        self.parts, self.genes = parts, np.sort(np.concatenate([np.empty(0, np.int64), *(own.genes for own in parts)]))

    def predict(self, cells: Cells) -> Estimate:
        values = np.empty((len(cells), len(self.genes)), np.float32)
        for part in self.parts:
            values[:, np.searchsorted(self.genes, part.genes)] = part.predict(cells).values
        return Estimate(values)


@dataclass(frozen=True)
class Choice:
    best: np.ndarray  # per gene, a member's name, or None
    scores: pd.DataFrame  # genes × members
    criterion: str

    @classmethod
    def by(cls, scores: pd.DataFrame, criterion: str) -> Choice:
        scores = scores.drop(columns=keys.CONTROL, errors="ignore")
        best = best_of(scores.to_numpy(), criterion) if scores.shape[1] else np.full(len(scores), -1)
        return cls(np.array([*scores.columns, None], object)[best], scores, criterion)

    def without(self, name: str) -> Choice:
        """That member's genes go to the next best."""
        rest = Choice.by(self.scores.drop(columns=name, errors="ignore"), self.criterion)
        return Choice(np.where(self.best == name, rest.best, self.best), rest.scores, self.criterion)


def _record_of(adata: AnnData, key: str) -> Mapping[str, Any]:
    """The evaluation's entry in `uns`. A column that the user wrote has none."""
    record = adata.uns.get(key)
    return record if isinstance(record, Mapping) and record.get("method") == "evaluate_methods" else {}


def reserve_choice(adata: AnnData, key: str, members: Members, plan: Plan, copy: bool) -> Output:
    data, masking = members.data, plan.masking_for(members.data.scale)
    names = "layer", "use_raw", "scale", "umi", "batch_key", "auto_batches", "rng"
    params = {name: getattr(data.options, name) for name in names}
    params |= asdict(plan) | {"masking": masking.kind, "share": masking.share, "methods": list(members.by_name)}
    params |= {"published": members.published, "dropouts": members.dropouts, "calibrate": members.calibrate}
    return reserve(adata, "evaluate_methods", key, params, copy)


def _stored_choice(data: Input, key: str, umi: bool) -> Choice:
    """The overall one for UMIs, or for reads. Groups that each followed their own would differ by their methods."""
    adata, record = data.adata, _record_of(data.adata, key)
    at = keys.of_protocol(key, umi) if "umi_by_group" in record and keys.of_protocol(key, umi) in adata.var else key
    scores = adata.varm.get(keys.scores(at), pd.DataFrame(index=adata.var_names))
    criterion = record.get("params", {}).get("criterion", Plan.criterion)
    return Choice(adata.var[at].astype(object).to_numpy(na_value=None), scores, criterion)


def _overall_scores(members: Members, scores: Mapping[int, np.ndarray], umi: bool) -> np.ndarray:
    """From the scores of the groups of one kind. Those of UMIs and of reads are in different units."""
    scores = {group: own for group, own in scores.items() if members.data.readers[group].scale.umi == umi}
    overall = np.full((members.data.adata.n_vars, len(members.by_name) + 1), np.nan, np.float32)
    if scores:
        overall[:] = _overall(np.array(list(scores.values())), np.bincount(members.data.group_of)[list(scores)])
    return overall


def _as_table(scores: np.ndarray, members: Members) -> pd.DataFrame:
    return pd.DataFrame(scores, members.data.adata.var_names, [*members.by_name, keys.CONTROL])


def _slots(members: Members, key: str, plan: Plan, scores: Mapping[int, np.ndarray]) -> dict[str, Any]:
    """`var` and `varm` entries, from the scores of each group that was evaluated."""
    data, names = members.data, list(members.by_name)
    overall = _overall_scores(members, scores, data.scale.umi)
    tables = {key: overall}
    for umi in {reader.scale.umi for reader in data.readers} - {data.scale.umi}:
        tables[keys.of_protocol(key, umi)] = _overall_scores(members, scores, umi)
    if data.is_grouped:
        tables |= {keys.of(key, str(group)): own for group, own in scores.items()}
    var = {at: pd.Categorical.from_codes(best_of(own[:, :-1], plan.criterion), names) for at, own in tables.items()}
    varm = {keys.scores(at): _as_table(own, members) for at, own in tables.items()}
    top = top_performers(overall[:, :-1], plan.criterion)
    return {"var": var, "varm": varm | {keys.top_performers(key): pd.DataFrame(top, data.adata.var_names, names)}}


def store_choice(
    adata: AnnData, output: Output, members: Members, plan: Plan, scores: Mapping[int, np.ndarray]
) -> AnnData | None:
    """`adata` is the output's, or the copy that the ensemble has made of it."""
    data = members.data
    details: dict[str, Any] = {
        "scale": data.scale.kind,
        "umi": data.scale.umi,
        "functions": [name for name, member in members.by_name.items() if not _is_known(name, member)],
        "problems": members.problem_table(),
        "groups": data.group_names if data.is_grouped else None,
        "umi_by_group": [reader.scale.umi for reader in data.readers] if len(data.protocols) > 1 else None,
    }
    return output.store_in(adata, details, **data.narrowed(_slots(members, output.key, plan, scores)))


def _is_known(name: str, member: Member) -> bool:
    """Whether the name is enough to find the member again."""
    return isinstance(member, Imputer) and member.function.__name__ == name


def _overall(scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The mean of groups × genes × members, by size. A member counts only if it is scored wherever another is."""
    decided = ~np.isnan(scores[..., :-1]).all(axis=2)
    counted = np.where(decided.any(axis=0), decided, ~np.isnan(scores[..., -1]))
    weights = (counted * sizes[:, None])[..., None]
    with np.errstate(invalid="ignore"):
        complete = np.where(weights > 0, scores * weights, 0).sum(axis=0) / weights.sum(axis=0)
    partial = np.ma.filled(np.ma.average(np.ma.masked_invalid(scores), axis=0, weights=sizes), np.nan)
    return np.where(np.isnan(complete[:, :-1]).all(axis=1, keepdims=True), partial, complete)
