"""Running an imputing method: fit per group, fill per block, and report."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from .._engine.fill import Filled, Filler, Reads
from .._engine.model import IMPUTED, Fit, Fitter, Model
from .._engine.workers import serial_libraries
from .._engine.writing import write_blocks
from .._problems import Declined, warn
from .._table import METHODS
from . import keys
from .call import Call

logger = logging.getLogger(__name__)

ALL_ZEROS_ADVICE = "With dropouts='all', every zero is a candidate."

#: With more groups than this, a streamed call keeps their models on disk.
MODELS_IN_MEMORY = 8


def run_method(
    call: Call,
    fitter: Fitter,
    *,
    keep_measured: bool = True,
    fills_all: bool | None = None,
    extra_layers: Callable[[], Mapping[str, Any]] = dict,
    reader: Reads | None = None,
    obs: Mapping[str, np.ndarray] | None = None,
    details: Callable[[], Mapping[str, Any]] = dict,
    advice: str = "",
) -> AnnData | None:
    """Impute, and store the result. `advice` says what to try if nothing is filled.

    `fills_all` overrides the table of methods, for options under which a method fills nearly every entry.
    `reader` replaces the call's own for filling. `obs` is stored with the result.
    `details` and `extra_layers` are called once all groups are fitted, and give further entries for `uns` and `layers`.
    """
    fills_all = METHODS[call.name].fills_all if fills_all is None else fills_all
    dense = not call.matrix.is_sparse or (fills_all and call.selected.sum() > call.target.n_vars / 2)
    call.check_room(call.dense_bytes if dense else 0)
    # Each group's model has a fixed cost in every block that it meets, which adds up where the groups are shuffled.
    call.matrix.stretch = 2 if len(call.group_names) > 4 else 1
    destination = call.destination
    if destination and len(call.group_names) > MODELS_IN_MEMORY:
        fits = call.fit(lambda population: destination.set_aside(fitter(population)))
    else:
        fits = call.fit(fitter)
    overall = details()
    models = [None if isinstance(fit, Declined) else fit.model for fit in fits]
    layers, tallies = fill_layer(
        call, call.key, call.readers if reader is None else [reader], models, keep_measured, dense
    )
    status = _status(call, fits, keep_measured)
    fitted = {group: fit for group, fit in enumerate(fits) if not isinstance(fit, Declined)}
    if fitted and (tallies["n_filled"] == 0 or (keep_measured and IMPUTED not in status)):
        warn(f"{call.name} filled nothing: {_why_nothing(call, status)}. {advice}".strip())
    logger.info("%s: %s genes imputed", call.name, np.count_nonzero(status == IMPUTED))
    var = combine(call, {group: fit.var for group, fit in fitted.items()}) | _mean_scores(call, fitted)
    return call.finish(
        {**tallies, **overall, **per_group(call, {group: fit.chosen for group, fit in fitted.items()})},
        layers={**layers, **extra_layers()},
        obs=obs or {},
        var={keys.status(call.key): status, **var},
        varp=combine(call, {group: fit.varp for group, fit in fitted.items()}),
    )


def fill_layer(
    call: Call, key: str, readers: Sequence[Reads], models: Sequence[Model | None], keep_measured: bool, dense: bool
) -> tuple[dict[str, Any], dict[str, int | None]]:
    """The input with each group's estimates merged in, as layers to store, and the tallies.

    A streamed result is in its file already, and leaves nothing to store. A lazy one has not been counted yet.
    """
    filler = Filler(
        readers,
        models,
        call.group_of,
        call.usable,
        call.wanted,
        keep_measured,
        dense,
        call.dtype,
        call.output_scale,
        call.columns,
    )
    if call.is_lazy:
        return {key: call.lazy_layer(filler.values, call.dtype, dense)}, {"n_filled": None}
    tallies = Counter({"n_filled": 0})

    def counted(blocks: Iterator[Filled]) -> Iterator[Any]:
        for block in blocks:
            tallies.update(block.tallies, n_filled=block.n_filled)
            yield block.values

    layers = {}
    with serial_libraries():
        expected = call.plan(filler.values, call.dtype, dense)
        if not (destination := call.destination):
            layers[key] = call.gather(counted(call.blocks(filler)), call.dtype, expected)
        elif destination.cluster:
            parent = destination.open_layers(key)
            list(counted(destination.cluster.write(call.matrix, filler, parent, key, expected, destination.scratch)))
        else:
            parent = destination.open_layers(key)
            blocks = counted(call.blocks(filler))
            write_blocks(parent, key, blocks, call.target.shape, call.dtype, expected, destination.compression)
    return layers, dict(tallies)


def per_group(call: Call, chosen: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """What each group chose, for `uns`. Groups go by number, since their names may not be valid keys."""
    if not call.is_grouped:
        return dict(chosen.get(0, {}))
    return {"groups": call.group_names, "by_group": {str(group): entry for group, entry in chosen.items()}}


def combine(call: Call, found: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """The groups' `var` or `varp` entries under their keys. Of several groups, each has its number in the key."""
    several = len(call.group_names) > 1
    return {
        keys.of(call.key, f"{name}_{group}" if several else name): value
        for group, entries in found.items()
        for name, value in entries.items()
    }


def _mean_scores(call: Call, fitted: Mapping[int, Fit]) -> dict[str, np.ndarray]:
    """The groups' scores under their keys, averaged by the groups' sizes."""
    sizes = np.bincount(call.group_of)[list(fitted)]
    scores = [fit.scores for fit in fitted.values()]
    return {
        keys.of(call.key, name): np.average([own[name] for own in scores], axis=0, weights=sizes).astype(np.float32)
        for name in (scores[0] if scores else ())
    }


def _status(call: Call, fits: Sequence[Fit | Declined], keep_measured: bool) -> np.ndarray:
    """Per gene: IMPUTED if any group imputed it, or else the reason of the largest group that detects it."""
    sizes = np.bincount(call.group_of[call.survey.genes_per_cell > 0], minlength=len(fits))
    status = np.full(call.adata.n_vars, "not detected", dtype=object)
    for group in np.argsort(sizes, kind="stable").tolist():
        detections = call.survey.cells_per_gene[group]
        own = np.asarray(fits[group].status, object)
        if keep_measured and isinstance(fits[group], Fit):
            own = np.where(detections == sizes[group], "no zeros", own)
        status = np.where((detections > 0) & (status != IMPUTED), own, status)
    status[~call.selected] = "not selected"
    status[~call.is_expression] = "not gene expression"
    return status


def _why_nothing(call: Call, status: np.ndarray) -> str:
    reasons = Counter(status[call.selected])
    if not reasons:
        return "mask_var selects no gene"
    names = {IMPUTED: "no zero taken for a dropout"}
    return ", ".join(
        f"{names.get(reason, reason)} ({count} gene{'s' * (count != 1)})" for reason, count in reasons.most_common()
    )
