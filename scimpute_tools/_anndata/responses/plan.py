"""What `tl.responses` is to compare: each cell's type, condition and donor, and the list of comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._problems import listing
from ..rankings import find_label, labels_of
from ..study import Study
from .covariates import Covariate, covariates_of


class Comparison(NamedTuple):
    """One group of the tables. Its samples are those of one or two strata, on two sides."""

    name: str
    cell_type: str
    text: str
    strata: list[int]  # with two, the second's response is compared with the first's
    side: int  # which is compared with side 0


@dataclass(frozen=True)
class Plan:
    """A stratum is a cell type at one level of the interaction.

    A side is a condition, with 0 for the reference. A numeric condition has two: its lower and its upper values.
    """

    cells: pd.DataFrame  # "kind", "stratum", "condition", "side", and with replicates "donor"; indexed by row
    conditions: list[str]
    values: np.ndarray  # per condition: its number, or else 0 for the reference and 1 for the others
    is_numeric: bool
    strata: list[str]
    comparisons: list[Comparison]
    covariates: list[Covariate]
    study: Study

    @classmethod
    def of(
        cls,
        adata: AnnData,
        condition: str,
        reference: Any = None,
        group: Any = None,
        sample_key: str | None = None,
        groupby: str | None = None,
        covariates: str | Sequence[str] | None = None,
        interaction: str | None = None,
    ) -> Plan:
        labels, values = _conditions(labels_of(adata, condition, "condition"), condition, reference, group)
        if condition in (sample_key, groupby, interaction):
            raise ValueError(
                f"obs[{condition!r}] is the condition, so it cannot name the samples, the types or the interaction too."
            )
        study = Study.of(adata.obs.drop(columns=condition), sample_key)
        if sample_key is not None and not study.units.columns:
            raise ValueError("No column of obs has a usual name for donors or samples. Name one as sample_key.")
        one = pd.Categorical.from_codes(np.zeros(adata.n_obs, int), [""])
        kinds = one if groupby is None else labels_of(adata, groupby, "groupby")
        levels = one if interaction is None else labels_of(adata, interaction, "interaction")
        if interaction is not None and len(levels.categories) < 2:
            raise ValueError(
                f"An interaction takes two levels, and obs[{interaction!r}] has {listing(levels.categories)}."
            )
        types = one if interaction == groupby else kinds

        codes = {"kind": kinds.codes, "stratum": levels.codes, "condition": labels.codes}
        if sample_key is not None:
            codes["donor"] = study.units.codes
        rows = np.flatnonzero(np.min(list(codes.values()), axis=0) >= 0)
        codes = {name: column[rows].astype(np.int64) for name, column in codes.items()}
        codes["stratum"] += types.codes[rows].astype(np.int64) * len(levels.categories)
        sides = np.arange(len(values)) if reference is not None else (values > np.median(values)).astype(np.int64)
        cells = pd.DataFrame(codes | {"side": sides[codes["condition"]]}, rows)

        conditions = list(labels.categories)
        if reference is None:
            contrasts = {condition: f"per unit of {condition}"}
        else:
            contrasts = {name: f"{name} vs {conditions[0]}" for name in conditions[1:]}
        comparisons = _comparisons(list(types.categories), contrasts, list(levels.categories))
        strata = [_joined(kind, level) for kind in types.categories for level in levels.categories]
        found = covariates_of(study, covariates, cells, condition, [groupby, interaction], reference is None)
        return cls(cells, conditions, values, reference is None, strata, comparisons, found, study)

    @property
    def n_sides(self) -> int:
        return 2 if self.is_numeric else len(self.conditions)

    def groups(self) -> pd.Categorical:
        """For scanpy's plots: each cell's group in the tables, if it is on the side that is tested."""
        places = np.full((len(self.strata), self.n_sides), -1)
        for place, comparison in enumerate(self.comparisons):
            places[comparison.strata[-1], comparison.side] = place
        codes = np.full(len(self.study.obs), -1)
        codes[self.cells.index] = places[self.cells["stratum"], self.cells["side"]]
        return pd.Categorical.from_codes(codes, [comparison.name for comparison in self.comparisons])


def _conditions(labels: pd.Categorical, column: str, reference: Any, group: Any) -> tuple[pd.Categorical, np.ndarray]:
    """The conditions that take part, with the reference or the lowest first, and their values."""
    names = list(labels.categories)
    if len(names) < 2:
        raise ValueError(f"There is nothing to compare: obs[{column!r}] has {listing(names)}.")
    if reference is None:
        values = pd.to_numeric(pd.Series(names), errors="coerce").to_numpy(float)
        if group is not None or not np.isfinite(values).all():
            raise ValueError(
                f"Name the condition to compare with as reference. There are: {listing(names)}. Only a trend along a "
                "column of numbers needs none."
            )
        order = np.argsort(values)
        return labels.set_categories([names[place] for place in order]), values[order]
    first = find_label("reference", reference, names)
    others = [name for name in names if name != first]
    if group is not None:
        named = group if pd.api.types.is_list_like(group) else [group]
        others = list(dict.fromkeys(find_label("group", name, others) for name in named))
    if not others:
        raise ValueError("group must name a condition other than the reference.")
    return labels.set_categories([first, *others]), np.minimum(np.arange(len(others) + 1), 1.0)


def _comparisons(types: list[str], contrasts: dict[str, str], levels: list[str]) -> list[Comparison]:
    """Each is named by what tells it from the others. `contrasts` has each tested condition's description."""
    comparisons = []
    for number, kind in enumerate(types):
        first = number * len(levels)
        for side, (condition, text) in enumerate(contrasts.items(), 1):
            told = condition if len(contrasts) > 1 else ""
            if len(levels) == 1:
                comparisons.append(Comparison(_joined(kind, told) or condition, kind, text, [first], side))
            for step, level in enumerate(levels[1:], 1):
                difference = f"{text}, in {level} vs {levels[0]}"
                comparisons.append(
                    Comparison(_joined(kind, told, level), kind, difference, [first, first + step], side)
                )
    return comparisons


def _joined(*parts: str) -> str:
    return ": ".join(filter(None, parts))
