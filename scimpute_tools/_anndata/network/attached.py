"""The gene network in an AnnData: matching one to its genes, storing it, and getting it back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._network.graph import Network, match_names, without_diagonal
from ..._problems import check_choice, listing, warn
from .. import keys
from ..arguments import check_adata
from ..features import expression_columns
from ..output import Output

_FEW = 0.05  # of the genes that could match


def attached_weights(adata: AnnData) -> sp.csr_matrix | None:
    """The attached network as targets × predictors over `var`, in float32 with an empty diagonal; or None."""
    return attached_network(adata).weights if keys.NETWORK in adata.varp else None


def network_weight(adata: AnnData) -> float:
    """A number that tells the attached network from others. Without one it is zero."""
    return float(abs(adata.varp[keys.NETWORK]).sum()) if keys.NETWORK in adata.varp else 0.0


def attached_network(adata: AnnData) -> Network:
    """The attached network, checked. Warns if genes have lost predictors since it was attached."""
    check_adata(adata)
    if keys.NETWORK not in adata.varp:
        raise ValueError(
            f"There is no gene network in varp[{keys.NETWORK!r}]. Attach one with tl.add_network(adata, network), "
            "from tl.learn_network or datasets.adimpute_network()."
        )
    weights = without_diagonal(adata.varp[keys.NETWORK])
    if not (finite := np.isfinite(weights.data)).all():
        target = adata.var_names[weights.tocoo().row[finite.argmin()]]
        raise ValueError(f"varp[{keys.NETWORK!r}] holds NaN or infinity, first for the target {target!r}.")
    n_predictors = weights.getnnz(axis=1)
    subset = adata.n_vars != adata.uns.get(keys.NETWORK, {}).get("n_vars", adata.n_vars)
    lost = np.maximum(_column(adata, keys.NETWORK_PREDICTORS) - n_predictors, 0).astype(int)
    if subset and lost.any():
        warn(
            f"Genes were removed after the network was attached, so {np.count_nonzero(lost)} of the remaining genes "
            f"have lost {lost.sum()} predictors. To keep them, subset afterwards, or impute with mask_var."
        )
    is_target = (_column(adata, keys.NETWORK_TARGET) > 0) | (n_predictors > 0)
    has_copy_number = keys.NETWORK_COPY_NUMBER in adata.var
    return Network(weights, is_target, _column(adata, keys.NETWORK_COPY_NUMBER) if has_copy_number else None)


def store_network(
    output: Output, network: Network, details: Mapping[str, Any], frequency: sp.csr_matrix | None = None
) -> AnnData | None:
    var = {keys.NETWORK_TARGET: network.is_target, keys.NETWORK_PREDICTORS: network.weights.getnnz(axis=1)}
    if network.copy_number is not None:
        var[keys.NETWORK_COPY_NUMBER] = network.copy_number
    varp = {keys.NETWORK: network.weights} | ({} if frequency is None else {keys.NETWORK_FREQUENCY: frequency})
    sizes = {"n_vars": output.adata.n_vars, "n_targets": int(network.is_target.sum()), "n_edges": network.weights.nnz}
    return output.store({**details, **sizes}, var=var, varp=varp)


def align(
    names: pd.Index, network: Network, adata: AnnData, gene_symbols: str | None
) -> tuple[Network, dict[str, int]]:
    """The network over the genes of `adata`, and how much of it matched."""
    if gene_symbols is not None:
        check_choice("var column for gene_symbols", gene_symbols, adata.var.columns)
    used = np.flatnonzero(network.is_target | (network.weights.getnnz(axis=0) > 0))
    if network.weights.nnz == 0:
        raise ValueError("The network has no edge between two different genes.")
    is_expression = expression_columns(adata)
    enough = max(2, _FEW * min(len(used), is_expression.sum()))

    def places_by(column: str | None) -> np.ndarray:
        genes = pd.Series(adata.var_names if column is None else adata.var[column], dtype=object)
        places = np.full(len(names), -1)
        places[used] = match_names(names[used], genes.where(is_expression))
        return places

    places = places_by(gene_symbols)
    aligned, n_matched = network.moved(places, adata.n_vars), int(np.count_nonzero(places >= 0))
    if n_matched < enough or aligned.weights.nnz == 0:
        columns = [None, *adata.var.select_dtypes(exclude="bool")]
        counts = {column: np.count_nonzero(places_by(column) >= 0) for column in columns}
        better = [f"gene_symbols={c!r} would match {n}" for c, n in counts.items() if n >= enough and n > n_matched]
        ours = adata.var_names if gene_symbols is None else adata.var[gene_symbols]
        raise ValueError(
            f"Only {n_matched} of the network's {len(used)} genes, and {aligned.weights.nnz} of its edges, match the "
            f"data. Its names are like {listing(names[used[:3]])}, and the data's like {listing(list(ours)[:3])}. "
            f"{'; '.join(better) or 'No column of var matches better'}."
        )
    return aligned, {"n_genes": n_matched, "n_genes_given": len(used), "n_edges_given": network.weights.nnz}


def _column(adata: AnnData, name: str) -> np.ndarray:
    if name not in adata.var:
        return np.zeros(adata.n_vars, np.float32)
    return np.nan_to_num(np.array(adata.var[name].astype(float), np.float32))
