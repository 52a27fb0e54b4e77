"""The choice of a method for each gene, as it is stored: in `var` and `varm`, so that it follows a gene subset."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._ensemble.scores import best_of, top_performers
from .. import keys, store
from ..call import Call
from .evaluation import Plan
from .members import Members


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


def record_of(adata: AnnData, key: str) -> Mapping[str, Any]:
    """The evaluation's entry in `uns`. A column that the user wrote has none."""
    record = adata.uns.get(key)
    return record if isinstance(record, Mapping) and record.get("method") == "evaluate_methods" else {}


def check_choice_key(adata: AnnData, key: str) -> None:
    """Refuse a name whose use would destroy something other than an earlier evaluation."""
    store.check_key(adata, key, None)
    if not record_of(adata, key) and (key in adata.var or key in adata.uns):
        raise ValueError(f"{key!r} exists in var or uns, and is not an evaluation. Choose another name, or delete it.")


def stored_choice(call: Call, key: str, umi: bool) -> Choice:
    """The overall one for UMIs, or for reads. Groups that each followed their own would differ by their methods."""
    adata, record = call.adata, record_of(call.adata, key)
    at = _kind_key(key, umi) if "umi_by_group" in record and _kind_key(key, umi) in adata.var else key
    scores = adata.varm.get(keys.scores(at), pd.DataFrame(index=adata.var_names))
    criterion = record.get("params", {}).get("criterion", Plan.criterion)
    return Choice(adata.var[at].astype(object).to_numpy(na_value=None), scores, criterion)


def kinds_of(call: Call) -> list[bool]:
    """Whether the values are UMIs, for each kind that there is. That of the largest group comes first."""
    return list(dict.fromkeys(reader.scale.umi for reader in [call.reader, *call.readers]))


def _kind_key(key: str, umi: bool) -> str:
    return keys.of(key, "umis" if umi else "reads")


def overall_scores(members: Members, scores: Mapping[int, np.ndarray], umi: bool) -> np.ndarray:
    """From the scores of the groups of one kind. Those of UMIs and of reads are in different units."""
    scores = {group: own for group, own in scores.items() if members.call.readers[group].scale.umi == umi}
    overall = np.full((members.call.adata.n_vars, len(members.functions) + 1), np.nan, np.float32)
    if scores:
        overall[:] = _overall(np.array(list(scores.values())), np.bincount(members.call.group_of)[list(scores)])
    return overall


def as_table(scores: np.ndarray, members: Members) -> pd.DataFrame:
    return pd.DataFrame(scores, members.call.adata.var_names, [*members.functions, keys.CONTROL])


def _slots(members: Members, key: str, plan: Plan, scores: Mapping[int, np.ndarray]) -> dict[str, Any]:
    """`var` and `varm` entries, from the scores of each group that was evaluated."""
    call, names = members.call, list(members.functions)
    overall = overall_scores(members, scores, call.scale.umi)
    tables = {key: overall} | {_kind_key(key, umi): overall_scores(members, scores, umi) for umi in kinds_of(call)[1:]}
    if call.params["batch_key"] is not None:
        tables |= {keys.of(key, str(group)): own for group, own in scores.items()}
    var = {at: pd.Categorical.from_codes(best_of(own[:, :-1], plan.criterion), names) for at, own in tables.items()}
    varm = {keys.scores(at): as_table(own, members) for at, own in tables.items()}
    top = top_performers(overall[:, :-1], plan.criterion)
    return {"var": var, "varm": varm | {keys.top_performers(key): pd.DataFrame(top, call.adata.var_names, names)}}


def store_choice(
    adata: AnnData,
    copy: bool,
    members: Members,
    key: str,
    plan: Plan,
    scores: Mapping[int, np.ndarray],
) -> AnnData | None:
    """Replace the evaluation under `key`, with its columns for groups."""
    call, slots = members.call, members.call.narrowed(_slots(members, key, plan, scores))
    shared = ("layer", "use_raw", "scale", "umi", "batch_key", "rng", "calibrate")
    params = {name: call.params[name] for name in shared} | asdict(plan) | {"methods": list(members.functions)}
    del params["asked"]
    params["dropouts"] = members.dropouts
    details: dict[str, Any] = {
        "scale": call.scale.kind,
        "umi": call.scale.umi,
        "functions": [name for name in members.functions if not members.is_own(name)],
        "problems": members.problem_table(),
    }
    if call.params["batch_key"] is not None:
        details["groups"] = call.group_names
    if len(kinds_of(call)) > 1:
        details["umi_by_group"] = [reader.scale.umi for reader in call.readers]
    earlier = _further_keys(record_of(adata, key), key)
    result = store.store(adata, copy, **slots, uns={key: store.record("evaluate_methods", params, **details)})
    target = adata if result is None else result
    for stale in earlier - slots["var"].keys():
        target.var = target.var.drop(columns=stale, errors="ignore")
        target.varm.pop(keys.scores(stale), None)
    return result


def _further_keys(record: Mapping[str, Any], key: str) -> set[str]:
    """Where an evaluation has its choices for groups, and for a second kind of values."""
    groups = {keys.of(key, str(group)) for group in range(len(record.get("groups", ())))}
    return groups | ({_kind_key(key, not record["umi"])} if "umi_by_group" in record else set())


def _overall(scores: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The mean of groups × genes × members, by size. A member counts only if it is scored wherever another is."""
    decided = ~np.isnan(scores[..., :-1]).all(axis=2)
    counted = np.where(decided.any(axis=0), decided, ~np.isnan(scores[..., -1]))
    weights = (counted * sizes[:, None])[..., None]
    with np.errstate(invalid="ignore"):
        complete = np.where(weights > 0, scores * weights, 0).sum(axis=0) / weights.sum(axis=0)
    partial = np.ma.filled(np.ma.average(np.ma.masked_invalid(scores), axis=0, weights=sizes), np.nan)
    return np.where(np.isnan(complete[:, :-1]).all(axis=1, keepdims=True), partial, complete)
