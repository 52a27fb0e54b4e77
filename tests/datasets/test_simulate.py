"""The simulators give the distributions that they describe."""

import numpy as np
import pytest
from helpers import dense
from scipy.special import expit

from scimpute_tools import datasets

SIMULATORS = [name for name in datasets.__all__ if name.startswith("simulate_")]


@pytest.mark.parametrize("name", SIMULATORS)
def test_the_data_are_the_truth_with_zeros_and_follow_the_seed(name):
    first, again, other = (getattr(datasets, name)(50, 80, rng=seed) for seed in (1, 1, 2))
    values, truth = dense(first.X), dense(first.layers["truth"])
    assert values.shape == (50, 80)
    assert values.dtype == truth.dtype == np.float32
    np.testing.assert_array_equal(values[values != 0], truth[values != 0])
    assert truth.min() >= 0
    assert np.count_nonzero(values) < np.count_nonzero(truth)
    np.testing.assert_array_equal(dense(again.X), values)
    assert (dense(other.X) != values).any()


def test_a_seed_gives_the_same_counts_whatever_the_engines_blocks(monkeypatch):
    expected = dense(datasets.simulate_counts(50, 80).X)
    monkeypatch.setattr("scimpute_tools._engine.matrix.BLOCK_ENTRIES", 800)
    np.testing.assert_array_equal(dense(datasets.simulate_counts(50, 80).X), expected)


def test_the_papers_design():
    adata = datasets.simulate_uniform_dropout(400, 300, dropout=0.7)
    means = 3 + np.repeat([-1, 0, 1, 1.5], 100)[:, None] + np.repeat([-1, 0, 1], 100)
    noise = adata.layers["truth"] - means
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.15), abs=0.002)
    rates = (adata.X == 0).mean(0)
    assert np.count_nonzero(rates) == 120
    assert rates[rates > 0].mean() == pytest.approx(0.7, abs=0.01)


def test_normal_dropout_rates():
    adata = datasets.simulate_normal_dropout(1000, 1000, dropout=0.6)
    rates = (adata.X == 0).mean(0)
    np.testing.assert_allclose(rates, adata.var["dropout_rate"], atol=0.06)
    assert (rates[rates > 0].mean(), rates[rates > 0].std()) == pytest.approx((0.6, 0.1), abs=0.015)


def test_cells_correlate_within_their_group():
    adata = datasets.simulate_correlated_groups(40, 600)
    correlation, label = np.corrcoef(adata.layers["truth"]), adata.obs["label"].to_numpy()
    same = label[:, None] == label
    assert correlation[same].min() > 0.95
    assert correlation[~same].max() < 0.8


def test_counts_are_overdispersed_and_follow_the_fold_changes():
    adata = datasets.simulate_counts(1000, 200, n_types=2, depth=100_000, bcv=0.4, de_share=0.5, dropout_mid=None)
    counts = dense(adata.X)
    np.testing.assert_array_equal(counts, dense(adata.layers["truth"]))
    assert np.median(counts.sum(1)) == pytest.approx(100_000, rel=0.05)
    high = counts.mean(0) > 100
    first, second = counts[:500, high], counts[500:, high]
    assert np.median(first.std(0) / first.mean(0)) == pytest.approx(0.5, abs=0.05)  # with the spread of the depths
    planted = np.log(adata.varm["fold_change"][high]) @ [1, -1]
    assert np.corrcoef(np.log(first.mean(0) / second.mean(0)), planted)[0, 1] > 0.99


def test_dropout_is_logistic_in_the_log_mean():
    adata = datasets.simulate_counts(500, 200, depth=100_000, dropout_mid=5, dropout_shape=-1.5)
    values, truth = dense(adata.X), dense(adata.layers["truth"])
    for low in (50, 150, 500):
        band = (truth > low) & (truth < 2 * low)
        assert (values[band] == 0).mean() == pytest.approx(expit(-1.5 * (np.log(truth[band]) - 5)).mean(), abs=0.02)


@pytest.mark.parametrize("name", SIMULATORS)
def test_bad_arguments(name):
    simulate = getattr(datasets, name)
    with pytest.raises(ValueError, match="n_cells"):
        simulate(0)
    with pytest.raises(ValueError, match="at least 0 and at most 1"):
        simulate(**{"de_share" if name == "simulate_counts" else "dropout": 30})
    with pytest.raises(MemoryError, match="Simulate fewer"):
        simulate(10**9, 10**5)
