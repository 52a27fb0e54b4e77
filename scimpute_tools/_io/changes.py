"""What a function has added to an AnnData, replaced in it, or removed from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import joblib
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

SLOTS = ("layers", "obs", "var", "obsm", "varm", "obsp", "varp", "uns")


@dataclass(frozen=True)
class Changes:
    """Of one slot."""

    written: dict[str, Any]
    removed: list[str]


class Snapshot:
    """Layers are told apart by identity. All else goes by a hash, so that an edit in place is noticed too."""

    def __init__(self, adata: AnnData) -> None:
        self.layers = _entries(adata, "layers")  # held, so that no new layer can take the identity of an old one
        self.marks = {slot: _marks(adata, slot) for slot in SLOTS}

    def changes(self, adata: AnnData) -> dict[str, Changes]:
        """Only the slots that have changed."""
        found = {}
        for slot, before in self.marks.items():
            after, entries = _marks(adata, slot), _entries(adata, slot)
            written = {name: entries[name] for name, mark in after.items() if mark != before.get(name)}
            removed = [name for name in before if name not in after]
            if written or removed:
                found[slot] = Changes(written, removed)
        return found


def _entries(adata: AnnData, slot: str) -> dict[str, Any]:
    return {name: value for name, value in getattr(adata, slot).items() if name is not None}  # None is X


def _marks(adata: AnnData, slot: str) -> dict[str, Any]:
    entries = _entries(adata, slot)
    return {name: id(value) if slot == "layers" else joblib.hash(_content(value)) for name, value in entries.items()}


def _content(value: Any) -> Any:
    """The value without the caches that merely reading it can fill."""
    if isinstance(value, Mapping):
        return {name: _content(item) for name, item in value.items()}
    if isinstance(value, pd.DataFrame):
        return _content(value.index), [(name, _content(column)) for name, column in value.items()]
    if isinstance(getattr(value, "dtype", None), pd.CategoricalDtype):
        return value.array.codes, _content(value.dtype.categories), value.dtype.ordered
    if isinstance(value, pd.Series | pd.Index):
        return str(value.dtype), pd.util.hash_pandas_object(value, index=False).to_numpy()
    if sp.issparse(value) and value.format in ("csr", "csc"):
        return value.format, value.shape, value.data, value.indices, value.indptr
    return value
