"""Predicted genes, split panels and branching trends."""

import io

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from panel_helpers import ASKED, panel_of, tissue

import scimpute_tools as sit


@pytest.fixture(autouse=True)
def _every_figure_renders():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=20)
    plt.close("all")


def drawn(panel):
    """The colour of each cell, by its first coordinate."""
    dots = panel.collections[0]
    return pd.Series(dots.get_array().filled(0), np.asarray(dots.get_offsets())[:, 0].astype(int)).sort_index()


def test_predicted_genes_in_the_tissue():
    slide = panel_of(tissue(300, 0))
    found = sit.get.predicted(slide, [ASKED[0], "gene3"], reference=tissue(300, 1, types=[0, 1, 2]))
    flagged = found.obs["unlike_reference"].to_numpy()
    ((alone,),) = sit.pl.genes(found, ASKED[0], show=False)
    assert alone.get_xlabel().startswith(f"reliability {found.var['reliability'].iloc[0]:.2f}")
    np.testing.assert_array_equal(drawn(alone)[~flagged], found.X[~flagged, 0])
    assert drawn(alone)[flagged].max() < 0

    part = slide[100:].copy()
    (absent, measured), (_, predicted) = sit.pl.genes(part, found.var_names, predicted=found, show=False)
    assert [text.get_text() for text in absent.texts] == ["not on the panel"]
    np.testing.assert_allclose(drawn(measured), np.log1p(1e4 * part.X[:, 3] / part.X.sum(axis=1)), rtol=1e-5)
    np.testing.assert_array_equal(drawn(predicted), np.where(flagged, -1, found.X[:, 1])[100:])


def test_genes_split_by_a_column():
    adata = tissue(200, 0, types=[0, 1, 2])
    adata.layers["imputed"] = adata.X * 2
    joint = sit.pl.genes(adata, ASKED[:2], show=False)
    axes = sit.pl.genes(adata, ASKED[:2], split_by="type", show=False)
    assert [panel.get_title() for panel in axes[2]] == [f"{ASKED[1]}, {name}" for name in "012"]
    pd.testing.assert_series_equal(drawn(axes[3, 1]), drawn(joint[1, 1])[(adata.obs["type"] == "1").to_numpy()])
    assert {panel.collections[0].get_clim() for panel in axes[2:].flat} == {joint[0, 1].collections[0].get_clim()}
    assert not any("%" in panel.get_xlabel() for panel in joint.flat)


def test_many_groups_go_on_below():
    adata = tissue(360, 0)
    adata.layers["imputed"] = adata.X * 2
    adata.obs["donor"] = np.arange(adata.n_obs) % 17
    axes = sit.pl.genes(adata, ASKED[0], split_by="donor", show=False)
    figure = axes[0, 0].figure
    assert axes.shape == (2, 17)
    assert figure.get_figwidth() < 16
    assert [panel.get_title() for panel in axes[0]] == [f"{ASKED[0]}, {donor}" for donor in range(17)]
    figure.canvas.draw()
    measured, imputed = (np.array([panel.get_position().p0 for panel in row]) for row in axes)
    assert (imputed[:, 1] < measured[:, 1]).all()
    np.testing.assert_allclose(imputed[:, 0], measured[:, 0], atol=0.02)


@pytest.mark.parametrize("stretch", [0.25, 1, 4])
def test_a_slide_fills_its_panel(stretch):
    adata = tissue(200, 0)
    adata.layers["imputed"] = adata.X * 2
    adata.obsm["spatial"] = np.random.default_rng(0).random((200, 2)) * [1, stretch]
    panel = sit.pl.genes(adata, ASKED[0], show=False)[0, 0]
    panel.figure.canvas.draw()
    used, room = panel.get_position(), panel.get_position(original=True)
    assert used.width * used.height > 0.7 * room.width * room.height


@pytest.mark.parametrize(
    ("column", "options"), [("lineage", {}), ("fate", {"color": "fate"}), ("x", {"branch_key": "x"})]
)
def test_trends_have_a_line_for_each_branch(column, options):
    rng = np.random.default_rng(0)
    time, rises = rng.random(600), np.arange(600) % 2 == 0
    counts = rng.poisson(np.c_[1 + 30 * time * rises, np.full((600, 20), 10)])
    branch = np.where(time < 0.1, None, np.where(rises, "rises", "stays"))
    adata = ad.AnnData(counts, {"time": time, column: branch}, layers={"denoised": counts})
    rising, flat = sit.pl.trends(adata, "0", "time", **options, show=False)[0, 0].lines
    assert max(rising.get_xdata()[0], flat.get_xdata()[0]) < 0.05
    assert rising.get_ydata()[-1] == pytest.approx(np.log1p(1e4 * 30 / 230), abs=0.2)
    assert flat.get_ydata()[-1] == pytest.approx(np.log1p(1e4 / 201), abs=0.5)
    assert len(sit.pl.trends(adata, "0", "time", branch_key=None, show=False)[0, 0].lines) == 1
