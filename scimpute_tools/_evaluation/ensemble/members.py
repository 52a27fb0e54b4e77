"""The ensemble's members: who they are, how they are run, and what went wrong with them."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._anndata import keys
from ..._anndata.arguments import groups_of
from ..._anndata.batches import columns_of
from ..._anndata.factors.reuse import neighbors_of
from ..._anndata.imputation import detector_of, run_method
from ..._anndata.options import Options
from ..._anndata.output import reserve
from ..._anndata.prepared import Input, prepare
from ..._dropouts.detectors import Detector, Dropouts, NeighborDetector, is_named
from ..._dropouts.rule import Calibrate
from ..._engine.dataset import Dataset
from ..._engine.model import Method
from ..._engine.scales.scale import Scale
from ..._problems import Declined, ImputationWarning, listing, warn
from ..._table import DEFAULT_METHODS, METHODS, PUBLISHED
from ..methods import ANSWER, Candidates, MethodResult, Values, common_options, is_ours, named, run_on_copy

#: Those that ADImpute's package runs by default.
_PUBLISHED_MEMBERS = ("network", "baseline", "drimpute")


class Imputer(NamedTuple):
    """One of our methods with its default settings. The ensemble fits its estimator, and never calls `function`."""

    function: Callable[..., Any]
    method: Callable[[Input, Mapping[str, Any]], Method]  # from the input and the function's arguments

    def run(self, data: Input, mask_var: np.ndarray, params: Mapping[str, Any]) -> MethodResult:
        """The data with the zeros of some genes filled. The members share `data`, so nothing is stored in it."""
        name = self.function.__name__
        protocols = [replace(dataset, wanted=dataset.wanted & mask_var) for dataset in data.protocols]
        data = replace(data, selected=data.selected & mask_var, wanted=data.wanted & mask_var, protocols=protocols)
        if name in DEFAULT_METHODS:
            data = data.joined()
        with warnings.catch_warnings(action="ignore"):  # about duplicate names
            result = AnnData(obs=data.adata.obs[columns_of(data.options.batch_key)], var=data.adata.var[[]])
        output = reserve(result, name, ANSWER, data.options.recorded, copy=False)
        run_method(data, self.method(data, params), output, fills_all=is_named(params.get("dropouts", "all"), "all"))
        return MethodResult(result.layers[ANSWER], "", result.uns[ANSWER].get("declined"))


#: A method of ours, or a function of the user's, which may be a `partial` of ours.
Member: TypeAlias = Imputer | Callable[..., Any]


def members_of(
    methods: Candidates | None, ours: Mapping[str, Imputer], adata: AnnData, published: bool
) -> dict[str, Member]:
    if methods is None:
        usual = _PUBLISHED_MEMBERS if published else [name for name in ours if METHODS[name].fast]
        methods = [name for name in usual if name != "network" or keys.NETWORK in adata.varp]
    functions = named(methods, {name: imputer.function for name, imputer in ours.items()})
    if unfit := [name for name in functions if name in (keys.CONTROL, "", ".", "..", "_index") or set(name) & {*"/\\"}]:
        raise ValueError(f"A member cannot be named {listing(unfit)}. Pass a dict with other names, without slashes.")
    imputers = {id(imputer.function): imputer for imputer in ours.values()}
    return {name: imputers.get(id(function), function) for name, function in functions.items()}


def _neighbors(data: Input, joint: Dataset) -> NeighborDetector | str:
    """Where no detector can be fitted, its name. Whoever tries again then declines, and says why."""
    try:
        return neighbors_of(data, joint)
    except Declined:
        return "neighbors"


class Given:
    """Cells as the members get them. They share the pass over the input and the detector, half of a fast one's work."""

    def __init__(self, members: "Members", adata: AnnData, scale: Scale, is_whole: bool = False) -> None:
        """`is_whole` says that these are all the user's values, whose detector may have been fitted already."""
        # With the user's own seed, a member gives what it would give alone.
        rng = members.data.options.rng
        self.options = common_options(members.data, scale) | ({"rng": rng} if isinstance(rng, Integral) else {})
        self.adata = adata
        self._known = members.neighbors[scale.umi] if is_whole else None

    @cached_property
    def data(self) -> Input:
        return prepare(self.adata, Options(**self.options))

    @cached_property
    def neighbors(self) -> NeighborDetector | str:
        return self._known() if self._known else _neighbors(self.data, self.data.protocols[0])


class Members:
    """Runs members for one call, and collects their problems, so that each is reported once."""

    def __init__(
        self,
        data: Input,
        by_name: Mapping[str, Member],
        dropouts: Dropouts | None,
        calibrate: Calibrate,
        published: bool,
    ) -> None:
        self.data = data
        self.by_name = by_name
        self.calibrate = calibrate
        self.published = published
        self.columns = np.flatnonzero(data.is_expression)  # the user's columns that members are given
        #: What members are told. A mask is applied to their answers instead.
        self.dropouts: str | None = dropouts if dropouts is None or isinstance(dropouts, str) else "all"
        self._mask = None if dropouts is None or isinstance(dropouts, str) else detector_of(data, dropouts)
        #: By whether they are UMIs: the "neighbors" detector of the user's values, once it is first asked for.
        self.neighbors = {joint.scale.umi: cache(partial(_neighbors, data, joint)) for joint in data.protocols}
        self.problems: dict[str, str] = {}
        self._error: Exception | None = None
        self._any_ran = False

    def detector_for(self, member: Member, umi: bool) -> str | Detector:
        """The detector that a member's answer must still pass, since it did not apply one itself."""
        if self._mask is not None:
            return self._mask
        if "dropouts" in _parameters(member):
            return "all"
        return self.neighbors[umi]() if self.dropouts is None or self.dropouts == "neighbors" else self.dropouts

    def answer(self, name: str, member: Member, given: Given, genes: np.ndarray) -> Values | None:
        """The member's result, of which only the columns `genes` are needed. None if it fails or declines."""
        mask_var = np.isin(np.arange(given.adata.n_vars), genes)
        try:
            if isinstance(member, Imputer):
                # The user has heard what there is to say about these data.
                with warnings.catch_warnings(action="ignore", category=ImputationWarning):
                    answer, _, declined = member.run(given.data, mask_var, self._params(member, given))
            else:
                function = partial(member, **self._told(member, mask_var=mask_var, rng=given.options["rng"]))
                answer, _, declined = _run_function(name, function, given.adata, given.options)
        except Exception as error:
            self._error = self._error or error
            self.problems.setdefault(name, f"failed with {type(error).__name__}: {error}")
            return None
        self._any_ran = True
        if declined and (answer > 0).sum() <= given.adata.X.nnz:  # and not just a small group
            self.problems.setdefault(name, f"declined: {declined}")
            return None
        return answer

    def _told(self, member: Member, **options: Any) -> dict[str, Any]:
        """Those of the ensemble's arguments, and of `options`, that the member takes and the user has not fixed."""
        parameters = _parameters(member)
        options["keep_ambient"] = True  # members are scored on hidden molecules, which hold the ambient ones too
        if self.published and "published" in parameters:
            options["published"] = True
        else:
            options |= {"calibrate": self.calibrate, "dropouts": self.dropouts}
        free = parameters.keys() - set(member.keywords if isinstance(member, partial) else ())
        return {name: value for name, value in options.items() if name in free and value is not None}

    def _params(self, imputer: Imputer, given: Given) -> dict[str, Any]:
        params = {**_parameters(imputer), **self._told(imputer)}
        if params.get("published"):
            return params | PUBLISHED[imputer.function.__name__]
        return params | {"dropouts": given.neighbors} if is_named(params.get("dropouts"), "neighbors") else params

    def report(self, name: str) -> pd.DataFrame:
        """Warn of the problems, and list them. If every member raised an error, the cause is in the call."""
        words = " ".join(f"{member!r} {problem.rstrip('.')}." for member, problem in self.problems.items())
        if self._error and not self._any_ran:
            kind = MemoryError if isinstance(self._error, MemoryError) else ValueError
            raise kind(f"No member could run. {words}") from self._error
        if self.problems:
            warn(f"{name} went on without some members. {words}")
        return pd.DataFrame({"problem": pd.Categorical(list(self.problems.values()))}, pd.Index(self.problems, object))


def _parameters(member: Member) -> Mapping[str, Any]:
    """By name. A user's function says by its signature which arguments it wants; ours come with their defaults."""
    if isinstance(member, Imputer):
        return inspect.unwrap(member.function).__kwdefaults__
    return inspect.signature(member).parameters


def _run_function(name: str, function: Callable[..., Any], given: AnnData, common: Mapping[str, Any]) -> MethodResult:
    """A `partial` of ours is given `batch_key`. Any other function is run on each group alone."""
    group_of = groups_of(given, common["batch_key"])[0]
    if is_ours(function) or not group_of.any():
        return run_on_copy(name, function, given, common)
    rows = [np.flatnonzero(group_of == group) for group in range(group_of.max() + 1)]
    answers, _, declined = zip(*(run_on_copy(name, function, given[cells], common) for cells in rows), strict=True)
    stacked = sp.vstack([sp.csr_matrix(answer) for answer in answers], format="csr")
    return MethodResult(stacked[np.argsort(np.concatenate(rows))], "", next(filter(None, declined), None))
