"""What the commands do: files in, a public function, files out."""

import csv
import inspect
import re
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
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
from .._anndata.sinks import Sink
from .._engine.layer import Layer
from .._engine.memory import require_memory
from .._io.cluster import ClusterSink
from .._io.elements import read_slot, write_annotations
from .._io.errors import reading
from .._io.genes import chosen_genes
from .._io.matrices import hdf5_options, open_unbuffered, write_blocks
from .._io.opening import InputFile, opened, read_model
from .._io.output import check_output, drafting, is_same_file, is_zarr
from .._io.sinks import FileSink, require_disk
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
    with (_into_table if suffix == ".csv" else _editing)(arguments, options, key, method.whole_matrix) as adata:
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


def _fit(arguments: Namespace) -> None:
    started, options = time.perf_counter(), _options(arguments, tl.fit_factors)
    with _editing(arguments, options, keys.FACTORS) as adata:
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
    with _files(arguments) as (file, draft), serial_libraries():
        with opened(arguments.reference_file) as reference:
            matched = Matched.of(file.data(given), reference.data({"layer": layer}), options, layer)
        if arguments.genes:
            var = matched.reference_var
            mask = gene_mask(AnnData(var=var), chosen_genes(arguments.genes, var, matched.genes.reference_names))
        targets = matched.chosen(mask)
        require_disk(4 * matched.panel.adata.n_obs * len(targets), shutil.disk_usage(file.scratch).free)
        prediction, panel = Prediction.of(matched, targets), file.root
        with reading(file.name):
            obs, obsm = ad.io.read_elem(panel["obs"]), read_slot(panel, "obsm")
            uns = read_slot(panel, "uns", lambda names: filter(is_for_plots, names))
        with open_unbuffered(draft) as root:
            write_blocks(root, "X", prediction.blocks(), prediction.shape, np.float32, None, arguments.compression)
            result = prediction.annotated(None, obs, obsm, uns)
            write_annotations(root, {slot: getattr(result, slot) for slot in ("obs", "var", "obsm", "varm", "uns")})
    print(result.uns[keys.PREDICTED]["summary"])
    print(f"{result.obs[keys.UNLIKE_REFERENCE].sum():,} of {result.n_obs:,} cells are unlike any in the reference.")
    print(f"Wrote {output}, with {result.n_vars:,} genes, in {time.perf_counter() - started:.1f} s.")


def _learn_network(arguments: Namespace) -> None:
    options = _options(arguments, tl.learn_network)
    with _editing(arguments, options, keys.NETWORK) as adata:
        options |= _gene_mask(adata, arguments)
        _say(f"Learning a network from {adata.n_obs:,} samples × {adata.n_vars:,} genes")
        tl.learn_network(adata, **options)
    record = adata.uns[keys.NETWORK]
    print(f"Wrote {arguments.output}: {record['n_edges']:,} edges for {record['n_targets']:,} genes.")


def _assess(arguments: Namespace) -> None:
    from ._report import gene_panels, own_genes, report_html, verdict_in_commands

    if (arguments.genes or arguments.basis) and not arguments.output:
        raise ValueError("--genes and --basis choose what the report draws. Add --report report.html.")
    options = _options(arguments, tl.assess)
    with _files(arguments) as (file, draft):
        adata, symbols = file.data(options), arguments.gene_symbols
        _attach_network(adata, arguments)
        genes = own_genes(adata, arguments.genes, symbols, options.get("use_raw", False)) if arguments.genes else None
        basis = file.basis(arguments.basis) if draft else None
        table = tl.assess(adata, **options)
        if draft:
            panels = gene_panels(adata, genes, basis, symbols, arguments.n_jobs)
            draft.write_text(report_html(adata, arguments.input.name, panels), encoding="utf-8")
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
    with _files(arguments) as (file, draft):
        function(adata := file.data(options, *results), **options)
        record = adata.uns[options.get("key_added", key)]
        table = pd.concat(
            pd.DataFrame({"group": group} | {header: record[name][group] for name, header in _HEADERS.items()})
            for group in record["names"].dtype.names
        )
        if arguments.gene_symbols:
            genes = adata.raw if record["params"]["use_raw"] else adata
            symbols = gene_names(genes, arguments.gene_symbols).to_series(index=genes.var_names)
            table["gene"] = table["gene"].map(symbols[~symbols.index.duplicated()])
        decimals = table.select_dtypes("float32").columns
        table[decimals] = table[decimals].astype(float).round(5)
        _write_table(table, draft)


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


@contextmanager
def _files(arguments: Namespace, is_copy: bool = False) -> Iterator[tuple[InputFile, Any]]:
    """The input, and the draft that becomes the output if all goes well, or None if the result is printed."""
    output, compression = arguments.output, arguments.compression
    if not output or output.suffix.lower() != ".zarr":
        hdf5_options(compression)  # fails now if a plugin is missing
    elif compression == "lzf":
        raise ValueError("Zarr has no lzf compression. Pass --compression zstd.")
    with drafting(output, arguments.force) if output else nullcontext() as draft:
        # An input that must be converted is written as h5ad, and an h5ad output is a copy of that.
        compression = compression if is_copy and output.suffix.lower() == ".h5ad" else "none"
        with opened(arguments.input, draft.parent if draft else None, compression, arguments.cells_in_rows) as file:
            if output and not is_copy and is_same_file(output, file.name):
                raise ValueError(f"{output} is the input, and the result would replace it. Name another file.")
            if output and file.name != arguments.input:  # one modality must not replace the file that holds them all
                check_output(output, arguments.suffixes, arguments.force, file.name)
            yield file, draft


@contextmanager
def _editing(arguments: Namespace, options: dict[str, Any], key: str, in_memory: bool = False) -> Iterator[AnnData]:
    """The input as an AnnData. The output is the input with what is changed in it."""
    with _files(arguments, is_copy=True) as (file, draft):
        adata, compression = file.data(options, key, in_memory=in_memory), arguments.compression
        if compression == "auto" and draft.suffix != ".zarr":
            compression = file.compression(options)
        address = getattr(arguments, "scheduler", None)
        sink = ClusterSink(file, draft, compression, address) if address else FileSink(file, draft, compression)
        with sink, sink.recording(adata):
            if not in_memory:
                adata.sink = sink
            yield adata


@contextmanager
def _into_table(arguments: Namespace, options: dict[str, Any], key: str, in_memory: bool) -> Iterator[AnnData]:
    """Like `_editing`, but the output is a CSV table of the chosen genes in the layer `key`."""
    if not arguments.genes:
        raise ValueError("A CSV table is for a few genes: name them with --genes. For all genes, write an .h5ad file.")
    with _files(arguments) as (file, draft):
        adata = file.data(options, key, in_memory=in_memory)
        columns = np.flatnonzero(gene_mask(adata, **_gene_mask(adata, arguments)))
        require_memory(_BYTES_PER_CSV_VALUE * adata.n_obs * len(columns), "The table", "Name fewer genes.")
        sink = _ColumnSink(file.scratch, columns)
        if not in_memory:
            adata.sink = sink
        yield adata
        values = dense(adata.layers[key][:, columns]) if in_memory else sink.layers[key]
        names = gene_names(adata, arguments.gene_symbols)[columns]
        # By way of text, so that a float32 is not written with the digits of a float64.
        table = pd.DataFrame(values.astype(str).astype(float), columns=names)
        table.insert(0, "cell", adata.obs_names, allow_duplicates=True)
        _write_table(table, draft)


@dataclass
class _ColumnSink(Sink):
    """Keeps only some columns of each layer."""

    scratch: Path
    columns: np.ndarray
    layers: dict[str, np.ndarray] = field(default_factory=dict)

    def check_room(self, n_bytes: int) -> None:
        pass  # no whole layer is held

    def write(self, name: str, layer: Layer) -> None:
        self.layers[name] = np.vstack([dense(block[:, self.columns]) for block in layer.blocks()])


def _write_table(table: pd.DataFrame, path: Path | None) -> None:
    """As CSV, without the index. Text is quoted, and gets an apostrophe where a spreadsheet would run it."""

    def inert(text: object) -> str:
        return re.sub(r"^(?=[=+\-@\t\r])", "'", str(text))

    header, table = list(map(inert, table)), table.set_axis(range(table.shape[1]), axis=1)  # names may repeat
    for name, column in table.items():
        if column.dtype.kind not in "biuf":
            table[name] = column.astype("category").map(inert, na_action="ignore").astype(object)
    table.to_csv(path or sys.stdout, header=header, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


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
