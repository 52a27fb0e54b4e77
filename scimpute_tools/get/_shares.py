"""Chances of detection and shares of cells, from a stored model."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.factors.detection import Depth, Detection
from .._anndata.factors.shares import Grouping
from .._anndata.factors.values import gene_list
from .._docs import documented
from ._values import columns_of, for_plots


@documented
def detection(
    adata: AnnData,
    genes: str | Sequence[str],
    depth: Depth = None,
    *,
    keep_ambient: bool = False,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> AnnData:
    """Get each cell's chance of showing some genes, had it been sequenced to `depth` molecules.

    Deeper cells are thinned exactly, and the model foretells the further molecules of shallower ones. A low chance is
    no proof that a gene is off, nor is a high one proof that its protein is there. It takes UMI counts.

    Parameters
    ----------
    {fitted: adata, genes, depth, keep_ambient, fitted: layer, fitted: use_raw, gene_symbols, n_jobs}

    Returns
    -------
    An AnnData of these genes, as from :func:`imputed`. Empty barcodes have NaN.
    `uns["detection"]["depth"]` is the depth, or its median if each cell has its own.
    """
    columns = columns_of(adata, gene_list(genes), layer, use_raw, gene_symbols, n_jobs)
    found = Detection.of(columns, depth, keep_ambient)
    result = AnnData(found.chances(), var=columns.var, **for_plots(adata))
    result.uns["detection"] = {"depth": float(np.median(found.depth)), "keep_ambient": keep_ambient}
    return result


@documented
def shares(
    adata: AnnData,
    genes: str | Sequence[str],
    groupby: str | Sequence[str],
    depth: Depth = None,
    together: bool = False,
    *,
    sample_key: str | None = "auto",
    keep_ambient: bool = False,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Estimate what share of each group would show each gene, had all cells been sequenced to `depth` molecules.

    Unlike the measured shares, these can be compared between types and samples of different depth. They are the chances
    of :func:`detection`, corrected by each group's own counts, and averaged over donors where there are several. A
    share of zero is no proof that a gene is off, nor is a high one proof that its protein is there. It takes UMI
    counts.

    Parameters
    ----------
    {fitted: adata, genes}
    groupby
        A column of `obs`, or several, such as the cell type and the donor.
    {depth}
    together
        Give the share that would show all of the genes, as for double positives.
    {donors: sample_key, keep_ambient, fitted: layer, fitted: use_raw, gene_symbols, n_jobs}

    Returns
    -------
    A table indexed by group and gene: `n_cells`, `n_donors`, the `measured` share of all the cells, the `depth`, the
    `estimated` share at that depth, and the limits `low` and `high` of its 95% interval. Where a group has several
    donors, the interval is for the mean of such donors. Otherwise it is for these very cells. Empty barcodes are left
    out. `attrs["study"]` says which column was taken for the donors.
    """
    names = gene_list(genes)
    columns = columns_of(adata, names, layer, use_raw, gene_symbols, n_jobs)
    return Grouping.of(adata, Detection.of(columns, depth, keep_ambient), groupby, sample_key).table(names, together)
