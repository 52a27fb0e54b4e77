import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import as_adata, dense

import scimpute_tools as sit

READS = np.array([[10, 40, 0, 0], [0, 0, 0, 0], [30, 20, 240, 0]], np.float32)
LENGTHS = [1000, 2000, 4000, np.nan]
TPM = np.array([[1 / 3, 2 / 3, 0, 0], [0, 0, 0, 0], [0.3, 0.1, 0.6, 0]]) * 1e6


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix, da.from_array])
def test_tpm(form):
    adata = as_adata(form(READS))
    adata.var["length"] = LENGTHS
    sit.pp.normalize_tpm(adata)
    assert type(adata.layers["tpm"]) is type(adata.X)
    np.testing.assert_allclose(dense(adata.layers["tpm"]), TPM, rtol=1e-6)
    np.testing.assert_array_equal(dense(adata.X), READS)


def test_logged_input_and_lengths_by_name():
    adata = as_adata(np.log1p(READS))
    sit.pp.normalize_tpm(adata, pd.Series(LENGTHS, adata.var_names)[::-1], scale="log", target_sum=1)
    np.testing.assert_allclose(adata.layers["tpm"], TPM / 1e6, rtol=1e-5)


def test_other_features_pass_through():
    adata = as_adata(np.column_stack([READS[:, :3], [7, 8, 9]]))
    adata.var["feature_types"] = ["Gene Expression"] * 3 + ["Antibody Capture"]
    sit.pp.normalize_tpm(adata, LENGTHS)
    np.testing.assert_allclose(adata.layers["tpm"], np.column_stack([TPM[:, :3], [7, 8, 9]]))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ("length", "Unknown var column"),
        ([1, np.nan, 0, 1], "'gene1', 'gene2'"),
        (["a", "b", "c", "d"], "numbers"),
        (pd.Series([1, 2, 3, 4]), "gene names"),
    ],
)
def test_bad_lengths(lengths, message):
    with pytest.raises(ValueError, match=message):
        sit.pp.normalize_tpm(as_adata(READS), lengths)
