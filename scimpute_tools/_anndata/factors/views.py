"""`pp.impute` and `pp.denoise`: a model that is fitted or given, evaluated as a layer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from anndata import AnnData

from ..._dropouts.detectors import Dropouts, NeighborDetector, uses_neighbors
from ..._dropouts.rule import FillRule
from ..._engine.dataset import Dataset
from ..._engine.fill import check_output_scale
from ..._engine.model import Fit, Method
from ..._factors.fit import fit_factor_model
from ..._factors.model import FactorModel
from ..._methods.factors import subspace_axes, view_of
from .. import keys
from ..imputation import detector_of, run_method
from ..network.attached import attached_weights
from ..output import Output
from ..prepared import Input
from .placing import in_reference
from .stored import fitted_scale, load_model, model_record
from .units import known_units

_ADVICE = (
    "Only zeros of genes that the other genes predict are filled. More cells or more genes may help. If the zeros "
    "were set at random, as in a simulation, pp.scisr(adata, force=True) fills them without that test."
)


def run_view(
    data: Input, output: Output, reference: AnnData | None, subspaces: bool, dropouts: Dropouts, denoise: bool = False
) -> AnnData | None:
    """With `denoise`, measured values are estimated too."""
    joined, obs, reader, placed = data.joined(), {}, None, None
    if reference is output.adata:
        placed = load_model(reference, data.adata.var_names)
        # As in `get`: a subset of the genes or the cells changes neither a depth nor which genes are filled.
        reader = known_units(reference, placed, data.adata, data.options.layer, data.matrix, lambda: data)
        joined = replace(joined, wanted=(data.selected & (placed.genes.level > 0))[None])
        check_output_scale(data.options.layer_scale, fitted_scale(model_record(reference)))
    elif reference is not None:
        placed = in_reference(data, reference, output.key)
    if placed is not None:
        joined, obs = replace(joined, usable=placed.usable), {keys.of(output.key, keys.UNEXPLAINED): ~placed.usable}
    method = view_method(data, dropouts, denoise, subspaces, None if placed is None else (placed, joined.wanted[0]))
    return run_method(joined, method, output, keep_measured=not denoise, obs=obs, reader=reader, advice=_ADVICE)


def view_method(
    data: Input, dropouts: Dropouts, denoise: bool, subspaces: bool, given: tuple[FactorModel, np.ndarray] | None
) -> Method:
    """`given` is a model and the genes that are wanted of it. Without it, a model is fitted."""
    keep_off = uses_neighbors(dropouts)  # the model itself knows where a gene is off
    network = None if given else attached_weights(data.adata)

    def estimator(dataset: Dataset) -> Fit:
        if given:
            return view_of(*given, denoise, keep_off)
        if isinstance(dropouts, NeighborDetector) and network is None and not subspaces:
            model = dropouts.model
        else:
            model = fit_factor_model(dataset, network, subspace_axes if subspaces else None)
        chosen = {"n_cells_fitted": model.n_sampled, "n_factors": model.known.factors.shape[1]}
        return replace(view_of(model, dataset.wanted, denoise, keep_off), chosen=chosen)

    if denoise or keep_off:
        return lambda joint: estimator
    return FillRule(detector_of(data, dropouts)).around(estimator)
