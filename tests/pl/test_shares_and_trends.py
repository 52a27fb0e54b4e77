"""Dot plots with headings and several columns, and trends among donors."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from conftest import _script
from helpers import as_adata

import scimpute_tools as sit
from scimpute_tools._statistics.trends import running_means


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def cohort():
    return _script("shares").planted_cohort([800] + [40] * 7)


def texts(labels):
    return [label.get_text() for label in labels]


def band_of(panel):
    """Times, and the band's lower and upper edge there."""
    x, y = panel.collections[1].get_paths()[0].vertices.T
    times = np.unique(x)
    return times, np.array([y[x == time].min() for time in times]), np.array([y[x == time].max() for time in times])


def test_a_dotplot_takes_headings_and_two_columns(cohort):
    adata = cohort.copy()
    adata.obs["gene"] = np.where(np.arange(adata.n_obs) % 2, "$x$", "y")
    genes = {"$a$": ["3", "10"], "none": [], "b": "25", "c": ["10", "7"]}
    panels = sit.pl.dotplot(adata, genes, ["gene", "half"], show=False)
    table = sit.get.shares(adata, ["3", "10", "25", "7"], ["gene", "half"])
    names = ["3", "10", "25", "10", "7"]
    for panel, column in zip(panels, ["measured", "estimated"], strict=True):
        assert texts(panel.get_xticklabels()) == names
        areas, expected = panel.collections[0].get_sizes(), table[column].unstack()[names].to_numpy().ravel()
        np.testing.assert_allclose(areas / areas.max(), expected / expected.max(), rtol=1e-5)
    assert texts(panels[0].get_yticklabels()) == ["$x$, False", "$x$, True", "y, False", "y, True"]
    (top,) = panels[1].child_axes
    assert texts(top.get_xticklabels()) == ["$a$", "b", "c"]
    assert not top.get_xticklabels()[0].get_parse_math()
    np.testing.assert_allclose(top.get_xticks(), [0.5, 2, 3.5])
    assert panels[1].get_title() == f"Estimated at {table['depth'].iloc[0]:.0f} molecules,\nmean over donor (8)"


def test_bands_cover_the_mean_of_other_donors(cohort):
    covered = _script("shares").covered_trends
    assert covered(cohort, n_genes=25) > 0.9
    assert covered(cohort, sample_key=None, n_genes=25) < 0.8


def test_one_donor_does_not_make_a_trend():
    """The gene rises tenfold in the donor that gives most cells, and is flat in seven others."""
    rng, donor = np.random.default_rng(0), np.repeat(np.arange(8), [3000] + [100] * 7)
    time = rng.random(len(donor))
    counts = rng.poisson(np.c_[np.where(donor == 0, 1 + 9 * time, 1), np.full((len(donor), 20), 50)])
    adata = as_adata(counts, layers={"denoised": counts})
    adata.obs["time"], adata.obs["donor"] = time, donor
    panels = sit.pl.trends(adata, "gene0", "time", show=False)
    times, low, _ = band_of(panels[0, 0])
    assert np.expm1(panels[0, 0].lines[0].get_ydata()[-10]) == pytest.approx(20, rel=0.3)
    assert np.expm1(low[times > 0.8]).max() < 10
    assert "donor (8)" in panels[1, 0].get_title("left")


def test_a_stretch_of_one_donor_is_no_surer_than_the_rest():
    rng, donor = np.random.default_rng(0), np.repeat(np.arange(6), [2000] + [200] * 5)
    time = rng.random(len(donor)) * np.where(donor == 0, 1, 0.4)
    counts = rng.poisson(np.c_[np.array([4, 2, 3, 4, 6, 8])[donor], np.full((len(donor), 20), 50)])
    adata = as_adata(counts, layers={"denoised": counts})
    adata.obs["time"], adata.obs["donor"] = time, donor
    times, low, high = band_of(sit.pl.trends(adata, "gene0", "time", show=False)[0, 0])
    assert (high - low)[times > 0.8].min() > (high - low)[times < 0.3].max()


def test_no_plot_depends_on_the_order_of_the_cells(cohort):
    def drawn(adata):
        trend, pair = (
            sit.pl.trends(adata, "3", "time", show=False)[1, 0],
            sit.pl.scatter(adata, "3", "4", show=False)[1],
        )
        return [*band_of(trend), trend.lines[0].get_ydata(), pair.collections[0].get_offsets()]

    for first, second in zip(drawn(cohort), drawn(cohort[::-1].copy()), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-5)


def test_a_line_takes_nothing_from_across_a_gap():
    time = np.r_[np.linspace(0, 0.3, 500), np.linspace(0.8, 1, 500)]
    trend = running_means(time, np.where(time > 0.5, 300.0, 1.0)[None, :, None], np.zeros(1000, int), 0.1)
    np.testing.assert_allclose(trend.means[0, :, 0], np.where(trend.time > 0.5, 300, 1), rtol=0.01)
