"""From the input file to an AnnData, and from what a function adds to it to the output file."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from anndata import AnnData

from .._boundary import keys
from .._boundary.arguments import layer_names
from .._boundary.call import check_memory
from .._boundary.streamed import Destination
from .._problems import check_choice
from ._copy import Copy
from ._genes import chosen_genes
from ._input import check_input, opened, skeleton
from ._output import check_output, drafting

_SLOTS = ("layers", "varm", "varp", "uns")


@contextmanager
def editing(arguments: Namespace, options: dict[str, Any], key: str, in_memory: bool) -> Iterator[AnnData]:
    """The input as an AnnData. What is added to it reaches the output, along with all that the input held."""
    check_input(arguments.input)
    check_output(arguments.output, (".h5ad", ".zarr"), arguments.force, arguments.input)
    with ExitStack() as stack:
        draft = stack.enter_context(drafting(arguments.output, arguments.force))
        cluster = _connect(getattr(arguments, "scheduler", None), stack)
        source, root = stack.enter_context(opened(arguments.input, draft.parent))
        copy = stack.enter_context(Copy(source, root, draft, to_zarr(arguments)))
        adata = skeleton(source, root, options, key)
        adata.destination = Destination(draft.parent, partial(copy.slot, "layers"), copy.n_bytes, cluster)
        adata.destination.check_room(0)
        if arguments.genes:
            options["mask_var"] = chosen_genes(arguments.genes, adata.var)
        if in_memory:
            adata = _loaded(adata, options.get("layer"))
        before = {slot: dict(getattr(adata, slot)) for slot in _SLOTS}
        yield adata
        changes = {slot: _changes(entries, getattr(adata, slot)) for slot, entries in before.items()}
        if keys.NETWORK in changes["varp"]:  # frequencies of an earlier network would no longer describe this one
            changes["varp"].setdefault(keys.NETWORK_FREQUENCY, None)
        copy.finish(adata.var, changes)


def _changes(before: dict[str, Any], after: Any) -> dict[str, Any]:
    return {name: value for name, value in after.items() if name is not None and value is not before.get(name)}


def _loaded(adata: AnnData, layer: str | None) -> AnnData:
    """An ordinary AnnData, with the one matrix that is needed in memory."""
    if layer is not None:
        check_choice("layer", layer, layer_names(adata))
    matrices = {None: adata.X} | dict(adata.layers)
    if (stored := matrices[layer]) is not None:
        is_sparse = hasattr(stored, "group")
        check_memory(stored.group["data"].size * 8 if is_sparse else stored.size * stored.dtype.itemsize)
        matrices[layer] = stored.to_memory() if is_sparse else stored[...]
    slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "varm", "varp", "uns")}
    return AnnData(matrices.pop(None), adata.obs, adata.var, layers=matrices, **slots)


def _connect(address: str | None, stack: ExitStack) -> Any:
    if address is None:
        return None
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs dask: pip install 'dask[array,distributed]'.") from None
    from .._engine.cluster import ClusterWorkers

    return ClusterWorkers(stack.enter_context(Client(address, timeout=15, set_as_default=False)))


def to_zarr(arguments: Namespace) -> bool:
    return arguments.output.suffix.lower() == ".zarr"
