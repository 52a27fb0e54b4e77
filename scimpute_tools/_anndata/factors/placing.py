"""Putting every cell of a call into a model: a new one, or with `reference=` that of other data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._engine.cells import Cells
from ..._engine.dataset import Dataset
from ..._factors.ambient.fit import Runs, with_ambient
from ..._factors.borrowing import may_be_unseen, with_reference
from ..._factors.fit import fit_factor_model
from ..._factors.groups import refine_groups
from ..._factors.logarithms import with_linear_totals
from ..._factors.model import FittedModel
from ..._factors.placement import Placement
from ..._factors.prior import WithPrior, unexplained_cells
from ..._factors.sample import MIN_CELLS, MIN_GENES, Signal, exposure_of
from ..._factors.transfer import adapted
from ..._methods.factors import subspace_axes
from ..._numerics.sparse import row_sums
from ..._numerics.workers import serial_libraries, spaced
from ..._problems import Declined, warn
from .. import keys
from ..arguments import check_adata, places_by_name
from ..batches import columns_of, is_auto, sample_columns
from ..features import GeneMatch, match_genes
from ..network.attached import attached_weights
from ..options import Options
from ..prepared import Input
from .stored import gene_tables, load_reference, model_record

#: The least share of a reference's map that the shared genes must carry.
MIN_MAP_SHARE = 0.25
PROBE_CELLS = 1000
#: So many of them tell how abundant each gene should be.
ABUNDANCE_CELLS = 100
#: So many cells are looked for among those of the reference.
TWIN_CELLS = 50


def in_new_model(data: Input, subspaces: bool, runs: Runs) -> FittedModel:
    dataset = one_kind(data)
    with serial_libraries():
        try:
            model = fit_factor_model(dataset, attached_weights(data.adata), subspace_axes if subspaces else None)
        except Declined as declined:
            raise ValueError(
                f"No model can be fitted: {declined} It takes {MIN_CELLS} cells and {MIN_GENES} genes."
            ) from None
        return with_ambient(with_linear_totals(with_all_cells(model, data), dataset), dataset, runs)


def one_kind(data: Input) -> Dataset:
    dataset, *others = data.protocols
    if others:
        raise ValueError("One model cannot hold both UMIs and reads. Take each kind on its own, or use pp.impute.")
    return dataset


def with_all_cells(model: FittedModel, data: Input) -> FittedModel:
    """The model with every cell of `data` in it. Empty cells stand at the origin."""
    model = replace(model, group_of=data.group_of, group_names=data.group_names, usable=data.usable)
    return model.with_cells(one_kind(data)).with_empty_cells(np.flatnonzero(~data.usable))


def with_reference_defaults(
    adata: AnnData, options: Options, reference: AnnData | None, subspaces: bool = False
) -> Options:
    """`options`, with the `batch_key` and `use_rep` of the reference where the data have them."""
    if reference is None:
        return options
    check_adata(adata)
    if subspaces:
        raise ValueError("subspaces shapes a new model, so it cannot go with reference.")
    theirs = model_record(reference, "The reference")["params"]
    columns, use_rep = columns_of(theirs.get("batch_key")), theirs.get("use_rep")
    if use_rep is None and options.use_rep is not None:
        raise ValueError("The reference was fitted without use_rep, so leave it out.")
    if options.gene_symbols not in adata.var and options.gene_symbols in gene_tables(reference)[0]:
        options = replace(options, gene_symbols=None, reference_symbols=options.gene_symbols)
    if is_auto(options.batch_key):
        is_known = columns and set(columns) <= set(adata.obs)
        options = options.with_found_batches(columns if is_known else sample_columns(adata.obs, even_one=True))
    # Cells that are in the model already need no embedding. `in_reference` asks for that of the others.
    return replace(options, use_rep=options.use_rep or (use_rep if use_rep in adata.obsm else None))


def in_reference(data: Input, reference: AnnData, key: str, runs: Runs) -> FittedModel:
    record, dataset = model_record(reference, "The reference"), one_kind(data)
    if not len(dataset):
        raise ValueError("There is nothing to place in the reference: all cells are empty.")
    if data.scale.umi != record["umi"]:
        theirs, ours = ("UMI counts", "reads or TPM") if record["umi"] else ("reads or TPM", "UMI counts")
        raise ValueError(f"The reference is a model of {theirs}, and these are {ours}. Fit a model of their own.")
    if data.options.use_rep is None and (use_rep := record["params"].get("use_rep")):
        raise ValueError(
            f"The reference was fitted with use_rep={use_rep!r}, which is not in obsm. Name it with use_rep."
        )
    with serial_libraries():
        cells = dataset.take(spaced(dataset.rows, PROBE_CELLS))
        model = _over_shared_genes(reference, data, cells)
        were_fitted = _were_fitted(model.known, reference)
        places = _groups_by_name(model, columns_of(record["params"].get("batch_key")), data)
        if data.options.auto_batches and not were_fitted:
            places = _confirmed_groups(model, places, data, cells)
        model = with_all_cells(model.with_groups(places, data.group_of), data)
        is_new_batch = data.is_grouped & (places < 0)
        own = None if were_fitted else _own_model(data)
        if own is None:
            model = _without_own_model(model, dataset, is_new_batch)
        else:
            model = with_linear_totals(with_reference(own, model, dataset, is_new_batch), dataset)
        model = with_ambient(model, dataset, runs)
    _warn_of_unexplained(data, unexplained_cells(model), key)
    return model


def _were_fitted(probes: Placement, reference: AnnData) -> bool:
    """Whether these are cells of the reference itself, to which their counts can add nothing. A few of them tell."""
    factors = reference.obsm.get(keys.CELL_FACTORS)
    sizes = reference.obs.get(keys.of(keys.FACTORS, "size"))
    if factors is None or sizes is None or keys.OWN_MODEL in model_record(reference):
        return False
    placed = probes[spaced(np.arange(len(probes)), TWIN_CELLS)]
    for size, place in zip(placed.size, placed.factors, strict=True):
        of_that_size = np.asarray(factors)[abs(sizes.to_numpy() - size) < 1e-4 * size]
        if of_that_size.shape[1:] != place.shape or not (abs(of_that_size - place) < 1e-3).all(axis=1).any():
            return False
    return bool(placed.factors.any())


def _own_model(data: Input) -> FittedModel | None:
    """None if the cells are too few."""
    try:
        return with_all_cells(fit_factor_model(one_kind(data), attached_weights(data.adata)), data)
    except Declined:
        return None


def _without_own_model(model: FittedModel, dataset: Dataset, is_new_batch: np.ndarray) -> FittedModel:
    """The reference as it is, but for the levels of new batches."""
    if len(of_new_batches := dataset.part(is_new_batch[model.group_of])):
        model = refine_groups(model, of_new_batches, among_themselves=False)
    undetected = np.flatnonzero((dataset.cells_per_gene == 0) & (model.genes.level > 0))
    chosen, placed = model.with_genes(undetected), model.known[dataset.rows]
    expected = chosen.totals(placed, exposure_of(placed.size, model.umi), np.zeros(len(placed), np.int64))[0]
    is_off = np.zeros(len(model.genes.level), bool)
    is_off[undetected] = ~may_be_unseen(chosen.genes, expected, model.umi)
    return replace(model.switched_off(is_off), genes=replace(model.genes, evidence=model.genes.evidence & ~is_off))


def reference_record(model: FittedModel, reference: AnnData) -> dict[str, Any]:
    """How much the reference added."""
    has_evidence, name = model.genes.evidence, model_record(reference)["model"]
    if not isinstance(model, WithPrior):
        return {"model": name, "weight": 1.0, "n_genes_added": np.count_nonzero(has_evidence), "n_cells_unlike": 0}
    prior = model.prior
    unlike = prior.is_unlike[model.usable].mean()
    weights = np.array([1 - unlike, unlike]) @ prior.weights
    return {
        "model": name,
        "weight": weights[has_evidence].sum() / max(np.count_nonzero(has_evidence), 1),
        "n_genes_added": np.count_nonzero(has_evidence & ~model.genes.loadings.any(axis=1) & (weights > 0)),
        "n_cells_unlike": np.count_nonzero(prior.is_unlike),
    }


def _over_shared_genes(reference: AnnData, data: Input, cells: Cells) -> FittedModel:
    whole, embedding = load_reference(reference), data.reader.embedding
    if embedding is not None and embedding.shape[1] != (n_dimensions := whole.n_components):
        raise ValueError(f"use_rep must be the reference's embedding, of {n_dimensions} dimensions.")

    def over(genes: GeneMatch) -> FittedModel:
        model = whole.with_genes(genes.places)
        n_shared, share = np.count_nonzero(model.genes.level), model.retained_share
        if n_shared < MIN_GENES or share < MIN_MAP_SHARE:
            raise ValueError(
                f"The reference shares too few genes with the data: {n_shared:,}, which carry {share:.0%} of its map "
                f"(it takes {MIN_MAP_SHARE:.0%}). {genes.advice} If the data are a spatial panel, get.predicted gives "
                "the genes that it lacks."
            )
        model = adapted(model, cells)
        return replace(model, known=model.encode(cells, data.group_of))

    detections = np.where(data.is_expression, data.protocols[0].cells_per_gene, -1)
    symbols = data.options.gene_symbols or data.options.reference_symbols
    genes = match_genes(data.adata.var, gene_tables(reference)[0], detections, None, symbols)
    model = over(genes)
    # Zeros are judged by what the model expects of these very cells, lest the markers of other types count as padding.
    common = model.with_groups(np.full(len(data.group_names), -1), data.group_of)
    some = model.known[spaced(np.arange(len(cells)), ABUNDANCE_CELLS)]
    genes = genes.without_padding(detections, common.expected(some).sum(axis=0))
    return over(genes) if genes.absent.any() else model


def _groups_by_name(model: FittedModel, columns: list[str], data: Input) -> np.ndarray:
    """Each group's place among those of the reference, whose `batch_key` was `columns`; or -1."""
    if not columns or columns_of(data.options.batch_key) != columns:
        return np.full(len(data.group_names), -1)
    return places_by_name(pd.Index(data.group_names), pd.Index(model.group_names))


def _confirmed_groups(model: FittedModel, places: np.ndarray, data: Input, cells: Cells) -> np.ndarray:
    """Two studies may each have a batch "1". A group is the reference's only if its levels there fit it better."""
    if (places < 0).all():
        return places
    nowhere = np.full(len(places), -1)
    gains = _log_likelihoods(model.with_groups(places, data.group_of), cells)
    gains -= _log_likelihoods(model.with_groups(nowhere, data.group_of), cells)
    return np.where(np.bincount(data.group_of[cells.rows], gains, len(places)) >= 0, places, -1)


def _log_likelihoods(model: FittedModel, cells: Cells) -> np.ndarray:
    """Poisson's, for each cell, up to a constant."""
    placed = model.place(cells)
    expected, signal = model.expected(placed), Signal.of(cells, placed.size, model.umi).values
    return row_sums(signal.multiply(np.log(expected + 0.01)).tocsr()) - expected.sum(axis=1)


def _warn_of_unexplained(data: Input, is_unexplained: np.ndarray, key: str) -> None:
    if n_cells := np.count_nonzero(data.usable & is_unexplained):
        advice = "" if data.is_grouped else " If they are another batch of the same types, name it with batch_key."
        warn(
            f"The reference explains {n_cells:,} of {data.adata.n_obs:,} cells badly, as it would a type that it never "
            f"saw. They are marked in obs[{keys.of(key, keys.UNEXPLAINED)!r}], and imputed from their own kind.{advice}"
        )
