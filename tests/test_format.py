"""What a release stored opens, whole, in every later one. Never regenerate the files in data/; add new ones."""

from pathlib import Path

import numpy as np
from helpers import as_adata, dense, read

import scimpute_tools as sit

FORMAT_1 = Path(__file__).parent / "data" / "format1.h5ad"


def test_a_stored_network_is_still_used():
    stored = read(FORMAT_1)
    fresh = as_adata(stored.X)
    sit.tl.add_network(fresh, FORMAT_1)
    assert (fresh.varp["gene_network"] != stored.varp["gene_network"]).nnz == 0
    assert fresh.varp["gene_network"].nnz > 0


def test_a_stored_choice_is_still_followed_and_results_can_be_replaced():
    stored = read(FORMAT_1)
    chosen, earlier = list(stored.var["ensemble_method"].astype(str)), dense(stored.layers["imputed"])
    assert stored.uns["imputed"]["format"] == 1
    assert stored.uns["imputed"]["n_filled"] == np.count_nonzero(earlier) - stored.X.nnz
    sit.pp.ensemble(stored)
    assert list(map(str, stored.var["ensemble_method"])) == list(map(str, chosen))
    np.testing.assert_array_equal(dense(stored.layers["imputed"]), earlier)
