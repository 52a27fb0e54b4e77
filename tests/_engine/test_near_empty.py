"""Empty droplets are told from cells, and a shallow kind of cell is not taken for them."""

import numpy as np
import pytest

from scimpute_tools._engine.survey import near_empty


def barcodes(*kinds):
    """From pairs of a number of barcodes and their usual number of genes: each barcode's genes, and its kind."""
    rng = np.random.default_rng(0)
    genes = [1 + rng.poisson(usual * rng.lognormal(0, 0.2, n)) for n, usual in kinds]
    return np.concatenate(genes), np.repeat(np.arange(len(kinds)), [n for n, _ in kinds])


def shares_called_empty(*kinds):
    genes, kind = barcodes(*kinds)
    return np.bincount(kind[near_empty(genes, np.zeros_like(kind))], minlength=len(kinds)) / np.bincount(kind)


@pytest.mark.parametrize("n_shallow", [60, 300, 1000, 2500])
@pytest.mark.parametrize(("deep", "shallow"), [(600, 60), (600, 100), (2000, 150), (5000, 300), (150, 25)])
def test_a_shallow_type_is_kept(n_shallow, deep, shallow):
    assert shares_called_empty((1000, deep), (n_shallow, shallow)).max() < 0.01


@pytest.mark.parametrize("n_droplets", [4000, 100_000])
@pytest.mark.parametrize("n_misread", [1, 300_000])
@pytest.mark.parametrize(("deep", "ambient"), [(600, 30), (600, 100), (2000, 150), (150, 10)])
def test_droplets_are_found(n_droplets, n_misread, deep, ambient):
    cells, droplets, misread = shares_called_empty((1000, deep), (n_droplets, ambient), (n_misread, 1))
    assert cells == 0
    assert min(droplets, misread) > 0.999


def test_a_shallow_type_is_kept_among_droplets():
    deep, shallow, droplets = shares_called_empty((2000, 2000), (500, 200), (50_000, 40))
    assert max(deep, shallow) < 0.01
    assert droplets > 0.999
