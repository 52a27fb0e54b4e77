"""The columns of `obs` that a comparison allows for, as matrices over its samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ..._problems import check_choice
from ..study import (
    AUTO,
    BATCHES,
    CONDITIONS,
    COVARIATE_WORDS,
    LIBRARIES,
    Study,
    group_codes,
    is_blank,
    is_nested,
    stem_of,
    words_of,
)

#: Numbers in a column with one of these words in its name are labels, as in batch 1, 2 and 3.
_LABEL_WORDS = {*BATCHES, *LIBRARIES, "gem", "ident", "id", "site", "flowcell", "plate", "sex", "genotype", "replicate"}


class Covariate(NamedTuple):
    name: str
    codes: np.ndarray  # per cell of the plan: its value's place
    numbers: np.ndarray | None  # per value, if they are quantities

    def by_sample(self, sample: np.ndarray, n_samples: int) -> sp.csr_matrix:
        """Samples × columns: the share of cells at each level, or the mean. Cells of sample -1 are left out."""
        sample, codes = sample[sample >= 0], self.codes[sample >= 0]
        weights = 1 / np.bincount(sample)[sample]
        shares = sp.csr_matrix((weights, (sample, codes)), (n_samples, self.codes.max() + 1))
        return shares if self.numbers is None else sp.csr_matrix(shares @ self.numbers[: shares.shape[1], None])


def covariates_of(
    study: Study,
    covariates: str | Sequence[str] | None,
    cells: pd.DataFrame,
    condition: str,
    taken: list[str | None],
    is_numeric: bool,
) -> list[Covariate]:
    """Those that are named, where "auto" stands for the usual ones. The columns `taken` have another role."""
    names = [] if covariates is None else [covariates] if isinstance(covariates, str) else list(covariates)
    found: dict[str, Covariate] = {}
    for name in names:
        if name == AUTO:
            usual = (_read(study, column, cells) for column in study.covariates if column not in taken)
            found |= {each.name: each for each in usual if _is_nuisance(each, cells, condition, is_numeric)}
            continue
        if name in (condition, *taken, *study.units.columns):
            raise ValueError(f"obs[{name!r}] is in the comparison already, so it cannot be a covariate too.")
        check_choice("obs column for covariates", name, study.obs.columns)
        found[name] = _read(study, name, cells)
    return list(found.values())


def _read(study: Study, name: str, cells: pd.DataFrame) -> Covariate:
    """A missing label is one more level, and a missing number is taken for the mean."""
    column = study.obs[name].iloc[cells.index]
    codes, labels = group_codes(column.to_frame(), [name])
    # In the order of the labels, so that nothing depends on that of the cells.
    order = np.argsort(labels)
    codes = np.argsort(order)[codes]
    numbers = pd.to_numeric(pd.Series(labels, dtype=object), errors="coerce").to_numpy(float)[order]
    is_known = np.isfinite(numbers)
    if words_of(name) & _LABEL_WORDS or not (is_known.any() and (is_known[codes] | is_blank(column)).all()):
        return Covariate(name, codes, None)
    return Covariate(name, codes, np.where(is_known, numbers, numbers[is_known].mean()))


def _is_nuisance(covariate: Covariate, cells: pd.DataFrame, condition: str, is_numeric: bool) -> bool:
    """Whether a column with a promising name describes samples, and does not just say the condition in other words."""
    stem, codes, conditions = stem_of(covariate.name), covariate.codes, cells["condition"].to_numpy()
    if stem in CONDITIONS or words_of(covariate.name) & words_of(condition):
        if is_nested(codes, conditions):
            return False
        changes = np.count_nonzero(np.diff(codes[np.argsort(conditions, kind="stable")]))
        if is_numeric and changes == codes.max():  # ranges of the number, such as age groups
            return False
    if stem in (*COVARIATE_WORDS, *LIBRARIES, *CONDITIONS):
        return True
    # Such as "seq_batch", but not "leiden_batch_corrected".
    samples = cells.get("donor", 0) * (conditions.max() + 1) + cells["condition"]
    return is_nested(pd.factorize(samples)[0], codes)
