"""`pp.impute` and `pp.denoise`: a model that is fitted or given, evaluated as a layer."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from anndata import AnnData

from ..._dropouts.guard import guarded, is_named
from ..._engine.fill import check_output_scale
from ..._engine.model import Fit
from ..._engine.population import Population
from ..._methods.factors import view_of
from .. import keys
from ..call import Call
from ..imputation import run_method
from .placing import in_reference, in_stored_model, model_fitter
from .stored import Stored
from .units import known_units

_ADVICE = "Only zeros of genes that the other genes predict are filled. More cells or more genes may help."


def run_view(call: Call, denoise: bool) -> AnnData | None:
    own_detector = is_named(call.dropouts, "neighbors")  # the model itself knows where a gene is off
    view, joint, obs = partial(view_of, denoise=denoise, keep_off=own_detector), call.joined(), {}
    reader = None
    if (reference := call.params["reference"]) is None:
        fit_model = model_fitter(call)

        def fitter(population: Population) -> Fit:
            model = fit_model(population)
            assert model.known is not None
            chosen = {"n_cells_fitted": len(model.known.rows), "n_factors": model.known.factors.shape[1]}
            return replace(view(model, population.wanted, call.group_of), chosen=chosen)

    else:
        if reference is call.target:
            placed = in_stored_model(reference, call.adata)
            # As in `get`: a subset of the genes or the cells changes neither a depth nor which genes are filled.
            reader = known_units(Stored.of(reference), call.matrix, call.is_expression, lambda: call)
            joint.wanted = (call.selected & placed.model.genes.group_levels.any(axis=1))[None]
            check_output_scale(call.output_scale, Stored.of(reference).scale)
        else:
            placed = in_reference(call, reference)
        joint.usable, obs = placed.usable, {keys.of(call.key, keys.UNEXPLAINED): ~placed.usable}

        def fitter(population: Population) -> Fit:
            return view(placed.model, joint.wanted[0], placed.group_of)

    chosen = fitter if denoise or own_detector else guarded(fitter, call.dropouts)
    return run_method(joint, chosen, keep_measured=not denoise, obs=obs, reader=reader, advice=_ADVICE)
