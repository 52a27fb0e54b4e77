"""The output is the input with just the changes, in a form that other readers open."""

import errno
import os
import sys
import threading
import time
from contextlib import contextmanager

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from file_helpers import assert_result_of, imputed, refusal, stored
from helpers import cell_types, command, dense, read, write

import scimpute_tools as sit
from scimpute_tools._io import matrices, sinks
from scimpute_tools._io.opening import opened
from scimpute_tools._io.output import drafting
from scimpute_tools._io.sinks import FileSink


@contextmanager
def edited(source, output, options=None, **further):
    with drafting(output, False) as draft, opened(source) as file:
        adata = file.data(options or {}, "mine", **further)
        with FileSink(file, draft, "auto") as sink, sink.recording(adata):
            yield adata


def with_earlier_results():
    adata = cell_types()
    for name in ("mine_old", "mine_kept", "mine_new", "theirs"):
        adata.obs[name], adata.var[name] = np.arange(adata.n_obs), np.arange(adata.n_vars)
        adata.obsm[name], adata.varm[name] = np.ones((adata.n_obs, 2)), adata.var[["marker_of"]].copy()
        adata.varp[name], adata.uns[name] = sp.eye(adata.n_vars, format="csr"), {"n": 1}
        adata.layers[name] = adata.X.copy()
    adata.obsm["X_mine"] = np.ones((adata.n_obs, 2))
    return adata


def change(adata):
    for slot in (adata.obs, adata.var, adata.obsm, adata.varm, adata.varp, adata.uns, adata.layers):
        del slot["mine_old"]
    del adata.obsm["X_mine"]
    adata.obs["mine_new"], adata.var["mine_new"] = 0.5, "word"
    adata.obs["added"] = pd.Categorical(["a", None] * (adata.n_obs // 2))
    adata.obsm["mine_new"] = adata.obsm["mine_new"] * 7
    adata.uns["mine_new"] = {"n": 2}
    adata.varp["mine_new"] = adata.varp["mine_kept"] * 2
    adata.varm["added"] = pd.DataFrame({"text": "word"}, index=adata.var_names)
    adata.var = adata.var.copy()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("compat", [None, "0.14"])
def test_changes_of_every_slot_reach_the_file(suffix, compat, tmp_path):
    expected = with_earlier_results()
    source = write(expected, tmp_path / f"in.{suffix}")
    if compat:
        pytest.importorskip("anndata", minversion=compat)
        getattr(expected, f"write_{suffix}")(source, compat=compat)
    with edited(source, tmp_path / f"out.{suffix}") as adata:
        assert not {"theirs", "label"} & {*adata.obs, *adata.obsm, *adata.varm, *adata.varp, *adata.uns}
        change(adata)
    change(expected)
    result = read(tmp_path / f"out.{suffix}")
    assert (result.obs.to_csv(), result.var.to_csv()) == (expected.obs.to_csv(), expected.var.to_csv())
    assert dict(result.uns) == dict(expected.uns)
    for slot in ("obsm", "varm", "varp", "layers"):
        assert set(getattr(result, slot)) == set(getattr(expected, slot))
        for name, value in getattr(expected, slot).items():
            np.testing.assert_array_equal(dense(getattr(result, slot)[name]), dense(value))


def test_nothing_else_is_written(tmp_path):
    source = write(with_earlier_results(), tmp_path / "in.h5ad")
    with h5py.File(source, "a") as file:  # a mark that an element loses if it is written again
        file.visititems(lambda name, element: element.attrs.create("mark", 1))
    with edited(source, tmp_path / "out.h5ad", {"batch_key": "label"}) as adata:
        change(adata)
    before, after = stored(source), stored(tmp_path / "out.h5ad")
    touched = {"/".join(name.split("/")[:2]) for name in {*before, *after} if before.get(name) != after.get(name)}
    assert touched == {
        *(f"{slot}/mine_old" for slot in ("obs", "var", "obsm", "varm", "varp", "uns", "layers")),
        *(f"{slot}/mine_new" for slot in ("obs", "var", "obsm", "varp", "uns")),
        *("obs", "var", "obs/added", "varm/added", "obsm/X_mine"),
    }


@pytest.mark.parametrize("n_pieces", [0, 2])
def test_the_copy_goes_on_where_the_kernel_gives_up(n_pieces, tmp_path, monkeypatch):
    source, pieces = write(cell_types(), tmp_path / "in.h5ad"), iter(range(n_pieces))

    def copy_some(old, new, n_bytes):
        if next(pieces, None) is None:
            raise OSError(errno.EXDEV, "another file system")
        return os.write(new, os.read(old, n_bytes))

    monkeypatch.setattr(sinks, "COPY_BYTES", 5000)
    monkeypatch.setattr(os, "copy_file_range", copy_some, raising=False)
    with edited(source, tmp_path / "out.h5ad"):
        pass
    assert stored(tmp_path / "out.h5ad") == stored(source)


def test_the_input_is_copied_during_the_work_and_no_longer_once_that_fails(tmp_path, monkeypatch):
    source, begun, calls = write(cell_types(), tmp_path / "in.h5ad"), threading.Event(), []

    def copy_slowly(*arguments):
        calls.append(begun.set())
        time.sleep(0.01)
        return len(calls) < 1000

    monkeypatch.setattr(os, "copy_file_range", copy_slowly, raising=False)
    with pytest.raises(ValueError, match="begun: True"), edited(source, tmp_path / "out.h5ad"):
        raise ValueError(f"begun: {begun.wait(10)}")
    assert len(calls) < 1000
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("in_memory", [False, True])
def test_use_raw(in_memory, tmp_path):
    counts = cell_types()
    adata = counts[:, :50].copy()
    adata.raw = counts
    source = write(adata, tmp_path / "in.h5ad")
    with edited(source, tmp_path / "out.h5ad", {"use_raw": True}, in_memory=in_memory) as data:
        assert (sp.issparse(data.raw.X), sp.issparse(data.X)) == (in_memory, False)
        assert list(data.raw.var_names) == list(counts.var_names)
        np.testing.assert_array_equal(dense(data.raw.X[:]), dense(counts.X))
    assert stored(tmp_path / "out.h5ad") == stored(source)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["impute", "ensemble"])
def test_only_encodings_that_old_readers_know(method, tmp_path):
    (source := tmp_path / "in.csv").write_text(cell_types().to_df().T.to_csv())
    assert command("impute", source, tmp_path / "out.zarr", "--method", method) == 0
    assert command("impute", tmp_path / "out.zarr", tmp_path / "out.h5ad", "--method", "baseline") == 0
    kinds = {attributes.get("encoding-type") for attributes, _ in stored(tmp_path / "out.h5ad").values()}
    assert "string-array" in kinds
    assert not kinds & {"null", "nullable-string-array"}


def test_records_hold_no_none():
    record = sit.pp.baseline(cell_types(), copy=True).uns["baseline"]
    assert record["params"]["scale"] == "auto"
    assert not any(value is None for value in [*record.values(), *record["params"].values()])


@pytest.mark.slow
def test_qc_metrics_of_the_layer(tmp_path):
    import scanpy as sc

    result = imputed(write(cell_types(), tmp_path / "in.h5ad"), tmp_path)
    with h5py.File(tmp_path / "out.h5ad") as file:
        assert file["layers/baseline/indices"].dtype == file["layers/baseline/indptr"].dtype == np.int32
    cells, _ = sc.pp.calculate_qc_metrics(result, layer="baseline", percent_top=[10])
    np.testing.assert_allclose(cells["total_counts"], dense(result.layers["baseline"]).sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("expected", [10, 10**6])
@pytest.mark.parametrize("opener", [h5py.File, zarr.open_group])
def test_indices_widen_with_the_offsets(opener, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "NARROW_ENTRIES", 3000)
    matrix, root = cell_types().X, opener(tmp_path / "store", mode="w")
    blocks = [matrix[:30], matrix[30:90], matrix[90:]]
    matrices.write_blocks(root, "X", blocks, matrix.shape, matrix.dtype, expected, "auto")
    assert root["X/indices"].dtype == root["X/indptr"].dtype == np.int64
    assert (ad.io.read_elem(root["X"]) != matrix).nnz == 0


@pytest.mark.parametrize(
    ("given", "choice", "expected"),
    [
        (None, "auto", None),
        ("gzip", "auto", "gzip"),
        ("lzf", "auto", "lzf"),
        ("gzip", "none", None),
        (None, "gzip", "gzip"),
    ],
)
@pytest.mark.slow
@pytest.mark.parametrize("method", ["baseline", "denoise", "scrabble"])
def test_compression_in_h5ad(given, choice, expected, method, tmp_path, small_blocks):
    adata = cell_types()
    adata.write_h5ad(tmp_path / "in.h5ad", compression=given)
    result = imputed(tmp_path / "in.h5ad", tmp_path, "--compression", choice, "--method", method, "--key-added", "new")
    getattr(sit.pp, method)(adata, key_added="new")
    np.testing.assert_allclose(dense(result.layers["new"]), dense(adata.layers["new"]), rtol=1e-4)
    with h5py.File(tmp_path / "out.h5ad") as file:
        assert file.get("layers/new/data", file["layers/new"]).compression == expected


@pytest.mark.slow
@pytest.mark.parametrize("given", ["h5ad", "zarr"])
@pytest.mark.parametrize("choice", ["none", "gzip", "zstd"])
def test_compression_in_zarr(given, choice, tmp_path, capsys):
    source = write(cell_types(), tmp_path / f"in.{given}")
    assert command("impute", source, tmp_path / "out.zarr", "--compression", "lzf") == 1
    assert "Pass --compression zstd" in capsys.readouterr().err
    assert_result_of(cell_types(), imputed(source, tmp_path, "--compression", choice, suffix="zarr"))
    codecs = zarr.open_array(tmp_path / "out.zarr/layers/baseline/data").compressors
    assert [type(codec).__name__.lower()[:4] for codec in codecs] == [choice] * (choice != "none")


def test_zstd_in_h5ad(tmp_path, capsys, monkeypatch):
    plugin, source = pytest.importorskip("hdf5plugin"), write(cell_types(), tmp_path / "in.h5ad")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "hdf5plugin", None)
        assert "pip install hdf5plugin" in refusal(source, tmp_path, capsys, "--compression", "zstd")
    assert_result_of(cell_types(), imputed(source, tmp_path, "--compression", "zstd"))
    with h5py.File(tmp_path / "out.h5ad") as file:
        assert file["layers/baseline/data"].id.get_create_plist().get_filter_by_id(plugin.FILTERS["zstd"])
