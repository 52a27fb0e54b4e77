"""Signals, a full disk and damaged input: the command stops, says why, and loses nothing."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from textwrap import indent

import h5py
import pytest
from helpers import cell_types, command, contents, read, write

from scimpute_tools.cli import _commands


@pytest.fixture
def earlier(tmp_path):
    """An input and an earlier output."""
    return write(cell_types((900, 600, 500)), tmp_path / "in.h5ad"), write(cell_types(), tmp_path / "out.h5ad")


def run_with(preparation, *words):
    script = f"import os, sys, resource\nfrom scimpute_tools.cli import main\n{preparation}\nsys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, *map(str, words)], capture_output=True, text=True)


def run_signalled(sending, *words, number=signal.SIGINT, preparation=""):
    """Run the statement `sending` at the block of the middle cell. Later blocks print their first cell."""
    script = f"""
import ctypes, signal, weakref
from scimpute_tools._engine import fill, matrix
signal.signal(signal.SIGINT, signal.default_int_handler)
def send():
    os.kill(os.getpid(), {int(number)})
matrix.BLOCK_ENTRIES, call = 5000, fill.Filler.__call__
def stopping(self, given, rows):
    if len(rows) == rows[-1] - rows[0] + 1:
        if rows[0] <= 1000 <= rows[-1]:
{indent(sending, " " * 12)}
        elif rows[0] > 1000:
            print(rows[0], flush=True)
    return call(self, given, rows)
fill.Filler.__call__ = stopping
{preparation}
"""
    return run_with(script, "impute", *words, "--force")


def assert_interrupted(run):
    assert (run.returncode, "Traceback" in run.stderr) == (130, False), run.stderr
    assert run.stderr.endswith("error: Interrupted.\n")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing(number, earlier, tmp_path):
    before = contents(tmp_path)
    assert_interrupted(run_signalled("send()", *earlier, number=number))
    assert contents(tmp_path) == before


LOSSES = {
    "in a finalizer": "weakref.finalize(set(), send)",
    "in a callback from C": "ctypes.CFUNCTYPE(None)(send)()",
    "caught": "try: send()\nexcept BaseException: pass",
    "turned into an error": "try: send()\nexcept BaseException: raise ImportError",
}


@pytest.mark.slow
@pytest.mark.parametrize("sending", LOSSES.values(), ids=LOSSES)
def test_an_interrupt_that_is_lost_still_stops_the_run(sending, earlier, tmp_path):
    before = contents(tmp_path)
    run = run_signalled(sending, *earlier, "--n-jobs", 1)  # one thread, so that the signal is handled where it is sent
    assert_interrupted(run)
    assert run.stdout == ""
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_an_interrupt_that_is_lost_after_the_last_block(earlier, tmp_path):
    before = contents(tmp_path)
    run = run_signalled("pass", *earlier, preparation="os.fsync = lambda file: weakref.finalize(set(), send)")
    assert_interrupted(run)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_second_interrupt_lets_the_draft_be_removed(earlier, tmp_path):
    before = contents(tmp_path)
    preparation = "import shutil; remove = shutil.rmtree; shutil.rmtree = lambda *a, **k: (send(), remove(*a, **k))"
    assert_interrupted(run_signalled("send()", *earlier, preparation=preparation))
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_the_message_has_its_own_line_after_a_progress_bar(earlier):
    preparation = """
import h5py, itertools, time
resize, calls = h5py.Dataset.resize, itertools.count()
def resize_slowly(self, shape):
    time.sleep(0.3) if next(calls) < 4 else send()
    resize(self, shape)
h5py.Dataset.resize = resize_slowly
"""
    run = run_signalled("pass", *earlier, preparation=preparation)
    assert "%|" in run.stderr
    assert run.stderr.splitlines()[-1] == "scimpute-tools: error: Interrupted."


@pytest.mark.slow
def test_a_background_job_ignores_ctrl_c(earlier):
    run = run_signalled("send()", *earlier, preparation="signal.signal(signal.SIGINT, signal.SIG_IGN)")
    assert run.returncode == 0
    assert "imputed" in read(earlier[1]).layers


def test_an_interrupt_does_not_outlast_its_run(earlier, monkeypatch):
    def handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.unraisablehook

    before = handlers()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda file: signal.raise_signal(signal.SIGTERM))
        assert command("impute", *earlier, "--force") == 130
    assert handlers() == before
    assert command("impute", *earlier, "--force") == 0


@pytest.mark.slow
def test_a_kill_while_writing(earlier, tmp_path):
    before = contents(tmp_path)
    run_signalled("send()", *earlier, number=signal.SIGKILL)
    assert {path: path.read_bytes() for path in earlier} == before
    assert [path.suffix for path in tmp_path.iterdir() if path not in earlier] == [".partial"]
    assert command("impute", *earlier, "--force") == 0
    assert set(tmp_path.iterdir()) == set(earlier)


@pytest.mark.slow
@pytest.mark.parametrize("room", [-10_000, 100_000])
def test_the_disk_fills_up(room, earlier, tmp_path):
    before, limit = contents(tmp_path), earlier[0].stat().st_size + room
    run = run_with(f"resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))", "impute", *earlier, "--force")
    assert (run.returncode, "Traceback" in run.stderr) == (1, False)
    assert run.stderr.endswith(f"Cannot write {earlier[1]}: File too large. Make room, or write to another disk.\n")
    assert contents(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "place"),
    [
        (["impute", "in.csv", "out.h5ad"], "out.h5ad"),
        (["impute", "in.h5ad", "out.zarr", "--compression", "none"], "out.zarr"),
        (["assess", "in.csv"], "temporary files"),
    ],
)
def test_the_disk_fills_up_while_converting(words, place, tmp_path):
    write(adata := cell_types(), tmp_path / "in.h5ad")
    adata.to_df().T.to_csv(tmp_path / "in.csv")
    run = run_with(f"os.chdir({str(tmp_path)!r}); resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))", *words)
    assert run.returncode == 1
    assert run.stderr.splitlines()[-1].startswith(f"scimpute-tools: error: Cannot write {place}: File too large. ")


@pytest.mark.parametrize("is_sparse", [True, False])
def test_damaged_values(is_sparse, tmp_path, capsys):
    adata, path = cell_types(), tmp_path / "in.h5ad"
    adata.X = adata.X if is_sparse else adata.X.toarray()
    adata.write_h5ad(path, compression="gzip")
    with h5py.File(path) as file:
        start = file["X/data" if is_sparse else "X"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(start + 10)
        file.write(bytes(50))
    assert command("impute", path, tmp_path / "out.h5ad") == 1
    assert capsys.readouterr().err.endswith("in.h5ad: it is damaged. Copy or download it again.\n")


@contextmanager
def another_run(path):
    """A process that has begun to write `path`, and ends when this context does."""
    script = f"""
import pathlib, shutil
from scimpute_tools._io.output import drafting
path = pathlib.Path({str(path)!r})
with drafting(path, True) as draft:
    (shutil.copytree if path.is_dir() else shutil.copy)(path, draft)
    input("begun\\n")
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.communicate(b"\n")


@pytest.mark.parametrize("suffix", ["h5ad", pytest.param("zarr", marks=pytest.mark.slow)])
def test_a_second_run_on_one_output_is_refused_at_once(suffix, tmp_path, capsys):
    path = write(cell_types(), tmp_path / f"data.{suffix}")
    with another_run(path) as first:
        assert command("impute", path, path, "--force") == 1
    assert f"Another run, process {first.pid}, is writing" in capsys.readouterr().err
    assert (first.returncode, list(tmp_path.iterdir())) == (0, [path])


def test_a_killed_run_blocks_no_other(tmp_path):
    path = write(cell_types(), tmp_path / "data.h5ad")
    (reused := tmp_path / f".data.h5ad.{socket.gethostname()}.{os.getppid()}.partial").mkdir()
    os.utime(reused, (0, 0))
    with another_run(path) as first:
        first.kill()
        os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)  # dead, and still in the table of processes
        assert command("impute", path, path, "--force", "--method", "baseline") == 0
    assert set(tmp_path.iterdir()) == {path, reused}


@pytest.mark.parametrize("suffix", ["h5ad", pytest.param("zarr", marks=pytest.mark.slow)])
def test_what_another_host_wrote_meanwhile_is_kept(suffix, tmp_path, capsys, monkeypatch):
    path = write(cell_types(), tmp_path / f"data.{suffix}")

    def overtaken(*_):
        monkeypatch.undo()
        monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
        assert command("impute", path, path, "--force", "--method", "baseline", "--key-added", "theirs") == 0

    monkeypatch.setattr(_commands, "_attach_network", overtaken)
    assert command("impute", path, path, "--force", "--method", "baseline") == 1
    (beside,) = set(tmp_path.iterdir()) - {path}
    assert f"This result is in {beside}" in capsys.readouterr().err
    assert "theirs" in read(path).layers
    assert "baseline" in read(beside).layers


def test_a_truncated_file(earlier, tmp_path, capsys):
    os.truncate(earlier[0], earlier[0].stat().st_size // 2)
    before = contents(tmp_path)
    assert command("impute", *earlier, "--force") == 1
    assert capsys.readouterr().err.endswith("in.h5ad: it is truncated. Copy or download it again.\n")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damage", ["cut", "lost"])
def test_a_truncated_zarr_store(damage, tmp_path, capsys):
    source = write(cell_types(), tmp_path / "in.zarr")
    chunk = max((path for path in (source / "X" / "data").rglob("[0-9]*") if path.is_file()), key=str)
    os.truncate(chunk, 50) if damage == "cut" else chunk.unlink()
    assert command("impute", source, tmp_path / "out.zarr") == 1
    assert "damaged" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_slips_in_paths_wait_for_no_import(tmp_path):
    script = "import atexit; atexit.register(lambda: print('numpy' in sys.modules))"
    run = run_with(script, "impute", tmp_path / "in.h5ad", tmp_path / "out.h5ad")
    assert (run.returncode, run.stdout, "There is no file" in run.stderr) == (1, "False\n", True)


def printing(text, stdout, unbuffered, preparation=""):
    """A command that does nothing but print the expression `text`."""
    script = f"""
import resource, sys, types
import scimpute_tools.cli as cli
cli._commands = types.SimpleNamespace(run=lambda arguments: print({text}, end=""))
{preparation}
sys.exit(cli.main(["demo"]))
"""
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered, "PYTHONIOENCODING": "cp1252"}
    return subprocess.run([sys.executable, "-c", script], stdout=stdout, stderr=subprocess.PIPE, env=environment)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("length", [100, 100_000])
def test_printing_to_a_full_disk(length, unbuffered, tmp_path):
    with (tmp_path / "out.csv").open("w") as stdout:
        run = printing(f"'x' * {length}", stdout, unbuffered, "resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))")
    assert (run.returncode, run.stderr.count(b"\n")) == (1, 1)
    assert b"Cannot write to standard output: File too large" in run.stderr


def test_printing_is_in_utf8_and_ends_quietly_with_its_reader():
    assert printing("'γδ T'", subprocess.PIPE, "").stdout.decode() == "γδ T"
    reader, writer = os.pipe()
    os.close(reader)
    run = printing("'x'", writer, "")
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")
