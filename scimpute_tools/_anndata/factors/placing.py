"""Putting every cell of a call into a model: a fresh one, that of a reference, or the one that they are stored in."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.dataset import Dataset
from ..._engine.fill import Reads
from ..._factors.fit import fit_factor_model
from ..._factors.model import FactorModel, Placement
from ..._factors.novelty import unexplained
from ..._factors.sample import MIN_CELLS, MIN_GENES
from ..._factors.transfer import adapted, map_share, new_levels
from ..._methods.factors import subspace_axes
from ..._numerics.workers import serial_libraries, spaced
from ..._problems import Declined, listing, warn
from .. import keys
from ..arguments import check_adata, gene_names
from ..network.attached import attached_weights
from ..options import Options
from ..prepared import Input
from .stored import ModelWithCells, StoredModel

#: The least share of a reference's map that the shared genes must carry.
MIN_MAP_SHARE = 0.25


def with_reference_defaults(adata: AnnData, options: Options, reference: AnnData | None, subspaces: bool) -> Options:
    """`options`, with the `batch_key` and `use_rep` of the reference where the data have them."""
    if reference is None:
        return options
    check_adata(adata)
    if subspaces:
        raise ValueError("subspaces shapes a new model, so it cannot go with reference.")
    theirs = StoredModel.of(reference, "The reference").params
    if options.batch_key is None and theirs.get("batch_key") in adata.obs:
        options = replace(options, batch_key=theirs["batch_key"])
    if reference is adata:
        return replace(options, use_rep=None)
    if theirs.get("use_rep") is None and options.use_rep is not None:
        raise ValueError("The reference was fitted without use_rep, so leave it out.")
    return replace(options, use_rep=options.use_rep or theirs.get("use_rep"))


def in_new_model(data: Input, subspaces: bool) -> ModelWithCells:
    dataset = _one_kind(data)
    with serial_libraries():
        try:
            model = fit_factor_model(dataset, attached_weights(data.adata), subspace_axes if subspaces else None)
        except Declined as declined:
            raise ValueError(
                f"No model can be fitted: {declined} It takes {MIN_CELLS} cells and {MIN_GENES} genes."
            ) from None
        overlaps = model.projection.axes.T @ model.projection.axes
        return ModelWithCells(_with_all_cells(model, data), overlaps, data.group_of, data.group_names, data.usable)


def in_stored_model(adata: AnnData, genes: AnnData) -> ModelWithCells:
    """The cells as they are stored, over the genes of another view of the same object."""
    stored = StoredModel.of(adata)
    known, group_of, usable = stored.cells()
    return ModelWithCells(
        replace(stored.model(genes.var_names), known=known), stored.overlaps, group_of, stored.group_names, usable
    )


def in_reference(data: Input, reference: AnnData, key: str) -> ModelWithCells:
    stored, dataset = StoredModel.of(reference, "The reference"), _one_kind(data)
    if not len(dataset):
        raise ValueError("There is nothing to place in the reference: all cells are empty.")
    if data.scale.umi != stored.scale.umi:
        theirs, ours = ("UMI counts", "reads or TPM") if stored.scale.umi else ("reads or TPM", "UMI counts")
        raise ValueError(f"The reference is a model of {theirs}, and these are {ours}. Fit a model of their own.")
    model = _over_shared_genes(stored, data)
    same_key = data.options.batch_key is not None and data.options.batch_key == stored.params.get("batch_key")
    known = dict(zip(stored.group_names, model.genes.group_levels.T, strict=True)) if same_key else {}
    is_new = np.array([data.is_grouped and name not in known for name in data.group_names])
    levels = np.column_stack([known.get(name, model.genes.level) for name in data.group_names])
    with serial_libraries():
        model = adapted(model, stored.overlaps, dataset.take(spaced(dataset.rows, 1000)))
        model = _with_all_cells(replace(model, genes=replace(model.genes, group_levels=levels)), data)
        usable = data.usable.copy()
        for group, own in enumerate(data.datasets()):
            usable[own.rows] = ~unexplained(model, own, group, own_levels=bool(is_new[group]))
        if len(rows := np.flatnonzero(usable & is_new[data.group_of])):
            levels = np.where(is_new, new_levels(model, replace(dataset, rows=rows)), levels)
    _warn_of_unexplained(data, usable, key)
    genes = replace(model.genes, group_levels=levels * (data.survey.cells_per_gene.T > 0))
    return ModelWithCells(replace(model, genes=genes), stored.overlaps, data.group_of, data.group_names, usable)


def _one_kind(data: Input) -> Dataset:
    dataset, *others = data.protocols
    if others:
        raise ValueError("One model cannot hold both UMIs and reads. Take each kind on its own, or use pp.impute.")
    return dataset


def _over_shared_genes(stored: StoredModel, data: Input) -> FactorModel:
    symbols, var = data.options.gene_symbols, stored.tables()[0]
    ours = gene_names(data.adata, symbols).where(data.is_expression, "")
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
    embedding = data.reader.embedding
    if embedding is not None and embedding.shape[1] != model.profiles.landmarks.shape[1]:
        raise ValueError(
            f"use_rep must be the reference's embedding, of {model.profiles.landmarks.shape[1]} dimensions."
        )
    return model


def _with_all_cells(model: FactorModel, data: Input) -> FactorModel:
    n_cells = data.adata.n_obs
    factors, size = np.zeros((n_cells, model.genes.loadings.shape[1]), np.float32), np.zeros(n_cells)
    rest = np.ones(n_cells, bool)
    if (known := model.known) is not None:
        factors[known.rows], size[known.rows], rest[known.rows] = known.factors, known.size, False
    place = partial(_place, replace(model, known=None), data.reader)
    for placed in data.matrix.map(place, np.flatnonzero(rest), data.workers, "Placing"):
        factors[placed.rows], size[placed.rows] = placed.factors, placed.size
    factors[~data.usable] = 0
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


def _warn_of_unexplained(data: Input, usable: np.ndarray, key: str) -> None:
    if n_cells := np.count_nonzero(data.usable & ~usable):
        advice = "" if data.is_grouped else " If they are another batch of the same types, name it with batch_key."
        warn(
            f"The reference explains {n_cells:,} of {len(usable):,} cells badly, as it would a type that it never saw. "
            f"They are marked in obs[{keys.of(key, keys.UNEXPLAINED)!r}], and left unfilled.{advice}"
        )
