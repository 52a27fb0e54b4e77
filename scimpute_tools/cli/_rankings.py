"""The commands that test genes, and write a table."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import pandas as pd

from .. import tl
from .._anndata import keys
from .._anndata.arguments import gene_names
from ._files import files, write_table
from ._options import options_of

#: The headers of a table of markers or responses.
_HEADERS = {
    "names": "gene",
    "scores": "score",
    "logfoldchanges": "log2_fold_change",
    "standard_errors": "standard_error",
    "pvals": "p_value",
    "pvals_adj": "adjusted_p_value",
}


def markers(arguments: Namespace) -> None:
    _write_ranking(arguments, tl.markers, options_of(arguments, tl.markers), keys.MARKERS, keys.FACTORS)


def responses(arguments: Namespace) -> None:
    _write_ranking(arguments, tl.responses, {"sample_key": None} | options_of(arguments, tl.responses), keys.RESPONSES)


def _write_ranking(
    arguments: Namespace, function: Callable[..., Any], options: dict[str, Any], key: str, *results: str
) -> None:
    """A row for each group and gene."""
    with files(arguments) as (file, draft):
        function(adata := file.data(options, *results), **options)
        record = adata.uns[options.get("key_added", key)]
        table = pd.concat(
            pd.DataFrame({"group": group} | {header: record[name][group] for name, header in _HEADERS.items()})
            for group in record["names"].dtype.names
        )
        if arguments.gene_symbols:
            genes = adata.raw if record["params"]["use_raw"] else adata
            symbols = gene_names(genes, arguments.gene_symbols).to_series(index=genes.var_names)
            table["gene"] = table["gene"].map(symbols[~symbols.index.duplicated()])
        decimals = table.select_dtypes("float32").columns
        table[decimals] = table[decimals].astype(float).round(5)
        write_table(table, draft)
