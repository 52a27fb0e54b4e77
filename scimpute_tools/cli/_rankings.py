"""The commands that test genes, and write a table."""

import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from .. import get, tl
from .._anndata import keys
from .._anndata.rankings import long_table
from .._anndata.study import describe
from .._table import METHODS
from ._files import files, write_table
from ._options import options_of


def markers(arguments: Namespace) -> None:
    options = options_of(arguments, tl.markers)
    with files(arguments) as (file, draft):
        adata = file.data(options, keys.FACTORS, *METHODS)
        tl.markers(adata, **options)
        record = adata.uns[options.get("key_added", keys.MARKERS)]
        _write(long_table(adata, record, arguments.gene_symbols), record, draft)


def responses(arguments: Namespace) -> None:
    options: dict[str, Any] = {"sample_key": None, "interaction": arguments.interaction}
    if arguments.covariates:
        options["covariates"] = None if arguments.covariates == ["none"] else arguments.covariates
    options |= options_of(arguments, tl.responses)
    with files(arguments) as (file, draft):
        adata = file.data(options, *METHODS)  # their records tell whether X holds estimates
        tl.responses(adata, **options)
        key = options.get("key_added", keys.RESPONSES)
        _write(get.responses(adata, key=key, gene_symbols=arguments.gene_symbols), adata.uns[key], draft)


def _write(table: pd.DataFrame, record: Mapping[str, Any], path: Path | None) -> None:
    if study := describe(record["study"]):
        print(study, file=sys.stderr, flush=True)
    decimals = table.select_dtypes("float32").columns
    table[decimals] = table[decimals].astype(float).round(5)
    write_table(table, path)
