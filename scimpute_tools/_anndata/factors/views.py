"""`pp.impute` and `pp.denoise`: a model that is fitted or given, evaluated as a layer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from ..._dropouts.detectors import Dropouts, NeighborDetector, uses_neighbors
from ..._dropouts.rule import FillRule
from ..._engine.dataset import Dataset
from ..._engine.fill import Reads, check_output_scale
from ..._engine.model import Estimator, Fit, Method
from ..._factors.ambient.fit import with_ambient
from ..._factors.fit import fit_factor_model
from ..._factors.logarithms import with_linear_totals
from ..._factors.model import FactorModel
from ..._methods.factors import View, subspace_axes, view_of
from .. import keys
from ..imputation import detector_of, run_method
from ..network.attached import attached_weights
from ..output import Output
from ..prepared import Input
from .ambient import ambient_record, runs_of
from .placing import in_reference
from .stored import fitted_scale, load_model, model_record
from .units import known_units

_ADVICE = (
    "Only zeros of genes that the other genes predict are filled. More cells or more genes may help. If the zeros "
    "were set at random, as in a simulation, pp.scisr(adata, force=True) fills them without that test."
)


class GivenModel(NamedTuple):
    """A model that the call need not fit."""

    model: FactorModel
    data: Input  # joined, with the cells and genes that the model answers for
    reader: Reads | None  # if the input's own would not give the fitted counts back


def given_model(data: Input, output: Output, reference: AnnData) -> GivenModel:
    joined = data.joined()
    if reference is not output.adata:
        model = in_reference(data, reference, output.key, runs_of(data))
        return GivenModel(model, replace(joined, usable=model.usable), None)
    model = load_model(reference, data.adata.var_names)
    # As in `get`: a subset of the genes or the cells changes neither a depth nor which genes are filled.
    reader = known_units(reference, model, data.adata, data.options.layer, data.matrix, lambda: data)
    check_output_scale(data.options.layer_scale, fitted_scale(model_record(reference)))
    wanted = data.selected & (model.genes.level > 0)
    return GivenModel(model, replace(joined, wanted=wanted[None], usable=model.usable), reader)


def run_view(
    data: Input, output: Output, reference: AnnData | None, subspaces: bool, dropouts: Dropouts, view: View
) -> AnnData | None:
    run = partial(run_method, output=output, keep_measured=not view.denoises, advice=_ADVICE)
    if reference is None:
        return run(data.joined(), view_method(data, dropouts, view, subspaces))
    given = given_model(data, output, reference)
    method = _ruled(data, dropouts, view, lambda dataset: _fit_of(data, given.model, given.data.wanted[0], view))
    obs = {keys.of(output.key, keys.UNEXPLAINED): ~given.model.usable}
    return run(given.data, method, obs=obs, reader=given.reader)


def filling(dropouts: Dropouts) -> View:
    """The model itself knows where a gene is off, so it needs no detector of that kind."""
    return View.FILLS if uses_neighbors(dropouts) else View.ZEROS


def view_method(data: Input, dropouts: Dropouts, view: View, subspaces: bool = False) -> Method:
    """The method that fits a model of its own."""
    network, runs = attached_weights(data.adata), runs_of(data)

    def estimator(dataset: Dataset) -> Fit:
        if isinstance(dropouts, NeighborDetector) and network is None and not subspaces:
            model = dropouts.model
        else:
            model = fit_factor_model(dataset, network, subspace_axes if subspaces else None)
        if view.denoises:
            model = with_linear_totals(model, dataset)
        fit = _fit_of(data, with_ambient(model, dataset, runs), dataset.wanted, view)
        sizes = {"n_cells_fitted": model.n_sampled, "n_factors": model.known.factors.shape[1]}
        return replace(fit, chosen=fit.chosen | sizes)

    return _ruled(data, dropouts, view, estimator)


def _fit_of(data: Input, model: FactorModel, wanted: np.ndarray, view: View) -> Fit:
    return replace(view_of(model, wanted, view), chosen={keys.AMBIENT: ambient_record(model, data.adata.var_names)})


def _ruled(data: Input, dropouts: Dropouts, view: View, estimator: Estimator) -> Method:
    if view is View.ZEROS:
        return FillRule(detector_of(data, dropouts)).around(estimator)
    return lambda joint: estimator
