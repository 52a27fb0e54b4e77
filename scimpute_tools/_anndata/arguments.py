"""From the arguments that name parts of an AnnData to checked arrays."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .._engine.matrix import Matrix
from .._engine.survey import BadValue
from .._numerics.sparse import dense
from .._problems import check_choice, check_count, listing
from .._table import METHODS
from .batches import BatchKey, check_complete, columns_of, group_codes, is_auto, sample_columns
from .options import GeneMask, Seed
from .sinks import sink_of


def check_adata(adata: object) -> None:
    """Every function starts here, so that the annotations are pandas' and numpy's from then on."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData of cells × genes, not {type(adata).__name__}.")
    if not (isinstance(adata.obs, pd.DataFrame) and isinstance(adata.var, pd.DataFrame)):
        _load_annotations(adata)


def check_genes(wanted: Iterable[str], names: pd.Index) -> None:
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(
            f"Unknown genes: {listing(unknown)}. The data's names are like {listing(names[:3])}. For genes that a "
            "panel did not measure, use get.predicted."
        )


def check_measured(given: sp.csr_matrix) -> None:
    if not (np.isfinite(given.data).all() and given.data.min(initial=0) >= 0):
        raise ValueError("The measured values hold NaN, infinity or negative values. Replace or remove such values.")


def layer_names(adata: AnnData) -> list[str]:
    return [name for name in adata.layers if name is not None]  # from anndata 0.13, None is X


def record_in(adata: AnnData, key: str, makers: Collection[str] | None = None) -> Mapping[str, Any]:
    """`uns[key]` if it is the record of one of our calls, or of one of these `makers`, and otherwise nothing."""
    entry = adata.uns.get(key)
    if not (isinstance(entry, Mapping) and {"format", "method", "version"} <= entry.keys()):
        return {}
    return entry if makers is None or entry["method"] in makers else {}


def is_imputed(adata: AnnData, layer: str) -> bool:
    return bool(record_in(adata, layer, METHODS))


def open_matrix(adata: AnnData, layer: str | None) -> Matrix:
    check_adata(adata)
    if layer is not None:
        check_choice("layer", layer, layer_names(adata))
    if adata.isbacked and adata.is_view:
        raise ValueError("A view of a backed AnnData cannot hold a result. Use its .to_memory().")
    array = adata.X if layer is None else adata.layers[layer]
    if array is None:
        raise ValueError(f"X is empty. Name a layer: {listing(layer_names(adata))}.")
    if 0 in array.shape:
        raise ValueError(f"There is nothing to work on: the data have {adata.n_obs} cells and {adata.n_vars} genes.")
    if np.dtype(array.dtype).kind not in "biuf":
        raise TypeError(f"The values must be numbers, not {array.dtype}.")
    return sink_of(adata).open(array)


def gene_names(adata: AnnData, gene_symbols: str | None) -> pd.Index:
    if gene_symbols is None:
        return adata.var_names
    check_choice("var column for gene_symbols", gene_symbols, adata.var.columns)
    return pd.Index(adata.var[gene_symbols].astype(str))


def gene_columns(names: pd.Index, wanted: Sequence[str]) -> np.ndarray:
    """Of genes with the same name, the first counts."""
    check_genes(wanted, names)
    first = np.flatnonzero(~names.duplicated())
    return first[names[first].get_indexer(wanted)]


def places_by_name(names: pd.Index, among: pd.Index) -> np.ndarray:
    """Each name's place `among` others, or -1. Equal names pair up in their order."""

    def numbered(index: pd.Index) -> pd.Index:
        series = pd.Series(index, dtype=object)
        return pd.MultiIndex.from_arrays([series, series.groupby(series).cumcount()])

    return (
        among.get_indexer(names)
        if names.is_unique and among.is_unique
        else numbered(among).get_indexer(numbered(names))
    )


def gene_mask(adata: AnnData, mask_var: GeneMask, gene_symbols: str | None = None) -> np.ndarray:
    """Per gene: is it chosen, by a boolean `var` column, a boolean array or a list of names."""
    names = gene_names(adata, gene_symbols)
    if mask_var is None:
        return np.ones(adata.n_vars, bool)
    if isinstance(mask_var, str) and mask_var not in adata.var and mask_var in names:
        mask_var = [mask_var]
    if isinstance(mask_var, pd.Series) and pd.api.types.is_bool_dtype(mask_var):
        mask_var = _in_gene_order(mask_var, adata.var_names if adata.var_names.isin(mask_var.index).all() else names)
    if isinstance(mask_var, str):
        check_choice("var column for mask_var", mask_var, adata.var.columns)
        if not pd.api.types.is_bool_dtype(adata.var[mask_var]):
            raise ValueError(f"var[{mask_var!r}] must be boolean to serve as mask_var.")
        mask_var = adata.var[mask_var]
    if not pd.api.types.is_list_like(mask_var):
        raise TypeError(f"mask_var must be a column of var, gene names or a boolean array, not {mask_var!r}.")
    given = pd.Series(list(mask_var), dtype=object)
    if pd.api.types.infer_dtype(given) == "boolean":
        if len(given) != adata.n_vars:
            raise ValueError(f"mask_var has {len(given)} values, but there are {adata.n_vars} genes.")
        return np.array(given.notna() & given.astype("boolean").fillna(False), bool)
    check_genes(given, names)
    return np.array(names.isin(given))


def _in_gene_order(mask: pd.Series, genes: pd.Index) -> pd.Series:
    if isinstance(mask.index, pd.RangeIndex) or mask.index.equals(genes):
        return mask
    if not (mask.index.is_unique and genes.isin(mask.index).all()):
        raise ValueError("The index of mask_var must name each gene once. To go by position, pass its .to_numpy().")
    return mask.loc[genes]


def groups_of(adata: AnnData, key: BatchKey, argument: str = "batch_key") -> tuple[np.ndarray, list[str]]:
    """Each cell's group by one `obs` column or several, and the groups' names.

    A `batch_key` may be `"auto"`, and may have missing values, which `output.reserve` refuses where it was named.
    """
    if argument != "batch_key":
        check_complete(adata.obs, [] if key is None else [key], argument)
    elif is_auto(key):
        key = sample_columns(adata.obs)
    return group_codes(adata.obs, columns_of(key))


def embedding_of(adata: AnnData, use_rep: str | None) -> np.ndarray | None:
    if use_rep is None:
        return None
    check_choice("obsm key for use_rep", use_rep, adata.obsm.keys())
    embedding = np.asarray(dense(adata.obsm[use_rep]), np.float32).reshape(adata.n_obs, -1)
    if not (finite := np.isfinite(embedding).all(axis=1)).all():
        raise ValueError(f"obsm[{use_rep!r}] has NaN or infinity, first in cell {adata.obs_names[finite.argmin()]!r}.")
    return embedding


def per_cell(adata: AnnData, values: object, argument: str) -> np.ndarray:
    """An argument's values in the order of the cells. A string names a column of obs, and a Series goes by name."""
    if isinstance(values, str):
        check_choice(f"obs column for {argument}", values, adata.obs.columns)
        values = adata.obs[values]
    if isinstance(values, pd.Series) and values.index.is_unique and adata.obs_names.isin(values.index).all():
        values = values.loc[adata.obs_names]
    return np.asarray(values)


def refuse_positions(adata: AnnData, use_rep: str | None) -> None:
    """Neighbours in a tissue are of many types, so a model that takes them for similar cells loses most genes."""
    if use_rep in adata.obsm and "spatial" in str(use_rep).lower() and adata.obsm[use_rep].shape[-1] <= 3:
        raise ValueError(
            f"obsm[{use_rep!r}] holds positions in the tissue, and use_rep must tell which cells are alike. Leave "
            "use_rep out. pl.genes still draws the result in the tissue."
        )


def seed_of(rng: Seed) -> int:
    try:
        return int(np.random.default_rng(rng).integers(2**31))
    except (TypeError, ValueError):
        raise ValueError(f"rng must be a whole number of at least 0, a numpy Generator or None, not {rng!r}.") from None


def explain(bad: BadValue, adata: AnnData, layer: str | None) -> str:
    where = "X" if layer is None else f"Layer {layer!r}"
    first = f"first in cell {adata.obs_names[bad.cell]!r}, gene {adata.var_names[bad.gene]!r}"
    if not np.isfinite(bad.value):
        return f"{where} holds {'NaN' if np.isnan(bad.value) else 'infinity'}, {first}. Replace or remove such values."
    others = {
        f"layer={name!r}": adata.layers[name]
        for name in layer_names(adata)
        if name != layer and not is_imputed(adata, name)
    }
    if layer is not None and adata.X is not None:
        others["X (layer=None)"] = adata.X
    if adata.raw is not None:
        others["use_raw=True"] = adata.raw.X
    usable = [name for name, array in others.items() if starts_non_negative(array)]
    advice = f"Use {' or '.join(usable)}." if usable else "Start from counts or log-normalised values."
    return f"{where} has negative values ({first}), as scaled data do, so its zeros are lost. {advice}"


def starts_non_negative(array: Any) -> bool:
    head = array[:200]
    head = head.compute() if hasattr(head, "compute") else head
    return bool(head.min() >= 0)


def _load_annotations(adata: AnnData) -> None:
    """Of an object from `read_lazy`, whose tables are xarray's. `X`, `layers`, `raw` and `obsp` stay lazy."""
    for record in adata.uns.values():  # in place, since anndata cannot copy them when it detaches a view
        if isinstance(record, dict):
            record.update(_loaded(record))
    with warnings.catch_warnings(action="ignore"):  # about duplicate names, and views that become objects
        for slot in ("obs", "var", "uns", "obsm", "varm", "varp"):
            setattr(adata, slot, _loaded(getattr(adata, slot)))
        if (raw := adata.raw) is not None:
            adata.raw = AnnData(raw.X, var=_loaded(raw.var), varm=_loaded(raw.varm))


def _loaded(value: Any) -> Any:
    if hasattr(value, "to_memory"):
        return value.to_memory()
    if isinstance(value, Mapping):
        return {name: _loaded(item) for name, item in value.items()}
    return value.compute() if hasattr(value, "compute") else value


GeneValues: TypeAlias = str | Sequence[float] | np.ndarray | pd.Series


def mixture_labels(adata: AnnData, labels_key: str | None, n_clusters: int | None) -> np.ndarray | None:
    """Each cell's label as a number, or None if the cells are to be clustered."""
    if n_clusters is not None:
        check_count("n_clusters", n_clusters)
        if labels_key is not None:
            raise ValueError("Give labels_key or n_clusters, not both.")
    return None if labels_key is None else groups_of(adata, labels_key, "labels_key")[0]


def gene_values(adata: AnnData, values: GeneValues, name: str, gene_symbols: str | None) -> np.ndarray:
    """A number per gene, or NaN: from a `var` column, a Series indexed by gene names, or an array."""
    genes = gene_names(adata, gene_symbols)
    if isinstance(values, str):
        check_choice(f"var column for {name}", values, adata.var.columns)
        values = adata.var[values]
    elif isinstance(values, pd.Series) and not values.index.equals(adata.var_names):
        if not values.index.is_unique or not values.index.isin(genes).any():
            raise ValueError(f"As a Series, {name} must be indexed by the data's gene names, each at most once.")
        values = values.reindex(genes)
    column = pd.Series(np.ravel(np.asarray(values))).infer_objects()
    if len(column) != adata.n_vars:
        raise ValueError(f"{name} has {len(column)} values, but there are {adata.n_vars} genes.")
    try:
        numbers = column.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers.") from None
    if (bad := np.isinf(numbers) | (numbers < 0)).any():
        raise ValueError(f"{name} is negative or infinite, first for gene {adata.var_names[bad.argmax()]!r}.")
    return numbers
