"""The ensemble's members: who they are, how they are run, and what went wrong with them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextvars import copy_context
from copy import copy
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._dropouts.guard import Dropouts
from ..._engine.cells import Reader
from ..._problems import Declined, ImputationWarning, listing, warn
from ..._table import METHODS
from .. import candidates, keys
from ..arguments import groups_of
from ..call import SHARED_MEMO, Call

Functions = Mapping[str, Callable[..., Any]]


def own_members() -> Functions:
    from ... import pp  # which imports this module

    return {name: getattr(pp, name) for name in METHODS if name != "ensemble"}


def members_of(methods: candidates.Candidates | None, adata: AnnData) -> Functions:
    ours = own_members()
    if methods is None:
        methods = [name for name in ours if METHODS[name].fast and (name != "network" or keys.NETWORK in adata.varp)]
    functions = candidates.named(methods, ours)
    if unfit := [name for name in functions if name in (keys.CONTROL, "", ".", "..", "_index") or set(name) & {*"/\\"}]:
        raise ValueError(f"A member cannot be named {listing(unfit)}. Pass a dict with other names, without slashes.")
    return functions


def of_kind(call: Call, reader: Reader) -> Call:
    """The call as members see it, who are given either its UMIs or its reads."""
    own = copy(call)
    own.reader, own.readers = reader, [reader] * len(call.readers)
    return own


class Members:
    """Runs members for one call, and collects their problems, so that each is reported once."""

    def __init__(self, call: Call, functions: Functions) -> None:
        self.call, self.functions = call, functions
        self.columns = np.flatnonzero(call.is_expression)  # the user's columns that members are given
        self.problems: dict[str, str] = {}
        self._error: Exception | None = None
        self._any_ran = False
        dropouts, rng = call.params["dropouts"], call.params["rng"]
        #: What members are told. A mask is applied to their answers instead.
        self.dropouts: str | None = dropouts if dropouts is None or isinstance(dropouts, str) else "all"
        self._options = {
            "calibrate": call.params["calibrate"],
            "rng": rng if isinstance(rng, Integral) else call.seed,
        }

    def is_own(self, name: str) -> bool:
        """Is it the function of that name in `pp`, with no options, so that the name is enough to find it again."""
        return self.functions[name] is own_members().get(name)

    def guard_for(self, name: str) -> Dropouts:
        """The detector that a member's answer must still pass, since it did not apply one itself."""
        dropouts = self.call.params["dropouts"]
        if dropouts is self.dropouts and "dropouts" in _parameters(self.functions[name]):
            return "all"
        return "neighbors" if dropouts is None else dropouts

    def answer(
        self, name: str, data: AnnData, reader: Reader, genes: np.ndarray, memo: dict[Any, Any]
    ) -> np.ndarray | sp.csr_matrix | None:
        """The member's result, of which only the columns `genes` are needed. None if it fails or declines.

        `memo` belongs to `data`. The fast members keep their map of similar cells there, which is half of their work.
        """
        function = self.functions[name]
        options = self._options | {"dropouts": self.dropouts, "mask_var": np.isin(np.arange(data.n_vars), genes)}
        free = _parameters(function) - set(function.keywords if isinstance(function, partial) else ())
        bound = partial(function, **{key: value for key, value in options.items() if key in free and value is not None})
        context = copy_context()
        if self.is_own(name) and METHODS[name].fast:
            context.run(SHARED_MEMO.set, memo)
        try:
            answer, notes = context.run(_run, name, bound, data, of_kind(self.call, reader))
        except Exception as error:
            self._error = self._error or error
            self.problems.setdefault(name, f"failed with {type(error).__name__}: {error}")
            return None
        self._any_ran = True
        declined = [note.__cause__ for note in notes if isinstance(note.__cause__, Declined)]
        if declined and (answer > 0).sum() <= data.X.nnz:  # and not just a small group
            self.problems.setdefault(name, f"declined: {declined[0]}")
            return None
        return answer

    def require_one(self) -> None:
        """If every member raised an error, the cause is in the call, and there is no result to store."""
        if self._error and not self._any_ran:
            kind = MemoryError if isinstance(self._error, MemoryError) else ValueError
            raise kind(f"No member could run. {self._told()}") from self._error

    def report(self) -> None:
        if self.problems:
            warn(f"{self.call.name} went on without some members. {self._told()}")

    def problem_table(self) -> pd.DataFrame:
        return pd.DataFrame({"problem": pd.Categorical(list(self.problems.values()))}, pd.Index(self.problems, object))

    def _told(self) -> str:
        return " ".join(f"{name!r} {problem.rstrip('.')}." for name, problem in self.problems.items())


def _run(name: str, function: Callable[..., Any], data: AnnData, call: Call) -> tuple[Any, list[ImputationWarning]]:
    """Our own functions are given `batch_key`. Any other is run on each group alone."""
    group_of = groups_of(data, call.params["batch_key"])[0]
    if candidates.is_ours(function) or not group_of.any():
        return candidates.answer_of(name, function, data, call)
    rows = [np.flatnonzero(group_of == group) for group in range(group_of.max() + 1)]
    answers, notes = zip(*(candidates.answer_of(name, function, data[own], call) for own in rows), strict=True)
    stacked = sp.vstack([sp.csr_matrix(answer) for answer in answers], format="csr")
    return stacked[np.argsort(np.concatenate(rows))], [note for own in notes for note in own]


def _parameters(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)
