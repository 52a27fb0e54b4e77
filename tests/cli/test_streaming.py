"""From file to file, on dask and on a cluster: the same result."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from contract_setup import OPTIONS, PREPARE
from distributed import Client, LocalCluster
from helpers import as_adata, cell_types, command, dense, read, write

import scimpute_tools as sit
from scimpute_tools._engine.disk import DiskMatrix
from scimpute_tools._io.matrices import write_blocks
from scimpute_tools._table import METHODS

STREAMING = [name for name, method in METHODS.items() if not method.whole_matrix]


def full_of_things(form):
    adata = cell_types((200, 150, 100))
    adata.X = form(dense(adata.X))
    adata.obs["note"] = pd.array([None, *"x" * (adata.n_obs - 1)], dtype="string")
    adata.obsm["map"] = np.arange(2.0 * adata.n_obs).reshape(-1, 2)
    adata.obsm["table"] = adata.obs[["label"]]
    adata.obsp["graph"] = sp.eye(adata.n_obs, format="csr")
    adata.layers["empty"] = sp.csr_matrix(adata.shape, dtype=np.float32)
    adata.uns["nested"] = {"words": ["a", "ü"], "number": 3, "nothing": None, "flag": True, "empty": {}}
    adata.raw = adata.copy()
    return adata


@pytest.mark.slow
@pytest.mark.parametrize("form", [sp.csr_matrix, sp.csc_matrix, np.array])
@pytest.mark.parametrize(("source", "target"), [(a, b) for a in ("h5ad", "zarr") for b in ("h5ad", "zarr")])
def test_the_output_holds_the_input_and_the_result(form, source, target, tmp_path, small_blocks):
    adata = full_of_things(form)
    assert command("impute", write(adata, tmp_path / f"in.{source}"), tmp_path / f"out.{target}") == 0
    original, result = read(tmp_path / f"in.{source}"), read(tmp_path / f"out.{target}")
    sit.pp.impute(adata)
    assert type(result.layers["imputed"]) is type(adata.layers["imputed"])
    np.testing.assert_array_equal(dense(result.layers["imputed"]), dense(adata.layers["imputed"]))
    assert result.uns["imputed"]["n_filled"] == adata.uns["imputed"]["n_filled"]
    for part in (lambda a: a.X, lambda a: a.raw.X, lambda a: a.layers["empty"], lambda a: a.obsp["graph"]):
        assert type(part(result)) is type(part(original))
        np.testing.assert_array_equal(dense(part(result)), dense(part(original)))
    pd.testing.assert_frame_equal(result.obs, original.obs)
    pd.testing.assert_frame_equal(result.obsm["table"], original.obsm["table"])
    np.testing.assert_array_equal(result.obsm["map"], original.obsm["map"])
    np.testing.assert_equal(result.uns["nested"], original.uns["nested"])


def test_many_interleaved_groups(tmp_path, small_blocks):
    adata = cell_types((400, 300, 300))
    adata.obs["batch"] = (np.arange(adata.n_obs) % 10).astype(str)
    assert command("impute", write(adata, tmp_path / "in.h5ad"), tmp_path / "out.h5ad", "--batch-key", "batch") == 0
    sit.pp.impute(adata, batch_key="batch")
    np.testing.assert_array_equal(dense(read(tmp_path / "out.h5ad").layers["imputed"]), dense(adata.layers["imputed"]))


@pytest.mark.parametrize("form", [sp.csr_matrix, np.array])
def test_backed(form, tmp_path):
    adata = full_of_things(form)
    backed = ad.read_h5ad(write(adata, tmp_path / "in.h5ad"), backed="r")
    sit.pp.impute(adata)
    copied = sit.pp.impute(backed, copy=True)
    sit.pp.impute(backed)
    for result in (copied, backed):
        np.testing.assert_array_equal(dense(result.layers["imputed"]), dense(adata.layers["imputed"]))


def test_backed_csc_is_refused(tmp_path):
    with pytest.raises(ValueError, match="to_memory"):
        sit.pp.impute(ad.read_h5ad(write(full_of_things(sp.csc_matrix), tmp_path / "in.h5ad"), backed="r"))


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, env={"NUMBA_THREADING_LAYER": "workqueue"}, **options) as made:
        yield made


@pytest.mark.slow
@pytest.mark.parametrize("name", STREAMING)
def test_every_route_gives_the_same_result(name, cluster, tmp_path, small_blocks):
    adata, key, options = cell_types((200, 150, 100)), METHODS[name].key, OPTIONS.get(name, {})
    PREPARE.get(name, lambda adata: None)(adata)
    function = getattr(sit.pp, name)
    expected = function(adata, copy=True, **options)
    words = [word for item in options.items() for word in ("--option", "{}={}".format(*item))]
    words += ["--method", name, "--scheduler", cluster.scheduler_address]
    assert command("impute", write(adata, tmp_path / "in.zarr"), tmp_path / "out.zarr", *words) == 0
    streamed = read(tmp_path / "out.zarr")
    assert streamed.uns[key]["n_filled"] == expected.uns[key]["n_filled"]
    adata.X = da.from_array(adata.X, chunks=(100, -1), asarray=False)
    on_threads = dense(function(adata, copy=True, **options).layers[key])
    with Client(cluster):
        on_cluster = dense(function(adata, copy=True, **options).layers[key])
    for result in (dense(streamed.layers[key]), on_threads, on_cluster):
        np.testing.assert_allclose(result, dense(expected.layers[key]), rtol=1e-4)


@pytest.mark.slow
def test_a_worker_may_die(cluster, tmp_path, small_blocks):
    adata = cell_types((3000, 2000, 1000))
    source = write(adata, tmp_path / "in.zarr")
    with Client(cluster, set_as_default=False) as client:
        victim = next(iter(client.run(os.getpid).values()))

    def kill_once_blocks_are_being_written():
        for _ in range(30_000):
            if any(tmp_path.glob(".*.partial/data*.npy")):
                return os.kill(victim, signal.SIGKILL)
            time.sleep(0.002)
        raise TimeoutError

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_once_blocks_are_being_written)
        assert command("impute", source, tmp_path / "out.zarr", "--scheduler", cluster.scheduler_address) == 0
        killing.result()
    sit.pp.impute(adata)
    np.testing.assert_array_equal(dense(read(tmp_path / "out.zarr").layers["imputed"]), dense(adata.layers["imputed"]))


@pytest.mark.slow
def test_dask_threads_and_a_fork_under_numbas_workqueue():
    script = """
import os, dask.array as da, numpy as np, scimpute_tools as sit
adata = sit.datasets.pbmc68k_counts()
expected = sit.pp.impute(adata, copy=True).layers["imputed"].toarray()
if os.fork() == 0:
    os._exit(int((sit.pp.impute(adata, copy=True).layers["imputed"].toarray() != expected).any()))
assert os.wait()[1] == 0
adata.X = da.from_array(adata.X.toarray(), chunks=50)
sit.pp.impute(adata)
np.testing.assert_array_equal(adata.layers["imputed"].compute(scheduler="threads", num_workers=4), expected)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"})


def test_offsets_and_counts_past_32_bits(tmp_path, monkeypatch):
    """All blocks but the last only claim to hold values, so that the file has a hole in their place."""

    class Hollow:
        nnz, indptr = 60_000 * 2**14, np.arange(2**14 + 1, dtype=np.int32) * 60_000
        data = indices = np.empty(0, np.float32)

    store = h5py.Dataset.__setitem__
    monkeypatch.setattr(h5py.Dataset, "__setitem__", lambda self, at, new: store(self, at, new) if len(new) else None)
    last = sp.random(5, 60_000, density=0.01, format="csr", dtype=np.float32, random_state=0)
    shape = (3 * 2**14 + 5, 60_000)
    with h5py.File(tmp_path / "large.h5", "w") as file:
        write_blocks(file, "X", [Hollow] * 3 + [last], shape, last.dtype, 3 * Hollow.nnz, "auto")
        assert file["X/indptr"][-1] == len(file["X/data"]) == 3 * Hollow.nnz + last.nnz > 2**31
        assert (DiskMatrix(file["X"]).take(np.arange(shape[0] - 5, shape[0])) != last).nnz == 0
        assert (ad.io.sparse_dataset(file["X"])[shape[0] - 5 :] != last).nnz == 0


@pytest.mark.slow
def test_a_rare_type_at_the_end_of_200_000_cells():
    rng = np.random.default_rng(0)
    n_cells, n_rare, n_markers = 200_000, 200, 20
    rates = rng.lognormal(-2.5, 1, 300) * rng.choice([1, 5], (4, 300), p=[0.85, 0.15])
    rates[:, :n_markers] = 0.002
    rates[3, :n_markers] = 1.0
    kind = np.r_[rng.integers(3, size=n_cells - n_rare), np.full(n_rare, 3)]
    blocks = [rng.poisson(rates[part] * rng.lognormal(0, 0.3, (len(part), 1))) for part in np.split(kind, 20)]
    adata = as_adata(sp.vstack([sp.csr_matrix(block, dtype=np.float32) for block in blocks]))
    sit.pp.impute(adata, mask_var=np.arange(300) < n_markers)
    zero, filled = dense(adata.X[:, :n_markers]) == 0, dense(adata.layers["imputed"][:, :n_markers]) > 0
    assert filled[-n_rare:][zero[-n_rare:]].mean() > 0.9
    assert filled[:-n_rare][zero[:-n_rare]].mean() < 0.002
    assert Counter(adata.var["imputed_status"])["imputed"] == n_markers
    assert adata.uns["imputed"]["n_cells_fitted"] == pytest.approx(20_000, abs=5)  # copies count once
