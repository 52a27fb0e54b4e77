"""Reading a stored result of `tl.responses`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..arguments import check_adata, gene_columns
from ..options import Options
from ..rankings import symbols_of
from .plan import Plan
from .samples import Samples


def stored_responses(adata: AnnData, key: str) -> Mapping[str, Any]:
    check_adata(adata)
    record = adata.uns.get(key)
    if not (isinstance(record, Mapping) and record.get("method") == "responses"):
        raise ValueError(f"uns[{key!r}] holds no result of tl.responses. Run that first, or give its key_added as key.")
    if "logfoldchanges_shrunk" not in record:
        raise ValueError(
            f"uns[{key!r}] was made by version {record['version']}, which stored only the shrunk changes. Run "
            "tl.responses again, or read it with scanpy.get.rank_genes_groups_df."
        )
    return record


def sample_levels(
    adata: AnnData, params: Mapping[str, Any], genes: list[str], gene_symbols: str | None
) -> tuple[Plan, pd.DataFrame, np.ndarray]:
    """The plan of a stored call, its samples, and samples × genes of their counts per 10,000."""
    columns = gene_columns(symbols_of(adata, params["use_raw"], gene_symbols), genes)
    names = "condition", "control", "group", "sample_key", "cell_types", "covariates", "interaction"
    plan = Plan.of(adata, *(params.get(name) for name in names))  # type: ignore[arg-type]
    options = Options(params.get("layer"), bool(params["use_raw"]), params["scale"], umi=params.get("umi"))
    samples = Samples.of(adata, plan, options)
    return plan, samples.table, 1e4 * samples.totals[:, columns] / samples.totals.sum(axis=1, keepdims=True)
