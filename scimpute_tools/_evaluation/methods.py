"""The methods under assessment, ours or the user's: what they are given, and where their answer is found."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import layer_names, record_in
from .._anndata.batches import as_labels, columns_of
from .._anndata.network.attached import attached_weights
from .._anndata.prepared import Input
from .._engine.cells import Cells
from .._engine.scales.scale import Scale
from .._problems import ImputationWarning, check_choice, listing
from .._table import DEFAULT_METHODS, METHODS
from .trial import Trial

Candidate: TypeAlias = str | Callable[..., Any]
Candidates: TypeAlias = Candidate | Sequence[Candidate] | Mapping[str, Candidate]
Functions: TypeAlias = Mapping[str, Callable[..., Any]]
#: Cells × genes, on the user's scale.
Values: TypeAlias = np.ndarray | sp.csr_matrix

ANSWER = "answer"
#: What our own functions are told of the data that they are given, and where to put their answer.
_GIVEN = {"layer": None, "use_raw": False, "output_scale": "input", "key_added": ANSWER}
#: A named batch may be fitted on its own. A sample that "auto" found never is, so more of those fit in.
_CELLS_PER_BATCH, _CELLS_PER_SAMPLE = 1000, 200


def named(methods: Candidates, ours: Functions) -> dict[str, Callable[..., Any]]:
    """Each method's function, under its name in the results. `ours` are the functions of `pp`."""
    if isinstance(methods, Mapping):
        pairs = [(str(name), method) for name, method in methods.items()]
    else:
        listed: Any = methods if pd.api.types.is_list_like(methods) else [methods]
        pairs = [(_name_of(method), method) for method in listed]
    names = [name for name, _ in pairs]
    if not names:
        raise ValueError(f"methods is empty. Available: {listing(ours)}.")
    if len({*names, keys.NOTHING}) <= len(names):
        raise ValueError(
            f"Methods need different names, other than {keys.NOTHING!r}, not {listing(names)}. Name them in a dict."
        )
    for _, method in pairs:
        if not callable(method):
            check_choice("method", method, ours)
    return {name: method if callable(method) else ours[method] for name, method in pairs}


def _name_of(method: Any) -> str:
    if isinstance(method, partial):
        return _name_of(method.func)
    return method if isinstance(method, str) else getattr(method, "__name__", type(method).__name__)


def how_to_call(name: str, function: Callable[..., Any]) -> str:
    """The method, in words for its user."""
    if not is_ours(function):
        return name
    method = _name_of(function)
    if isinstance(function, partial):
        return f"pp.{method} with the options of {name!r}"
    stored = f", or tl.fit_factors(adata) and get.{METHODS[method].key}(adata, genes)"
    return f"pp.{method}(adata){stored if method in DEFAULT_METHODS else ''}"


def sample_of(data: Input, n_cells: int) -> Cells:
    """Of many batches, some are taken at a fair size, since a sliver of each would leave a method nothing to learn."""
    sizes = np.bincount(data.group_of[data.usable])
    if not len(groups := np.flatnonzero(sizes)):
        raise ValueError("There is nothing to assess a method on: all cells are empty.")
    if len(data.protocols) > 1:  # molecules can be split and reads cannot, so their scores have no common scale
        names = np.array(data.group_names)
        is_umi = np.array([reader.scale.umi for reader in data.readers])
        raise ValueError(
            f"obs[{data.options.batch_key!r}] joins UMIs ({listing(names[is_umi])}) to reads or TPM "
            f"({listing(names[~is_umi])}), which are tested in different ways. Take the cells of each kind as data of "
            "their own, and assess each."
        )
    fair = _CELLS_PER_SAMPLE if data.options.auto_batches else _CELLS_PER_BATCH
    room = n_cells
    rows = []
    for group in groups[np.random.default_rng(data.seed).permutation(len(groups))]:
        dataset = data.dataset(group)
        size = min(len(dataset), n_cells, max(fair, n_cells * len(dataset) // int(sizes.sum())))
        rows.append(dataset.sample(size).rows)
        if (room := room - size) <= 0:
            break
    return dataset.sample(size) if len(groups) == 1 else dataset.take(np.sort(np.concatenate(rows)))


def quiet_copy(adata: AnnData) -> AnnData:
    with warnings.catch_warnings(action="ignore"):  # about duplicate names, which the user has heard of
        return adata.copy()


def trial_data(data: Input, trial: Trial) -> AnnData:
    """The trial as an AnnData. It has no layers and no `obsm`, which would give the hidden values away."""
    return as_data(data, trial.scale, trial.given, trial.rows, trial.columns, len(trial.columns) - trial.n_real)


def as_data(
    data: Input, scale: Scale, values: sp.csr_matrix, rows: np.ndarray, columns: np.ndarray, n_decoys: int = 0
) -> AnnData:
    """`values` with the annotation of the user's `rows` and `columns`. The last columns may be decoys."""
    adata = data.adata
    n_real = len(columns) - n_decoys
    obs, var = adata.obs.iloc[rows].copy(), adata.var.iloc[columns].copy()
    for key in columns_of(data.options.batch_key):
        if obs[key].isna().any():  # which "auto" allows, and a method that is given the column does not
            obs[key] = pd.Categorical(as_labels(obs[key]))
    var.index = pd.Index([*var.index[:n_real], *(f"decoy-{number}" for number in range(n_decoys))])
    with warnings.catch_warnings(action="ignore"):  # as in `quiet_copy`
        given = AnnData(values, obs=obs, var=var)
    if scale.kind == "log":
        given.uns["log1p"] = {"base": None if scale.base == np.e else scale.base}
    if (weights := attached_weights(adata)) is not None:
        # A decoy gets the predictors of the gene it is modelled on, or a network method could never touch it.
        predictors = weights[columns][:, columns[:n_real]]
        given.varp[keys.NETWORK] = sp.hstack([predictors, sp.csr_matrix((len(var), n_decoys))], "csr", np.float32)
    return given


class MethodResult(NamedTuple):
    values: Values
    notes: str  # its warnings, for the user
    declined: str | None  # why one of our methods passed cells through


def run_on_copy(name: str, function: Callable[..., Any], given: AnnData, common: Mapping[str, Any]) -> MethodResult:
    """`common` is from `common_options`."""
    copy = quiet_copy(given)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ImputationWarning)
        try:
            result = function(copy, **options_for(function, common))
        except Exception as error:
            error.add_note(f"{name!r} was run on a copy without layers, obsm or obsp, in tl.assess with decoy genes.")
            raise
    notes = " ".join(str(warning.message) for warning in caught if isinstance(warning.message, ImputationWarning))
    for other in (warning for warning in caught if not isinstance(warning.message, ImputationWarning)):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    result = copy if result is None else result
    answer = _changed_matrix(name, result, given) if isinstance(result, AnnData) else result
    answer = sp.csr_matrix(answer) if sp.issparse(answer) else np.asarray(answer)
    if answer.shape != given.shape:
        raise ValueError(
            f"{name!r} must keep all cells and genes: it was given {given.shape}, and gave {answer.shape}."
        )
    if not np.isfinite(answer.data if sp.issparse(answer) else answer).all():
        raise ValueError(f"{name!r} gave NaN or infinity, which cannot be scored.")
    records = [record_in(result, layer) for layer in layer_names(result)] if isinstance(result, AnnData) else []
    return MethodResult(answer, notes, next((record["declined"] for record in records if "declined" in record), None))


def is_ours(function: Callable[..., Any]) -> bool:
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(inner, "__module__", "")).startswith("scimpute_tools.pp.") and _name_of(inner) in METHODS


def common_options(data: Input, scale: Scale) -> dict[str, Any]:
    """What our own functions are told of the data that they are given."""
    return {
        "scale": scale.kind,
        "umi": scale.umi,
        "batch_key": data.options.batch_key,
        "n_jobs": data.workers.count,
        "rng": data.seed,
    }


def as_by_default(data: Input, function: Callable[..., Any]) -> dict[str, Any]:
    """`common_options`, without the samples that "auto" found if the method would not look for them itself."""
    is_blind = data.options.auto_batches and is_ours(function) and _name_of(function) not in DEFAULT_METHODS
    return common_options(data, data.scale) | ({"batch_key": None} if is_blind else {})


def options_for(function: Callable[..., Any], common: Mapping[str, Any]) -> dict[str, Any]:
    """For one of our functions, or a `partial` of one, the `common` arguments that the user has not fixed."""
    if not is_ours(function):
        return {}
    fixed = function.keywords if isinstance(function, partial) else {}
    options = {name: value for name, value in common.items() if name not in fixed} | _GIVEN
    if _name_of(function) in DEFAULT_METHODS:
        options["keep_ambient"] = True  # as the hidden molecules do
    return options


def _changed_matrix(name: str, result: AnnData, given: AnnData) -> Any:
    layers = layer_names(result)
    if len(recorded := [layer for layer in layers if layer in result.uns]) == 1:
        return result.layers[recorded[0]]
    matrices = {"X": result.X} | {f"layers[{layer!r}]": result.layers[layer] for layer in layers}
    changed = [
        slot
        for slot, matrix in matrices.items()
        if matrix is not None and (matrix.shape != given.shape or (sp.csr_matrix(matrix) != given.X).nnz)
    ]
    if len(changed) > 1:
        raise ValueError(f"{name!r} changed {' and '.join(changed)}. Have it return the matrix that is its answer.")
    return matrices[changed[0]] if changed else given.X
