"""Release 0.1.0, taken from git's history, for timing it in the same run."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

COMMIT = "e29a7b0"


@contextmanager
def checkout() -> Iterator[Path | None]:
    """A temporary folder with the release's package, or None where the history is missing."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch) / "release.zip"
        words = ["git", "archive", "--output", archive, COMMIT, "scimpute_tools"]
        if shutil.which("git") and subprocess.run(words, cwd=Path(__file__).parents[1]).returncode == 0:
            shutil.unpack_archive(archive, scratch)
            yield Path(scratch)
        else:
            print(f"Skipped: release 0.1.0 needs git, and a clone that has commit {COMMIT}.", flush=True)
            yield None


def package(source: Path | None) -> ModuleType:
    """The package in the folder `source`, or else the installed one. Call this in a fresh process."""
    if source is not None:
        sys.path.insert(0, str(source))
    import scimpute_tools

    if source is not None and not Path(scimpute_tools.__file__).is_relative_to(source):
        raise RuntimeError(f"{scimpute_tools.__file__} was imported before the release could be.")
    return scimpute_tools
