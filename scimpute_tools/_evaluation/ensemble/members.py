"""The ensemble's members: who they are, how they are run, and what went wrong with them."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._anndata import keys
from ..._anndata.arguments import groups_of
from ..._anndata.imputation import detector_of, fit_groups
from ..._anndata.options import Options
from ..._anndata.output import start
from ..._anndata.prepared import Input, prepare
from ..._dropouts.calibration import Calibrate
from ..._dropouts.detectors import Detector, Dropouts, is_named
from ..._dropouts.neighbors import NeighborDetector, fit_neighbor_detector
from ..._engine.dataset import Dataset
from ..._engine.fill import Filler
from ..._engine.model import Method
from ..._engine.scales.scale import Scale
from ..._problems import Declined, ImputationWarning, listing, warn
from ..._table import METHODS, PUBLISHED
from ..methods import ANSWER, Candidates, MethodResult, Values, common_options, is_ours, named, run_on_copy

#: Those that ADImpute's package runs by default.
_PUBLISHED_MEMBERS = ("network", "baseline", "drimpute")


@dataclass(frozen=True)
class Imputer:
    """One of our methods with its default settings. The ensemble fits its estimator, and never calls `function`."""

    function: Callable[..., Any]
    method: Callable[[Input, Mapping[str, Any]], Method]  # from the input and the function's arguments
    joins_groups: bool = False  # fits one model to all `batch_key` groups

    @property
    def defaults(self) -> Mapping[str, Any]:
        return inspect.unwrap(self.function).__kwdefaults__

    def run(self, given: AnnData, options: Options, params: Mapping[str, Any]) -> MethodResult:
        """`given` with its zeros filled. Nothing is stored."""
        data, output = start(given, self.function.__name__, options, {})
        data = data.joined() if self.joins_groups else data
        fits = fit_groups(data, self.method(data, params))
        models = [None if isinstance(fit, Declined) else fit.model for fit in fits]
        dense = is_named(params.get("dropouts", "all"), "all") and bool(data.selected.mean() > 0.5)
        filler = Filler(data.readers, models, data.group_of, data.usable, data.wanted, True, dense, data.dtype)
        declined = next((str(fit) for fit in fits if isinstance(fit, Declined)), None)
        return MethodResult(output.write(ANSWER, data, filler, data.dtype, dense).values, "", declined)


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


class SharedDetector:
    """The "neighbors" detector of some data, fitted when it is first asked for. It is half of a fast member's work."""

    def __init__(self, dataset: Dataset | Callable[[], Dataset]) -> None:
        self._dataset = dataset

    @cached_property
    def fitted(self) -> NeighborDetector | str:
        """Where none can be fitted, its name. Whoever tries again then declines, and says why."""
        try:
            return fit_neighbor_detector(self._dataset() if callable(self._dataset) else self._dataset)
        except Declined:
            return "neighbors"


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
        self.data, self.by_name, self.calibrate, self.published = data, by_name, calibrate, published
        self.columns = np.flatnonzero(data.is_expression)  # the user's columns that members are given
        #: What members are told. A mask is applied to their answers instead.
        self.dropouts: str | None = dropouts if dropouts is None or isinstance(dropouts, str) else "all"
        self._mask = None if dropouts is None or isinstance(dropouts, str) else detector_of(data, dropouts)
        self.problems: dict[str, str] = {}
        self._error: Exception | None = None
        self._any_ran = False

    def detector_for(self, member: Member, shared: SharedDetector) -> str | Detector:
        """The detector that a member's answer must still pass, since it did not apply one itself."""
        if self._mask is not None:
            return self._mask
        if "dropouts" in _parameters(member):
            return "all"
        return shared.fitted if self.dropouts is None or self.dropouts == "neighbors" else self.dropouts

    def detector_on(self, given: AnnData, scale: Scale) -> SharedDetector:
        """As each member would fit it on `given`."""
        return SharedDetector(lambda: prepare(given, Options(**self._common(scale))).protocols[0])

    def answer(
        self, name: str, member: Member, given: AnnData, scale: Scale, genes: np.ndarray, shared: SharedDetector
    ) -> Values | None:
        """The member's result, of which only the columns `genes` are needed. None if it fails or declines."""
        common, mask_var = self._common(scale), np.isin(np.arange(given.n_vars), genes)
        try:
            if isinstance(member, Imputer):
                # The user has heard what there is to say about these data.
                with warnings.catch_warnings(action="ignore", category=ImputationWarning):
                    options = Options(**common, mask_var=mask_var, key_added=ANSWER)
                    answer, _, declined = member.run(given, options, self._params(member, shared))
            else:
                function = partial(member, **self._told(member, mask_var=mask_var, rng=common["rng"]))
                answer, _, declined = _run_function(name, function, given, common)
        except Exception as error:
            self._error = self._error or error
            self.problems.setdefault(name, f"failed with {type(error).__name__}: {error}")
            return None
        self._any_ran = True
        if declined and (answer > 0).sum() <= given.X.nnz:  # and not just a small group
            self.problems.setdefault(name, f"declined: {declined}")
            return None
        return answer

    def _common(self, scale: Scale) -> dict[str, Any]:
        """With the user's own seed, so that a member gives what it would give alone."""
        rng = self.data.options.rng
        return common_options(self.data, scale) | ({"rng": rng} if isinstance(rng, Integral) else {})

    def _told(self, member: Member, **options: Any) -> dict[str, Any]:
        """Those of the ensemble's arguments, and of `options`, that the member takes and the user has not fixed."""
        parameters = _parameters(member)
        if self.published and "published" in parameters:
            options["published"] = True
        else:
            options |= {"calibrate": self.calibrate, "dropouts": self.dropouts}
        free = parameters.keys() - set(member.keywords if isinstance(member, partial) else ())
        return {name: value for name, value in options.items() if name in free and value is not None}

    def _params(self, imputer: Imputer, shared: SharedDetector) -> dict[str, Any]:
        params = {**imputer.defaults, **self._told(imputer)}
        if params.get("published"):
            return params | PUBLISHED[imputer.function.__name__]
        return params | {"dropouts": shared.fitted} if is_named(params.get("dropouts"), "neighbors") else params

    def require_one(self) -> None:
        """If every member raised an error, the cause is in the call, and there is no result to store."""
        if self._error and not self._any_ran:
            kind = MemoryError if isinstance(self._error, MemoryError) else ValueError
            raise kind(f"No member could run. {self._in_words()}") from self._error

    def report(self, name: str) -> None:
        if self.problems:
            warn(f"{name} went on without some members. {self._in_words()}")

    def problem_table(self) -> pd.DataFrame:
        return pd.DataFrame({"problem": pd.Categorical(list(self.problems.values()))}, pd.Index(self.problems, object))

    def _in_words(self) -> str:
        return " ".join(f"{name!r} {problem.rstrip('.')}." for name, problem in self.problems.items())


def _parameters(member: Member) -> Mapping[str, Any]:
    return member.defaults if isinstance(member, Imputer) else inspect.signature(member).parameters


def _run_function(name: str, function: Callable[..., Any], given: AnnData, common: Mapping[str, Any]) -> MethodResult:
    """A `partial` of ours is given `batch_key`. Any other function is run on each group alone."""
    group_of = groups_of(given, common["batch_key"])[0]
    if is_ours(function) or not group_of.any():
        return run_on_copy(name, function, given, common)
    rows = [np.flatnonzero(group_of == group) for group in range(group_of.max() + 1)]
    answers, _, declined = zip(*(run_on_copy(name, function, given[own], common) for own in rows), strict=True)
    stacked = sp.vstack([sp.csr_matrix(answer) for answer in answers], format="csr")
    return MethodResult(stacked[np.argsort(np.concatenate(rows))], "", next(filter(None, declined), None))
