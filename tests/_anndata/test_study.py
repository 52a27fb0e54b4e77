"""What is read from `obs` about donors, libraries, batches and covariates."""

import numpy as np
import pandas as pd
import pytest

from scimpute_tools._anndata.study import Study, describe, is_nested

CELLS = np.arange(480)


def study(sample_key="auto", **columns):
    return Study.of(pd.DataFrame(columns, CELLS), sample_key)


@pytest.mark.parametrize(
    ("columns", "sample_key", "units", "runs"),
    [
        ({"donor": CELLS % 4, "sample": CELLS % 8}, "auto", ["donor"], ["sample"]),
        ({"donor": CELLS % 4, "tube": CELLS % 8}, "tube", ["donor"], ["donor"]),
        ({"donor": CELLS % 2, "mouse": CELLS % 8}, "mouse", ["mouse"], ["donor", "mouse"]),
        ({"Patient_ID": CELLS % 5, "sample": CELLS % 10, "lane": CELLS % 3}, "auto", ["Patient_ID"], ["lane"]),
        ({"donor": "one", "sample": CELLS % 4, "orig.ident": "project"}, "auto", ["sample"], ["sample"]),
        ({"donor": CELLS % 3, "stim": CELLS % 2}, None, [], ["donor", "stim"]),
        ({"perturbation": CELLS % 5, "batch": CELLS % 2}, "auto", ["batch"], ["batch"]),
        ({"sample": CELLS, "label": CELLS % 2}, "auto", [], []),
    ],
)
def test_units_and_runs(columns, sample_key, units, runs):
    found = study(sample_key, **columns)
    assert (found.units.columns, found.runs.columns) == (units, runs)


def test_a_sample_without_a_donor_is_its_own_unit_and_an_unassigned_cell_has_none():
    donor = np.array(["b", "a", "a", ""], object)[CELLS % 4]
    donor[0] = None
    units = study("tube", donor=donor, tube=CELLS % 4).units
    assert units.names == ["a", "b", "3"]
    assert units.codes[:5].tolist() == [-1, 0, 0, 2, 1]


def test_covariates_are_found_by_a_word_of_their_name():
    columns = dict.fromkeys(["donor", "seq_batch", "Sex", "age_years", "stage", "label", "n_genes"], CELLS % 4)
    assert study(**columns, site="one").covariates == ["seq_batch", "Sex", "age_years"]


def test_nesting():
    assert is_nested(CELLS % 4, CELLS % 2)
    assert not is_nested(CELLS % 2, CELLS % 4)
    assert is_nested(np.array([0, 0, 1]), np.array([1, -1, 0]))


def test_the_record_in_words():
    said = describe(study("tube", donor=CELLS % 4, tube=CELLS % 8).record)
    assert "4 values of obs['donor']" in said
    assert "obs['tube'] were summed" in said
    assert describe(study(label=CELLS % 2).record) == ""
