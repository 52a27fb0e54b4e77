"""What the plots draw, and the report page."""

import base64
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import anndata as ad
import dask.array as da
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from assess_helpers import noise, on_scale, published_baseline, typed
from helpers import as_adata, cell_types, dense
from network_helpers import attach_ring

import scimpute_tools as sit
from scimpute_tools.cli._report import report_html

matplotlib.use("agg")

#: Broken as a formula, and markup as HTML.
ODD = r'$\x{$ <i>&"ü'


@pytest.fixture(autouse=True)
def _every_figure_renders():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


@pytest.fixture(scope="module")
def prepared():
    adata = typed()
    adata.var_names = [f"{ODD}{number}" for number in range(adata.n_vars)]
    adata.obs["label"] = adata.obs["label"].cat.rename_categories(lambda name: f"{ODD} type {name}")
    adata.obsm["X_umap"] = np.c_[np.arange(adata.n_obs), np.ones(adata.n_obs)]
    sit.pp.impute(adata)
    sit.tl.assess(adata, {ODD: "impute", "published": published_baseline}, groupby="label")
    return adata


@pytest.fixture
def adata(prepared):
    return prepared.copy()


def drawn(panel):
    """The colour of each cell, whose number is its first coordinate."""
    dots = panel.collections[0]
    return dots.get_array().filled(0)[np.argsort(np.asarray(dots.get_offsets())[:, 0])]


def texts(panel):
    return [text.get_text() for text in panel.texts]


@pytest.mark.parametrize("lazy", [False, True])
def test_genes_shows_both_layers_on_one_scale(adata, lazy):
    counts, imputed = dense(adata.X), dense(adata.layers["imputed"])
    if lazy:
        adata.X, adata.layers["imputed"] = (da.from_array(values, chunks=(200, -1)) for values in (counts, imputed))
    axes = sit.pl.genes(adata, adata.var_names[[40, 3]], show=False)
    assert [panel.get_title() for panel in axes[0]] == [f"{ODD}40", f"{ODD}3"]
    for panel, values in zip(axes[:, 1], (counts, imputed), strict=True):
        np.testing.assert_allclose(drawn(panel), np.log1p(1e4 * values[:, 3] / counts.sum(1)), rtol=1e-5)
    assert axes[0, 1].collections[0].get_clim() == axes[1, 1].collections[0].get_clim()


def test_genes_finds_the_input(adata):
    adata.layers["counts"] = adata.X
    adata.X = on_scale(adata, "logged").X
    from_counts = sit.pl.genes(adata, f"{ODD}3", layer="counts", show=False)
    for panel, other in zip(sit.pl.genes(adata, f"{ODD}3", show=False)[:, 0], from_counts[:, 0], strict=True):
        np.testing.assert_allclose(drawn(panel) * np.log(2), drawn(other), rtol=1e-4)  # the counts are had back
    expected = drawn(from_counts[0, 0])
    sit.pp.impute(adata, layer="counts")
    np.testing.assert_array_equal(drawn(sit.pl.genes(adata, f"{ODD}3", show=False)[0, 0]), expected)
    sit.pp.impute(adata)
    np.testing.assert_allclose(drawn(sit.pl.genes(adata, f"{ODD}3", show=False)[0, 0]), dense(adata.X)[:, 3])


def test_genes_never_shows_a_result_as_measured(adata):
    adata = on_scale(adata, "logged")
    sit.pp.impute(adata)
    measured = dense(adata.X)
    adata.raw, adata.X = adata.copy(), measured - measured.mean(0)
    np.testing.assert_allclose(drawn(sit.pl.genes(adata, f"{ODD}3", show=False)[0, 0]), measured[:, 3], rtol=1e-5)
    adata.raw = None
    with pytest.raises(ValueError, match="negative values") as refusal:
        sit.pl.genes(adata, f"{ODD}3")
    assert "imputed" not in str(refusal.value)
    with pytest.raises(ValueError, match="is a result"):
        sit.pl.genes(adata, f"{ODD}3", layer="imputed")


def test_ax_and_show(adata, monkeypatch):
    shown = []
    monkeypatch.setattr(plt, "show", lambda: shown.append(True))
    ax = plt.subplots()[1]
    assert list(sit.pl.assessment(adata, scores="bias", ax=ax)) == [ax]
    assert (shown, len(plt.get_fignums())) == ([], 1)
    assert sit.pl.assessment(adata, scores="bias") is None
    assert shown == [True]
    with pytest.raises(ValueError, match="5 panels"):
        sit.pl.assessment(adata, ax=ax)


def test_a_verdict_of_no_gain_shows_in_the_picture(adata):
    adata = adata.copy()
    table = adata.uns["assessment"]["scores"]
    table["verdict"] = ["", *["no gain"] * (len(table) - 1)]
    (recovery,) = sit.pl.assessment(adata, scores="recovery", show=False)
    assert recovery.get_yticklabels()[1].get_text() == f"{table.index[1]}\n(no gain)"
    assert [text.get_fontweight() for text in recovery.texts[:2]] == ["normal", "bold"]


def test_a_negative_recovery_is_marked_under_any_verdict(adata):
    adata = adata.copy()
    table = adata.uns["assessment"]["scores"]
    table.loc[table.index[1], ["verdict", "recovery"]] = "biased", -0.5
    (recovery,) = sit.pl.assessment(adata, scores="recovery", show=False)
    assert [text.get_fontweight() for text in recovery.texts[:2]] == ["normal", "bold"]


def test_assessment(adata):
    recovery, bias, *_ = sit.pl.assessment(adata, show=False)
    table = adata.uns["assessment"]["scores"]
    assert [bar.get_width() for bar in recovery.containers[0]] == list(table["recovery"])
    assert [label.get_text().split("\n")[0] for label in recovery.get_yticklabels()] == list(table.index)
    assert [text.get_fontweight() for text in bias.texts] == ["normal", "normal", "bold"]


def test_network(adata):
    attach_ring(adata)
    adata.varp["gene_network"][5, 4] = -0.7
    panel = sit.pl.network(adata, f"{ODD}5", n_genes=1, show=False)
    left = {text.get_text() for text in panel.texts if text.get_position()[0] < -1}
    assert left == {f"{ODD}4  (-0.70)", "Predicted by (1 of 2)"}
    assert f"{ODD}4  (+0.30)" in texts(panel)


def test_methods_compared(adata):
    scores = pd.DataFrame(np.random.default_rng(0).random((adata.n_vars, 2)), adata.var_names, [ODD, "control"])
    adata.varm["best_method_scores"] = scores.assign(idle=np.nan)
    adata.var["best_method"] = pd.Categorical([ODD] * 30 + [None] * (adata.n_vars - 30))
    adata.uns["best_method"] = {"params": {"criterion": "error"}}
    wins, boxes = sit.pl.methods_compared(adata, palette="Set2", show=False)
    assert [bar.get_width() for bar in wins.patches] == [30, 0, 0]
    assert boxes.patches[0].get_x() == pytest.approx(scores[ODD][adata.var["best_method"].notna()].quantile(0.25))
    assert texts(boxes) == ["30 genes", "not scored", "30 genes"]
    assert "lower" in boxes.get_xlabel()


def test_dropout_test(adata):
    sit.tl.dropout_test(adata)
    panel = sit.pl.dropout_test(adata, show=False)
    assert sum(bar.get_height() for bar in panel.patches) == (adata.var["dropout_test_class"] != "not tested").sum()

    name = adata.obs["label"].iloc[-1]
    sit.tl.dropout_test(alone := adata[adata.obs["label"] == name].copy())
    sit.tl.dropout_test(adata, batch_key="label")
    one, other = sit.pl.dropout_test(adata, batch=name, show=False), sit.pl.dropout_test(alone, show=False)
    assert [bar.get_height() for bar in one.patches] == [bar.get_height() for bar in other.patches]
    np.testing.assert_array_equal(one.lines[0].get_xdata(), other.lines[0].get_xdata())
    with pytest.raises(ValueError, match="batch="):
        sit.pl.dropout_test(adata)


def test_subspace_stability(adata):
    sit.tl.gene_subspaces(adata, mask_var=adata.var_names[:90], n_perturbations=3)
    line, chosen = sit.pl.subspace_stability(adata, show=False).lines
    np.testing.assert_array_equal(line.get_ydata(), adata.uns["subspace"]["stability"])
    assert list(chosen.get_xdata()) == [adata.uns["subspace"]["k"]]


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        ("genes", {"names": "nope"}, "Unknown genes"),
        ("genes", {"names": f"{ODD}0", "basis": "tsne"}, "'tsne'.*'X_umap'"),
        ("genes", {"names": f"{ODD}0", "key": "nope"}, "'nope'.*'imputed'"),
        ("assessment", {"key": "imputed"}, "tl.assess"),
        ("network", {"gene": f"{ODD}0"}, "tl.add_network"),
        ("methods_compared", {}, "tl.evaluate_methods"),
        ("dropout_test", {}, "tl.dropout_test"),
        ("subspace_stability", {}, "tl.gene_subspaces"),
    ],
)
def test_what_is_missing_is_named(adata, plot, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(sit.pl, plot)(adata, **options)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_stands_alone_and_names_stay_text(adata):
    page, record = Page(report_html(adata, f"{ODD} title")), adata.uns["assessment"]
    best = record["genes"].iloc[0]
    assert {f"{ODD} title", ODD, *record["reasons"], best["gene"], best["highest_in"]} <= {*page.texts}
    assert any(text.startswith(f"{ODD} helps on these data") for text in page.texts)
    assert not page.tags & {"i", "script", "link"}
    assert len(page.sources) == 2
    for source in page.sources:
        image = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert ODD in list(image.itertext())
    assert not plt.get_fignums()


def test_the_report_is_the_same_from_a_file(tmp_path):
    sit.tl.assess(adata := noise())
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "a.h5ad")
    page = report_html(adata, "noise")
    assert "nothing to gain" in page
    assert report_html(ad.read_h5ad(tmp_path / "a.h5ad"), "noise") == page


def test_genes_of_umis_joined_to_reads():
    counts = dense(cell_types((200, 150, 100), n_genes=300).X)
    reads = np.ceil(counts * np.random.default_rng(0).gamma(3, 20, counts.shape))
    joined = as_adata(np.vstack([counts, reads]), obsm={"X_umap": np.c_[np.arange(900.0), np.zeros(900)]})
    joined.obs["protocol"] = np.repeat(["10x", "plate"], 450)
    sit.pp.impute(joined, batch_key="protocol")
    expected = np.log1p(joined.layers["imputed"][:, 3] * 1e4 / joined.X.sum(1))
    np.testing.assert_allclose(drawn(sit.pl.genes(joined, "gene3", show=False)[1, 0]), expected, rtol=1e-4)
