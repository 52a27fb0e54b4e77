"""The model as plain arrays in an AnnData, and back. docs/format.md describes them."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._engine.scales.scale import Scale
from ..._factors.encoder import Profiles, Projection
from ..._factors.genes import GeneModel
from ..._factors.model import FactorModel, Placement
from ..._factors.transfer import with_genes
from ..._numerics.workers import spaced
from .. import keys
from ..arguments import check_adata, places_by_name
from ..output import Output
from ..prepared import Input

_ID, _SIZE, _GROUP, _UNEXPLAINED = (keys.of(keys.FACTORS, name) for name in keys.FACTOR_OBS)
_LEVELS, _ENCODER = (keys.of(keys.FACTORS, name) for name in keys.FACTOR_VARM)


@dataclass(frozen=True)
class ModelWithCells:
    """A model with every cell of some data in it."""

    model: FactorModel  # whose `known` has all cells
    overlaps: np.ndarray  # as `transfer.map_share` takes them
    group_of: np.ndarray
    group_names: list[str]
    usable: np.ndarray  # per cell: neither empty nor badly explained


def store_model(data: Input, placed: ModelWithCells, output: Output) -> AnnData | None:
    model, known = placed.model, placed.model.known
    assert known is not None
    var, varm = _gene_tables(model)
    rows = spaced(np.flatnonzero(data.usable), 100)
    probe = data.reader(data.matrix.take(rows), rows)
    totals = probe.unit * probe.depth
    # Cells, genes and the record each name their model, so that parts of different ones cannot be mixed by `concat`.
    name = hashlib.sha256(b"".join(array.tobytes() for array in varm.values())).hexdigest()[:12]
    var[_ID] = pd.Categorical.from_codes(np.zeros(data.adata.n_vars, np.int8), [name])
    obs = {
        _ID: pd.Categorical.from_codes(np.zeros(data.adata.n_obs, np.int8), [name]),
        _SIZE: known.size,
        _GROUP: placed.group_of,
        _UNEXPLAINED: ~placed.usable,
    }
    record = {
        "model": name,
        "groups": placed.group_names,
        "size_factor": model.size_factor,
        "common_size": model.common_size or 0.0,
        "log1p_noted": "log1p" in data.adata.uns,
        "whole_counts": np.mean(probe.counts.data % 1 == 0) > 0.95,
        "normalised_to": float(np.median(totals)) if np.ptp(totals) < 1e-3 * totals.max() else 0.0,
        "n_genes": data.adata.n_vars,
        "encoder": asdict(model.profiles) | {"overlaps": placed.overlaps},
    }
    if data.columns is not None:  # `raw` never changes, so its genes are kept by name
        record["raw"] = {"var": pd.DataFrame(var, data.adata.var_names.astype(object)), "varm": varm}
    return output.store_from(data, record, obs=obs, obsm={keys.CELL_FACTORS: known.factors}, var=var, varm=varm)


def _gene_tables(model: FactorModel) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    genes, projection = model.genes, model.projection
    encoder = np.c_[
        genes.is_known, genes.share, genes.prior_variance, projection.scale, projection.mean, projection.axes
    ]
    var = {keys.of(keys.FACTORS, name): getattr(genes, name) for name in keys.FACTOR_VAR}
    return var, {keys.FACTORS: genes.loadings, _LEVELS: genes.group_levels, _ENCODER: encoder.astype(np.float32)}


@dataclass(frozen=True)
class StoredModel:
    """The model of an AnnData, which may since have been cut, reordered, joined or written to a file."""

    adata: AnnData
    record: Mapping[str, Any]

    @classmethod
    def of(cls, adata: AnnData, name: str = "adata") -> StoredModel:
        check_adata(adata)
        record = adata.uns.get(keys.FACTORS)
        if not isinstance(record, Mapping) or not {"model", "encoder", "groups", "params"} <= record.keys():
            lost = " ad.concat drops it, unless merge='same' and uns_merge='same' join parts of one fit."
            raise ValueError(f"{name} holds no factor model.{lost * (_ID in adata.obs)} Run tl.fit_factors first.")
        if record["format"] > keys.FORMAT:
            raise ValueError(f"The model is in format {record['format']}. Upgrade scimpute-tools to read it.")
        return cls(adata, record)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.record["params"]

    @property
    def scale(self) -> Scale:
        """That of the values when the model was fitted."""
        record = self.record
        base = float(record.get("log_base", np.e))
        return Scale(
            str(record["scale"]),
            bool(record["umi"]),
            base,
            bool(record["counts_recovered"] or record.get("counts_estimated")),
        )

    @property
    def had_whole_counts(self) -> bool:
        return bool(self.record["whole_counts"])

    @property
    def group_names(self) -> list[str]:
        return [str(name) for name in self.record["groups"]]

    @property
    def overlaps(self) -> np.ndarray:
        return np.asarray(self.record["encoder"]["overlaps"])

    def tables(self) -> tuple[pd.DataFrame, Mapping[str, Any]]:
        """The fullest `var` and `varm` of this model: those of the object, of its `raw`, or of a fit on `raw`."""
        tables = [(part.var, part.varm) for part in (self.adata, self.adata.raw) if part is not None]
        tables += [(self.record["raw"]["var"], self.record["raw"]["varm"])] if "raw" in self.record else []
        columns = {_ID, *(keys.of(keys.FACTORS, name) for name in keys.FACTOR_VAR)}
        whole = [
            (var, varm)
            for var, varm in tables
            if columns <= set(var) and {keys.FACTORS, _LEVELS, _ENCODER} <= set(varm) and self._is_ours(var)
        ]
        if not whole:
            raise ValueError("The genes have lost the factor model, as after ad.concat. Run tl.fit_factors again.")
        return max(whole, key=lambda table: len(table[0]))

    def model(self, genes: pd.Index, names: pd.Index | None = None) -> FactorModel:
        """Over these genes, without any cell. `names` are the model's, if not the index of its `var`."""
        var, varm = self.tables()
        arrays = {name: np.array(varm[name], np.float32, order="C") for name in (keys.FACTORS, _LEVELS, _ENCODER)}
        columns: dict[str, Any] = {
            name: np.array(var[keys.of(keys.FACTORS, name)], np.float32) for name in keys.FACTOR_VAR
        }
        columns["evidence"] = columns["evidence"] > 0
        is_known, share, variance, scale, mean = arrays[_ENCODER][:, :5].T
        own = GeneModel(
            arrays[keys.FACTORS],
            group_levels=arrays[_LEVELS],
            prior_variance=variance,
            share=share,
            is_known=is_known > 0,
            **columns,
        )
        tables = {
            name: np.array(table, np.float32) for name, table in self.record["encoder"].items() if name != "overlaps"
        }
        model = FactorModel(
            self.scale.umi,
            own,
            Projection(scale, mean, arrays[_ENCODER][:, 5:]),
            Profiles(**tables),
            float(self.record["common_size"]) or None,
            size_factor=float(self.record["size_factor"]),
        )
        return with_genes(model, places_by_name(genes, var.index if names is None else names))

    def cells(self) -> tuple[Placement, np.ndarray, np.ndarray]:
        """The cells' places, their groups, and whether each is usable."""
        obs = self.adata.obs
        if not (
            {_ID, _SIZE, _GROUP, _UNEXPLAINED} <= set(obs)
            and keys.CELL_FACTORS in self.adata.obsm
            and self._is_ours(obs)
        ):
            raise ValueError(
                "Some cells are not in the stored factor model, as after ad.concat. Run tl.fit_factors again; with "
                "reference=, it places them in an earlier model."
            )
        factors = np.asarray(self.adata.obsm[keys.CELL_FACTORS], np.float32)
        placement = Placement(np.arange(len(obs)), factors, np.array(obs[_SIZE], np.float64))
        return placement, np.array(obs[_GROUP], np.int32), ~np.array(obs[_UNEXPLAINED], bool)

    def _is_ours(self, table: pd.DataFrame) -> bool:
        return bool(table[_ID].isin([self.record["model"]]).all())
