"""From `batch_key` to one group for each cell."""

import logging
from collections.abc import Sequence
from typing import Any, TypeAlias

import pandas as pd

from .._problems import check_choice, listing
from .study import AUTO as AUTO
from .study import Study
from .study import as_labels as as_labels
from .study import group_codes as group_codes

logger = logging.getLogger(__name__)

BatchKey: TypeAlias = str | Sequence[str] | None


def is_auto(key: Any) -> bool:
    return isinstance(key, str) and key == AUTO


def columns_of(key: Any) -> list[str]:
    """The columns of a `batch_key` other than `"auto"`, as it was given or recorded."""
    return [] if key is None else list(dict.fromkeys(key)) if pd.api.types.is_list_like(key) else [key]


def as_key(columns: list[str]) -> str | list[str] | None:
    """The form that is recorded. Only a list can name a column that is itself called "auto"."""
    return columns[0] if len(columns) == 1 and columns != [AUTO] else columns or None


def sample_columns(obs: pd.DataFrame, even_one: bool = False, conditions: bool = True) -> list[str]:
    """The columns that "auto" stands for. With `even_one`, also one of a single value."""
    samples = Study.of(obs).samples(conditions, even_one)
    if samples.columns:
        key = as_key(samples.columns)
        logger.info("batch_key: found %s samples in obs[%r]. None turns this off.", len(samples.names), key)
    return samples.columns


def check_complete(obs: pd.DataFrame, columns: Sequence[Any], argument: str = "batch_key") -> None:
    """Columns that the user names must exist, and give every cell a group."""
    for column in columns:
        check_choice(f"obs column for {argument}", column, obs.columns)
        if (missing := obs[column].isna().to_numpy()).any():
            raise ValueError(
                f"obs[{column!r}] has missing values ({missing.sum()}, first in cell {obs.index[missing.argmax()]!r}). "
                f"Give each cell a group; there are {listing(obs[column].dropna().unique())}."
            )
