"""From `batch_key` to one group for each cell."""

import logging
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from .._problems import check_choice, listing

logger = logging.getLogger(__name__)

BatchKey: TypeAlias = str | Sequence[str] | None

AUTO = "auto"
MISSING = "missing"
#: The usual names of a column of samples. Where not all can be used, the earlier ones are.
_USUAL = ("sample", "donor", "patient", "batch", "orig.ident", "library")
#: If most cells are in smaller groups than this, the column names cells or wells, and not samples.
MIN_SAMPLE_CELLS = 20


def is_auto(key: Any) -> bool:
    return isinstance(key, str) and key == AUTO


def names_samples(column: Any) -> bool:
    """Whether `"auto"` considers a column of this name."""
    return _stem(column) in _USUAL


def _stem(column: Any) -> str:
    return re.sub(r"[._ ]?id$", "", str(column).lower()).replace("_", ".")


def columns_of(key: Any) -> list[str]:
    """The columns of a `batch_key` other than `"auto"`, as it was given or recorded."""
    return [] if key is None else list(dict.fromkeys(key)) if pd.api.types.is_list_like(key) else [key]


def as_key(columns: list[str]) -> str | list[str] | None:
    """The form that is recorded. Only a list can name a column that is itself called "auto"."""
    return columns[0] if len(columns) == 1 and columns != [AUTO] else columns or None


def sample_columns(obs: pd.DataFrame, even_one: bool = False) -> list[str]:
    """The usual columns of samples, each if it parts the cells further. With `even_one`, also one of a single value."""
    candidates = [name for usual in _USUAL for name in obs.columns.drop_duplicates(keep=False) if _stem(name) == usual]
    chosen: list[str] = []
    codes, n_groups = np.zeros(len(obs), np.int64), 0 if even_one else 1
    for column in candidates:
        finer = _crossed(codes, obs[column])
        sizes = np.bincount(finer)
        if len(sizes) > n_groups and (len(sizes) == 1 or np.median(sizes[finer]) >= MIN_SAMPLE_CELLS):
            chosen, codes, n_groups = [*chosen, column], finer, len(sizes)
    if chosen:
        logger.info("batch_key: found %s samples in obs[%r]. None turns this off.", n_groups, as_key(chosen))
    return chosen


def check_complete(obs: pd.DataFrame, columns: Sequence[Any], argument: str = "batch_key") -> None:
    """Columns that the user names must exist, and give every cell a group."""
    for column in columns:
        check_choice(f"obs column for {argument}", column, obs.columns)
        if (missing := obs[column].isna().to_numpy()).any():
            raise ValueError(
                f"obs[{column!r}] has missing values ({missing.sum()}, first in cell {obs.index[missing.argmax()]!r}). "
                f"Give each cell a group; there are {listing(obs[column].dropna().unique())}."
            )


def group_codes(obs: pd.DataFrame, columns: list[str]) -> tuple[np.ndarray, list[str]]:
    """A group for each combination of values, in the order of their first cells. A missing value is one more value."""
    if not columns:
        return np.zeros(len(obs), np.int32), ["all"]
    codes = np.zeros(len(obs), np.int64)
    for column in columns:
        check_choice("obs column for batch_key", column, obs.columns)
        codes = _crossed(codes, obs[column])
    first = np.unique(codes, return_index=True)[1]
    values = zip(*(as_labels(obs[column].iloc[first]) for column in columns), strict=True)
    return codes.astype(np.int32), [", ".join(own) for own in values]


def as_labels(column: pd.Series) -> list[str]:
    return [MISSING if missing else str(value) for value, missing in zip(column, column.isna(), strict=True)]


def _crossed(codes: np.ndarray, column: pd.Series) -> np.ndarray:
    own = pd.factorize(np.array(as_labels(column), object) if column.dtype == object else column)[0] + 1
    return pd.factorize(codes * (own.max(initial=0) + 1) + own)[0]
