"""The slots of an AnnData on disk, entry by entry, so that one can be read or replaced without touching the others.

anndata reads and writes all values, and lays out all groups. It has no call that lists or removes one column of a
stored data frame, so the attribute `column-order` is kept here, as its specification of the format describes it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import zarr

#: What this package reads or edits piece by piece. Any other element is read by anndata, which checks it itself.
_KNOWN = {
    ("", ""),
    ("anndata", "0.1.0"),
    ("raw", "0.1.0"),
    ("dict", "0.1.0"),
    ("dataframe", "0.2.0"),
    ("array", "0.2.0"),
    ("csr_matrix", "0.1.0"),
    ("csc_matrix", "0.1.0"),
}
#: Written with `compat="0.14"`. Their children are numbered, and only anndata knows which has which name.
_NUMBERED = _NUMBERED_FRAME, _NUMBERED_DICT = ("dataframe", "0.3.0"), ("dict", "0.2.0")
#: Chooses among the names of a slot's entries. The others are not opened, so a fault in them does no harm.
Pick = Callable[[list[str]], Iterable[str]]


def encoding(element: Any) -> tuple[str, str]:
    kind, version = (element.attrs.get(name, "") for name in ("encoding-type", "encoding-version"))
    return str(np.asarray(kind, str).item()), str(np.asarray(version, str).item())  # R writes bytes, or arrays of one


def check_encoding(element: Any) -> None:
    found = encoding(element)
    if found in _KNOWN or (found in _NUMBERED and hasattr(getattr(ad, "WriteCompat", None), "V0_14")):
        return
    advice = (
        "It needs anndata 0.14 or later, and so Python 3.13 or later"
        if found in _NUMBERED
        else "Update scimpute-tools and anndata"
    )
    raise ValueError(f"{element.name} has the unknown encoding {found[0]!r}, version {found[1]}. {advice}.")


def elements(root: Any, slot: str, pick: Pick = list) -> dict[str, Any]:
    """The unread entries of a slot, which the file may lack. The columns of a numbered data frame are read, though."""
    if slot not in root:
        return {}
    check_encoding(group := root[slot])
    if encoding(group) == _NUMBERED_FRAME:
        found = {name: column.array for name, column in ad.io.read_elem(group).items()}
    elif encoding(group) == _NUMBERED_DICT:
        found = ad.experimental.read_dispatched(
            group, lambda read, _, entry, iospec: read(entry) if entry is group else entry
        )
    else:
        return {name: group[name] for name in pick(_names(group))}
    return {name: found[name] for name in pick([*found])}


def read_slot(root: Any, slot: str, pick: Pick = list) -> dict[str, Any]:
    return {
        name: ad.io.read_elem(entry) if _is_stored(entry) else entry
        for name, entry in elements(root, slot, pick).items()
    }


def read_index(frame: Any) -> pd.Index:
    if encoding(frame) == _NUMBERED_FRAME:
        return ad.io.read_elem(frame).index.astype(str)
    return pd.Index(ad.io.read_elem(frame[frame.attrs["_index"]]), dtype=object)


def edit_slot(root: Any, slot: str, new: Mapping[str, Any], removed: Collection[str] = ()) -> None:
    """A `new` value that is an element of this file is moved into the slot."""
    if slot not in root:
        write_element(root, slot, {})
    check_encoding(group := root[slot])
    if encoding(group) == _NUMBERED_FRAME:
        frame = ad.io.read_elem(group).drop(columns=list(removed)).assign(**_plain(new))
        ad.io.write_elem(root, slot, frame, compat="0.14")
    elif encoding(group) == _NUMBERED_DICT:  # anndata numbers placeholders, and the entries take their places
        move(group, root, "earlier")
        entries = {name: entry for name, entry in elements(root, "earlier").items() if name not in removed} | dict(new)
        ad.io.write_elem(root, slot, dict.fromkeys(entries, 0), compat="0.14")
        for name, placeholder in elements(root, slot).items():
            _put(root[slot], placeholder.name.rpartition("/")[2], entries[name])
        del root["earlier"]
    else:
        names = _names(group)
        for name in set(removed) & set(names):
            del group[name]
        for name, value in new.items():
            folder, _, key = name.rpartition("/")  # anndata reads names with a slash, but refuses to write them
            _put(group.require_group(folder) if folder else group, key, value)
        if encoding(group)[0] == "dataframe":
            group.attrs["column-order"] = [name for name in dict.fromkeys([*names, *new]) if name not in removed]


def _names(group: Any) -> list[str]:
    is_frame = encoding(group)[0] == "dataframe"
    return np.array(group.attrs["column-order"], str, ndmin=1).tolist() if is_frame else list(group)


def _is_stored(value: Any) -> bool:
    return isinstance(value, h5py.Group | h5py.Dataset | zarr.Group | zarr.Array)


def _put(group: Any, key: str, value: Any) -> None:
    if key in group:
        del group[key]
    if _is_stored(value):
        move(value, group, key)
    else:
        write_element(group, key, value)


def write_element(group: Any, key: str, value: Any, **dataset_kwargs: Any) -> None:
    """With text as plain strings where possible: anndata before 0.11 cannot read those of pandas 3."""
    with ad.settings.override(allow_write_nullable_strings=True):
        ad.io.write_elem(group, key, _plain(value), dataset_kwargs=dataset_kwargs)


def write_annotations(group: Any, slots: Mapping[str, Any], kind: str = "anndata") -> None:
    """Make an AnnData, or its `raw`, of a group whose matrices are written separately."""
    group.attrs.update({"encoding-type": kind, "encoding-version": "0.1.0"})
    for slot, value in slots.items():
        if slot not in ("obs", "var"):
            write_element(group, slot, dict(value))
            continue
        if "_index" in value:  # SeuratDisk leaves the names in a column, which anndata reads but will not write
            value = value.set_index("_index").rename_axis(None)
        write_element(group, slot, value[[]])
        edit_slot(group, slot, dict(value.items()))


def move(element: Any, group: Any, key: str) -> None:
    """Within its file, without copying it."""
    if isinstance(group, h5py.Group):
        group.move(element.name, key)
    else:  # zarr cannot move, but the stores that we write are folders
        Path(element.store.root, element.path).rename(Path(group.store.root, group.path, key))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, pd.DataFrame):
        index = _plain_index(value.index)
        columns = {name: _plain(column) for name, column in value.items()}
        return pd.DataFrame({name: pd.Series(column, index, column.dtype) for name, column in columns.items()}, index)
    if not isinstance(value, pd.Series):
        return value
    is_text = value.dtype == object or isinstance(value.dtype, pd.StringDtype)
    if isinstance(value.dtype, pd.CategoricalDtype) or (is_text and value.hasnans):
        labels = pd.Categorical(value)
        return pd.Categorical.from_codes(labels.codes, _plain_index(labels.categories), labels.ordered)
    return value.to_numpy() if is_text or isinstance(value.dtype, np.dtype) else value.array


def _plain_index(index: pd.Index) -> pd.Index:
    return index.astype(object) if isinstance(index.dtype, pd.StringDtype) else index
