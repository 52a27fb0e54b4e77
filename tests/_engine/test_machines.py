"""Cluster jobs, containers, full quotas and Windows."""

import os
import subprocess
import sys

import proclimits
import psutil
import pytest
from helpers import cell_types, command, write

from scimpute_tools._engine.memory import available_memory
from scimpute_tools._numerics.workers import Workers

HEADROOM = 100 * 2**20


@pytest.fixture(params=[1, 2])
def slurm_job(request, tmp_path, monkeypatch):
    """Cgroups of each version, with the limits on the job and the process in a step below it. Cached files fill it."""
    if sys.platform != "linux":
        pytest.skip("cgroups are Linux's")
    limit = psutil.Process().memory_info().rss + HEADROOM
    stat = "inactive_file 0\ntotal_inactive_file 0\nfile_dirty 0\ntotal_dirty 0"
    if request.param == 2:
        mount, own = "cgroup2 cgroup2 rw", "0::"
        files = {
            "memory.max": (limit, "max"),
            "cpu.max": ("50000 100000", "max 100000"),
            "memory.current": (limit,) * 2,
        }
    else:
        mount, own = "cgroup cgroup rw,memory,cpu", "3:memory,cpu:"
        files = {
            "memory.limit_in_bytes": (limit, 2**63 - 4096),
            "memory.usage_in_bytes": (limit, limit),
            "cpu.cfs_quota_us": (50_000, -1),
            "cpu.cfs_period_us": (100_000, 100_000),
        }
    (step := tmp_path / "cgroup/slurm/job_1/step_0").mkdir(parents=True)
    for name, values in (files | {"memory.stat": (stat, stat)}).items():
        for folder, value in zip([step.parent, step], values, strict=True):
            (folder / name).write_text(f"{value}\n")
    for name, text in [
        ("CGROUP", f"{own}/slurm/job_1/step_0"),
        ("MOUNTINFO", f"1 0 0:1 / {tmp_path}/cgroup rw - {mount}"),
    ]:
        (tmp_path / f"{name}.txt").write_text(text + "\n")
        monkeypatch.setattr(f"proclimits._cgroup._PROC_SELF_{name}", tmp_path / f"{name}.txt")
    proclimits.clear_cache()
    yield
    proclimits.clear_cache()


def test_the_limits_of_a_job_count(slurm_job, monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 64)
    assert available_memory() == pytest.approx(HEADROOM, rel=0.2)
    assert (Workers().count, Workers(-1).count, Workers(3).count) == (1, 1, 3)


TROUBLES = {
    "none": "",
    "a full quota": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
    "no folder": "import tempfile\ndef refuse(**_): raise PermissionError\ntempfile.TemporaryFile = refuse",
}


@pytest.mark.slow
@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_cache_that_cannot_be_written(trouble, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
from scimpute_tools._jit import kernel
{TROUBLES[trouble]}
@kernel
def double(x):
    return 2 * x
print(double(21))
""")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert run.stdout == "42\n", run.stderr
    assert any(tmp_path.rglob("*.nbc")) == (trouble == "none")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere NumPy may use a BLAS without threads to limit")
def test_threadpoolctl_finds_numpys_blas():
    script = (
        "import numpy, threadpoolctl; assert 'blas' in [pool['user_api'] for pool in threadpoolctl.threadpool_info()]"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_force_syncs_a_handle_that_may_write(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda handle: synced.append(os.write(handle, b"")))  # fails as Windows does
    (path := write(cell_types(), tmp_path / "data.h5ad")).chmod(0o400)
    assert command("impute", path, path, "--force", "--method", "baseline") == 0
    assert synced
    assert path.stat().st_mode & 0o777 == 0o400
