"""Chances of detection and shares of cells, from a stored model."""

from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from .._anndata.factors.detection import Depth, Detection, group_table
from .._anndata.factors.values import gene_list
from .._docs import documented
from ._values import columns_of, for_plots


@documented
def detection(
    adata: AnnData,
    genes: str | Sequence[str],
    depth: Depth = 10_000,
    *,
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
    {fitted: adata, genes, depth, fitted: layer, fitted: use_raw, gene_symbols, n_jobs}

    Returns
    -------
    An AnnData of these genes, as from :func:`imputed`. Cells that the model does not explain have NaN.
    """
    columns = columns_of(adata, gene_list(genes), layer, use_raw, gene_symbols, n_jobs)
    return AnnData(Detection.of(columns, depth).chances(), var=columns.var, **for_plots(adata))


@documented
def shares(
    adata: AnnData,
    genes: str | Sequence[str],
    groupby: str | Sequence[str],
    depth: Depth = 10_000,
    together: bool = False,
    *,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Estimate what share of each group would show each gene, had all cells been sequenced to `depth` molecules.

    Unlike the measured shares, these can be compared between types and samples of different depth. They are the chances
    of :func:`detection`, corrected by each group's own counts. A share of zero is no proof that a gene is off, nor is a
    high one proof that its protein is there. It takes UMI counts.

    Parameters
    ----------
    {fitted: adata, genes}
    groupby
        A column of `obs`, or several, such as the cell type and the donor.
    {depth}
    together
        Give the share that would show all of the genes, as for double positives.
    {fitted: layer, fitted: use_raw, gene_symbols, n_jobs}

    Returns
    -------
    A table indexed by group and gene: `n_cells`, the `measured` share, the `estimated` one, and the limits `low` and
    `high` of its 95% interval. The interval is for these very cells, and not for other cells or donors. Cells that the
    model does not explain are left out.
    """
    names = gene_list(genes)
    columns = columns_of(adata, names, layer, use_raw, gene_symbols, n_jobs)
    return Detection.of(columns, depth).shares(group_table(adata, groupby), names, together)
