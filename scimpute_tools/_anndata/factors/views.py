"""`pp.impute` and `pp.denoise`: a model that is fitted or given, evaluated as a layer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
from ..._factors.model import FittedModel
from ..._factors.prior import unexplained_cells
from ..._methods.factors import View, subspace_axes, view_of
from .. import keys
from ..imputation import detector_of, run_method
from ..network.attached import attached_weights
from ..options import Options
from ..output import Output, start
from ..prepared import Input
from .ambient import ambient_record, runs_of
from .placing import in_reference, reference_record, with_reference_defaults
from .reuse import Stored, derives_from, lacks_network, stored_model
from .stored import fitted_scale

_ADVICE = (
    "Only zeros of genes that the other genes predict are filled. More cells or more genes may help. If the zeros "
    "were set at random, as in a simulation, pp.scisr(adata, force=True) fills them without that test."
)
#: The arguments that shape a model. The record of a call that takes a stored one has those of its fit.
_SHAPING = ("batch_key", "auto_batches", "use_rep", "subspaces", "rng")


class GivenModel(NamedTuple):
    """A model that the call need not fit."""

    model: FittedModel
    data: Input  # joined, with the cells and genes that the model answers for
    reader: Reads | None  # if the input's own would not give the fitted counts back
    output: Output  # whose record has the arguments of a stored model
    details: dict[str, Any]  # for the record: where the model is from


def given_model(data: Input, output: Output, reference: AnnData | None, stored: Stored | None) -> GivenModel | None:
    """The `stored` model, unless it is not that of the `reference`; or else the cells placed in the reference."""
    if stored is not None and (reference is None or derives_from(stored.record, reference)):
        model = stored.model
        check_output_scale(data.options.layer_scale, fitted_scale(stored.record))
        fitted = {name: stored.record["params"].get(name) for name in _SHAPING if name in output.params}
        output = replace(output, params={**output.params, **fitted})
        details = {keys.STORED_MODEL: stored.record["model"], keys.REFERENCE: stored.record.get(keys.REFERENCE)}
        return GivenModel(model, _within(data, model), stored.reader, output, details)
    if reference is None:
        return None
    model = in_reference(data, reference, output.key, runs_of(data))
    return GivenModel(model, _within(data, model), None, output, {keys.REFERENCE: reference_record(model, reference)})


def _within(data: Input, model: FittedModel) -> Input:
    """As in `get`, the model decides which genes and cells are filled, and not what these cells happen to detect."""
    wanted = data.selected & (model.genes.level > 0)
    return replace(data.joined(), wanted=wanted[None], usable=model.usable)


def run_view(
    adata: AnnData, method: str, asked: Options, params: Mapping[str, Any], dropouts: Dropouts, view: View
) -> AnnData | None:
    """`params` are the public function's own arguments, among them `reference` and `subspaces`."""
    reference, subspaces = params["reference"], params["subspaces"]
    data, output = start(adata, method, with_reference_defaults(adata, asked, reference, subspaces), params)
    stored = stored_model(data, asked, subspaces)
    if stored is not None and reference is None and lacks_network(stored.record, data):
        stored = None
    run = partial(run_method, keep_measured=not view.denoises, advice=_ADVICE)
    if (given := given_model(data, output, reference, stored)) is None:
        return run(data.joined(), view_method(data, dropouts, view, subspaces), output)
    fit = _fit_of(data, given.model, given.data.wanted[0], view)
    obs = {} if reference is None else {keys.of(output.key, keys.UNEXPLAINED): unexplained_cells(given.model)}
    return run(
        given.data,
        _ruled(data, dropouts, view, lambda dataset: fit),
        given.output,
        obs=obs,
        reader=given.reader,
        details=given.details.copy,
    )


def filling(dropouts: Dropouts, keep_ambient: bool) -> View:
    """The model itself knows where a gene is off, so it needs no detector of that kind."""
    return View(denoises=False, keep_ambient=keep_ambient, keep_off=uses_neighbors(dropouts))


def view_method(data: Input, dropouts: Dropouts, view: View, subspaces: bool = False) -> Method:
    """The method that fits a model of its own."""
    network, runs = attached_weights(data.adata), runs_of(data)

    def estimator(dataset: Dataset) -> Fit:
        if isinstance(dropouts, NeighborDetector) and dropouts.stored_name and network is None:
            return _fit_of(data, dropouts.model, dataset.wanted, view)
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


def _fit_of(data: Input, model: FittedModel, wanted: np.ndarray, view: View) -> Fit:
    return replace(view_of(model, wanted, view), chosen={keys.AMBIENT: ambient_record(model, data.adata.var_names)})


def _ruled(data: Input, dropouts: Dropouts, view: View, estimator: Estimator) -> Method:
    if not (view.denoises or view.keep_off):
        return FillRule(detector_of(data, dropouts)).around(estimator)
    return lambda joint: estimator
