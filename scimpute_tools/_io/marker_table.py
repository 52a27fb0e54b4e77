"""Stored markers as CSV."""

from __future__ import annotations

import csv
from collections.abc import Mapping
from typing import Any

import pandas as pd

_COLUMNS = {
    "names": "gene",
    "scores": "score",
    "logfoldchanges": "log2_fold_change",
    "standard_errors": "standard_error",
    "pvals": "p_value",
    "pvals_adj": "adjusted_p_value",
}


def marker_csv(record: Mapping[str, Any]) -> str:
    """Names are quoted, and get an apostrophe where a spreadsheet would run them as a formula."""
    table = pd.concat(
        pd.DataFrame({"group": group} | {title: record[name][group] for name, title in _COLUMNS.items()})
        for group in record["names"].dtype.names
    )
    for column in ("group", "gene"):
        table[column] = table[column].astype(str).str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    decimals = table.select_dtypes("float32").columns
    table[decimals] = table[decimals].astype(float).round(5)
    return table.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
