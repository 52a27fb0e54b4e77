"""`use_raw`: the genes of `raw`, as an AnnData that a call can work on."""

import warnings

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .._network.graph import moved
from .._problems import listing
from . import keys
from .arguments import places_by_name


def raw_data(adata: AnnData) -> AnnData:
    """`raw` with the object's cells, their annotation and `uns`. No matrix is copied."""
    if adata.raw is None:
        raise ValueError("use_raw=True, but adata.raw is empty. Leave use_raw out to read X, or name a layer.")
    with warnings.catch_warnings(action="ignore"):  # about duplicate names, which the user has heard of
        return AnnData(adata.raw.X, adata.obs.copy(deep=False), adata.raw.var.copy(), dict(adata.uns), dict(adata.obsm))


def widened(adata: AnnData) -> tuple[AnnData, np.ndarray]:
    """`raw_data` with what the object holds for its genes, and each of these genes' column in it."""
    data = raw_data(adata)
    columns = places_by_name(adata.var_names, data.var_names)
    if (columns < 0).any():
        raise ValueError(
            f"adata.raw lacks genes of the object, such as {listing(adata.var_names[columns < 0], 3)}. If they were "
            "renamed after raw was set, work on adata.raw.to_adata()."
        )
    own = adata.var.set_axis(columns).reindex(range(data.n_vars))
    for name in own:
        column = own[name].astype(object)
        if name in data.var:
            column = column.where(column.notna(), data.var[name].to_numpy(object))
        data.var[name] = column.infer_objects().to_numpy()
    for name, table in adata.varm.items():
        if isinstance(table, pd.DataFrame):
            data.varm[name] = table.set_axis(columns).reindex(range(data.n_vars)).set_axis(data.var_names)
    if keys.NETWORK in adata.varp:
        data.varp[keys.NETWORK] = moved(sp.csr_matrix(adata.varp[keys.NETWORK]), columns, data.n_vars)
    return data, columns
