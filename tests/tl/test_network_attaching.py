"""tl.add_network and datasets.adimpute_network."""

import gzip
import hashlib
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import cell_types, dense

import scimpute_tools as sit
from scimpute_tools._anndata.network.attached import attached_weights

GENES = ["CD4", "NA", "HLA-A", "007"]
TEXT = "source,target,weight\nCD4,NA,0.5\nHLA-A,NA,-1.25\n007,CD4,2\nABSENT,HLA-A,1\n"
WEIGHTS = [[0, 0, 0, 2], [0.5, 0, -1.25, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
EDGES = pd.DataFrame([line.split(",") for line in TEXT.split()[1:]], columns=["source", "target", "weight"])
EDGES["weight"] = EDGES["weight"].astype(float)


def named(genes=GENES, **columns):
    adata = ad.AnnData(
        np.ones((3, len(genes)), np.float32), var=pd.DataFrame(columns, index=map(str, range(len(genes))))
    )
    adata.var_names = genes
    return adata


def attached(network, adata=None, **options):
    result = sit.tl.add_network(named() if adata is None else adata, network, copy=True, **options)
    return dense(result.varp["gene_network"]).tolist()


def test_edges_are_matched_and_counted():
    sit.tl.add_network(adata := named(), EDGES)
    assert dense(attached_weights(adata)).tolist() == WEIGHTS
    assert list(adata.var["gene_network_target"]) == [True, True, True, False]
    record = adata.uns["gene_network"]
    assert [record[name] for name in ("n_genes", "n_genes_given", "n_edges", "n_edges_given")] == [4, 5, 3, 4]
    assert attached(adata, named(GENES[::-1])) == np.flip(WEIGHTS).tolist()
    assert attached_weights(named()) is None


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\ufeff" + TEXT,
        TEXT.replace(",", ";"),
        TEXT.replace(",", ";").replace(".", ","),
        TEXT.replace(",", "\t"),
        TEXT.replace(",", " , "),
        TEXT.replace("source,target,weight", 'SOURCE,"Target",Weight'),
        "\nMy network\n" + TEXT.replace("\n", "\n\n,,\n"),
        EDGES[["weight", "target", "source"]].to_csv(),
    ],
)
def test_tables_as_users_save_them(text, tmp_path):
    (tmp_path / "edges.csv").write_bytes(text.encode())
    (tmp_path / "edges.csv.gz").write_bytes(gzip.compress(text.encode()))
    assert attached(tmp_path / "edges.csv") == attached(str(tmp_path / "edges.csv.gz")) == WEIGHTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TEXT.replace("source", "from").encode(), "no header.*'from,target"),
        ("a.csv", TEXT.encode("utf-16"), "UTF-8"),
        ("a.csv", TEXT.replace("007", "CD4\0").encode(), "NUL"),
        ("a.csv", TEXT.replace("0.5", "high").encode(), "line 2 is 'high'"),
        ("a.csv", TEXT.replace("0.5", "inf").encode(), "line 2 is 'inf'"),
        ("a.csv", TEXT.replace("0.5", "0,5").encode(), "more fields in line 2"),
        ("a.csv", TEXT.replace("007", "").encode(), "line 4 has no source"),
        ("a.csv", b"source;target;weight\nCD4;NA;1,234", "'1,234'"),
        ("a.csv", b"source,target,weight\n", "no edges"),
        ("a.csv", b"source,target,weight\nCD4,CD4,1", "no edge between"),
        ("a.csv.gz", TEXT.encode(), "gzip"),
        ("a.h5ad", TEXT.encode(), "not an h5ad"),
        ("a.rda", TEXT.encode(), "R data file"),
    ],
)
def test_a_bad_file_is_explained(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        sit.tl.add_network(adata := named(), tmp_path / name)
    assert not adata.varp


def test_case_is_ignored_only_where_no_name_is_exact():
    assert attached(EDGES, named(["Cd4", "Na", "Hla-a", "007"])) == WEIGHTS
    assert attached(EDGES, named(["Cd4", *GENES])) == np.pad(WEIGHTS, (1, 0)).tolist()


def test_gene_symbols_and_the_advice_to_use_them():
    adata = named([f"ENSG{i}" for i in range(5)], symbol=pd.Categorical([*GENES, None]), mean=range(5))
    with pytest.raises(ValueError, match=r"Only 0 of.*gene_symbols='symbol' would match 4\.$"):
        sit.tl.add_network(adata, EDGES)
    assert attached(EDGES, adata, gene_symbols="symbol") == np.pad(WEIGHTS, (0, 1)).tolist()


def test_duplicates():
    assert (
        attached(EDGES, named(list("abcde"), s=[*GENES, "CD4"]), gene_symbols="s") == np.pad(WEIGHTS, (0, 1)).tolist()
    )
    antibody_first = named(
        list("abcde"), s=["CD4", *GENES], feature_types=["Antibody Capture"] + ["Gene Expression"] * 4
    )
    assert attached(EDGES, antibody_first, gene_symbols="s") == np.pad(WEIGHTS, (1, 0)).tolist()
    assert attached(pd.concat([EDGES, EDGES])) == WEIGHTS
    with pytest.warns(sit.ImputationWarning, match="several weights"):
        assert attached(pd.concat([EDGES.assign(weight=0), EDGES.assign(weight=2 * EDGES["weight"])])) == WEIGHTS


def test_a_later_subset_is_reported_when_it_costs_predictors():
    adata = cell_types()
    sit.tl.add_network(adata, pd.DataFrame({"source": ["gene0", "gene1"], "target": "gene2", "weight": 0.3}))
    sit.pp.network(adata[:, :60][:, ::-1].copy(), dropouts="all")
    with pytest.warns(sit.ImputationWarning, match="1 of the remaining genes have lost 1 predictors"):
        sit.pp.network(adata[:, 1:].copy(), dropouts="all")


def test_a_view_does_not_write_through():
    parent = named()
    sit.tl.add_network(view := parent[:2], EDGES)
    assert dense(view.varp["gene_network"]).tolist() == WEIGHTS
    assert (len(parent.varp), len(parent.uns), parent.var.shape[1]) == (0, 0, 0)


def test_the_published_file(shared):
    adata = ad.read_h5ad(shared / "data/bulk_gtex_tcga.h5ad")
    sit.tl.add_network(adata, shared / "data/network.coefficients.rda")
    sit.tl.score_network(adata)
    assert adata.uns["gene_network"]["n_edges_given"] == 140_828
    assert adata.varp["gene_network"][:, adata.var_names.get_loc("HLA-DRA")].nnz > 0
    assert adata.uns["network_score"]["median_correlation"] == pytest.approx(0.50, abs=0.02)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A file, and its address on a server of our own."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (file := tmp_path / "served.rda").write_bytes(b"a network")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield file, f"http://127.0.0.1:{server.server_port}/served.rda"
        server.shutdown()


def test_the_download_is_cached(served, tmp_path, monkeypatch):
    file, url = served
    monkeypatch.setattr("scimpute_tools.datasets._real.SHA256", hashlib.sha256(b"a network").hexdigest())
    path = sit.datasets.adimpute_network(url=url, cache_dir=tmp_path / "cache")
    file.unlink()
    assert sit.datasets.adimpute_network(url=url, cache_dir=tmp_path / "cache") == path
    assert path.read_bytes() == b"a network"


@pytest.mark.slow
def test_only_the_published_file_passes_the_hash(served, tmp_path, request):
    file, url = served
    with pytest.raises(OSError, match="SHA256 hash"):
        sit.datasets.adimpute_network(url=url, cache_dir=tmp_path / "cache")
    assert not list((tmp_path / "cache").iterdir())
    file.write_bytes((request.getfixturevalue("shared") / "data/network.coefficients.rda").read_bytes())
    path = sit.datasets.adimpute_network(url=url, cache_dir=tmp_path / "cache")
    assert np.any(attached(path, named(["HLA-DRA", "HLA-DRB1", "CD74"])))


def test_offline_it_says_how_to_pass_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"pass its path: tl\.add_network"):
            sit.datasets.adimpute_network(url=f"http://127.0.0.1:{deaf.getsockname()[1]}/", cache_dir=tmp_path)
