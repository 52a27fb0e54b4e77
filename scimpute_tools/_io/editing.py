"""From the input file to an AnnData, and from what a function changes in it to the output file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from anndata import AnnData

from .._anndata.streamed import Destination
from .changes import Snapshot
from .copy import Copy
from .formats import Source
from .matrices import compression_of
from .opening import opened
from .output import Target, drafting
from .skeleton import loaded, needed_matrix, skeleton


@contextmanager
def editing(
    source: Source,
    target: Target,
    options: Mapping[str, Any],
    key: str,
    in_memory: bool = False,
    scheduler: str | None = None,
) -> Iterator[AnnData]:
    """The input as an AnnData. The output is the input with the columns and entries that are changed in it."""
    target.check(source.path)
    with ExitStack() as stack:
        draft = stack.enter_context(drafting(target.path, target.force))
        cluster = _connect(scheduler, target.compression, stack)
        file = stack.enter_context(opened(source, draft.parent, "none" if target.is_zarr else target.compression))
        adata = skeleton(file, options, key)
        compression = _compression(target, needed_matrix(file, options))
        copy = stack.enter_context(Copy(file, draft, target.is_zarr, compression))
        adata.destination = Destination(draft.parent, copy.open_layers, copy.n_bytes, cluster, compression)
        adata.destination.check_room(0)
        if in_memory:
            adata = loaded(adata, options)
        before = Snapshot(adata)
        yield adata
        copy.finish(before.changes(adata))


def _compression(target: Target, matrix: Any) -> str:
    follows_input = target.compression == "auto" and not target.is_zarr and matrix is not None
    return compression_of(matrix) if follows_input else target.compression


def _connect(address: str | None, compression: str, stack: ExitStack) -> Any:
    if address is None:
        return None
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs dask: pip install 'dask[array,distributed]'.") from None
    from .._engine.cluster import ClusterWorkers

    return ClusterWorkers(stack.enter_context(Client(address, timeout=15, set_as_default=False)), compression)
