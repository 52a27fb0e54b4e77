"""Every entry that a call may write into an AnnData, and its record in `uns`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .. import __version__
from .._table import METHODS
from . import keys

NETWORK_MAKERS = ("learn_network", "add_network")


class Entry(NamedTuple):
    slot: str
    name: str

    def __str__(self) -> str:
        return f"{self.slot}[{self.name!r}]"


def entries_of(method: str, key: str, params: Mapping[str, Any], n_groups: int) -> set[Entry]:
    """`method` is the function's name, and `params` its arguments as they are recorded."""
    names = {"uns": [key], **_names(method, key, params, range(n_groups))}
    return {Entry(slot, name) for slot, own in names.items() for name in own}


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
            var = [keys.FACTOR_MODEL, keys.FACTOR_CHECKSUM, *beside(keys.FACTOR_VAR)]
            varm = [key, *beside(keys.FACTOR_VARM)]
            return {
                "obs": [keys.FACTOR_N_GENES, *beside(keys.FACTOR_OBS)],
                "obsm": [keys.CELL_FACTORS, keys.CELL_LOCAL],
                "var": var,
                "varm": varm,
            }
        case "evaluate_methods":
            protocols = [keys.of_protocol(key, umi) for umi in (True, False) if len(groups) > 1]
            choices = [key, *beside(map(str, groups)), *protocols]
            return {"var": choices, "varm": [*map(keys.scores, choices), keys.top_performers(key)]}
        case "dropout_test":
            layers, var = beside(np.ravel(params.get("per_entry", ()))), by_group(["class", *keys.DROPOUT_TEST_VAR])
            return {"layers": layers, "obs": beside(["n_zeros"]), "var": var}
        case "dropout_probability" | "normalize_tpm":
            return {"layers": [key]}
        case "score_network":
            return {"var": beside(keys.NETWORK_SCORES)}
        case "gene_subspaces":
            return {"var": [key]}
        case "markers" | "responses":
            return {"obs": beside([keys.GROUPS])}
        case "coexpression":
            return {"varp": [key]}
    return {}


def record_in(adata: AnnData, key: str) -> Mapping[str, Any]:
    """`uns[key]` if it is the record of one of our calls, and otherwise nothing."""
    entry = adata.uns.get(key)
    return entry if isinstance(entry, Mapping) and {"format", "method", "version"} <= entry.keys() else {}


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
