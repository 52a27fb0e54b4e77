"""Shares of groups of cells, from the model of an AnnData."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._numerics.sparse import averaging, non_zeros
from ..._numerics.workers import serial_libraries
from ..._problems import listing
from ..._statistics.detection import Block
from ..._statistics.shares import Calibration, Strata, share_intervals, share_terms
from ..rankings import labels_of
from ..study import Study
from .detection import Detection


@dataclass(frozen=True)
class Grouping:
    """The explained cells that have a label, by group and by donor. The model need not know either."""

    detection: Detection  # of these cells alone
    labels: pd.DataFrame  # a row for each group, and a column for each of `groupby`
    group: np.ndarray  # per cell
    strata: Strata
    study: Study

    @classmethod
    def of(cls, adata: AnnData, detection: Detection, groupby: Any, sample_key: str | None) -> Grouping:
        columns = list(dict.fromkeys(groupby)) if pd.api.types.is_list_like(groupby) else [groupby]
        if not columns:
            raise ValueError("groupby must name a column of obs.")
        study = Study.of(adata.obs, sample_key)
        labels = pd.DataFrame({column: labels_of(adata, column, "groupby") for column in columns})
        labels = labels.iloc[detection.counts.rows]
        if not (has_group := labels.notna().all(axis=1).to_numpy()).any():
            raise ValueError(f"No cell that the model explains has a group in {listing(columns)}.")
        detection, labels = detection.of_cells(has_group), labels[has_group]
        group = labels.groupby(columns, observed=True).ngroup().to_numpy()
        first_cells = np.unique(group, return_index=True)[1]
        strata = Strata.of(group, study.units.codes[detection.counts.rows])
        return cls(detection, labels.iloc[first_cells], group, strata, study)

    def table(self, genes: list[str], together: bool) -> pd.DataFrame:
        """A row for each group and gene."""
        detected = non_zeros(self.detection.counts.values)
        if together:
            detected = sp.csr_matrix(detected.getnnz(axis=1)[:, None] == len(genes))
            genes = [" & ".join(genes)]
        estimated, low, high = self._estimates(together)
        columns = {
            "n_cells": np.bincount(self.group)[:, None],
            "n_donors": self.strata.n_donors[:, None],
            "measured": (averaging(self.group) @ detected).toarray(),
            "depth": pd.Series(self.detection.depth).groupby(self.group).median().to_numpy()[:, None],
            "estimated": estimated,
            "low": low,
            "high": high,
        }
        table = pd.DataFrame({name: np.broadcast_to(values, low.shape).ravel() for name, values in columns.items()})
        table.index = self._index(genes, taken=["gene", *columns])
        table.attrs["study"] = self.study.record
        return table

    def _estimates(self, together: bool) -> np.ndarray:
        detection, stratum = self.detection, self.strata.of_cell

        def terms(block: Block, part: slice) -> list[np.ndarray]:
            options = calibration.options(part, block.counts)
            chances = [block.chances(detection.depth[part], *option) for option in options]
            return share_terms(chances, together)

        with serial_libraries():
            calibration = Calibration.of(detection.counts.tally(stratum), self.strata, detection.usual_prior)
            return share_intervals(detection.counts.sums(terms, stratum), calibration, together)

    def _index(self, genes: list[str], taken: list[str]) -> pd.MultiIndex:
        """A column of `obs` whose name is `taken` gives way, so that the table can be reset and written."""
        levels = [labels.array.repeat(len(genes)) for _, labels in self.labels.items()]
        names = [f"obs_{name}" if name in taken else name for name in self.labels]
        return pd.MultiIndex.from_arrays([*levels, genes * len(self.labels)], names=[*names, "gene"])
