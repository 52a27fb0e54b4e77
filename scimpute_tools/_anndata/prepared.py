"""The prepared input: the user's values, checked and described, as every function works on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._engine.cells import Reader
from .._engine.dataset import Dataset, Groups
from .._engine.fill import check_output_scale
from .._engine.matrix import Matrix, OnBlock, Result
from .._engine.scales.detection import MixedScales, detect_scales
from .._engine.scales.scale import Scale
from .._engine.scales.transforms import Hints
from .._engine.survey import BadValue, Survey, near_empty
from .._numerics.workers import Workers
from .._problems import warn
from . import arguments, raw
from .batches import BatchKey
from .features import expression_columns, warn_if_transposed
from .options import Options


@dataclass(frozen=True)
class Input:
    options: Options
    owner: AnnData  # the user's object
    adata: AnnData  # what is read: the user's object, or its `raw`
    columns: np.ndarray | None  # with `use_raw`, the places of the object's genes in `raw`
    matrix: Matrix
    workers: Workers
    seed: int
    survey: Survey
    notes: Mapping[str, Any]  # on the values, for the record
    is_expression: np.ndarray  # per gene
    selected: np.ndarray  # per gene, by `mask_var`
    wanted: np.ndarray  # groups × genes: what may be imputed
    usable: np.ndarray  # per cell: may it shape a model, and be filled
    group_of: np.ndarray  # per cell
    group_names: list[str]
    is_grouped: bool  # whether results tell the groups apart
    readers: list[Reader]  # per group; groups with values of one kind share one object
    reader: Reader  # that of the largest group
    #: All groups together. Where UMIs are joined to reads, there is one for each.
    protocols: list[Dataset]
    is_joined: bool = False  # the groups are the `protocols`

    @property
    def scale(self) -> Scale:
        return self.reader.scale

    @property
    def is_lazy(self) -> bool:
        return hasattr(self.matrix, "map_lazily")

    @property
    def n_result_genes(self) -> int:
        return self.adata.n_vars if self.columns is None else len(self.columns)

    @property
    def dtype(self) -> np.dtype:
        """Of results: float32, unless that would round measured values."""
        given = self.matrix.dtype
        wide = given.itemsize > 4 if given.kind == "f" else self.survey.largest > 2**24
        return np.dtype(np.float64 if wide else np.float32)

    @property
    def dense_bytes(self) -> int:
        """The size of a dense result."""
        return self.adata.n_obs * self.n_result_genes * self.dtype.itemsize

    @property
    def description(self) -> dict[str, Any]:
        """What the values were taken for, as the record says it."""
        scale = self.scale
        return {
            "scale": scale.kind,
            "umi": scale.umi,
            "counts_recovered": scale.recovered and not scale.estimated,
            "log_base": scale.base if scale.kind == "log" else None,
            **self.notes,
        }

    def datasets(self) -> Iterator[Dataset]:
        """One for each group, in the order of `group_names`."""
        return map(self.dataset, range(len(self.readers)))

    def dataset(self, group: int) -> Dataset:
        joint = next(dataset for dataset in self.protocols if dataset.reader is self.readers[group])
        if self.is_joined or np.flatnonzero(joint.groups.n_cells).tolist() == [group]:
            return joint
        return replace(self._dataset(np.arange(len(self.readers)) == group, joint.reader), parent=joint)

    def joined(self) -> Input:
        """For a method that fits all groups at once. Only UMIs and reads are still kept apart."""
        readers = [dataset.reader for dataset in self.protocols]
        numbers = np.array([list(map(id, readers)).index(id(reader)) for reader in self.readers], np.int32)
        survey = copy(self.survey)
        survey.cells_per_gene = np.array([own.cells_per_gene for own in self.protocols])
        survey.group_of = numbers[self.group_of]
        return replace(
            self,
            survey=survey,
            wanted=np.array([dataset.wanted for dataset in self.protocols]),
            group_of=survey.group_of,
            group_names=["UMIs" if reader.scale.umi else "reads" for reader in readers],
            is_grouped=len(readers) > 1,
            readers=readers,
            is_joined=True,
        )

    def blocks(self, function: OnBlock[Result], label: str) -> Iterator[Result]:
        """`function(block of the user's values, its rows)`, over all cells."""
        return self.matrix.map(function, np.arange(self.matrix.shape[0]), self.workers, label)

    def narrowed(self, slots: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Mapping[str, Any]]:
        """Results for the genes that were read, as results for those of the user's object."""

        def cut(slot: str, value: Any) -> Any:
            if self.columns is None or not slot.startswith("var"):
                return value
            rows = value.iloc[self.columns] if isinstance(value, pd.DataFrame) else value[self.columns]
            return rows[:, self.columns].sorted_indices() if slot == "varp" else rows

        return {slot: {name: cut(slot, value) for name, value in entries.items()} for slot, entries in slots.items()}

    def _dataset(self, groups: np.ndarray, reader: Reader) -> Dataset:
        rows, per_group = np.flatnonzero(groups[self.group_of] & self.usable), self.survey.cells_per_gene
        detections = per_group[groups].sum(axis=0)
        n_cells = np.bincount(self.group_of[rows], minlength=len(groups))
        described = Groups(self.group_of, n_cells, per_group, are_named=not self.options.auto_batches)
        wanted, detected = self.selected & (detections > 0), self.survey.genes_per_cell[rows]
        return Dataset(self.matrix, reader, rows, detected, detections, wanted, self.workers, self.seed, described)


def prepare(adata: AnnData, options: Options, *, signed: bool = False) -> Input:
    """Check the input in one pass, and find its scale.

    With `signed`, negative values are taken for centred logarithms, which a reader must not be given.
    """
    options, workers, columns = options.with_batches(adata.obs), Workers(options.n_jobs), None
    selected = arguments.gene_mask(adata, options.mask_var, options.gene_symbols)
    owner = adata
    if options.use_raw:
        adata, columns = raw.widened(adata)
        selected = np.isin(np.arange(adata.n_vars), columns[selected])
    group_of, group_names = arguments.groups_of(adata, options.batch_key)
    matrix = arguments.open_matrix(adata, options.layer)
    is_expression = expression_columns(adata)
    warn_if_transposed(adata)
    arguments.refuse_positions(adata, options.use_rep)
    embedding = arguments.embedding_of(adata, options.use_rep)
    try:
        survey = Survey(matrix, is_expression, group_of, workers, signed and options.scale in ("auto", "log"))
    except BadValue as bad:
        raise ValueError(arguments.explain(bad, adata, options.layer)) from None
    scales, notes = _find_scales(adata, survey, options)
    distinct = {scale: Reader(scale, is_expression, embedding) for scale in scales}
    readers, usable = [distinct[scale] for scale in scales], survey.genes_per_cell > 0
    for scale in distinct:
        check_output_scale(options.layer_scale, scale)
    data = Input(
        options=options,
        owner=owner,
        adata=adata,
        columns=columns,
        matrix=matrix,
        workers=workers,
        seed=arguments.seed_of(options.rng),
        survey=survey,
        notes=notes,
        is_expression=is_expression,
        selected=selected,
        wanted=selected & (survey.cells_per_gene > 0),
        usable=usable,
        group_of=group_of,
        group_names=group_names,
        is_grouped=options.batch_key is not None,
        readers=readers,
        reader=readers[np.bincount(group_of, usable).argmax()],
        protocols=[],
    )
    protocols = [data._dataset(np.array([own == scale for own in scales]), distinct[scale]) for scale in distinct]
    return replace(data, protocols=protocols)


def _find_scales(adata: AnnData, survey: Survey, options: Options) -> tuple[list[Scale], dict[str, Any]]:
    """A scale for each group, and notes for the record. Cells that cannot be used are excluded from the survey."""
    # Droplets that no sample claims would be compared with each other, so only groups that the user named count.
    if len(droplets := near_empty(survey.genes_per_cell, survey.group_of * (not options.auto_batches))):
        survey.exclude(droplets)
    notes: dict[str, Any] = {"n_near_empty": len(droplets)}
    if survey.smallest < 0:
        return [Scale("log")] * len(survey.cells_per_gene), notes
    note = adata.uns.get("log1p")
    noted = float(np.log(note.get("base") or np.e)) if isinstance(note, Mapping) else None
    try:
        scales, odd = detect_scales(survey, Hints(options.scale, options.umi, noted))
    except MixedScales as mixture:
        raise ValueError(_explain_mixture(mixture, adata, survey, options.batch_key)) from None
    if len(odd):
        warn(f"{_some_cells(odd, adata, survey)} cannot be read like the others, and will be left as measured.")
        survey.exclude(odd)
        notes["n_odd"] = len(odd)
    if any(scale.estimated for scale in scales):
        notes["counts_estimated"] = True
    if len(set(scales)) > 1:
        notes |= {"scale_by_group": [each.kind for each in scales], "umi_by_group": [each.umi for each in scales]}
    return scales, notes


def _some_cells(rows: np.ndarray, adata: AnnData, survey: Survey) -> str:
    first, stats = rows[0], survey.stats
    return (
        f"{len(rows):,} cell{'s' * (len(rows) != 1)} (such as {adata.obs_names[first]!r}, with values from "
        f"{stats.lowest[first]:.3g} to {stats.highest[first]:.3g})"
    )


def _explain_mixture(mixture: MixedScales, adata: AnnData, survey: Survey, batch_key: BatchKey) -> str:
    these, those = (_some_cells(rows, adata, survey) for rows in (mixture.these, mixture.those))
    within = "" if batch_key is None else f" The groups of obs[{batch_key!r}] do not part them."
    if mixture.of_protocols:
        return (
            f"UMI counts seem to be joined to reads, which need a model of their own: UMIs in {these}, and reads or "
            f"TPM in {those}.{within} Pass batch_key, with a column of obs that tells the protocols apart. If all "
            "cells are of one protocol, pass umi=True or umi=False."
        )
    return (
        f"The cells are on different scales, as when counts are joined to logarithms: {those} cannot be read like the "
        f"other {these}. Join the samples as counts, or bring them to one scale first. If they are UMIs and reads, "
        "pass batch_key with a column of obs that tells the protocols apart. If you know that they are on one scale, "
        "name it with scale=."
    )
