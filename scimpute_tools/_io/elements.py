"""The elements of an AnnData on disk, by name, so that one can be read or replaced without touching the others.

Values are read and written by `anndata.io`. It has no call that lists or replaces one column of a stored data frame,
so `Entries` keeps the list of names as anndata's on-disk format specifies it.
"""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd

#: anndata 0.14 can number a group's children, and list their names: the list, its attribute, the children's prefix.
_NUMBERED = {
    ("dataframe", "0.3.0"): ("columns", "df:columns", "column"),
    ("dict", "0.2.0"): ("keys", "dict:keys", "item"),
}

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


class Entries:
    """The columns of a data frame, or the entries of a slot such as `uns`."""

    def __init__(self, group: Any) -> None:
        check_encoding(group)
        self.group, self.numbered = group, _NUMBERED.get(encoding(group))
        self.is_frame = encoding(group)[0] == "dataframe"
        self.index_at = group.attrs.get("df:index")  # numbered columns have the index among them
        if self.numbered:
            array, attribute, _ = self.numbered
            listed = group.attrs[attribute] if attribute in group.attrs else ad.io.read_elem(group[array])
        else:
            listed = np.atleast_1d(group.attrs["column-order"]) if self.is_frame else group
        self.listed: list[str] = np.array(list(listed), str).tolist()

    @property
    def names(self) -> list[str]:
        return [name for at, name in enumerate(self.listed) if at != self.index_at]

    def __getitem__(self, name: str) -> Any:
        return self.group[self._key(self._place(name))]

    def index(self) -> pd.Index:
        if self.numbered and self.index_at is None:
            return pd.RangeIndex(self.group.attrs["df:shape"][0]).astype(str)
        key = self._key(self.index_at) if self.numbered else self.group.attrs["_index"]
        return pd.Index(ad.io.read_elem(self.group[key]), dtype=object)

    def vacate(self, name: str) -> tuple[Any, str]:
        """The group and the free key under which the caller is to write `name`."""
        if name in self.names:
            del self.group[self._key(self._place(name))]
        else:
            self.listed.append(name)
            self._save_names()
        folder, _, key = self._key(self._place(name)).rpartition("/")  # a slash in a name makes a group
        return self.group.require_group(folder) if folder else self.group, key

    def remove(self, name: str) -> None:
        if name not in self.names:
            return
        place = self._place(name)
        del self.group[self._key(place)]
        if self.numbered:
            for later in range(place + 1, len(self.listed)):
                move(self.group, self._key(later), self.group, self._key(later - 1))
        if self.index_at is not None and self.index_at > place:
            self.index_at = self.group.attrs["df:index"] = int(self.index_at) - 1
        del self.listed[place]
        self._save_names()

    def _place(self, name: str) -> int:
        return next(at for at, own in enumerate(self.listed) if own == name and at != self.index_at)

    def _key(self, place: int) -> str:
        return f"{self.numbered[2]}_{place}" if self.numbered else self.listed[place]

    def _save_names(self) -> None:
        attributes = self.group.attrs
        if self.numbered:
            array, attribute, _ = self.numbered
            attributes.pop(attribute, None)
            write_element(self.group, array, np.array(self.listed, object))
            if self.is_frame:
                attributes["df:shape"] = [int(attributes["df:shape"][0]), len(self.listed)]
        elif self.is_frame:
            attributes["column-order"] = self.listed


def slot_elements(root: Any, slot: str, pick: Callable[[list[str]], Iterable[str]] = list) -> dict[str, Any]:
    """The unread elements of a slot, which the file may lack. `pick` chooses among their names."""
    if slot not in root:
        return {}
    entries = Entries(root[slot])
    return {name: entries[name] for name in pick(entries.names)}


def read_slot(root: Any, slot: str, pick: Callable[[list[str]], Iterable[str]] = list) -> dict[str, Any]:
    return {name: ad.io.read_elem(element) for name, element in slot_elements(root, slot, pick).items()}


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
        columns = Entries(group[slot])
        for name, column in value.items():  # one by one, since anndata refuses to write the slashes that it reads
            write_element(*columns.vacate(name), column)


def move(group: Any, name: str, new_group: Any, new_name: str) -> None:
    """Rename an element within its file, without copying it."""
    if isinstance(group, h5py.Group):
        group.move(name, f"{new_group.name}/{new_name}")
    else:  # zarr cannot move, but the stores that we write are folders
        Path(group.store.root, group.path, name).rename(Path(new_group.store.root, new_group.path, new_name))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, pd.DataFrame):
        index, columns = _plain_index(value.index), {name: _plain(column) for name, column in value.items()}
        return pd.DataFrame({name: pd.Series(own, index, own.dtype) for name, own in columns.items()}, index)
    if not isinstance(value, pd.Series):
        return value
    is_text = value.dtype == object or isinstance(value.dtype, pd.StringDtype)
    if isinstance(value.dtype, pd.CategoricalDtype) or (is_text and value.hasnans):
        labels = pd.Categorical(value)
        return pd.Categorical.from_codes(labels.codes, _plain_index(labels.categories), labels.ordered)
    return value.to_numpy() if is_text or isinstance(value.dtype, np.dtype) else value.array


def _plain_index(index: pd.Index) -> pd.Index:
    return index.astype(object) if isinstance(index.dtype, pd.StringDtype) else index
