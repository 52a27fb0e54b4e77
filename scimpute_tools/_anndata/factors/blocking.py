"""Within which samples each group of cells is compared with its reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._problems import listing, warn
from ..._statistics.sides import in_blocks, information
from ..batches import BatchKey, columns_of, is_auto
from ..study import Study

MIN_GROUP = 2
#: A group can be told from its samples if comparing within them keeps this share of the information of all its cells,
#: or that of so many cells beside a large reference. With less, a few misplaced cells would speak for the group.
ENOUGH_SHARE, ENOUGH_CELLS = 0.1, 30


class Blocks(NamedTuple):
    """Sets of samples within which cells are compared, and the columns of `obs` that name them."""

    of_sample: np.ndarray
    columns: list[str]


@dataclass(frozen=True)
class Samples:
    of_cell: np.ndarray
    choices: list[Blocks]  # the most wanted first
    named: list[str]  # the columns, if the user named them

    @classmethod
    def of(cls, obs: pd.DataFrame, groupby: str, batch_key: BatchKey) -> Samples:
        if is_auto(batch_key):
            # The groups may be conditions or donors themselves.
            study, named = Study.of(obs.drop(columns=groupby)), []
            found = [study.samples(), study.units, study.runs]
            partitions = [*(groups for groups in found if groups.columns), study.groups([])]
        else:
            study, named = Study.of(obs), columns_of(batch_key)
            partitions = [study.groups(named)]
        samples = study.groups(columns_of([column for groups in partitions for column in groups.columns]))
        first = np.unique(samples.codes, return_index=True)[1]
        # Cells without a donor have the code -1, and are one more block.
        return cls(samples.codes, [Blocks(groups.codes[first] + 1, groups.columns) for groups in partitions], named)

    def blocks_for(self, n_cells: np.ndarray) -> Blocks | None:
        """For a group and its reference, 2 × samples, the first choice in which they meet enough, or else the last."""
        enough = min(ENOUGH_SHARE * float(information(n_cells.sum(axis=1))), ENOUGH_CELLS)
        for blocks in self.choices:
            sizes = in_blocks(n_cells, blocks.of_sample)
            has_cells = sizes[:, sizes.all(axis=0)].sum(axis=1).min() >= MIN_GROUP
            if has_cells and (blocks is self.choices[-1] or information(sizes).sum() >= enough):
                return blocks
        return None

    def reported(self, used: Mapping[str, Blocks]) -> dict[str, Any]:
        """The record of what each group was compared within. Warns of those that had to do without their samples."""
        wanted = self.choices[0]
        record = {"covariates": columns_of([column for blocks in used.values() for column in blocks.columns])}
        if confounded := [group for group, blocks in used.items() if blocks is not wanted]:
            record |= {"confounded": wanted.columns, "confounded_groups": confounded}
            warn(
                f"{listing(confounded)} cannot be told from the samples in {listing(wanted.columns)}, since hardly any "
                "sample holds cells of both the group and its reference. So the markers include whatever differs "
                "between those samples. To compare conditions, use tl.responses. batch_key=None turns this off."
            )
        return {name: values for name, values in record.items() if values}
