"""`batch_key`: several columns, and the samples that "auto" finds."""

import logging

import numpy as np
import pandas as pd
import pytest
from helpers import cell_types, dense, read, write

import scimpute_tools as sit
from scimpute_tools._anndata.batches import group_codes, sample_columns

CELLS = np.arange(240)


@pytest.mark.parametrize(
    ("columns", "found"),
    [
        ({"Donor_ID": CELLS % 3, "arm": CELLS % 2}, ["Donor_ID"]),
        ({"Condition": CELLS % 2, "donor": CELLS % 3}, ["donor", "Condition"]),
        ({"sample": CELLS % 4, "genotype": CELLS % 2}, ["sample"]),
        ({"stim": CELLS % 2, "timepoint": CELLS / 7}, ["stim"]),
        ({"orig.ident": CELLS % 2, "SampleID": CELLS % 3}, ["SampleID", "orig.ident"]),
        ({"donor": CELLS % 2, "sample": CELLS % 4}, ["sample"]),
        ({"sample": CELLS.astype(str), "patient": CELLS % 2}, ["patient"]),
        ({"sample": CELLS % 7, "library_id": CELLS % 5}, ["sample"]),
        ({"batch": np.where(CELLS % 3, CELLS % 3, np.nan)}, ["batch"]),
        ({"batch": [[1], "a", None] * 80}, ["batch"]),
        ({"batch": CELLS / 7, "donor": "one", "sample": np.nan, "sample_type": CELLS % 2, 3: CELLS % 2}, []),
    ],
)
def test_which_columns_are_samples(columns, found):
    assert sample_columns(pd.DataFrame(columns, CELLS)) == found


def test_each_combination_is_a_group():
    obs = pd.DataFrame({"a": pd.Categorical(["x", "y", "x", None, "x"], ["unused", "y", "x"]), "b": [1, 1, 2, 1, 1]})
    codes, names = group_codes(obs, ["a", "b"])
    assert codes.tolist() == [0, 1, 2, 3, 0]
    assert names == ["x, 1", "y, 1", "x, 2", "missing, 1"]


@pytest.fixture
def donors():
    """One donor lacks the first gene."""
    adata = cell_types((120, 120))
    adata.obs["donor"], adata.obs["arm"] = np.where(CELLS % 2, "f", "m"), np.where(CELLS % 3, "a", "b")
    adata.X = adata.X.multiply((CELLS[:, None] % 2 == 0) | (np.arange(adata.n_vars) > 0)).tocsr()
    return adata


def test_samples_are_found_logged_and_recorded(donors, caplog):
    with caplog.at_level(logging.INFO, "scimpute_tools"):
        sit.pp.impute(donors)
    assert "2 samples in obs['donor']" in caplog.text
    assert donors.uns["imputed"]["params"]["batch_key"] == "donor"
    assert not dense(donors.layers["imputed"])[1::2, 0].any()
    for function, options in ((sit.pp.impute, {"batch_key": None}), (sit.pp.baseline, {})):
        function(donors, key_added="pooled", **options)
        assert "batch_key" not in donors.uns["pooled"]["params"]
        assert dense(donors.layers["pooled"])[1::2, 0].any()


def test_a_missing_value_is_refused_only_in_a_named_column(donors):
    donors.obs.loc[donors.obs_names[:30], "donor"] = None
    sit.tl.fit_factors(donors)
    assert list(donors.uns["factors"]["groups"]) == ["missing", "m", "f"]
    with pytest.raises(ValueError, match=r"'donor'.* missing values"):
        sit.tl.fit_factors(donors, batch_key=["arm", "donor"])


@pytest.mark.parametrize("function", [sit.pp.impute, sit.pp.baseline])
def test_a_list_is_its_combined_column(donors, function, tmp_path):
    donors.obs["both"] = donors.obs["donor"] + donors.obs["arm"]
    function(donors, batch_key="both", key_added="one")
    function(donors, batch_key=("donor", "arm"), key_added="two")
    np.testing.assert_array_equal(dense(donors.layers["one"]), dense(donors.layers["two"]))
    assert list(read(write(donors, tmp_path / "a.h5ad")).uns["two"]["params"]["batch_key"]) == ["donor", "arm"]


def test_a_knock_down_survives_denoising_beside_its_column():
    adata = cell_types((300, 300))
    adata.obs["condition"] = np.resize(["control", "treated"], adata.n_obs)
    counts = dense(adata.X).astype(int)
    gene = np.argsort(counts.sum(axis=0))[-20]
    counts[1::2, gene] = np.random.default_rng(0).binomial(counts[1::2, gene], 0.25)
    adata.X = counts
    sit.tl.fit_factors(adata)
    values = dense(sit.get.denoised(adata, adata.var_names[gene], output_scale="counts").X)
    assert np.log2(values[1::2].mean() / values[::2].mean()) < -1.7
