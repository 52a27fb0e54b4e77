"""The genes that a spatial panel lacks, from a reference."""

from collections.abc import Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path

import numpy as np
from anndata import AnnData

from .._anndata.arguments import check_adata
from .._anndata.batches import BatchKey
from .._anndata.factors.values import gene_list
from .._anndata.options import Options, Seed
from .._anndata.prediction import Matched, Prediction
from .._docs import documented
from .._engine.layer import collect_dense
from .._engine.memory import require_memory
from .._numerics.workers import serial_libraries
from ._values import for_plots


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
        An AnnData or a file with counts, reads or their logarithms. It needs no labels and no model. Its ambient
        RNA and the differences between its donors are left out.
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
    return prediction.annotated(values, **for_plots(adata))


def _matched(
    adata: AnnData, reference: AnnData | str | PathLike[str], options: Options, reference_layer: str | None
) -> Matched:
    with ExitStack() as stack:
        if isinstance(reference, str | PathLike):
            from .._io.opening import opened

            reference = stack.enter_context(opened(Path(reference).expanduser())).data({"layer": reference_layer})
        return Matched.of(adata, reference, options, reference_layer)
