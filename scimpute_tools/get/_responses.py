"""The changes between conditions, as one table."""

import pandas as pd
from anndata import AnnData

from .._anndata import keys
from .._anndata.rankings import long_table
from .._anndata.responses.stored import stored_responses
from .._docs import documented

#: The stored tables that responses have beyond those of markers, and their headers.
_FURTHER = {
    "logfoldchanges_shrunk": "shrunk_log2_fold_change",
    "means": "mean",
    "means_reference": "mean_reference",
    "shares": "share",
    "shares_reference": "share_reference",
}
_Z_95 = 1.959964


@documented
def responses(adata: AnnData, *, key: str = keys.RESPONSES, gene_symbols: str | None = None) -> pd.DataFrame:
    """The result of :func:`~scimpute_tools.tl.responses` as one table, for a paper or a spreadsheet.

    Parameters
    ----------
    {adata}
    key
        The `key_added` of that call.
    {gene_symbols}

    Returns
    -------
    A row for each `group` of the result and each `gene`, by falling `score`. `cell_type` and `comparison` say what was
    compared. `log2_fold_change` has its `standard_error`, a 95% interval from `low` to `high`, and beside it the
    `shrunk_log2_fold_change`. Then come `p_value` and `adjusted_p_value`; the samples' `mean` counts per 10,000, the
    `share` of cells that detect the gene, and `n_samples`; and the same three for the reference.
    """
    record = stored_responses(adata, key)
    table = long_table(adata, record, gene_symbols, _FURTHER)
    samples = record["samples"].loc[table["group"]].reset_index(drop=True)
    table.insert(1, "cell_type", samples["cell_type"])
    table.insert(2, "comparison", samples["comparison"])
    place, margin = table.columns.get_loc("p_value"), _Z_95 * table["standard_error"]
    table.insert(place, "low", table["log2_fold_change"] - margin)
    table.insert(place + 1, "high", table["log2_fold_change"] + margin)
    table.insert(place + 2, "shrunk_log2_fold_change", table.pop("shrunk_log2_fold_change"))
    return table.assign(n_samples=samples["n_group"], n_samples_reference=samples["n_reference"])
