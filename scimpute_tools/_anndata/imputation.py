"""Running a method: fit each `batch_key` group, fill each block, and store what the groups found."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._dropouts.detectors import Detector, Dropouts, MaskDetector, is_named
from .._engine.cells import Cells, Reader
from .._engine.dataset import Dataset
from .._engine.fill import Filler, Reads
from .._engine.layer import Filled
from .._engine.matrix import Result
from .._engine.model import IMPUTED, NOT_SELECTED, Estimator, Fit, Method
from .._numerics.workers import serial_libraries
from .._problems import Declined, listing, warn
from .._table import METHODS
from . import keys
from .output import Output
from .prepared import Input
from .sinks import Sink

MIN_CELLS = 3
MIN_GENES = 2
#: By group: from its cells to an array with a row for each.
Readouts = Mapping[int, Callable[[Cells], np.ndarray]]


def fit_groups(data: Input, method: Callable[[Dataset], Callable[[Dataset], Result]]) -> list[Result | Declined]:
    """`method` gets all groups together, and returns the function for each. Either may decline."""
    with serial_libraries():
        shared = {id(joint): _attempt(method, joint) for joint in data.protocols}
        return [_attempt(shared[id(dataset.joint)], dataset) for dataset in data.datasets()]


def without_declined(data: Input, name: str, results: list[Result | Declined]) -> dict[int, Result]:
    """The results by group. The user is warned of the groups that have none."""
    declined = {group: why for group, why in zip(data.group_names, results, strict=True) if isinstance(why, Declined)}
    if declined:
        which = f"{listing(declined)} of obs[{data.options.batch_key!r}]" if data.is_grouped else "the data"
        first = next(iter(declined.values()))
        warn(f"{name} passed {which} through unchanged: {first}")
    return {group: result for group, result in enumerate(results) if not isinstance(result, Declined)}


def fit_each(data: Input, name: str, function: Callable[[Dataset], Result]) -> dict[int, Result]:
    """By group, for a function whose groups share nothing."""
    return without_declined(data, name, fit_groups(data, lambda joint: function))


def per_group(data: Input, chosen: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """What each group chose, for `uns`. Groups go by number, since their names may not be valid keys."""
    if not data.is_grouped:
        return dict(chosen.get(0, {}))
    return {"groups": data.group_names, "by_group": {str(group): entry for group, entry in chosen.items()}}


def combine(data: Input, key: str, found: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """The groups' `var` or `varp` entries under their keys. Of several groups, each has its number in the key."""
    several = len(data.group_names) > 1
    return {
        keys.of(key, f"{name}_{group}" if several else name): value
        for group, entries in found.items()
        for name, value in entries.items()
    }


def _attempt(function: Callable[[Dataset], Result] | Declined, dataset: Dataset) -> Result | Declined:
    try:
        dataset.require(MIN_CELLS, MIN_GENES)
        return function if isinstance(function, Declined) else function(dataset)
    except Declined as declined:
        return declined.with_traceback(None)


@dataclass(frozen=True)
class Groupwise:
    """Applies each group's function to that group's cells in a block of the user's values."""

    readers: Sequence[Reader]
    functions: Readouts
    group_of: np.ndarray  # -1 for empty cells

    @classmethod
    def of(cls, data: Input, functions: Readouts) -> Groupwise:
        return cls(data.readers, functions, np.where(data.usable, data.group_of, -1))

    def fill(self, out: np.ndarray, given: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
        """Empty cells, and groups without a function, keep what `out` holds."""
        for group in self.functions.keys() & set(self.group_of[rows].tolist()):
            own = self.group_of[rows] == group
            out[own] = self.functions[group](self.readers[group](given[own], rows[own]))
        return out


def groupwise_layer(data: Input, output: Output, name: str, functions: Readouts, blank: float, dtype: np.dtype) -> Any:
    """Each function gives cells × all genes. Other groups, empty cells and unselected genes get `blank`."""
    groups, unselected = Groupwise.of(data, functions), ~data.selected

    def fill(given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        result = groups.fill(np.full(given.shape, blank, dtype), given, rows)
        result[:, unselected] = blank
        return Filled(result)

    return output.write(name, data, fill, dtype, dense=True).values


logger = logging.getLogger(__name__)

_ALL_ZEROS_ADVICE = "With dropouts='all', every zero is a candidate."


def detector_of(data: Input, dropouts: Dropouts) -> str | Detector:
    """The argument `dropouts`, with a mask checked and turned into a detector."""
    if isinstance(dropouts, str | Detector):
        return dropouts
    mask: Any = dropouts if sp.issparse(dropouts) or hasattr(dropouts, "compute") else np.asarray(dropouts)
    shape = data.adata.n_obs, data.n_result_genes
    if mask.dtype != bool or mask.shape != shape:
        raise ValueError(f"A dropouts mask must be boolean, of shape {shape}, not {mask.dtype} of {mask.shape}.")
    return MaskDetector.of(Sink().open(mask), data.columns, data.adata.n_vars, data.workers)


def run_method(
    data: Input,
    method: Method,
    output: Output,
    *,
    keep_measured: bool = True,
    fills_all: bool | None = None,
    reader: Reads | None = None,
    obs: Mapping[str, np.ndarray] | None = None,
    details: Callable[[], Mapping[str, Any]] = dict,
    advice: str = _ALL_ZEROS_ADVICE,
) -> AnnData | None:
    """Fit, fill and store. `advice` says what to try if nothing is filled.

    `fills_all` overrides the table of methods, for options under which a method fills nearly every entry.
    `reader` replaces the input's own for filling. `obs` is stored with the result.
    `details` is called once all groups are fitted, and gives further entries for the record.
    """
    name, key = output.method, output.key
    fills_all = METHODS[name].fills_all if fills_all is None else fills_all
    dense = not data.matrix.is_sparse or (fills_all and data.selected.sum() > data.n_result_genes / 2)
    output.sink.check_room(data.dense_bytes if dense else 0)

    def set_aside(joint: Dataset) -> Estimator:
        estimator = method(joint)
        return lambda dataset: output.sink.set_aside(estimator(dataset), len(data.group_names))

    fits = fit_groups(data, set_aside)
    fitted, overall = without_declined(data, name, fits), details()

    models = [None if isinstance(fit, Declined) else fit.model for fit in fits]
    readers, scale = data.readers if reader is None else [reader], data.options.layer_scale
    filler = Filler(readers, models, data.group_of, data.usable, data.wanted, keep_measured, dense, data.dtype, scale)
    written = output.write(key, data, filler, data.dtype, dense)
    tallies = {"n_filled": None} if data.is_lazy else {"n_filled": 0, **written.tallies}

    status = _status(data, fits, keep_measured)
    if fitted and (tallies["n_filled"] == 0 or (keep_measured and IMPUTED not in status)):
        advice = "" if is_named(output.params.get("dropouts"), "all") and advice == _ALL_ZEROS_ADVICE else advice
        warn(f"{name} filled nothing: {_why_nothing(data, status)}. {advice}".strip())
    logger.info("%s: %s genes imputed", name, np.count_nonzero(status == IMPUTED))

    var = combine(data, key, {group: fit.var for group, fit in fitted.items()}) | _mean_scores(data, key, fitted)
    declined = next((str(fit) for fit in fits if isinstance(fit, Declined)), None)
    chosen = per_group(data, {group: fit.chosen for group, fit in fitted.items()})
    stored_model = next((fit.stored_model for fit in fitted.values()), None)
    return output.store_from(
        data,
        {**tallies, keys.STORED_MODEL: stored_model, **overall, "declined": declined, **chosen},
        layers={key: written.values, **_further_layers(data, output, fitted)},
        obs=obs or {},
        var={keys.status(key): status, **var},
        varp=combine(data, key, {group: fit.varp for group, fit in fitted.items()}),
    )


def _further_layers(data: Input, output: Output, fitted: Mapping[int, Fit]) -> dict[str, Any]:
    """All that the call has reserved. Groups that declined get zeros."""
    layers = {}
    for slot, name in sorted(output.entries):
        if slot == "layers" and name != output.key:
            own = name.removeprefix(keys.of(output.key, ""))
            functions = {group: fit.layers[own] for group, fit in fitted.items()}
            layers[name] = groupwise_layer(data, output, name, functions, 0, data.dtype)
    return layers


def _mean_scores(data: Input, key: str, fitted: Mapping[int, Fit]) -> dict[str, np.ndarray]:
    """The groups' scores under their keys, averaged by the groups' sizes."""
    sizes = np.bincount(data.group_of)[list(fitted)]
    scores = [fit.scores for fit in fitted.values()]
    return {
        keys.of(key, name): np.average([own[name] for own in scores], axis=0, weights=sizes).astype(np.float32)
        for name in (scores[0] if scores else ())
    }


def _status(data: Input, fits: Sequence[Fit | Declined], keep_measured: bool) -> np.ndarray:
    """Per gene: IMPUTED if any group imputed it, or else the reason of the largest group that detects it."""
    sizes = np.bincount(data.group_of[data.survey.genes_per_cell > 0], minlength=len(fits))
    status = np.full(data.adata.n_vars, "not detected", dtype=object)
    for group in np.argsort(sizes, kind="stable").tolist():
        detections = data.survey.cells_per_gene[group]
        own = np.asarray(fits[group].status, object)
        if keep_measured and isinstance(fits[group], Fit):
            own = np.where(detections == sizes[group], "no zeros", own)
        # A model of other cells may fill a gene that none of these detects.
        has_say = (detections > 0) | (data.wanted[group] & (own == IMPUTED))
        status = np.where(has_say & (status != IMPUTED), own, status)
    status[~data.selected] = NOT_SELECTED
    status[~data.is_expression] = "not gene expression"
    return status


def _why_nothing(data: Input, status: np.ndarray) -> str:
    reasons = Counter(status[data.selected])
    if not reasons:
        return "mask_var selects no gene"
    names = {IMPUTED: "no zero taken for a dropout"}
    return ", ".join(
        f"{names.get(reason, reason)} ({count} gene{'s' * (count != 1)})" for reason, count in reasons.most_common()
    )
