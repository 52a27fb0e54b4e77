import importlib
import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("SCIMPUTE_TOOLS_DATA", Path(__file__).parents[2] / "shared"))
BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared():
    """The folder of real data sets and reference outputs, which are not part of the repository."""
    if not (SHARED / "data").is_dir():
        reason = f"needs the real data sets and reference outputs in {SHARED} (set SCIMPUTE_TOOLS_DATA)"
        (pytest.fail if os.environ.get("SCIMPUTE_TOOLS_REQUIRE_DATA") else pytest.skip)(reason)
    return SHARED


def _script(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        return importlib.import_module(name)


@pytest.fixture(scope="session")
def yardstick():
    """The module that scores an imputer on held-out molecules and decoy genes."""
    return _script("yardstick")


@pytest.fixture(scope="session")
def questions():
    """The module that scores markers, co-expression, conditions and leaks."""
    return _script("questions")


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes even the tests' data take many blocks, reads and chunks."""
    monkeypatch.setattr("scimpute_tools._engine.matrix.BLOCK_ENTRIES", 5000)
    monkeypatch.setattr("scimpute_tools._engine.disk.READ_ENTRIES", 700)
