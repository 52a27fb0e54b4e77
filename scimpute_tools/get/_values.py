"""Any gene on demand, from a stored model or from a reference."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.arguments import check_adata, gene_columns, gene_names
from .._anndata.batches import BatchKey
from .._anndata.factors.coexpression import CellMask, cell_mask, rates_of
from .._anndata.factors.detection import Depth, Detection, group_table
from .._anndata.factors.values import Columns, gene_list, source_of
from .._anndata.options import Options, Seed
from .._anndata.prediction import Matched, Prediction, is_for_plots
from .._anndata.raw import raw_data
from .._docs import documented
from .._engine.layer import collect_dense
from .._engine.memory import require_memory
from .._numerics.workers import Workers, serial_libraries

#: More genes than this are for `tl.coexpression`, which keeps only each gene's partners.
MAX_GENES = 5000


@documented
def imputed(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    output_scale: str = "input",
    n_jobs: int | None = None,
) -> AnnData:
    """Get some genes with their zeros filled, to see where they are on.

    The values are those of :func:`~scimpute_tools.pp.impute`, but no layer is needed.

    Parameters
    ----------
    {fitted: adata, genes, fitted: layer, fitted: use_raw, gene_symbols, output_scale, n_jobs}

    Returns
    -------
    An AnnData of these genes, with the cells' `obs` and `obsm`, ready for scanpy's plots. `var["status"]`
    says whether each gene was imputed, or why not.
    """
    columns = columns_of(adata, gene_list(genes), layer, use_raw, gene_symbols, n_jobs)
    return _estimated(adata, columns, denoise=False, output_scale=output_scale)


@documented
def denoised(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    output_scale: str = "input",
    n_jobs: int | None = None,
) -> AnnData:
    """Get some genes with every value estimated, for scatter plots and trends.

    The values are those of :func:`~scimpute_tools.pp.denoise`, but no layer is needed.

    Parameters
    ----------
    {fitted: adata, genes, fitted: layer, fitted: use_raw, gene_symbols, output_scale, n_jobs}

    Returns
    -------
    An AnnData of these genes, as from :func:`imputed`.
    """
    columns = columns_of(adata, gene_list(genes), layer, use_raw, gene_symbols, n_jobs)
    return _estimated(adata, columns, denoise=True, output_scale=output_scale)


def _estimated(adata: AnnData, columns: Columns, denoise: bool, output_scale: str) -> AnnData:
    values, status = columns.estimated(denoise, output_scale)
    return AnnData(values, var=columns.var.assign(status=pd.Categorical(status)), **_for_plots(adata))


def _for_plots(adata: AnnData) -> dict[str, Any]:
    """Copies of what scanpy's plots need to know of the cells."""
    uns = {name: deepcopy(value) for name, value in adata.uns.items() if is_for_plots(name)}
    return {"obs": adata.obs.copy(), "obsm": {name: value.copy() for name, value in adata.obsm.items()}, "uns": uns}


def columns_of(
    adata: AnnData, genes: list[str], layer: str | None, use_raw: bool | None, symbols: str | None, n_jobs: int | None
) -> Columns:
    """Those genes' measured values, with the stored model."""
    return Columns.of(source_of(adata, layer, use_raw, n_jobs, genes, symbols), genes, symbols)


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
    return AnnData(Detection.of(columns, depth).chances(), var=columns.var, **_for_plots(adata))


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


@documented
def coexpression(
    adata: AnnData,
    genes: Sequence[str],
    *,
    mask_obs: CellMask = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Estimate how strongly genes go together, neither weakened by counting noise nor inflated by smoothing.

    These are correlations of the cells' true expression, on a linear scale. They come from the stored model, and from
    the measured values where two genes agree far beyond it.

    Parameters
    ----------
    {fitted: adata}
    genes
        Up to 5,000 genes, of `adata` or of its `raw`.
    {mask_obs, gene_symbols, n_jobs}

    Returns
    -------
    A table of genes × genes.
    """
    check_adata(adata)
    if len(names := gene_list(genes)) > MAX_GENES:
        raise ValueError(f"{len(names):,} genes are more than {MAX_GENES:,}. tl.coexpression takes any number.")
    in_raw = adata.raw is not None and not pd.Index(names).isin(gene_names(adata, gene_symbols)).all()
    data = raw_data(adata) if in_raw else adata
    columns = gene_columns(gene_names(data, gene_symbols), names)
    rates, residual = rates_of(adata, data.var_names, columns, cell_mask(adata, mask_obs), Workers(n_jobs))
    with serial_libraries():
        return pd.DataFrame(rates.correlations(residual), names, names)


@documented
def predicted(
    adata: AnnData,
    genes: str | Sequence[str] | None = None,
    *,
    reference: AnnData | str | PathLike[str],
    reference_layer: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = "auto",
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
    rng: Seed = 0,
) -> AnnData:
    """Predict genes that a spatial panel did not measure, from a single-cell reference of the same tissue.

    A predicted gene is a function of the panel's genes. It shows where the gene is probably expressed, and must not be
    used to test for differences or for co-expression. See :doc:`/methods/panels`.

    Parameters
    ----------
    adata
        The slide's cells × the panel's genes. Blanks and control probes are ignored.
    genes
        One gene of the reference or several. By default, all that it detects. A gene of the panel is predicted
        without itself.
    reference
        An AnnData or a file with counts, reads or their logarithms. It needs no labels and no model.
    reference_layer
        The reference's layer to read. By default `X`; or `raw`, if that has more genes or `X` has been scaled.
    {layer}
    use_raw
        Read the panel from `adata.raw`.
    scale
        What the panel's values are: `"counts"`, `"linear"`, `"log"`, or `"auto"` to tell from the values.
    batch_key
        One column of `obs` or several that name the slides, each of which is fitted and tested on its own. `"auto"`
        takes the usual columns of samples, and None takes all cells as one slide.
    gene_symbols
        A column of either `var` to match genes by. By default, the names that agree best are found.
    {n_jobs, rng}

    Returns
    -------
    An AnnData of log(1 + counts per 10,000) on the reference's scale, with the cells' `obs` and `obsm`, and:

    `var["reliability"]`
        The correlation with a measurement that is to be expected of each gene on this slide.
    `obs["unlike_reference"]`
        True for cells that are unlike any in the reference. Do not believe their values.
    `uns["predicted"]`
        `"held_out"` has the score of each gene of the panel, and `"summary"` a sentence to quote.
    """
    check_adata(adata)
    wanted = None if genes is None else gene_list(genes)
    options = Options(layer, use_raw, scale, batch_key, gene_symbols=gene_symbols, n_jobs=n_jobs, rng=rng)
    with serial_libraries():
        matched = _matched(adata, reference, options, reference_layer)
        targets = matched.chosen() if wanted is None else matched.named(wanted)
        advice = "Ask for fewer, or work from file to file: scimpute-tools predict PANEL REFERENCE OUT."
        require_memory(4 * adata.n_obs * len(targets), f"{len(targets):,} genes", advice)
        prediction = Prediction.of(matched, targets)
        values = collect_dense(prediction.blocks(), prediction.shape, np.dtype(np.float32), matched.panel.workers)
    return prediction.annotated(values, **_for_plots(adata))


def _matched(
    adata: AnnData, reference: AnnData | str | PathLike[str], options: Options, reference_layer: str | None
) -> Matched:
    with ExitStack() as stack:
        if isinstance(reference, str | PathLike):
            from .._io.opening import opened

            reference = stack.enter_context(opened(Path(reference).expanduser())).data({"layer": reference_layer})
        return Matched.of(adata, reference, options, reference_layer)
