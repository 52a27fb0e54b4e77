"""Writing results into an AnnData, in forms that survive h5ad and zarr."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData, ImplicitModificationWarning

from .. import __version__
from . import keys
from .arguments import layer_names


def check_key(adata: AnnData, key: str, layer: str | None) -> None:
    """Refuse a name whose use would destroy something other than an earlier result of ours."""
    if not isinstance(key, str) or key in ("", ".", "..") or "/" in key or "\\" in key:
        raise ValueError(f"key_added must be a name without slashes, not {key!r}.")
    if key == layer:
        raise ValueError(f"key_added={key!r} would overwrite the input layer. Choose another name.")
    earlier = adata.uns.get(key)
    if isinstance(earlier, Mapping) and {"format", "method", "version"} <= earlier.keys():
        return
    if key in layer_names(adata) or key in adata.uns:
        slot = "layers" if key in layer_names(adata) else "uns"
        raise ValueError(
            f"{slot}[{key!r}] exists and is not a result of scimpute-tools, or has lost its record. "
            "Choose another key_added, or delete it."
        )


def record(method: str, params: Mapping[str, Any], **details: Any) -> dict[str, Any]:
    """The `uns` entry of a result."""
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
    if value is None or isinstance(value, bool | int | float | str | pd.DataFrame):
        return value
    if isinstance(value, list | tuple | range | np.ndarray | pd.Series | pd.Index):
        array = np.array(value, dtype=object if any(isinstance(item, str) for item in value) else None)
        if array.dtype.kind in "biuf":
            return array
        return np.array([item if isinstance(item, str) else _describe(item) for item in array], dtype=object)
    return _describe(value)


def _describe(value: Any) -> str:
    return getattr(value, "__name__", f"<{type(value).__name__}>")


def store(adata: AnnData, copy: bool, **slots: Mapping[str, Any]) -> AnnData | None:
    """Set the entries of `layers=`, `var=`, `varm=`, `varp=` and `uns=`. Call it once, when no more can fail."""
    if copy:
        adata = adata.to_memory(copy=True) if adata.isbacked else adata.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ImplicitModificationWarning)
        if adata.is_view:
            adata.var = adata.var.copy()  # assigning a whole slot detaches a view from its parent
        for slot, entries in slots.items():
            for name, value in entries.items():
                is_text = slot == "var" and isinstance(value, np.ndarray) and value.dtype.kind in "OU"
                getattr(adata, slot)[name] = pd.Categorical(value) if is_text else value
    return adata if copy else None
