"""The way back into the AnnData. A call's keys are reserved before its work starts, and stored once it is done."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData, ImplicitModificationWarning

from .._engine.layer import Fill, Filled, Layer
from .._engine.model import IMPUTED, NOT_SELECTED
from .._numerics.workers import serial_libraries
from .._table import METHODS
from . import keys
from .arguments import check_adata, groups_of
from .batches import check_complete, columns_of, is_auto
from .entries import NETWORK_MAKERS, Entry, entries_of, record, record_in
from .options import Options
from .prepared import Input, prepare
from .sinks import DaskSink, Sink, sink_of

#: Results that other functions look for under one key, and the functions that make them.
_FIXED_KEYS = {keys.FACTORS: ("fit_factors",), keys.NETWORK: NETWORK_MAKERS}
#: A column that holds any of these is a status of ours.
_STATUSES = (IMPUTED, NOT_SELECTED, "no evidence", "not detected", "too few cells", "too few training genes")


@dataclass(frozen=True)
class Output:
    """The entries of `adata` that one call owns, and the sink for its layers."""

    adata: AnnData
    method: str
    key: str
    params: Mapping[str, Any]
    copy: bool
    sink: Sink
    entries: set[Entry]  # that the call may write
    earlier: set[Entry]  # that an earlier call of this key may have left

    def write(self, name: str, data: Input, fill: Fill, dtype: np.dtype, dense: bool) -> Filled:
        """Work out a layer. Its `values` are then passed to `store`."""
        # Each group's model has a fixed cost in every block that it meets, which adds up where groups are shuffled.
        stretch = 2 if len(data.group_names) > 4 else 1
        layer = Layer(data.matrix, data.workers, fill, data.columns, dtype, dense, self.method, stretch)
        with serial_libraries():
            return Filled(self.sink.write(name, layer), layer.tallies)

    def store_from(self, data: Input, details: Mapping[str, Any], **slots: Mapping[str, Any]) -> AnnData | None:
        """Like `store`, for results over the genes of `data`. The record also says what its values were."""
        return self.store({**data.description, **details}, **data.narrowed(slots))

    def store_in(self, adata: AnnData, details: Mapping[str, Any], **slots: Mapping[str, Any]) -> AnnData | None:
        """Like `store`, where an earlier step may have made the copy already. `adata` is that copy, or the original."""
        if adata is self.adata:
            return self.store(details, **slots)
        replace(self, adata=adata, copy=False).store(details, **slots)
        return adata

    def store(self, details: Mapping[str, Any], **slots: Mapping[str, Any]) -> AnnData | None:
        """Replace the earlier result by the `slots` (`layers=`, `var=`, …) and a record with the `details`."""
        slots["uns"] = {self.key: record(self.method, self.params, **details)}
        written = {Entry(slot, name): value for slot, own in slots.items() for name, value in own.items()}
        assert written.keys() <= self.entries, "entries.py must list all that a call writes"
        adata = self.adata
        if self.copy:
            adata = adata.to_memory(copy=True) if adata.isbacked else adata.copy()
        with warnings.catch_warnings(action="ignore", category=ImplicitModificationWarning):
            if adata.is_view:
                adata.var = adata.var.copy()  # assigning a whole slot detaches a view from its parent
            for slot, name in _present(adata, self.earlier - written.keys()):
                del getattr(adata, slot)[name]
            for (slot, name), value in written.items():
                if value is not None:  # else the sink has put it into a file
                    is_text = slot == "var" and isinstance(value, np.ndarray) and value.dtype.kind in "OU"
                    getattr(adata, slot)[name] = pd.Categorical(value) if is_text else value
        return adata if self.copy else None


def start(
    adata: AnnData, method: str, options: Options, params: Mapping[str, Any], signed: bool = False
) -> tuple[Input, Output]:
    """Begin a public function: reserve its keys, and prepare its input. `params` are its own further arguments.

    `signed` admits negative values, as in centred bulk data.
    """
    check_adata(adata)
    options = options.with_batches(adata.obs)
    fixed = [key for key, makers in _FIXED_KEYS.items() if method in makers]
    key = fixed[0] if fixed else options.key_added or (METHODS[method].key if method in METHODS else method)
    output = reserve(adata, method, key, {**options.recorded, **params}, options.copy)
    data = prepare(adata, options, signed=signed)
    return data, replace(output, sink=DaskSink()) if data.is_lazy else output


def reserve(adata: AnnData, method: str, key: str, params: Mapping[str, Any], copy: bool) -> Output:
    """Refuse a key whose use would destroy something other than an earlier result of ours."""
    check_adata(adata)
    if not isinstance(key, str) or key in ("", ".", "..") or "/" in key or "\\" in key:
        raise ValueError(f"key_added must be a name without slashes, not {key!r}.")
    batch_key = params.get("batch_key")
    if not (is_auto(batch_key) or params.get("auto_batches")):
        check_complete(adata.obs, columns_of(batch_key))
    entries = entries_of(method, key, params, 0 if batch_key is None else len(groups_of(adata, batch_key)[1]))
    earlier = _earlier(adata, method, key, entries)
    if (layer := params.get("layer")) is not None and Entry("layers", layer) in entries | earlier:
        raise ValueError(f"key_added={key!r} would overwrite the input layer {layer!r}. Choose another name.")
    if foreign := _present(adata, entries - earlier):
        is_one, rename = len(foreign) == 1, "" if key in _FIXED_KEYS else "choose another key_added, or "
        raise ValueError(
            f"{', '.join(map(str, foreign))} would be replaced, and {'is' if is_one else 'are'} not a result of "
            f"scimpute-tools by the record in uns[{key!r}]. ad.concat drops such records. To go on, {rename}"
            f"remove {'it' if is_one else 'them'}: del {', '.join(f'adata.{entry}' for entry in foreign)}"
        )
    return Output(adata, method, key, params, copy, sink_of(adata), entries, earlier)


def _earlier(adata: AnnData, method: str, key: str, entries: set[Entry]) -> set[Entry]:
    """The entries of the result that `key` holds. `entries` are those of the new call."""
    if found := record_in(adata, key):
        pair = {method, found["method"]}
        if len(pair) > 1 and not (pair <= METHODS.keys() or pair <= set(NETWORK_MAKERS)):
            raise ValueError(
                f"uns[{key!r}] holds the result of {found['method']}, which {method} does not replace. "
                "Choose another key_added."
            )
        return entries_of(found["method"], key, found.get("params", {}), len(found.get("groups", ())))
    # Columns of `var` outlive their record whenever `var` is passed on to another object. Their values give them away.
    if method in METHODS and keys.status(key) in adata.var and adata.var[keys.status(key)].isin(_STATUSES).any():
        return {entry for entry in entries if entry.slot in ("var", "varp")}
    has_model = method == "fit_factors" and (keys.FACTOR_MODEL in adata.obs or keys.FACTOR_MODEL in adata.var)
    # A network needs no record, since users may attach one by hand.
    return entries - {Entry("uns", key)} if has_model or method in NETWORK_MAKERS else set()


def _present(adata: AnnData, entries: set[Entry]) -> list[Entry]:
    return sorted(entry for entry in entries if entry.name in getattr(adata, entry.slot))
