"""Whether a call of `pp` can take the model that the object holds, in place of fitting one.

It can if the model describes these very cells and genes, and no argument asks for another. The trials of `tl.assess`
and of the ensemble never can: they are objects of their own, without the `uns` in which a model is kept.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from ..._dropouts.detectors import NeighborDetector, fit_neighbor_detector, neighbor_detector
from ..._engine.dataset import Dataset
from ..._factors.model import FittedModel
from .. import keys
from ..batches import AUTO, is_auto
from ..network.attached import network_weight
from ..options import Options
from ..prepared import Input
from .stored import model_record
from .units import KnownUnits, fitted_values, gene_places

logger = logging.getLogger(__name__)


class Stored(NamedTuple):
    """A stored model that serves a call."""

    model: FittedModel  # over the genes of the input
    reader: KnownUnits
    record: Mapping[str, Any]


def stored_model(data: Input, asked: Options, subspaces: bool = False) -> Stored | None:
    """`asked` are the options as the user gave them. An argument that is left at its default contradicts nothing."""
    adata = data.owner
    if keys.FACTORS not in adata.uns:
        return None
    try:
        record = model_record(adata)
        _check_arguments(record, asked, subspaces)
        if (gene_places(adata, data.adata) < 0).any():
            raise ValueError("It lacks some of the genes.")
        model, reader = fitted_values(adata, data.adata, asked.layer, data.matrix, data.workers)
        _check_reading(data, asked, model, reader)
    except ValueError as reason:
        logger.info("The stored factor model is not used. %s", reason)
        return None
    return Stored(model, reader, record)


def _check_arguments(record: Mapping[str, Any], asked: Options, subspaces: bool) -> None:
    fitted = record["params"]
    if subspaces and not fitted.get("subspaces"):
        raise ValueError("It has no subspaces.")
    if asked.use_rep not in (None, fitted.get("use_rep")):
        raise ValueError("It has another use_rep.")
    if not (isinstance(asked.rng, Integral) and asked.rng in (0, fitted.get("rng"))):
        raise ValueError("It has another rng.")
    if asked.umi not in (None, record["umi"]):
        raise ValueError("It has another umi.")


def _check_reading(data: Input, asked: Options, model: FittedModel, reader: KnownUnits) -> None:
    if asked.scale != "auto" and (asked.scale == "log") != (reader.scale.kind == "log"):
        raise ValueError("It takes the values for another scale.")
    if not is_auto(asked.batch_key):
        # For pp.remove_ambient the groups are runs, and a model may have finer groups than runs.
        known = [model.group_of, model.ambient.run] if len(model.ambient.run_names) > 1 else [model.group_of]
        if not any(_is_same_partition(data.group_of, groups) for groups in known):
            raise ValueError("It has other groups than those of batch_key.")


def _is_same_partition(first: np.ndarray, second: np.ndarray) -> bool:
    pairs = np.unique(first.astype(np.int64) * (second.max() + 1) + second)
    return len(pairs) == len(np.unique(first)) == len(np.unique(second))


def derives_from(record: Mapping[str, Any], reference: AnnData) -> bool:
    """Whether this is the record of the reference's own model, or of one that was fitted with it."""
    return model_record(reference, "The reference")["model"] in (
        record["model"],
        record.get(keys.REFERENCE, {}).get("model"),
    )


def lacks_network(record: Mapping[str, Any], data: Input) -> bool:
    """Whether a network has been attached since the fit, which would give a new model another prior."""
    now, then = network_weight(data.adata), record.get("network_weight", 0.0)
    if not now or "reference" in record["params"]:
        return False
    has_lost_genes = data.adata.n_vars < record["n_genes"]
    return now > 1.001 * then or (now < 0.999 * then and not has_lost_genes)


def neighbors_of(data: Input, joint: Dataset) -> NeighborDetector:
    """The default detector of the papers' methods. Their `batch_key` is None by default, which contradicts nothing."""
    options = data.options
    asked = replace(options, batch_key=AUTO) if options.batch_key is None or options.auto_batches else options
    stored = stored_model(data, asked) if len(data.protocols) == 1 else None
    if stored is None or stored.model.umi != joint.scale.umi:
        return fit_neighbor_detector(joint)
    return neighbor_detector(stored.model, joint, stored.record["model"])
