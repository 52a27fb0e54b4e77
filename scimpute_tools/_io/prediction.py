"""A reference from a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anndata import AnnData

from .._anndata.sinks import Sink
from .jobs import reporting
from .opening import recognise


@contextmanager
def reference_file(path: Path, layer: str | None) -> Iterator[tuple[AnnData, Sink]]:
    """A reference for a panel, whose matrices stay on disk."""
    with reporting(recognise(path), None, {"layer": layer}) as job:
        yield job.adata, job.adata.sink
