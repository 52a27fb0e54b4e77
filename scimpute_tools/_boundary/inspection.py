"""What the values of a matrix are: are they usable, on which scale, and which cells hold enough to work with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._engine.cells import Reader
from .._engine.matrix import Matrix
from .._engine.scale import Scale, detect_scale
from .._engine.sparse import keep_columns
from .._engine.survey import BadValue, Survey, survey
from .._engine.workers import Workers, spaced
from . import arguments

PROBE_CELLS = 500


@dataclass(frozen=True)
class Inspection:
    survey: Survey  # cells whose `genes_per_cell` is zero shape no model, and pass through
    readers: list[Reader]  # per group; groups with values of one kind share one object
    notes: dict[str, Any]  # for the record of the call


def inspect_values(
    adata: AnnData,
    matrix: Matrix,
    params: Mapping[str, Any],
    is_expression: np.ndarray,
    group_of: np.ndarray,
    workers: Workers,
    signed: bool,
) -> Inspection:
    """`params` are the call's arguments. With `signed`, negative values are taken for centred logarithms."""
    kind = params.get("scale", "auto")
    embedding = arguments.embedding_of(adata, params.get("use_rep"))
    try:
        found = survey(matrix, is_expression, group_of, workers, signed and kind in ("auto", "log"))
    except BadValue as bad:
        raise ValueError(arguments.explain(bad, adata, params.get("layer"))) from None
    if found.smallest < 0:
        scale = Scale("log")
    else:
        rows = spaced(np.flatnonzero(found.genes_per_cell), PROBE_CELLS)
        probe = keep_columns(matrix.take(rows), is_expression) if len(rows) else sp.csr_matrix((0, 0))
        note = adata.uns.get("log1p")
        scale = detect_scale(probe, kind, params.get("umi"), dict(note) if isinstance(note, Mapping) else None)
    return Inspection(found, [Reader(scale, is_expression, embedding)] * len(found.cells_per_gene), {})
