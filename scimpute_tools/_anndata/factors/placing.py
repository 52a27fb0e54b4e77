"""Putting every cell of a call into a model: a fresh one, that of a reference, or the one that they are stored in."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.fill import Reads
from ..._engine.population import Population
from ..._engine.workers import serial_libraries, spaced
from ..._factors.fit import fit_factor_model
from ..._factors.model import FactorModel, Placement
from ..._factors.novelty import unexplained
from ..._factors.sample import MIN_CELLS, MIN_GENES
from ..._factors.transfer import adapted, map_share, new_levels
from ..._methods.factors import subspace_axes
from ..._problems import Declined, listing, warn
from ..arguments import check_adata, gene_names
from ..call import Call
from ..network import attached_weights
from .stored import Placed, Stored

#: The least share of a reference's map that the shared genes must carry.
MIN_MAP_SHARE = 0.25


def with_reference_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call, with the `batch_key` and `use_rep` of its reference where the data have them."""
    if (reference := given["reference"]) is None:
        return dict(given)
    check_adata(adata := given["adata"])
    if given["subspaces"]:
        raise ValueError("subspaces shapes a new model, so it cannot go with reference.")
    params, settled = Stored.of(reference, "The reference").params, dict(given)
    if given["batch_key"] is None and params.get("batch_key") in adata.obs:
        settled["batch_key"] = params["batch_key"]
    if reference is adata:
        return settled | {"use_rep": None}
    if params.get("use_rep") is None and given["use_rep"] is not None:
        raise ValueError("The reference was fitted without use_rep, so leave it out.")
    return settled | {"use_rep": given["use_rep"] or params.get("use_rep")}


def model_fitter(call: Call) -> Callable[[Population], FactorModel]:
    further = subspace_axes if call.params.get("subspaces") else None
    return partial(fit_factor_model, network=attached_weights(call.adata), further=further)


def in_new_model(call: Call) -> Placed:
    population = _one_kind(call)
    with serial_libraries():
        try:
            model = model_fitter(call)(population)
        except Declined as declined:
            raise ValueError(
                f"No model can be fitted: {declined} It takes {MIN_CELLS} cells and {MIN_GENES} genes."
            ) from None
        overlaps = model.projection.axes.T @ model.projection.axes
        return Placed(_with_all_cells(model, call), overlaps, call.group_of, call.group_names, call.usable)


def in_stored_model(adata: AnnData, genes: AnnData) -> Placed:
    """The cells as they are stored, over the genes of another view of the same object."""
    stored = Stored.of(adata)
    known, group_of, usable = stored.cells()
    return Placed(
        replace(stored.model(genes.var_names), known=known), stored.overlaps, group_of, stored.group_names, usable
    )


def in_reference(call: Call, reference: AnnData) -> Placed:
    stored, population = Stored.of(reference, "The reference"), _one_kind(call)
    if not len(population):
        raise ValueError("There is nothing to place in the reference: all cells are empty.")
    if call.scale.umi != stored.scale.umi:
        theirs, ours = ("UMI counts", "reads or TPM") if stored.scale.umi else ("reads or TPM", "UMI counts")
        raise ValueError(f"The reference is a model of {theirs}, and these are {ours}. Fit a model of their own.")
    model = _over_shared_genes(stored, call)
    same_key = call.params["batch_key"] is not None and call.params["batch_key"] == stored.params.get("batch_key")
    known = dict(zip(stored.group_names, model.genes.group_levels.T, strict=True)) if same_key else {}
    is_new = np.array([call.is_grouped and name not in known for name in call.group_names])
    levels = np.column_stack([known.get(name, model.genes.level) for name in call.group_names])
    with serial_libraries():
        model = adapted(model, stored.overlaps, population.take(spaced(population.rows, 1000)))
        model = _with_all_cells(replace(model, genes=replace(model.genes, group_levels=levels)), call)
        usable = call.usable.copy()
        for group, own in enumerate(call.populations()):
            usable[own.rows] = ~unexplained(model, own, group, own_levels=bool(is_new[group]))
        if len(rows := np.flatnonzero(usable & is_new[call.group_of])):
            levels = np.where(is_new, new_levels(model, replace(population, rows=rows)), levels)
    _warn_of_unexplained(call, usable)
    genes = replace(model.genes, group_levels=levels * (call.survey.cells_per_gene.T > 0))
    return Placed(replace(model, genes=genes), stored.overlaps, call.group_of, call.group_names, usable)


def _one_kind(call: Call) -> Population:
    population, *others = call.joined().populations()
    if others:
        raise ValueError("One model cannot hold both UMIs and reads. Take each kind on its own, or use pp.impute.")
    return population


def _over_shared_genes(stored: Stored, call: Call) -> FactorModel:
    symbols, var = call.params.get("gene_symbols"), stored.tables()[0]
    ours = gene_names(call.adata, symbols).where(call.is_expression, "")
    spellings = [var.index, *([pd.Index(var[symbols].astype(str))] if symbols in var else [])]
    theirs = max(spellings, key=lambda names: names.isin(ours).sum())
    model = stored.model(ours, theirs)
    n_shared, share = np.count_nonzero(model.genes.level), map_share(model, stored.overlaps)
    if n_shared < MIN_GENES or share < MIN_MAP_SHARE:
        raise ValueError(
            f"The reference shares too few genes with the data: {n_shared:,}, which carry {share:.0%} of its map "
            f"(it takes {MIN_MAP_SHARE:.0%}). Its genes are like {listing(theirs[:3])}, and the data's like "
            f"{listing(ours[:3])}. gene_symbols can name another column to match by, and use_raw reads all genes."
        )
    embedding = call.reader.embedding
    if embedding is not None and embedding.shape[1] != model.profiles.landmarks.shape[1]:
        raise ValueError(
            f"use_rep must be the reference's embedding, of {model.profiles.landmarks.shape[1]} dimensions."
        )
    return model


def _with_all_cells(model: FactorModel, call: Call) -> FactorModel:
    n_cells = call.adata.n_obs
    factors, size = np.zeros((n_cells, model.genes.loadings.shape[1]), np.float32), np.zeros(n_cells)
    rest = np.ones(n_cells, bool)
    if (known := model.known) is not None:
        factors[known.rows], size[known.rows], rest[known.rows] = known.factors, known.size, False
    place = partial(_place, replace(model, known=None), call.reader)
    for placed in call.matrix.map(place, np.flatnonzero(rest), call.workers, "Placing"):
        factors[placed.rows], size[placed.rows] = placed.factors, placed.size
    factors[~call.usable] = 0
    return replace(model, known=Placement(np.arange(n_cells), factors, size))


def _place(model: FactorModel, reader: Reads, given: sp.csr_matrix, rows: np.ndarray) -> Placement:
    cells = reader(given, rows)
    return (
        model.place(cells if (filled := cells.depth > 0).all() else cells[filled])
        if cells.depth.any()
        else _nowhere(model)
    )


def _nowhere(model: FactorModel) -> Placement:
    return Placement(np.empty(0, np.int64), np.empty((0, model.genes.loadings.shape[1]), np.float32), np.empty(0))


def _warn_of_unexplained(call: Call, usable: np.ndarray) -> None:
    if n_cells := np.count_nonzero(call.usable & ~usable):
        advice = "" if call.is_grouped else " If they are another batch of the same types, name it with batch_key."
        warn(
            f"The reference explains {n_cells:,} of {len(usable):,} cells badly, as it would a type that it never saw. "
            f"They are marked in obs['{call.key}_unexplained'], and left unfilled.{advice}"
        )
