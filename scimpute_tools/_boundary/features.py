"""Which columns of a matrix are gene expression."""

from __future__ import annotations

import numpy as np
from anndata import AnnData

from .._problems import listing


def expression_columns(adata: AnnData) -> np.ndarray:
    """Per column: is it gene expression, rather than an antibody, a guide or a peak."""
    if "feature_types" not in adata.var:
        return np.ones(adata.n_vars, bool)
    types = adata.var["feature_types"]
    names = types.astype(str).str.lower().str.replace("[^a-z]", "", regex=True)
    found = np.array(names.isin(["geneexpression", "gex", "rna", "gene"]) | types.isna(), bool)
    if not found.any():
        raise ValueError(
            f"var['feature_types'] has no 'Gene Expression', only {listing(types.unique())}. "
            "If these are all genes, rename or delete that column."
        )
    return found
