"""Hiding molecules and entries."""

import numpy as np
import pytest
import scipy.sparse as sp

from scimpute_tools._evaluation.trial import split_entries, split_molecules


def poisson(rate=2.0):
    return sp.csr_matrix(np.random.default_rng(0).poisson(rate, (400, 200)).astype(np.float32))


@pytest.mark.parametrize("split", [split_molecules, split_entries])
@pytest.mark.parametrize("factor", [1, 0.37])
def test_the_parts_add_up_in_the_shares_asked_for(split, factor):
    values = poisson() * np.float32(factor)
    before = values.copy()
    seen, hidden = split(values, 0.3, np.random.default_rng(1))
    np.testing.assert_allclose((seen + hidden).toarray(), before.toarray(), rtol=1e-6)
    assert hidden.sum() / values.sum() == pytest.approx(0.3, abs=0.01)
    assert min(seen.data.min(), hidden.data.min()) > 0
    assert seen.dtype == hidden.dtype == np.float32
    assert (values != before).nnz == 0


def test_split_molecules_are_independent():
    seen, hidden = (part.toarray().ravel() for part in split_molecules(poisson(), 0.5, np.random.default_rng(1)))
    assert abs(np.corrcoef(seen, hidden)[0, 1]) < 0.015
    assert hidden[seen == 0].mean() == pytest.approx(1, abs=0.03)


def test_an_entry_goes_whole_to_one_side():
    seen, hidden = split_entries(poisson(), 0.5, np.random.default_rng(1))
    assert seen.multiply(hidden).nnz == 0
