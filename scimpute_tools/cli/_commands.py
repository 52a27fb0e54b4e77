"""What the commands do: files in, a public function, files out."""

from __future__ import annotations

import inspect
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anndata import AnnData

from .. import pp, tl
from .._boundary import keys
from .._boundary.arguments import layer_names
from .._boundary.call import check_memory
from .._boundary.streamed import Destination
from .._engine.workers import Workers
from .._problems import check_choice
from .._table import METHODS
from ._copy import Copy
from ._genes import chosen_genes
from ._input import check_input, opened, skeleton
from ._output import check_output, drafting, is_zarr

_FLAGS = ("layer", "scale", "batch_key", "n_jobs", "rng", "key_added", "use_rep", "methods", "groupby")
_SLOTS = ("layers", "varm", "varp", "uns")


def run(arguments: Namespace) -> None:
    Workers.progress_delay = 0.5
    {"impute": _impute, "learn-network": _learn_network, "assess": _assess, "demo": _demo}[arguments.command](arguments)


def _impute(arguments: Namespace) -> None:
    started, method, function = time.perf_counter(), METHODS[arguments.method], getattr(pp, arguments.method)
    options = _options(arguments, function)
    key = options.get("key_added", method.key)
    if arguments.scheduler and (method.whole_matrix or not is_zarr(arguments.input) or not _to_zarr(arguments)):
        raise ValueError("--scheduler needs zarr in, zarr out, and a method that streams.")
    if method.whole_matrix:
        _say(f"{arguments.method} cannot stream: it holds the whole matrix in memory.")
    with _editing(arguments, options, key, in_memory=method.whole_matrix) as adata:
        _attach_network(adata, arguments)
        _say(f"Running {arguments.method} on {adata.n_obs:,} cells × {adata.n_vars:,} genes")
        function(adata, **options)
    print(_summary(adata, key))
    print(f"Wrote {arguments.output}, layer {key!r}, in {time.perf_counter() - started:.1f} s.")


def _learn_network(arguments: Namespace) -> None:
    options = _options(arguments, tl.learn_network)
    with _editing(arguments, options, keys.NETWORK, in_memory=False) as adata:
        _say(f"Learning a network from {adata.n_obs:,} samples × {adata.n_vars:,} genes")
        tl.learn_network(adata, **options)
    record = adata.uns[keys.NETWORK]
    print(f"Wrote {arguments.output}: {record['n_edges']:,} edges for {record['n_targets']:,} genes.")


def _assess(arguments: Namespace) -> None:
    from ._report import report_html

    options = _options(arguments, tl.assess)
    check_input(arguments.input)
    with ExitStack() as stack:
        if arguments.report:
            check_output(arguments.report, (".html", ".htm"), arguments.force, arguments.input)
            draft = stack.enter_context(drafting(arguments.report, arguments.force))
        scratch = draft.parent if arguments.report else Path(stack.enter_context(TemporaryDirectory()))
        adata = skeleton(*stack.enter_context(opened(arguments.input, scratch)), options, "")
        adata.destination = Destination(scratch, lambda name: None, 0)  # an assessment writes no layer
        _attach_network(adata, arguments)
        table = tl.assess(adata, **options)
        if arguments.report:
            draft.write_text(report_html(adata, arguments.input.name), encoding="utf-8")
    print(table.to_string(na_rep=""), adata.uns[keys.ASSESSMENT]["verdict"], sep="\n\n")


def _demo(arguments: Namespace) -> None:
    _say("Imputing 700 blood cells. The first run also compiles the kernels, which takes some seconds.")
    from ._demo import demo

    print(_summary(demo(arguments.folder, arguments.force), "imputed"))
    print(f"Wrote scimpute_demo.h5ad and scimpute_demo.png in {arguments.folder.resolve()}.")


def _summary(adata: AnnData, key: str) -> str:
    record = adata.uns[key]
    counts = adata.var[keys.status(key)].value_counts()
    return (
        f"Filled {record['n_filled']:,} zeros ({record['n_filled'] / adata.n_obs / adata.n_vars:.1%} of all entries). "
        f"Scale: {record['scale']}{', of UMIs' if record['umi'] else ''}.\n"
        f"Genes: {', '.join(f'{count:,} {status}' for status, count in counts.items())}."
    )


@contextmanager
def _editing(arguments: Namespace, options: dict[str, Any], key: str, in_memory: bool) -> Iterator[AnnData]:
    """The input as an AnnData. What is added to it reaches the output, along with all that the input held."""
    check_input(arguments.input)
    check_output(arguments.output, (".h5ad", ".zarr"), arguments.force, arguments.input)
    with ExitStack() as stack:
        draft = stack.enter_context(drafting(arguments.output, arguments.force))
        cluster = _connect(getattr(arguments, "scheduler", None), stack)
        source, root = stack.enter_context(opened(arguments.input, draft.parent))
        copy = stack.enter_context(Copy(source, root, draft, _to_zarr(arguments)))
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


def _options(arguments: Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    """The function's keyword arguments, from the flags and from --option."""
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name, None)) is not None}
    options |= dict(arguments.option)
    available = [name for name in inspect.signature(function).parameters if name not in ("adata", "copy")]
    for name in options:
        check_choice(f"option of {function.__name__}:", name, available)
    return options


def _attach_network(adata: AnnData, arguments: Namespace) -> None:
    if arguments.network:
        tl.add_network(adata, arguments.network, gene_symbols=arguments.gene_symbols)
        record = adata.uns[keys.NETWORK]
        _say(
            f"Network: matched {record['n_genes']:,} of {record['n_genes_given']:,} genes "
            f"and {record['n_edges']:,} of {record['n_edges_given']:,} edges"
        )


def _connect(address: str | None, stack: ExitStack) -> Any:
    if address is None:
        return None
    try:
        from distributed import Client
    except ImportError:
        raise ImportError("--scheduler needs dask: pip install 'dask[array,distributed]'.") from None
    from .._engine.cluster import ClusterWorkers

    return ClusterWorkers(stack.enter_context(Client(address, timeout=15, set_as_default=False)))


def _to_zarr(arguments: Namespace) -> bool:
    return arguments.output.suffix.lower() == ".zarr"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
