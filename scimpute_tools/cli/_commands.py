"""What the commands do: files in, a public function, files out."""

import inspect
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from anndata import AnnData

from .. import pp, tl
from .._anndata import keys
from .._anndata.arguments import gene_mask, gene_names
from .._anndata.batches import as_key, columns_of
from .._anndata.options import Options
from .._engine.memory import require_memory
from .._io.elements import read_slot, write_annotations
from .._io.errors import reading
from .._io.genes import chosen_genes
from .._io.jobs import editing, read_model, reference_file, reporting
from .._io.matrices import open_unbuffered, write_blocks
from .._io.opening import Source, read_basis, recognise
from .._io.output import Target, check_output, drafting, is_same_file, is_zarr
from .._io.sinks import ColumnSink, require_disk
from .._numerics.sparse import dense
from .._numerics.workers import PROGRESS_DELAY, serial_libraries
from .._problems import check_choice, listing
from .._table import METHODS

#: At the peak, while a number is a string of numpy's.
_BYTES_PER_CSV_VALUE = 150
#: Flags that go to the function under their own names.
_FLAGS = (
    *("layer", "use_raw", "scale", "n_jobs", "rng"),  # of all commands
    *("key_added", "output_scale", "published", "use_rep", "reference"),  # of impute and fit
    *("methods", "groupby", "groups", "condition", "group", "sample_key", "reference_layer"),
)
#: The headers of a table of markers or responses.
_HEADERS = {
    "names": "gene",
    "scores": "score",
    "logfoldchanges": "log2_fold_change",
    "standard_errors": "standard_error",
    "pvals": "p_value",
    "pvals_adj": "adjusted_p_value",
}
_DEMO_GENES = ["CD79B", "CD3D", "GNLY", "FCGR3A"]  # of B cells, T cells, NK cells and some monocytes


def run(arguments: Namespace) -> None:
    commands = {
        "impute": _impute,
        "fit": _fit,
        "markers": _markers,
        "responses": _responses,
        "predict": _predict,
        "learn-network": _learn_network,
        "assess": _assess,
        "demo": _demo,
    }
    token = PROGRESS_DELAY.set(0.5)
    try:
        commands[arguments.command](arguments)
    finally:
        PROGRESS_DELAY.reset(token)


def _impute(arguments: Namespace) -> None:
    started, method, function = time.perf_counter(), METHODS[arguments.method], getattr(pp, arguments.method)
    options = _options(arguments, function)
    key, suffix = options.get("key_added", method.key), arguments.output.suffix.lower()
    if arguments.scheduler and (method.whole_matrix or not is_zarr(arguments.input) or suffix != ".zarr"):
        raise ValueError("--scheduler needs zarr in, zarr out, and a method that streams.")
    if method.whole_matrix:
        _say(f"{arguments.method} cannot stream: it holds the whole matrix in memory.")
    if suffix == ".csv":
        opened = _into_table(arguments, options, key, method.whole_matrix)
    else:
        opened = editing(*_files(arguments), options, key, method.whole_matrix, arguments.scheduler)
    with opened as adata:
        options |= _gene_mask(adata, arguments)
        _attach_network(adata, arguments)
        _say(f"Running {arguments.method} on {adata.n_obs:,} cells × {adata.n_vars:,} genes")
        if arguments.reference and is_same_file(arguments.reference, arguments.input):
            options["reference"] = adata
        function(adata, **options)
    _say_samples(adata, key)
    print(_summary(adata, key))
    written = "a column for each gene" if suffix == ".csv" else f"layer {key!r}"
    print(f"Wrote {arguments.output}, {written}, in {time.perf_counter() - started:.1f} s.")


@contextmanager
def _into_table(arguments: Namespace, options: dict[str, Any], key: str, in_memory: bool) -> Iterator[AnnData]:
    """Like `editing`, but the output is a CSV table of the chosen genes in the layer `key`."""
    if not arguments.genes:
        raise ValueError("A CSV table is for a few genes: name them with --genes. For all genes, write an .h5ad file.")
    with reporting(*_files(arguments), options, key, in_memory=in_memory) as job:
        adata = job.adata
        columns = np.flatnonzero(gene_mask(adata, **_gene_mask(adata, arguments)))
        require_memory(_BYTES_PER_CSV_VALUE * adata.n_obs * len(columns), "The table", "Name fewer genes.")
        sink = ColumnSink(job.scratch, columns)
        if not in_memory:
            adata.sink = sink
        yield adata
        values = dense(adata.layers[key][:, columns]) if in_memory else sink.layers[key]
        names = gene_names(adata, arguments.gene_symbols)[columns]
        # By way of text, so that a float32 is not written with the digits of a float64.
        table = pd.DataFrame(values.astype(str).astype(float), columns=names)
        table.insert(0, "cell", adata.obs_names, allow_duplicates=True)
        job.write_table(table)


def _fit(arguments: Namespace) -> None:
    started, options = time.perf_counter(), _options(arguments, tl.fit_factors)
    with editing(*_files(arguments), options, keys.FACTORS) as adata:
        _attach_network(adata, arguments)
        _say(f"Fitting the factor model to {adata.n_obs:,} cells")
        tl.fit_factors(adata, **options)
    _say_samples(adata, keys.FACTORS)
    genes, cells = adata.var[keys.of(keys.FACTORS, "evidence")], adata.obs[keys.of(keys.FACTORS, keys.UNEXPLAINED)]
    print(f"{genes.sum():,} of {len(genes):,} genes can be imputed, in {(~cells).sum():,} of {len(cells):,} cells.")
    print(f"Wrote {arguments.output}, with the model, in {time.perf_counter() - started:.1f} s.")


def _predict(arguments: Namespace) -> None:
    from .. import get
    from .._anndata.prediction import Matched, Prediction, is_for_plots

    started, output, given = time.perf_counter(), arguments.output, _options(arguments, get.predicted)
    if is_same_file(output, arguments.reference_file):
        raise ValueError(f"{output} is the reference, and the result would replace it. Name another file.")
    layer, mask = given.pop("reference_layer", None), None
    options = replace(Options(batch_key="auto", rng=0), **given)
    with reporting(*_files(arguments), given) as job, serial_libraries():
        with reference_file(arguments.reference_file, layer) as reference:
            matched = Matched.of(job.adata, reference, options, layer)
        if arguments.genes:
            var = matched.reference_var
            mask = gene_mask(AnnData(var=var), chosen_genes(arguments.genes, var, matched.genes.reference_names))
        targets = matched.chosen(mask)
        require_disk(4 * job.adata.n_obs * len(targets), job.scratch)
        prediction, panel = Prediction.of(matched, targets), job.file.root
        with reading(job.file.name):
            obs, obsm = ad.io.read_elem(panel["obs"]), read_slot(panel, "obsm")
            uns = read_slot(panel, "uns", lambda names: filter(is_for_plots, names))
        assert job.draft is not None
        with open_unbuffered(job.draft) as root:
            write_blocks(root, "X", prediction.blocks(), prediction.shape, np.float32, None, arguments.compression)
            result = prediction.annotated(None, obs, obsm, uns)
            write_annotations(root, {slot: getattr(result, slot) for slot in ("obs", "var", "obsm", "varm", "uns")})
    print(result.uns[keys.PREDICTED]["summary"])
    print(f"{result.obs[keys.UNLIKE_REFERENCE].sum():,} of {result.n_obs:,} cells are unlike any in the reference.")
    print(f"Wrote {output}, with {result.n_vars:,} genes, in {time.perf_counter() - started:.1f} s.")


def _learn_network(arguments: Namespace) -> None:
    options = _options(arguments, tl.learn_network)
    with editing(*_files(arguments), options, keys.NETWORK) as adata:
        options |= _gene_mask(adata, arguments)
        _say(f"Learning a network from {adata.n_obs:,} samples × {adata.n_vars:,} genes")
        tl.learn_network(adata, **options)
    record = adata.uns[keys.NETWORK]
    print(f"Wrote {arguments.output}: {record['n_edges']:,} edges for {record['n_targets']:,} genes.")


def _assess(arguments: Namespace) -> None:
    from ._report import examples_of, own_genes, report_html, verdict_in_commands

    if (arguments.genes or arguments.basis) and not arguments.output:
        raise ValueError("--genes and --basis choose what the report draws. Add --report report.html.")
    options = _options(arguments, tl.assess)
    with reporting(*_files(arguments), options) as job:
        adata, symbols = job.adata, arguments.gene_symbols
        _attach_network(adata, arguments)
        genes = own_genes(adata, arguments.genes, symbols, options.get("use_raw", False)) if arguments.genes else None
        basis = read_basis(job.file, arguments.basis) if arguments.output else None
        table = tl.assess(adata, **options)
        if arguments.output:
            examples = examples_of(adata, genes, basis, symbols, arguments.n_jobs)
            job.write(report_html(adata, arguments.input.name, examples))
    verdict = verdict_in_commands(adata.uns[keys.ASSESSMENT], str(arguments.input))
    print(table.T.to_string(na_rep=""), verdict, sep="\n\n")


def _markers(arguments: Namespace) -> None:
    _write_ranking(arguments, tl.markers, _options(arguments, tl.markers), keys.MARKERS, keys.FACTORS)


def _responses(arguments: Namespace) -> None:
    _write_ranking(arguments, tl.responses, {"sample_key": None} | _options(arguments, tl.responses), keys.RESPONSES)


def _write_ranking(
    arguments: Namespace, function: Callable[..., Any], options: dict[str, Any], key: str, *results: str
) -> None:
    """A row for each group and gene."""
    with reporting(*_files(arguments), options, *results) as job:
        function(job.adata, **options)
        record = job.adata.uns[options.get("key_added", key)]
        table = pd.concat(
            pd.DataFrame({"group": group} | {header: record[name][group] for name, header in _HEADERS.items()})
            for group in record["names"].dtype.names
        )
        if arguments.gene_symbols:
            genes = job.adata.raw if record["params"]["use_raw"] else job.adata
            symbols = gene_names(genes, arguments.gene_symbols).to_series(index=genes.var_names)
            table["gene"] = table["gene"].map(symbols[~symbols.index.duplicated()])
        decimals = table.select_dtypes("float32").columns
        table[decimals] = table[decimals].astype(float).round(5)
        job.write_table(table)


def _demo(arguments: Namespace) -> None:
    _say("Imputing 700 blood cells. The first run also compiles the kernels, which takes some seconds.")
    import matplotlib

    from .. import datasets, pl

    folder, force = arguments.folder, arguments.force
    data, picture = folder / "scimpute_demo.h5ad", folder / "scimpute_demo.png"
    folder.mkdir(parents=True, exist_ok=True)
    for path in (data, picture):
        check_output(path, (path.suffix,), force)
    matplotlib.use("agg")
    adata = datasets.pbmc68k_counts()
    pp.impute(adata)
    with drafting(data, force) as draft, ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(draft)
    with drafting(picture, force) as draft:
        panels = pl.genes(adata, _DEMO_GENES, show=False)
        assert panels is not None
        panels.flat[0].figure.savefig(draft, format="png", dpi=100)
    print(_summary(adata, "imputed"))
    print(f"Wrote {data.name} and {picture.name} in {folder.resolve()}.")


def _say_samples(adata: AnnData, key: str) -> None:
    params = adata.uns[key]["params"]
    if params.get("auto_batches"):
        _say(f"Samples were told apart by {listing(columns_of(params['batch_key']))}. --batch-key none turns this off.")


def _summary(adata: AnnData, key: str) -> str:
    record = adata.uns[key]
    counts = adata.var[keys.status(key)].value_counts()
    return (
        f"Filled {record['n_filled']:,} zeros ({record['n_filled'] / adata.n_obs / adata.n_vars:.1%} of all entries). "
        f"Scale: {record['scale']}{', of UMIs' if record['umi'] else ''}.\n"
        f"Genes: {', '.join(f'{count:,} {status}' for status, count in counts.items())}."
    )


def _options(arguments: Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    """The function's keyword arguments, from the flags and from --option."""
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name, None)) is not None}
    if columns := getattr(arguments, "batch_key", None):
        options["batch_key"] = {"auto": "auto", "none": None}.get(",".join(columns).lower(), as_key(columns))
    options |= dict(arguments.option)
    available = [name for name in inspect.signature(function).parameters if name not in ("adata", "copy")]
    for name in options:
        check_choice(f"option of {function.__name__}:", name, available)
    if arguments.gene_symbols is not None and "gene_symbols" in available:
        options["gene_symbols"] = arguments.gene_symbols
    if "reference" in options and arguments.command not in ("markers", "responses"):  # where it is a group
        options["reference"] = read_model(Path(options["reference"]))
    return options


def _files(arguments: Namespace) -> tuple[Source, Any]:
    """The source, and the target unless the result is printed."""
    source = recognise(arguments.input, arguments.cells_in_rows)
    if source.path != arguments.input:
        _say(f"Reading {source.path}")
    return source, arguments.output and Target(arguments.output, arguments.force, arguments.compression)


def _gene_mask(adata: AnnData, arguments: Namespace) -> dict[str, Any]:
    symbols = gene_names(adata, arguments.gene_symbols)
    return {"mask_var": chosen_genes(arguments.genes, adata.var, symbols)} if arguments.genes else {}


def _attach_network(adata: AnnData, arguments: Namespace) -> None:
    if arguments.network:
        tl.add_network(adata, arguments.network, gene_symbols=arguments.gene_symbols)
        record = adata.uns[keys.NETWORK]
        _say(
            f"Network: matched {record['n_genes']:,} of {record['n_genes_given']:,} genes "
            f"and {record['n_edges']:,} of {record['n_edges_given']:,} edges"
        )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
