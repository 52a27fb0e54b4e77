"""The genes that the report of `scimpute-tools assess` draws."""

import re
from html import escape

import numpy as np
import pandas as pd
import pytest
from assess_helpers import noise, on_scale, typed
from helpers import command, dense, write

import scimpute_tools as sit

ODD = r"$\x{$<i>&ü"


@pytest.fixture
def drawn(monkeypatch):
    """What the report hands to the plot."""
    samples, plot = [], sit.pl.genes
    monkeypatch.setattr(sit.pl, "genes", lambda data, *a, **k: (samples.append(data), plot(data, *a, **k)))
    return samples


def report(adata, folder, *words, suffix="h5ad"):
    assert command("assess", write(adata, folder / f"in.{suffix}"), "--report", folder / "r.html", *words) == 0
    page = (folder / "r.html").read_text(encoding="utf-8")
    return page, dict(re.findall("<figcaption><h3>(.*?)</h3>(.*?)</figcaption><img", page))


def test_the_best_genes_are_drawn_without_an_embedding(tmp_path, drawn):
    page, captions = report(adata := typed(), tmp_path)
    assert len(captions) == 6
    assert (adata.var["marker_of"][list(captions)] >= 0).all()
    assert all(caption.startswith("Imputed: it varies") for caption in captions.values())
    assert "principal components" in page
    points = pd.DataFrame(drawn[0].obsm["X_shown"])
    assert (points.groupby(adata.obs["label"].to_numpy()).var().mean() < 0.2 * points.var()).all()


def test_own_genes_say_what_happened_to_them_and_stay_text(tmp_path):
    adata = typed()
    adata.X = dense(adata.X) * (np.arange(adata.n_vars) != 399)
    adata.var["symbol"] = [ODD, *adata.var_names[1:]]
    page, captions = report(adata, tmp_path, "--gene-symbols", "symbol", "--genes", ODD, "gene300", "gene399")
    sit.pp.impute(adata)
    zeros = adata.X[:, 0] == 0
    assert f"{np.count_nonzero(adata.layers['imputed'][zeros, 0])} of {zeros.sum()}." in captions[escape(ODD)]
    assert captions["gene300"].startswith("Not imputed: it does not vary")
    assert captions["gene399"].startswith("Not imputed: none of these cells")
    assert "<i>" not in page


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "words"), [("h5ad", []), ("zarr", ["--basis", "mine"])])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_large_file_is_sampled_with_its_embedding(suffix, words, tmp_path, drawn):
    adata = on_scale(typed(), "logged")
    points = np.c_[np.arange(adata.n_obs), np.where(np.arange(adata.n_obs) % 9, 1, np.nan)]
    adata.obsm["X_pca"] = np.zeros((adata.n_obs, 5))
    adata.obsm["X_mine" if words else "X_umap"] = pd.DataFrame(points, adata.obs_names, ["x", "y"]) if words else points
    page, _ = report(adata, tmp_path, "--option", "n_cells=200", "--genes", "gene0", *words, suffix=suffix)
    rows = drawn[0].obsm["X_shown"][:, 0].astype(int)
    assert 150 < len(rows) < 200
    np.testing.assert_array_equal(dense(drawn[0].X), dense(adata.X)[rows])
    assert f"{len(rows)} of the 450 cells" in page


@pytest.mark.slow
def test_genes_that_only_raw_has(tmp_path):
    adata = typed()
    adata.raw = adata
    _, captions = report(adata[:, 100:].copy(), tmp_path, "--use-raw", "--genes", "gene0")
    assert captions["gene0"].startswith("Imputed")


def test_noise_has_no_best_genes(tmp_path):
    assert "before and after" not in report(noise(), tmp_path)[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--genes", "nope"], "no such gene"),
        (["--genes", ",".join(f"gene{number}" for number in range(25))], "1 to 24"),
        (["--basis", "umap"], "'umap'"),
    ],
)
def test_mistakes_are_refused_before_the_work(words, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("scimpute_tools.tl._assess.start", None)
    source = write(typed(), tmp_path / "in.h5ad")
    assert command("assess", source, "--report", tmp_path / "r.html", *words) == 1
    assert message in capsys.readouterr().err
    assert command("assess", source, *words) == 1
    assert "--report" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
