"""What `obs` says about a study: its donors, libraries, batches and conditions, and how they nest and cross.

Every answer asks the same object, so that all agree on what a donor is::

    study = Study.of(adata.obs)         # or Study.of(adata.obs, sample_key), if the user named the replicates
    study.units.codes                   # each cell's unit of evidence: its donor, where obs names donors
    study.runs.codes                    # each cell's droplet library, whose cells share one soup of ambient RNA
    study.samples().codes               # the groups that batch_key="auto" gives the model
    study.covariates                    # the columns of batches, sex, age and the like
    uns[key]["study"] = study.record    # and describe(record) is the sentence for the command

Each of the first three is a `Groups`. Where `obs` has no such column, its `columns` are empty and all cells are in one
group. `is_nested` says how any two groupings relate, and `is_study_column` which columns must be read from a file.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._problems import check_choice, listing

AUTO = "auto"
MISSING = "missing"
#: If most cells are in smaller groups than this, the column names cells or wells, and not samples.
MIN_SAMPLE_CELLS = 20

# The usual names of columns, in lower case, without a final "id", and with dots between words.
DONORS = ("donor", "patient", "subject", "individual", "participant", "animal", "mouse")
SAMPLES = ("sample",)
LIBRARIES = ("library", "channel", "lane", "gem.well", "gem.group", "pool", "orig.ident")
BATCHES = ("batch", "run")
CONDITIONS = ("condition", "treatment", "stim", "genotype", "timepoint", "time.point", "perturbation")
#: A column is a covariate if its name has one of these words, as "seq_batch" and "age_years" do.
COVARIATE_WORDS = frozenset({*BATCHES, "sex", "gender", "age", "site", "chemistry", "assay", "flowcell", "pmi", "rin"})
#: The columns of the model's groups. Where not all can be used, the earlier ones are.
_MODEL_GROUPS = (*SAMPLES, *DONORS[:2], "batch", "orig.ident", "library", *DONORS[2:])


class Groups(NamedTuple):
    """A partition of the cells by some columns of `obs`."""

    codes: np.ndarray  # each cell's place in `names`
    names: list[str]
    columns: list[str]


@dataclass(frozen=True)
class Study:
    obs: pd.DataFrame
    sample_key: str | None = AUTO

    @classmethod
    def of(cls, obs: pd.DataFrame, sample_key: str | None = AUTO) -> Study:
        """`sample_key` is the column that the user named as the replicates, or None if there are none."""
        if sample_key not in (AUTO, None):
            check_choice("obs column for sample_key", sample_key, obs.columns)
        return cls(obs, sample_key)

    @cached_property
    def donor_key(self) -> str | None:
        """The column of people or animals. It is None if there is only one, or if only samples are named."""
        if self.sample_key is None or stem_of(self.sample_key) in DONORS:
            return self.sample_key
        if self.sample_key == AUTO:
            return next(iter(self._parting(DONORS)), None)
        # Counts that are summed already have a few rows for each donor.
        is_summed = self.obs[self.sample_key].value_counts().max() < MIN_SAMPLE_CELLS
        columns = self._named(DONORS) if is_summed else self._parting(DONORS)
        return next((name for name in columns if len(self.labelled([name]).names) > 1), None)

    @cached_property
    def units(self) -> Groups:
        """The units of evidence: donors, or else the named column, samples, libraries or batches, in that order.

        They are in the order of their names, whatever that of the cells. A cell without one has the code -1. A named
        sample none of whose cells has a donor is a unit by itself.
        """
        if self.sample_key is None:
            return self.groups([])
        named = [] if self.sample_key == AUTO else [self.sample_key]
        if self.donor_key is None:
            return self.labelled((named or self._parting(SAMPLES + LIBRARIES + BATCHES))[:1])
        donors = self.labelled([self.donor_key])
        if not named:
            return donors
        samples = self.labelled(named)
        has_no_donor = (samples.codes >= 0) & ~np.isin(samples.codes, samples.codes[donors.codes >= 0])
        alone, places = np.unique(samples.codes[has_no_donor], return_inverse=True)
        donors.codes[has_no_donor] = len(donors.names) + places
        return donors._replace(names=donors.names + [samples.names[sample] for sample in alone])

    @cached_property
    def runs(self) -> Groups:
        """The droplet libraries. Donors and samples may be pooled, so they count only where no column names libraries.

        A missing value is one more value, so every cell has a run.
        """
        # The perturbations of a screen are pooled in one library.
        conditions = tuple(name for name in CONDITIONS if name != "perturbation")
        columns = self._parting(LIBRARIES) or self._parting(SAMPLES) or self._parting(DONORS + conditions)
        return self.groups(self._each_finer([*columns, *self._parting(BATCHES)]))

    def samples(self, conditions: bool = True, even_one: bool = False) -> Groups:
        """The model's groups: each combination of the usual columns of samples and, with `conditions`, of conditions.

        With `even_one`, a column of samples counts even if it has a single value.
        """
        columns = self._each_finer(self._named(_MODEL_GROUPS), even_one)
        if conditions:
            columns = self._each_finer([*columns, *self._named(CONDITIONS)], even_one and bool(columns))
        return self.groups(columns)

    @cached_property
    def covariates(self) -> list[str]:
        """The usual columns that may move all cells of a sample together, other than the units themselves."""
        columns = [name for name in self._distinct if _is_covariate(name)]
        return [name for name in columns if name not in self.units.columns and len(self.groups([name]).names) > 1]

    @property
    def record(self) -> dict[str, Any]:
        """For `uns`. A caller may add what it used, under "covariates" and "confounded", or the count "n_paired"."""
        if not self.units.columns:
            return {}
        record = {"unit": self.units.columns[0], "n_units": len(self.units.names)}
        if self.sample_key not in (AUTO, record["unit"]):
            record["summed"] = self.sample_key
        return record

    def groups(self, columns: Sequence[str]) -> Groups:
        return Groups(*group_codes(self.obs, columns), list(columns))

    def labelled(self, columns: Sequence[str]) -> Groups:
        """As `groups`, but in the order of the names, and with the code -1 where a value is missing or blank."""
        groups = self.groups(columns)
        is_known = np.ones(len(groups.names), bool)
        for column in columns:
            is_known[groups.codes[is_blank(self.obs[column])]] = False
        order = sorted(np.flatnonzero(is_known), key=groups.names.__getitem__)
        places = np.full(len(groups.names), -1, np.int32)
        places[order] = np.arange(len(order))
        return Groups(places[groups.codes], [groups.names[group] for group in order], groups.columns)

    @property
    def _distinct(self) -> pd.Index:
        return self.obs.columns.drop_duplicates(keep=False)

    def _named(self, stems: Iterable[str]) -> list[str]:
        return [name for stem in stems for name in self._distinct if stem_of(name) == stem]

    def _parting(self, stems: Iterable[str]) -> list[str]:
        """The columns of these names that part the cells into groups of a sample's size."""
        columns = [name for name in self._named(stems) if self._each_finer([name])]
        return [name for name in columns if len(self.labelled([name]).names) > 1]

    def _each_finer(self, candidates: Iterable[str], even_one: bool = False) -> list[str]:
        """Those that part the cells further than the ones before them, and not too finely."""
        chosen: list[str] = []
        codes = np.zeros(len(self.obs), np.int64)
        n_groups = 0 if even_one else 1
        for column in candidates:
            finer = _crossed(codes, self.obs[column])
            sizes = np.bincount(finer)
            if len(sizes) > n_groups and (len(sizes) == 1 or np.median(sizes[finer]) >= MIN_SAMPLE_CELLS):
                chosen.append(column)
                codes, n_groups = finer, len(sizes)
        return chosen


def describe(record: Mapping[str, Any]) -> str:
    """What a `Study.record` says, in sentences. It is empty if the record is."""
    sentences = []
    if "unit" in record:
        sentences.append(f"The replicates are the {record['n_units']} values of obs[{record['unit']!r}].")
    if "summed" in record:
        sentences.append(f"Those of obs[{record['summed']!r}] were summed within them.")
    if record.get("n_paired"):
        sentences.append(f"Of these, {record['n_paired']} are in several conditions and were paired.")
    elif "unit" in record and "n_paired" in record:
        sentences.append("None is in several conditions, so none was paired.")
    if len(record.get("covariates", ())):
        sentences.append(f"The test allows for {listing(record['covariates'])}.")
    if record.get("ambient"):
        sentences.append("Ambient RNA was judged from the other cell types.")
    if len(record.get("confounded", ())):
        sentences.append(f"What is compared cannot be told from {listing(record['confounded'])}.")
    return " ".join(sentences)


def is_study_column(name: Any) -> bool:
    """Whether a `Study` may read a column of this name."""
    return stem_of(name) in DONORS + SAMPLES or _is_covariate(name)


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each group of `inner` lies within one group of `outer`. Both are codes, and -1 is left out."""
    known = (inner >= 0) & (outer >= 0)
    outer_of = np.zeros(inner.max(initial=0) + 1, outer.dtype)
    outer_of[inner[known]] = outer[known]
    return bool((outer_of[inner[known]] == outer[known]).all())


def is_blank(column: pd.Series) -> np.ndarray:
    """Which cells have no label: a missing value, or text that is empty."""
    codes, values = pd.factorize(_hashable(column))
    blank = [isinstance(value, str) and not value.strip() for value in values]
    return np.array([*blank, True])[codes] | column.isna().to_numpy()


def group_codes(obs: pd.DataFrame, columns: Sequence[str]) -> tuple[np.ndarray, list[str]]:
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


def _hashable(column: pd.Series) -> np.ndarray | pd.Series:
    return np.array(as_labels(column), object) if column.dtype == object else column


def _crossed(codes: np.ndarray, column: pd.Series) -> np.ndarray:
    values = pd.factorize(_hashable(column))[0] + 1
    return pd.factorize(codes * (values.max(initial=0) + 1) + values)[0]


def stem_of(column: Any) -> str:
    return re.sub(r"[._ ]?id$", "", str(column).lower()).replace("_", ".")


def words_of(column: Any) -> set[str]:
    return set(re.findall(r"[a-z]+", str(column).lower()))


def _is_covariate(column: Any) -> bool:
    return stem_of(column) in LIBRARIES + CONDITIONS or bool(COVARIATE_WORDS & words_of(column))
