"""The way back into the AnnData. A call's keys are reserved before its work starts, and stored once it is done."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData, ImplicitModificationWarning

from .. import __version__
from .._engine.layer import Fill, Filled, Layer
from .._engine.model import IMPUTED, NOT_SELECTED
from .._numerics.sparse import take_columns
from .._numerics.workers import serial_libraries
from .._table import METHODS
from . import keys
from .arguments import check_adata, groups_of, record_in
from .batches import check_complete, columns_of, is_auto
from .options import Options
from .prepared import Input, prepare
from .sinks import DaskSink, Sink, sink_of

NETWORK_MAKERS = ("learn_network", "add_network")


class Entry(NamedTuple):
    slot: str
    name: str

    def __str__(self) -> str:
        return f"{self.slot}[{self.name!r}]"


def entries_of(method: str, key: str, params: Mapping[str, Any], n_groups: int) -> set[Entry]:
    """`method` is the function's name, and `params` its arguments as they are recorded."""
    names = {"uns": [key], **_names(method, key, params, range(n_groups))}
    return {Entry(slot, name) for slot, in_slot in names.items() for name in in_slot}


def _names(method: str, key: str, params: Mapping[str, Any], groups: range) -> dict[str, list[str]]:
    def beside(names: Iterable[str]) -> list[str]:
        return [keys.of(key, name) for name in names]

    def by_group(names: Iterable[str]) -> list[str]:
        return [each for name in beside(names) for each in (name, *(keys.of(name, str(group)) for group in groups))]

    if method in METHODS:
        return {
            "layers": [key, *beside([keys.STANDARD_ERRORS] if params.get("standard_errors") else [])],
            "obs": beside([] if params.get("reference") is None else [keys.UNEXPLAINED]),
            "var": [keys.status(key), *by_group(METHODS[method].var)],
            "varp": by_group(METHODS[method].varp),
        }
    if method in NETWORK_MAKERS:
        var = [keys.NETWORK_TARGET, keys.NETWORK_PREDICTORS, keys.NETWORK_COPY_NUMBER]
        return {"var": var, "varp": [keys.NETWORK, keys.NETWORK_FREQUENCY]}
    match method:
        case "fit_factors":
            var = [keys.FACTOR_MODEL, keys.FACTOR_NUMBER, keys.FACTOR_CHECKSUM, *beside(keys.FACTOR_VAR)]
            varm = [key, *beside(keys.FACTOR_VARM)]
            obsm = [keys.CELL_FACTORS, keys.CELL_LOCAL]
            return {
                "obs": [keys.FACTOR_NUMBER, keys.FACTOR_UNIT, keys.FACTOR_N_GENES, *beside(keys.FACTOR_OBS)],
                "obsm": [*obsm, *map(keys.of_own_model, obsm)],
                "var": [*var, *map(keys.of_own_model, var)],
                "varm": [*varm, *map(keys.of_own_model, varm), keys.REFERENCE_WEIGHTS],
            }
        case "evaluate_methods":
            protocols = [keys.of_protocol(key, umi) for umi in (True, False) if len(groups) > 1]
            choices = [key, *beside(map(str, groups)), *protocols]
            return {"var": choices, "varm": [*map(keys.scores, choices), keys.top_performers(key)]}
        case "dropout_test":
            layers = beside(np.ravel(params.get("per_entry", ())))
            var = by_group(["class", *keys.DROPOUT_TEST_VAR])
            return {"layers": layers, "obs": beside(["n_zeros"]), "var": var}
        case "remove_ambient":
            return {"layers": [key], "obs": beside([keys.AMBIENT])}
        case "dropout_probability" | "normalize_tpm":
            return {"layers": [key]}
        case "score_network":
            return {"var": beside(keys.NETWORK_SCORES)}
        case "gene_subspaces":
            return {"var": [key]}
        case "markers" | "responses":
            return {"obs": beside([keys.GROUPS])}
        case "embed":
            return {"obsm": [key]}
        case "coexpression":
            return {"varp": [key]}
    return {}


def record(method: str, params: Mapping[str, Any], **details: Any) -> dict[str, Any]:
    """The `uns` entry of a result."""
    if not isinstance(params.get("dropouts"), str | None):
        params = {**params, "dropouts": "<mask>"}  # which is as large as the data
    return storable({"method": method, "params": params, "version": __version__, "format": keys.FORMAT, **details})


def storable(value: Any) -> Any:
    """`value` in the types that both file formats keep. Keys must be our own words, never users' labels.

    Entries that are None are left out, since anndata before 0.12 and anndataR cannot open a file that holds one.
    """
    if isinstance(value, Mapping):
        # That a lazy result's `n_filled` is None is part of the documented format.
        return {str(name): storable(item) for name, item in value.items() if item is not None or name == "n_filled"}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Path) or (isinstance(value, int) and abs(value) >= 2**63):
        return str(value)
    if value is None or sp.issparse(value) or isinstance(value, bool | int | float | str | pd.DataFrame | np.recarray):
        return value
    if isinstance(value, list | tuple | range | np.ndarray | pd.Series | pd.Index):
        if (array := np.array(value)).dtype.kind in "biuf":
            return array
        return np.array([item if isinstance(item, str) else _describe(item) for item in value], dtype=object)
    return _describe(value)


def _describe(value: Any) -> str:
    return getattr(value, "__name__", f"<{type(value).__name__}>")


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
        fill = fill if data.columns is None else partial(_narrowed, fill, data.columns)
        shape = data.matrix.shape[0], data.n_result_genes
        layer = Layer(data.matrix, data.workers, fill, shape, dtype, dense, self.method, stretch)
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
        written = {Entry(slot, name): value for slot, entries in slots.items() for name, value in entries.items()}
        assert written.keys() <= self.entries, "entries_of must list all that a call writes"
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


def _narrowed(fill: Fill, columns: np.ndarray, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
    block = fill(given, rows)
    return replace(block, values=take_columns(block.values, columns))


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
        is_one = len(foreign) == 1
        rename = "" if key in _FIXED_KEYS else "choose another key_added, or "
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
