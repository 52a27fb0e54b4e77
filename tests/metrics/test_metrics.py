"""The metrics, against scikit-learn, dcor and their definitions."""

import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from helpers import as_adata
from scipy.spatial.distance import cdist
from scipy.stats import pearsonr
from sklearn.metrics import adjusted_rand_score, jaccard_score, mean_squared_error

import scimpute_tools as sit

FORMS = [np.array, sp.csc_matrix, lambda values: da.from_array(values, chunks=(30, -1))]


@pytest.mark.parametrize("seed", range(5))
def test_cluster_scores(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=80)
    clusters = np.where(rng.random(80) < 0.6, labels, rng.integers(6, size=80))
    named = pd.Series(pd.Categorical(np.array(list("abcd"))[labels], categories=list("abcde")))
    together = [(values == values[:, None])[np.triu_indices(80, 1)] for values in (labels, clusters)]
    assert sit.metrics.ari(named, list(clusters)) == pytest.approx(adjusted_rand_score(labels, clusters))
    assert sit.metrics.jaccard(named, clusters) == pytest.approx(jaccard_score(*together))
    assert sit.metrics.purity(named, clusters) == pytest.approx(pd.crosstab(labels, clusters).max().sum() / 80)


@pytest.mark.parametrize("metric", ["ari", "jaccard", "purity"])
def test_cluster_scores_at_the_edges(metric):
    score = getattr(sit.metrics, metric)
    assert score([1, 2, 3], ["a", "b", "c"]) == score([1, 1], [2, 2]) == 1
    with pytest.raises(ValueError, match="one value per cell"):
        score([1, 2], [1])
    with pytest.raises(ValueError, match="missing"):
        score(["a", None], [1, 2])


@pytest.mark.parametrize(
    ("seed", "n", "p", "q", "by_dcor"),  # from dcor.distance_correlation, version 0.7
    [(0, 50, 1, 1, 0.4510454891037611), (1, 700, 2, 2, 0.31398529127941205), (2, 1300, 2, 10, 0.37835892214658123)],
)
def test_distance_correlation(seed, n, p, q, by_dcor):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p))
    y = x[:, :1] ** 2 + rng.normal(size=(n, q))
    a, b = (d - d.mean(0) - d.mean(1)[:, None] + d.mean() for d in (cdist(x, x), cdist(y, y)))
    found = sit.metrics.distance_correlation(x, y, n_jobs=3)
    assert found == pytest.approx(np.sqrt((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum())), rel=1e-10)
    assert found == pytest.approx(by_dcor, rel=1e-10)
    assert found == sit.metrics.distance_correlation(x, y, n_jobs=1)


def test_distance_correlation_at_the_edges():
    x = np.random.default_rng(0).normal(size=(8000, 2))
    assert sit.metrics.distance_correlation(x[:9], np.ones(9)) == 0
    tracemalloc.start()
    assert sit.metrics.distance_correlation(x, 5 + x @ [[0, 3], [-3, 0]], n_jobs=1) == pytest.approx(1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8000**2 / 10
    with pytest.raises(ValueError, match="same cells"):
        sit.metrics.distance_correlation(x, x[1:])
    with pytest.raises(ValueError, match="NaN"):
        sit.metrics.distance_correlation(x * np.nan, x)


@pytest.mark.parametrize("form", FORMS)
def test_dispersion(form):
    rng = np.random.default_rng(0)
    label = rng.integers(3, size=100)
    values = rng.poisson(1 + label[:, None], (100, 8)).astype(np.float32)
    values[:, 0], values[:, 1] = 0.1, label
    adata = as_adata(values * 0, layers={"mine": form(values)})
    adata.obs["label"] = label
    table = pd.DataFrame(values[:, 1:], dtype=float)
    expected = (table - table.groupby(label).transform("mean")).std() / table.std()
    np.testing.assert_allclose(sit.metrics.dispersion(adata, "label", layer="mine"), [np.nan, *expected], atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("filled_only", [True, False])
def test_gene_errors(form, filled_only, monkeypatch):
    monkeypatch.setattr("scimpute_tools._engine.matrix.BLOCK_ENTRIES", 500)
    rng = np.random.default_rng(0)
    truth = rng.gamma(20, np.arange(1, 10), (200, 9)) * (rng.random((200, 9)) < 0.95)
    given = truth * (rng.random(truth.shape) < 0.8)
    given[:, 0] = truth[:, 0] = 0
    imputed = np.where(given > 0, given, (truth + rng.gamma(2, 5, truth.shape)) * (rng.random(truth.shape) < 0.8))
    adata = as_adata(form(given), layers={"truth": form(truth), "imputed": form(imputed)})
    errors = sit.metrics.gene_errors(adata, filled_only=filled_only)
    assert errors.iloc[0].isna().tolist() == [False, True, True, True]
    for gene in range(1, 9):
        scored = (given[:, gene] == 0) & (truth[:, gene] > 0) & ((imputed[:, gene] > 0) | (not filled_only))
        pair = truth[scored, gene], imputed[scored, gene]
        assert errors.iloc[gene, :3].tolist() == pytest.approx(
            [scored.sum(), mean_squared_error(*pair), pearsonr(*pair)[0]]
        )
    assert list(errors["quartile"][1:]) == ["Q1", "Q1", "Q2", "Q2", "Q3", "Q3", "Q4", "Q4"]
    summary = sit.metrics.errors_by_quartile(errors)
    assert summary.loc["Q4"].tolist() == pytest.approx([2, *errors[["mse", "correlation"]].iloc[-2:].mean()])
