"""Putting every cell of a call into a model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from ..._engine.dataset import Dataset
from ..._factors.cells import Placement
from ..._factors.fit import fit_factor_model
from ..._factors.model import FactorModel
from ..._factors.sample import MIN_CELLS, MIN_GENES
from ..._methods.factors import subspace_axes
from ..._numerics.workers import serial_libraries
from ..._problems import Declined
from ..network.attached import attached_weights
from ..prepared import Input


def in_new_model(data: Input, subspaces: bool) -> FactorModel:
    dataset = one_kind(data)
    with serial_libraries():
        try:
            model = fit_factor_model(dataset, attached_weights(data.adata), subspace_axes if subspaces else None)
        except Declined as declined:
            raise ValueError(
                f"No model can be fitted: {declined} It takes {MIN_CELLS} cells and {MIN_GENES} genes."
            ) from None
        return with_all_cells(model, data)


def one_kind(data: Input) -> Dataset:
    dataset, *others = data.protocols
    if others:
        raise ValueError("One model cannot hold both UMIs and reads. Take each kind on its own, or use pp.impute.")
    return dataset


def with_all_cells(model: FactorModel, data: Input) -> FactorModel:
    """The model with every cell of `data` in it. Empty cells stand at the origin."""
    model = replace(model, group_of=data.group_of, group_names=data.group_names, usable=data.usable)
    model, empty = model.with_cells(one_kind(data)), np.flatnonzero(~data.usable)
    origin = np.zeros((len(empty), model.known.factors.shape[1]), np.float32)
    local = sp.csr_matrix((len(empty), model.known.local.shape[1]), dtype=np.float32)
    nowhere = Placement(empty, np.zeros(len(empty)), data.group_of[empty], origin, local)
    return replace(model, known=Placement.joined([model.known, nowhere]))
