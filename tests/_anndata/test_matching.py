"""Pairing a sample's genes with a reference's."""

import numpy as np
import pandas as pd
import pytest

from scimpute_tools._anndata.features import match_genes

SYMBOLS = np.array(["CD3E", "MS4A1", "AL627309.1", "AL627309.3", "LYZ", "C3"], object)
IDS = np.array([f"ENSG{number:011d}" for number in range(6)], object)
TABLES = {
    "symbols": pd.DataFrame(index=SYMBOLS),
    "cellxgene": pd.DataFrame({"feature_name": pd.Categorical(SYMBOLS), "feature_type": "protein_coding"}, IDS),
    "suffixed": pd.DataFrame({"feature_name": [*SYMBOLS[:5], f"C3_{IDS[5]}"]}, IDS),
    "census": pd.DataFrame({"feature_id": IDS, "feature_name": SYMBOLS}),
    "cell ranger": pd.DataFrame({"gene_ids": IDS + ".12"}, SYMBOLS),
    "loom": pd.DataFrame({"Gene": [name.encode() for name in SYMBOLS]}, IDS + ".3"),
}


def match(var, reference, **options):
    return match_genes(var, reference, np.ones(len(var)), np.ones(len(reference)), **options)


@pytest.mark.parametrize("ours", TABLES)
@pytest.mark.parametrize("theirs", TABLES)
def test_any_two_usual_tables_match(ours, theirs):
    order = [3, 5, 0, 2]
    var = TABLES[ours].iloc[order].reset_index(drop=True) if ours == "census" else TABLES[ours].iloc[order]
    assert match(var, TABLES[theirs]).places.tolist() == order


def test_versions_of_identifiers_do_not_count():
    assert match(pd.DataFrame(index=IDS + ".7"), TABLES["loom"]).places.tolist() == list(range(6))


def test_an_unusual_column_is_named_on_either_side():
    odd = pd.DataFrame({"alias": SYMBOLS}, IDS)
    assert (match(odd, TABLES["symbols"]).places == -1).all()
    for pair in ((odd, TABLES["symbols"]), (TABLES["symbols"], odd)):
        assert match(*pair, gene_symbols="alias").places.tolist() == list(range(6))
    with pytest.raises(ValueError, match="Unknown var column"):
        match(odd, odd, gene_symbols="aliases")


def test_missing_names_and_other_features_match_nothing():
    ours, theirs = (pd.DataFrame({"symbol": [None, "CD4", "CD4"]}, list(index)) for index in ("abc", "xyz"))
    assert match_genes(ours, theirs[:2], np.array([1, -1, 1]), np.ones(2)).places.tolist() == [-1, -1, 1]


def test_a_mouse_is_no_human():
    found = match(pd.DataFrame(index=[name.capitalize() for name in SYMBOLS]), TABLES["cellxgene"])
    assert found.places.tolist() == [-1] * 5 + [5]
    assert "orthologues" in found.advice


@pytest.mark.parametrize("n_cells", [1, 10, 1000])
@pytest.mark.parametrize("padded", [0, 0.3, 0.9])
def test_padding_is_absent_and_chance_zeros_are_not(n_cells, padded):
    rng, var = np.random.default_rng(0), pd.DataFrame(index=[f"g{number}" for number in range(5000)])
    rates, padding = rng.lognormal(-3, 2, 5000), rng.random(5000) < padded
    detections = rng.binomial(n_cells, -np.expm1(-rates)) * ~padding
    found = match_genes(var, var, detections, rates)
    assert rates[found.absent & ~padding].sum() <= (0.05 if padded else 0.005) * rates.sum()
    assert rates[found.absent].sum() >= (0.9 if n_cells > 1 else 0.2) * rates[padding].sum()
    np.testing.assert_array_equal(found.places < 0, found.absent)
