"""`pp.remove_ambient`: the measured values, less the ambient molecules that a model finds in them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.dataset import Dataset
from ..._engine.fill import Reads
from ..._engine.layer import Filled
from ..._factors.ambient.fit import Runs, with_ambient
from ..._factors.fit import fit_factor_model
from ..._factors.model import FittedModel
from ..._methods.cleaning import Cleaner
from ..._numerics.sparse import per_entry
from ..._numerics.workers import serial_libraries
from ..._problems import Declined
from .. import keys
from ..imputation import fit_groups, without_declined
from ..options import Options
from ..output import Output
from ..prepared import Input
from .ambient import ambient_record, runs_of
from .reuse import stored_model
from .views import given_model

_READS = "these are reads or TPM. Ambient molecules are found by counting them, which takes UMIs."


@dataclass(frozen=True)
class Cleaning:
    """Gives the result for a block of the user's values, on their scale."""

    readers: Sequence[Reads]  # one for UMIs and one for reads, where they are joined
    cleaners: Mapping[int, Cleaner]  # by the same numbers. Cells without one pass through
    group_of: np.ndarray  # per cell; -1 if it passes through
    is_expression: np.ndarray
    dtype: np.dtype

    @classmethod
    def of(cls, data: Input, models: Mapping[int, FittedModel], reader: Reads | None = None) -> Cleaning:
        """`data` is joined, and `models` are by its groups."""
        hashes = pd.util.hash_array(data.adata.var_names.to_numpy(object))
        cleaners = {group: Cleaner.of(model, hashes) for group, model in models.items() if model.ambient.is_found}
        readers = data.readers if reader is None else [reader]
        return cls(readers, cleaners, np.where(data.usable, data.group_of, -1), data.is_expression, data.dtype)

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        result = given.astype(self.dtype)
        for group, cleaner in self.cleaners.items():
            if not (is_member := self.group_of[rows] == group).any():
                continue
            cells = self.readers[group](given if is_member.all() else given[is_member], rows[is_member])
            left = cleaner(cells)
            changed = np.flatnonzero(left < cells.counts.data)
            values = left[changed] * per_entry(cells.counts, cells.unit)[changed].astype(self.dtype)
            cells.scale.apply_log(values)
            entries = np.flatnonzero(per_entry(given, is_member) & self.is_expression[given.indices])[changed]
            result.data[entries] = np.minimum(values, result.data[entries])
        result.eliminate_zeros()
        return Filled(result)


def fit_ambient(dataset: Dataset, runs: Runs) -> FittedModel:
    if not dataset.scale.umi:
        raise Declined(_READS, "reads")
    return with_ambient(fit_factor_model(dataset), dataset, runs)


def ambient_of(data: Input, rows: np.ndarray) -> dict[str, Any]:
    """The record of the ambient RNA in these cells, which are all UMIs or all reads."""
    sample = data.protocols[0].part(np.isin(np.arange(data.adata.n_obs), rows))
    try:
        with serial_libraries():
            model = fit_ambient(sample, runs_of(data))
    except Declined:
        return {}
    return ambient_record(model, data.adata.var_names)


def run_cleaning(data: Input, output: Output, asked: Options, reference: AnnData | None) -> AnnData | None:
    stored = stored_model(data, asked)
    if stored is not None and "share" not in stored.record.get(keys.AMBIENT, {}):
        stored = None  # It is of reads, or from before models looked for ambient RNA.
    given = given_model(data, output, reference if data.scale.umi else None, stored)
    joined, reader = data.joined(), None
    origin: Mapping[str, Any] = {}
    fits: list[FittedModel | Declined]
    if given is None:
        fit = partial(fit_ambient, runs=runs_of(data))
        fits = fit_groups(joined, lambda joint: fit)
    else:
        model, joined, reader, output, origin = given
        fits = [model]
    models = without_declined(joined, output.method, fits)
    written = output.write(output.key, joined, Cleaning.of(joined, models, reader), data.dtype, dense=False)
    share = sum((model.ambient.share for model in models.values()), np.zeros(data.adata.n_obs, np.float32))
    details = {
        keys.AMBIENT: next((ambient_record(model, data.adata.var_names) for model in models.values()), {}),
        "declined": next((str(fit) for fit in fits if isinstance(fit, Declined)), None),
        **origin,
    }
    obs = {keys.of(output.key, keys.AMBIENT): share * joined.usable}
    return output.store_from(joined, details, layers={output.key: written.values}, obs=obs)
