"""Docstring paragraphs that many public functions share."""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_PARAGRAPHS = {
    "adata": "Cells × genes.",
    "fitted: adata": "Cells × genes, with a model from :func:`~scimpute_tools.tl.fit_factors`.",
    "fitted: layer": "The layer with the measured values. By default, what the model was fitted on.",
    "fitted: use_raw": """
        Read the measured values from `adata.raw`. By default that is done if the model was fitted on it, if `X` has
        been scaled since, or if a gene is in `raw` alone.""",
    "estimate: key": """
        The layer with the estimates. Without such a layer, `"denoised"` and `"imputed"` come from the model of
        :func:`~scimpute_tools.tl.fit_factors`.""",
    "mask_obs": "The cells to correlate over: a boolean column of `obs`, or a boolean array. By default, all.",
    "depth": """
        The number of molecules in a cell to answer for; or one for each cell, as an array or a column of `obs`. By
        default it is the depth that a tenth of the cells reach, rounded. The further it is above the cells' own, the
        more the answer rests on the model.""",
    "donors: sample_key": """
        The column of `obs` with the donors or other replicates. Each counts about equally, and the interval includes
        the variation between them. `"auto"` takes a column with a usual name, such as `donor` or `sample`. With None,
        every cell counts equally.""",
    "keep_ambient": """
        Give what a sequencer would count, ambient RNA included. By default, the answer is about each cell's own
        molecules.""",
    "genes": "One gene or several.",
    "layer": "The layer to read, or None for `X`.",
    "use_raw": "Read `adata.raw`. All its genes inform the result, which is stored for the genes of `adata`.",
    "output_scale": """
        The scale of the whole result: `"input"` for that of your data, `"counts"`, or `"log1p"` for
        log(1 + counts per 10,000).""",
    "reference": """
        An AnnData with a model from :func:`~scimpute_tools.tl.fit_factors`, whose genes are matched by name. It is
        believed as far as your counts bear it out, and cells that are unlike it are flagged. See
        :doc:`/methods/references`.""",
    "scale": """
        What the values are: `"counts"`, `"linear"` (normalised counts, CPM, TPM, expected counts), `"log"`, or
        `"auto"` to tell from the values. Imputed values are on the same scale by default.""",
    "reading: scale": 'What the values are: `"counts"`, `"linear"`, `"log"`, or `"auto"` to tell from the values.',
    "umi": "Whether the counts are UMIs rather than reads. By default this is told from the values.",
    "batch_key": """
        A column of `obs`, such as the condition or the sample, or a list of columns. Each group keeps its own level
        of every gene, so that real differences survive. `"auto"` takes the columns that have the usual names for
        samples, such as `sample` or `donor_id`. With None, all cells are one group.""",
    "mask_var": """
        The genes to impute: a boolean column of `var`, a boolean array, or a list of names. All genes still inform
        the model, and those not chosen stay as they are.""",
    "key_added": "The name of the result.",
    "n_jobs": "The number of threads. By default, all cores. It does not change the result.",
    "rng": "A seed or a NumPy generator.",
    "copy": "Return a copy of `adata` with the result, and leave `adata` as it is.",
    "published": """
        Give the authors' behaviour, without this package's safeguards. It sets
        $settings. An argument that contradicts these is an error.""",
    "use_rep": "A key of `obsm`: your own embedding (Harmony, scVI), in which to look for similar cells.",
    "subspaces": "Add scISR's gene subspaces as further factors. It takes longer, and seldom adds anything.",
    "dropouts": """
        Which zeros to fill: `"neighbors"` (those of genes that are on among similar cells), `"hypergeometric"`
        (scISR's test), `"mixture"` (a probability of at least 0.5 by scImpute's model; `"mixture:0.2"` sets another
        threshold), `"all"`, or a boolean cells × genes mask, which may be dense, sparse or dask.""",
    "calibrate": """
        Scale each estimate down by the gene's detection rate among similar cells. `"auto"` does so for UMI data,
        where the estimate would otherwise be 10 to 25 times too high.""",
    "labels_key": "A column of `obs` with cell types. Without it, the cells are clustered.",
    "n_clusters": "The number of clusters. By default one for every 50 cells, and at most 10.",
    "k_range": "The smallest and the largest number of subspaces to try.",
    "keep_measured": "Keep the non-zero values as they are.",
    "gene_symbols": "A column of `var` to name genes by, instead of `var_names`.",
    "batch": "If the result was made with `batch_key`, the group to show.",
    "palette": "A list of colours, or the name of a colour map. By default, scanpy's.",
    "size": "The area of a point.",
    "color": "A column of `obs` to colour the cells by.",
    "ax": "The axes to draw on, one for each panel.",
    "show": "Show the figure, or with False return its axes. By default as in scanpy, unless `ax` is given.",
}
#: Sections that stand for a line of their name.
_SECTIONS = {
    "{imputing}": """
        Parameters
        ----------
        {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
        {n_jobs, rng, copy, umi}""",
    "{returns a layer}": """
        Returns
        -------
        None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`.""",
}


def documented(function: Function) -> Function:
    """Expand the sections, and each docstring line of the form `{adata, layer}` into those parameters' paragraphs."""
    text = inspect.cleandoc(function.__doc__ or "")
    for name, section in _SECTIONS.items():
        text = text.replace(name, inspect.cleandoc(section))
    function.__doc__ = re.sub(r"^\{(.*)\}$", lambda line: "\n".join(map(_entry, line[1].split(", "))), text, flags=re.M)
    return function


def _entry(name: str) -> str:
    return f"{name.rpartition(' ')[2]}\n{textwrap.indent(inspect.cleandoc(_PARAGRAPHS[name]), '    ')}"
