"""An AnnData of the parts of a file that a function may need. Its matrices stay on disk."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata import keys
from .._anndata.batches import columns_of, names_samples
from .._anndata.factors.stored import model_record
from .._anndata.sinks import FileData, check_memory
from .._problems import check_choice
from .elements import Entries, check_encoding, encoding, read_slot, slot_elements
from .errors import reading
from .matrices import on_disk
from .opening import Opened

#: Per slot: arguments that must name one of its entries, as those that end in `_key` do of `obs`.
_NAMED_BY = {"obs": ("groupby",), "obsm": ("use_rep", "copy_number")}
#: Embeddings to draw cells on, the best first.
_BASES = ("umap", "tsne", "draw_graph_fa", "draw_graph_fr", "spatial", "pca")


def skeleton(file: Opened, options: Mapping[str, Any], *written: str, in_memory: bool = False) -> FileData:
    """`options` are the function's arguments, and `written` the keys of the results that it may replace or remove.

    `var` is read whole. Of the other slots, a function sees only what `_wanted` picks. With `in_memory`, the one matrix
    that it reads is loaded.
    """
    # Any function may build on a network or a choice of methods.
    root, results = file.root, [*written, keys.NETWORK, str(options.get("choice_key", keys.BEST_METHOD))]
    if isinstance(reference := options.get("reference"), AnnData):  # which may be this file, and lends it its arguments
        results.append(keys.FACTORS)
        options = {**model_record(reference, "The reference")["params"], "layer": None, "use_raw": False, **options}

    def read(slot: str) -> dict[str, Any]:
        return read_slot(root, slot, partial(_wanted, slot, options, results))

    with reading(file.name):
        needed = _needed(options)
        matrices = {place: on_disk(element, place == needed) for place, element in _matrices(root).items()}
        if in_memory and needed in matrices:
            matrices[needed] = _loaded(matrices[needed])
        return FileData(
            X=matrices.get(("X", "")),
            obs=pd.DataFrame(read("obs"), index=Entries(root["obs"]).index()),
            var=ad.io.read_elem(root["var"]),
            layers={name: matrix for (slot, name), matrix in matrices.items() if slot == "layers"},
            raw=_raw(root["raw"], matrices["raw", ""], keys.FACTORS in results) if "raw/X" in root else None,
            **{slot: read(slot) for slot in ("obsm", "varm", "varp", "uns")},
        )


def needed_matrix(file: Opened, options: Mapping[str, Any]) -> Any:
    """The element that a function with these options reads, or None if the file lacks it."""
    return _matrices(file.root).get(_needed(options))


def read_basis(file: Opened, wanted: str | None) -> tuple[str, np.ndarray] | None:
    """The key and two dimensions of the embedding `wanted`, with or without its `X_`; or else of a usual one."""
    with reading(file.name):
        stored = {name: own for name, own in slot_elements(file.root, "obsm").items() if _is_embedding(own)}
    if wanted is not None:
        name = f"X_{wanted}" if wanted not in stored and f"X_{wanted}" in stored else wanted
        check_choice("embedding for --basis", name, stored)
    elif not (name := next((own for basis in _BASES for own in stored if own.lower().removeprefix("x_") == basis), "")):
        return None
    with reading(file.name):
        element = stored[name]
        points = element[:, :2] if hasattr(element, "dtype") else np.column_stack(_first_columns(element))
    return name, points.astype(np.float32)


def _is_embedding(element: Any) -> bool:
    """An array or a data frame, with two columns of numbers."""
    if hasattr(element, "dtype"):
        return element.ndim == 2 and element.shape[1] >= 2 and element.dtype.kind in "iuf"
    columns = _first_columns(element) if encoding(element)[0] == "dataframe" else []
    return len(columns) == 2 and all(hasattr(column, "dtype") and column.dtype.kind in "iuf" for column in columns)


def _first_columns(frame: Any) -> list[Any]:
    columns = Entries(frame)
    return [columns[name] for name in columns.names[:2]]


def _wanted(slot: str, options: Mapping[str, Any], results: list[str], available: list[str]) -> list[str]:
    """The entries that the arguments name, and the results with all that accompanies them."""
    names = [*_NAMED_BY.get(slot, ()), *(name for name in options if slot == "obs" and name.endswith("_key"))]
    required = [options[name] for name in names if name != "batch_key" and isinstance(options.get(name), str)]
    if slot == "obs":
        required += [*columns_of(options.get("batch_key")), *filter(names_samples, available)]
    if not set(required) <= set(available):
        return available  # so that the error can list them
    lists = [value if isinstance(value, list | tuple) else [value] for value in options.values()]
    named = {word for words in lists for word in words if isinstance(word, str)} if slot in _NAMED_BY else set()
    named |= {*required, *results, *(f"X_{key}" for key in results)}
    named |= {"log1p"} if slot == "uns" else set()
    prefixes = tuple(keys.of(key, "") for key in results)
    return [name for name in available if name in named or name.startswith(prefixes)]


def _needed(options: Mapping[str, Any]) -> tuple[str, str]:
    if options.get("use_raw"):
        return "raw", ""
    return ("X", "") if options.get("layer") is None else ("layers", str(options["layer"]))


def _matrices(root: Any) -> dict[tuple[str, str], Any]:
    found = {(slot, ""): root[key] for slot, key in [("X", "X"), ("raw", "raw/X")] if key in root}
    return found | {("layers", name): element for name, element in slot_elements(root, "layers").items()}


def _raw(group: Any, matrix: Any, with_varm: bool) -> dict[str, Any]:
    check_encoding(group)
    return {"X": matrix, "var": ad.io.read_elem(group["var"]), "varm": read_slot(group, "varm") if with_varm else None}


def _loaded(stored: Any) -> Any:
    is_sparse = hasattr(stored, "group")
    check_memory(stored.group["data"].size * 8 if is_sparse else stored.size * stored.dtype.itemsize)
    return stored.to_memory() if is_sparse else stored[...]
