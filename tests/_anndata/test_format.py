"""What a release stored opens, whole, in every later one. Never regenerate the files in data/; add new ones."""

from pathlib import Path

import numpy as np
import pytest
from helpers import as_adata, dense, read

import scimpute_tools as sit

FORMAT_1 = Path(__file__).parents[1] / "data" / "format1.h5ad"
FORMAT_2 = FORMAT_1.with_name("format2.h5ad")
FORMAT_3 = FORMAT_1.with_name("format3.h5ad")
FORMAT_4 = FORMAT_1.with_name("format4.h5ad")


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


@pytest.mark.parametrize("path", [FORMAT_2, FORMAT_3], ids=lambda path: path.stem)
def test_a_stored_model_gives_the_values_that_it_gave(path):
    stored = read(path)
    genes = stored.var_names
    np.testing.assert_allclose(sit.get.imputed(stored, genes).X, dense(stored.layers["imputed"]), rtol=1e-4)
    np.testing.assert_allclose(sit.get.denoised(stored, genes).X, stored.layers["denoised"], rtol=1e-4)
    fresh = as_adata(stored.X)
    fresh.obs["batch"] = stored.obs["batch"].to_numpy()
    sit.pp.denoise(fresh, reference=stored)
    np.testing.assert_allclose(fresh.layers["denoised"], stored.layers["denoised"], rtol=1e-3)


def test_a_stored_model_with_ambient_rna_gives_the_values_that_it_gave():
    stored = read(FORMAT_4)
    genes = stored.var_names
    assert stored.uns["factors"]["ambient"]["share"] > 0.05
    np.testing.assert_allclose(sit.get.imputed(stored, genes).X, dense(stored.layers["imputed"]), rtol=1e-4)
    np.testing.assert_allclose(sit.get.denoised(stored, genes).X, stored.layers["denoised"], rtol=1e-4, atol=1e-6)
    sit.pp.remove_ambient(stored, key_added="again")
    assert (stored.layers["again"] != stored.layers["cleaned"]).nnz < 5  # rounding by chance can meet a tie
    assert sit.get.responses(stored).sort_values("p_value")["gene"].iloc[0] == genes[-1]


def test_stored_answers_are_whole():
    stored = read(FORMAT_2)
    assert stored.var["marker_of"][stored.uns["markers"]["names"]["0"][0]] == 0
    assert stored.varp["coexpression"].nnz > 0
