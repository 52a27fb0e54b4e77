"""Regression pins: values from our own code, recorded while it passed the tests against R.

They are no independent truth. They show a change in a method where R's outputs are not at hand. After a deliberate
change that still agrees with R, record them anew: PYTHONPATH=tests python tests/pp/test_regression_pins.py
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import as_adata, cell_types, dense
from network_helpers import attach_ring

import scimpute_tools as sit

PINS = Path(__file__).parents[1] / "data" / "regression_pins.json"


def published(name, **options):
    attach_ring(adata := cell_types())
    getattr(sit.pp, name)(adata, published=True, **options)
    return dense(adata.layers[name])[dense(adata.X) == 0]


def scisr():
    adata = sit.datasets.simulate_uniform_dropout(100, 600, dropout=0.4)
    sit.pp.scisr(adata, published=True, force=True)
    return dense(adata.layers["scisr"])[dense(adata.X) == 0]


def dropout_probability():
    adata = cell_types()
    adata.X = np.ceil(dense(adata.X) * np.random.default_rng(0).gamma(1, 60, adata.shape))
    sit.tl.dropout_probability(adata, labels_key="label")
    found = np.nan_to_num(adata.layers["dropout_probability"][adata.X > 0])
    return found * (found > 0.01)


def learned_network():
    values = np.random.default_rng(0).normal(size=(120, 60))
    values[:, 30:] += values[:, :30] * np.linspace(1, 2, 30)
    sit.tl.learn_network(adata := as_adata(values.astype(np.float32)))
    return adata.varp["gene_network"].toarray().ravel()


#: Clusters are the planted types, since finer ones could fall otherwise on another processor.
CASES = {
    "scisr": scisr,
    "network": partial(published, "network"),
    "baseline": partial(published, "baseline"),
    "scimpute": partial(published, "scimpute", labels_key="label"),
    "scimpute, clustering": partial(published, "scimpute", n_clusters=3),
    "drimpute": partial(published, "drimpute", ks=[3]),
    "saver": partial(published, "saver"),
    "scrabble": partial(published, "scrabble"),
    "knn_smoothing": partial(published, "knn_smoothing", k=8),
    "dropout_probability": dropout_probability,
    "learn_network": learned_network,
}


def summary(values):
    """The totals of eight stretches. One that changes by a few in a thousand fails."""
    return [float(f"{part.sum(dtype=np.float64):.5g}") for part in np.array_split(values, 8)]


@pytest.mark.parametrize("name", CASES)
def test_the_values_are_those_that_were_pinned(name):
    pinned = json.loads(PINS.read_text())[name]
    assert np.count_nonzero(pinned) >= 4
    np.testing.assert_allclose(summary(CASES[name]()), pinned, rtol=3e-3)


if __name__ == "__main__":
    lines = [f"  {json.dumps(name)}: {summary(case())}" for name, case in CASES.items()]
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
