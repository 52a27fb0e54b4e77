"""The model as plain arrays in an AnnData, and back. docs/format.md describes them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.scales.scale import Scale
from ..._factors.ambient.model import Ambient
from ..._factors.effects import GroupEffects
from ..._factors.encoder import Projection
from ..._factors.genes import GeneModel
from ..._factors.model import FactorModel, FittedModel
from ..._factors.placement import Placement
from ..._factors.prior import Prior, WithPrior, unexplained_cells, with_prior
from ..._factors.refinement import Compartment
from ..._numerics.heap import release_freed_memory
from .. import keys
from ..arguments import check_adata
from ..output import Output
from ..prepared import Input
from .ambient import ambient_record
from .fingerprint import fingerprint
from .packing import (
    LOCAL_WIDTH,
    compartments_from,
    compartments_record,
    encoder_from,
    encoder_record,
    packed_genes,
    packed_members,
    with_packed_members,
)

_ID, _SIZE, _GROUP, _UNEXPLAINED, _RUN, _AMBIENT, _USUAL = (keys.of(keys.FACTORS, name) for name in keys.FACTOR_OBS)
_LEVELS, _ENCODER, _SOUP, *_REFINEMENT = (keys.of(keys.FACTORS, name) for name in keys.FACTOR_VARM)
_AMBIENT_BELOW = keys.of(keys.FACTORS, "ambient_below")
#: The fields of a `GeneModel` that every format keeps in `var`.
_GENE_FIELDS = ("level", "ceiling", "dispersion", "off_below", "evidence", "reliability")
#: Those that format 4 added, each with the value that leaves it without effect.
_NEUTRAL = {"usual_count": 0.0, "linear_factor": 1.0}
#: Where a reference is mixed with an own model, each has these columns of `var`. The others describe the mixture.
_OF_EACH_PART = (keys.of(keys.FACTORS, "level"), keys.of(keys.FACTORS, "ceiling"))


class _Entries(NamedTuple):
    """One model with its cells, by slot."""

    obsm: dict[str, Any]
    var: dict[str, Any]
    varm: dict[str, Any]
    record: dict[str, Any]


def store_model(
    data: Input, model: FittedModel, output: Output, details: Mapping[str, Any] | None = None
) -> AnnData | None:
    """`details` are further entries of the record."""
    release_freed_memory(len(model.known))
    packed = partial(_with_prior, model) if isinstance(model, WithPrior) else partial(_entries, model, model.known)
    witnesses, tables = data.workers.both(partial(fingerprint, data, model), packed)
    obsm, var, varm, record = tables
    obs = {_SIZE: model.known.size, _GROUP: model.known.group, _UNEXPLAINED: unexplained_cells(model)}
    if model.ambient.is_found:
        obs |= {_RUN: model.ambient.run, _AMBIENT: model.ambient.share, _USUAL: model.ambient.usual_share}
        var[_AMBIENT_BELOW] = model.ambient.only_below
        varm[_SOUP] = model.ambient.soup
    # Cells, genes and the record each name their model, so that parts of different ones cannot be mixed by `concat`.
    name = _digest(varm.values())
    var[_ID] = pd.Categorical.from_codes(np.zeros(data.adata.n_vars, np.int8), [name])
    obs[_ID] = pd.Categorical.from_codes(np.zeros(data.adata.n_obs, np.int8), [name])
    record |= {
        "model": name,
        "groups": model.group_names,
        "size_factor": model.size_factor,
        "common_size": model.common_size or 0.0,
        "log1p_noted": "log1p" in data.adata.uns,
        "n_genes": data.adata.n_vars,
        keys.AMBIENT: ambient_record(model, data.adata.var_names),
        **(details or {}),
    }
    for entries, more in zip((obs, var, record), witnesses, strict=True):
        entries.update(more)
    if data.columns is not None:  # `raw` never changes, so its genes are kept by name
        record["raw"] = {"var": pd.DataFrame(var, data.adata.var_names.astype(object)), "varm": varm}
    return output.store_from(data, record, obs=obs, obsm=obsm, var=var, varm=varm)


def _digest(tables: Iterable[np.ndarray | sp.csr_matrix]) -> str:
    digest = hashlib.sha256()
    for table in tables:
        digest.update(np.ascontiguousarray(table.data if sp.issparse(table) else table).data)
    return digest.hexdigest()[:12]


def _entries(model: FactorModel, known: Placement) -> _Entries:
    genes = model.genes
    projection = model.encoder.projection
    encoder = np.c_[
        genes.is_known, genes.share, genes.prior_variance, projection.scale, projection.mean, projection.axes
    ]
    obsm = {keys.CELL_FACTORS: known.factors}
    var = {keys.of(keys.FACTORS, name): getattr(genes, name) for name in _gene_fields(model.umi, keys.FORMAT)}
    varm = {keys.FACTORS: genes.loadings, _ENCODER: encoder.astype(np.float32)}
    record = {"encoder": encoder_record(model.encoder)}
    if model.compartments:
        obsm[keys.CELL_LOCAL] = packed_members(known, model.compartments)
        tables = *packed_genes(model.compartments, len(genes.level)), model.effects.table
        varm |= dict(zip(_REFINEMENT, tables, strict=True))
        record["compartments"] = compartments_record(model.compartments)
    else:
        varm[_LEVELS] = genes.level[:, None] * np.maximum(1 + model.effects.table.toarray(), 0)
    return _Entries(obsm, var, varm, record)


def _with_prior(model: WithPrior) -> _Entries:
    """The reference takes the usual keys, so that the cells' factors are in its space. The own model lies beside it."""
    obsm, var, varm, record = _entries(model.prior.model, model.prior.cells)
    own = _entries(model, model.known)
    obsm |= {keys.of_own_model(name): table for name, table in own.obsm.items()}
    var |= {keys.of_own_model(name) if name in _OF_EACH_PART else name: column for name, column in own.var.items()}
    varm |= {keys.of_own_model(name): table for name, table in own.varm.items()}
    varm[keys.REFERENCE_WEIGHTS] = np.ascontiguousarray(model.prior.weights.T)
    return _Entries(obsm, var, varm, record | {keys.OWN_MODEL: own.record})


def _gene_fields(umi: bool, stored_format: int) -> tuple[str, ...]:
    if stored_format < 4:
        return _GENE_FIELDS
    return *_GENE_FIELDS, "usual_count" if umi else "linear_factor"


def _has_ambient(record: Mapping[str, Any]) -> bool:
    return "runs" in record.get(keys.AMBIENT, {})


def _refinement(
    record: Mapping[str, Any], varm: Mapping[str, Any], level: np.ndarray
) -> tuple[list[Compartment], GroupEffects]:
    if "compartments" in record:
        loadings, projections, effects = (sp.csr_matrix(varm[name], dtype=np.float32) for name in _REFINEMENT)
        compartments = compartments_from(record["compartments"], loadings, projections)
        return compartments, GroupEffects(effects, len(compartments))
    levels = np.asarray(varm[_LEVELS], np.float32)
    ratios = np.divide(levels, level[:, None], out=np.ones_like(levels), where=level[:, None] > 0)
    return [], GroupEffects(sp.csr_matrix(ratios - 1))


def model_record(adata: AnnData, name: str = "adata") -> Mapping[str, Any]:
    """`uns["factors"]`, if it is the record of a model that this release can read."""
    check_adata(adata)
    record = adata.uns.get(keys.FACTORS)
    if not isinstance(record, Mapping) or not {"model", "encoder", "groups", "params"} <= record.keys():
        lost = " ad.concat drops it, unless merge='same' and uns_merge='same' join parts of one fit."
        raise ValueError(f"{name} holds no factor model.{lost * (_ID in adata.obs)} Run tl.fit_factors first.")
    if record["format"] > keys.FORMAT:
        raise ValueError(f"The model is in format {record['format']}. Upgrade scimpute-tools to read it.")
    return record


def fitted_scale(record: Mapping[str, Any]) -> Scale:
    """That of the values when the model was fitted."""
    recovered = bool(record["counts_recovered"] or record.get("counts_estimated"))
    return Scale(str(record["scale"]), bool(record["umi"]), float(record.get("log_base", np.e)), recovered)


def _tables_of(record: Mapping[str, Any]) -> set[str]:
    """A model's keys in `varm`, apart from its ambient RNA."""
    return {keys.FACTORS, _ENCODER, *(_REFINEMENT if "compartments" in record else [_LEVELS])}


def gene_tables(adata: AnnData) -> tuple[pd.DataFrame, Mapping[str, Any]]:
    """The fullest `var` and `varm` of the model: those of the object, of its `raw`, or of a fit on `raw`."""
    record = model_record(adata)
    tables = [(part.var, part.varm) for part in (adata, adata.raw) if part is not None]
    tables += [(record["raw"]["var"], record["raw"]["varm"])] if "raw" in record else []
    columns = {_ID, *(keys.of(keys.FACTORS, name) for name in _gene_fields(record["umi"], record["format"]))}
    names = _tables_of(record)
    if keys.OWN_MODEL in record:
        columns |= set(map(keys.of_own_model, _OF_EACH_PART))
        names |= {*map(keys.of_own_model, _tables_of(record[keys.OWN_MODEL])), keys.REFERENCE_WEIGHTS}
    if _has_ambient(record):
        columns.add(_AMBIENT_BELOW)
        names.add(_SOUP)
    whole = [
        (var, varm) for var, varm in tables if columns <= set(var) and names <= set(varm) and _belongs(var, record)
    ]
    if not whole:
        raise ValueError("The genes have lost the factor model, as after ad.concat. Run tl.fit_factors again.")
    return max(whole, key=lambda table: len(table[0]))


def load_reference(adata: AnnData) -> FittedModel:
    """The stored model without its cells, over the genes of `gene_tables`. Beside an own model, the reference's."""
    return _model_from(model_record(adata), *gene_tables(adata))


def _model_from(record: Mapping[str, Any], var: Mapping[str, Any], varm: Mapping[str, Any]) -> FittedModel:
    arrays = {name: np.array(varm[name], np.float32, order="C") for name in (keys.FACTORS, _ENCODER)}
    loadings = arrays[keys.FACTORS]
    columns: dict[str, Any] = {name: np.full(len(loadings), value, np.float32) for name, value in _NEUTRAL.items()}
    for name in _gene_fields(record["umi"], record["format"]):
        columns[name] = np.array(var[keys.of(keys.FACTORS, name)], np.float32)
    columns["evidence"] = columns["evidence"] > 0
    is_known, share, variance, scale, mean = arrays[_ENCODER][:, :5].T
    genes = GeneModel(loadings, prior_variance=variance, share=share, is_known=is_known > 0, **columns)
    compartments, effects = _refinement(record, varm, genes.level)
    nobody = np.empty(0, np.int32)
    return FittedModel(
        umi=bool(record["umi"]),
        genes=genes,
        encoder=encoder_from(record["encoder"], Projection(scale, mean, arrays[_ENCODER][:, 5:])),
        compartments=compartments,
        effects=effects,
        ambient=Ambient.none(len(loadings), 0),
        common_size=float(record["common_size"]) or None,
        group_of=nobody,
        group_names=[str(name) for name in record["groups"]],
        known=Placement.of(nobody, np.empty(0), nobody, loadings[:0], len(compartments)),
        usable=np.empty(0, bool),
        size_factor=float(record["size_factor"]),
    )


def load_model(adata: AnnData, places: np.ndarray | None = None) -> FittedModel:
    """The stored model with all its cells, over the genes of `gene_tables`, or those with these `places` among them.

    The object may since have been cut, reordered, joined or written to a file. Its values are not looked at:
    `units.fitted_values` does that.
    """
    obs, record = adata.obs, model_record(adata)
    columns = {_ID, _SIZE, _GROUP, _UNEXPLAINED, *([_RUN, _AMBIENT, _USUAL] if _has_ambient(record) else [])}
    if not (columns <= set(obs) and keys.CELL_FACTORS in adata.obsm and _belongs(obs, record)):
        raise ValueError(
            "Some cells are not in the stored factor model, as after ad.concat. Run tl.fit_factors again; with "
            "reference=, it places them in an earlier model."
        )
    model = _with_cells(load_reference(adata), obs, adata.obsm, keys.CELL_FACTORS, keys.CELL_LOCAL)
    if keys.OWN_MODEL in record:
        model = _with_own_model(model, adata)
    model = replace(model, ambient=_ambient(adata))
    if places is None or np.array_equal(places, np.arange(len(model.genes.level))):
        return model
    return model.with_genes(places)


def _with_cells(
    model: FittedModel, obs: pd.DataFrame, obsm: Mapping[str, Any], factors_key: str, local_key: str
) -> FittedModel:
    factors = np.asarray(obsm.get(factors_key, ()), np.float32)
    group = np.array(obs[_GROUP], np.int32)
    local = sp.csr_matrix(obsm.get(local_key, (len(obs), 0)), dtype=np.float32)
    n_local = len(model.compartments) * LOCAL_WIDTH
    has_shapes = factors.shape[1:] == model.known.factors.shape[1:] and local.shape[1] == n_local
    if not (has_shapes and np.isin(group, range(len(model.group_names))).all()):
        raise ValueError(
            f"obsm[{factors_key!r}], obsm[{local_key!r}] or obs[{_GROUP!r}] has been changed or removed "
            "since the factor model was fitted. Run tl.fit_factors again."
        )
    known = Placement.of(np.arange(len(obs)), np.array(obs[_SIZE], np.float64), group, factors)
    known = with_packed_members(known, local)
    return replace(model, group_of=group, known=known, usable=~np.array(obs[_UNEXPLAINED], bool))


def _with_own_model(reference: FittedModel, adata: AnnData) -> WithPrior:
    record, (var, varm) = model_record(adata), gene_tables(adata)
    own_record = {name: entry for name, entry in record.items() if name != "compartments"} | dict(
        record[keys.OWN_MODEL]
    )
    own_var = {**var, **{name: var[keys.of_own_model(name)] for name in _OF_EACH_PART}}
    own_varm = {name: varm[keys.of_own_model(name)] for name in _tables_of(own_record)}
    cell_keys = keys.of_own_model(keys.CELL_FACTORS), keys.of_own_model(keys.CELL_LOCAL)
    own = _with_cells(_model_from(own_record, own_var, own_varm), adata.obs, adata.obsm, *cell_keys)
    usable = own.known.size > 0
    weights = np.array(np.transpose(varm[keys.REFERENCE_WEIGHTS]), np.float32, order="C")
    prior = Prior(reference.without_cells(), reference.known, usable & ~own.usable, weights)
    return with_prior(replace(own, usable=usable), prior)


def _ambient(adata: AnnData) -> Ambient:
    obs, record = adata.obs, model_record(adata)
    var, varm = gene_tables(adata)
    if not _has_ambient(record):
        return Ambient.none(len(var), len(obs))
    soup, run = np.array(varm[_SOUP], np.float32), np.array(obs[_RUN], np.int32)
    if not np.isin(run, range(soup.shape[1])).all():
        raise ValueError(f"obs[{_RUN!r}] has been changed since the model was fitted. Run tl.fit_factors again.")
    return Ambient(
        soup=soup,
        only_below=np.array(var[_AMBIENT_BELOW], np.float32),
        run=run,
        share=np.array(obs[_AMBIENT], np.float32),
        usual_share=np.array(obs[_USUAL], np.float32),
        run_names=[str(name) for name in record[keys.AMBIENT]["runs"]["run"]],
        run_share=np.array(record[keys.AMBIENT]["runs"]["share"]),
    )


def _belongs(table: pd.DataFrame, record: Mapping[str, Any]) -> bool:
    return bool(table[_ID].isin([record["model"]]).all())
