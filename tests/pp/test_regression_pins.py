"""Regression pins: values from our own code, recorded while it passed the tests against R and on real data.

They are no independent truth. They show a change in a method where those are not at hand. After a deliberate
change that still passes them, record them anew: PYTHONPATH=tests python tests/pp/test_regression_pins.py
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from assess_helpers import on_scale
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


MARKERS = {"MS4A1": "CD19+ B", "CD3E": "CD4+/CD25 T Reg", "FCGR3A": "CD14+ Monocyte", "GNLY": "CD56+ NK"}


def default_fit(form, rng=0):
    """Quantities that hardly depend on the random draws: what is filled, how much, and how well the model fits."""
    adata = on_scale(sit.datasets.pbmc68k_counts(), form)
    sit.tl.fit_factors(adata, rng=rng)
    sit.pp.impute(adata, rng=rng, output_scale="log1p")
    zeros, types = dense(adata.X) == 0, adata.obs["bulk_labels"].to_numpy()
    measured, fills = (np.where(own, dense(adata.layers["imputed"]), 0) for own in (~zeros, zeros))
    denoised = sit.get.denoised(adata, adata.var_names, output_scale="log1p").to_df()
    found = {
        "genes with evidence": adata.var["factors_evidence"].mean(),
        "mean reliability": adata.var["factors_reliability"].mean(),
        "zeros filled": np.mean(fills[zeros] > 0),
        "mean fill": fills[zeros].mean(),
        "spread of denoised values": denoised.std().mean(),
        "distance from measured values": (denoised - measured).std().mean(),
        "markers in their type": np.mean([denoised[gene][types == own].mean() for gene, own in MARKERS.items()]),
    }
    return {name: float(f"{value:.4g}") for name, value in found.items()}


DEFAULT_FITS = {f"default, {form}": partial(default_fit, form) for form in ("counts", "logged tpm")}


@pytest.mark.parametrize("name", DEFAULT_FITS)
def test_the_default_fit_is_the_one_that_was_pinned(name):
    """Other seeds move these by up to 2%."""
    assert DEFAULT_FITS[name]() == pytest.approx(json.loads(PINS.read_text())[name], rel=0.05)


if __name__ == "__main__":
    pins = {name: summary(case()) for name, case in CASES.items()} | {name: fit() for name, fit in DEFAULT_FITS.items()}
    lines = [f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in pins.items()]
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
