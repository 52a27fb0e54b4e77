"""What the commands do: files in, a public function, files out."""

import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import anndata as ad
import numpy as np
from anndata import AnnData

from .. import pp, tl
from .._anndata import keys
from .._anndata.arguments import gene_mask
from .._anndata.batches import columns_of
from .._anndata.factors.ambient import ambient_in_words
from .._anndata.options import Options
from .._io.elements import read_slot, write_annotations
from .._io.errors import reading
from .._io.genes import chosen_genes
from .._io.matrices import open_unbuffered, write_blocks
from .._io.opening import opened
from .._io.output import check_output, drafting, is_same_file, is_zarr
from .._io.sinks import require_disk
from .._numerics.workers import PROGRESS_DELAY, serial_libraries
from .._problems import listing
from .._table import LAYER_WRITERS
from ._files import editing, files, into_table
from ._options import chosen_mask, options_of
from ._rankings import markers, responses

_DEMO_GENES = ["CD79B", "CD3D", "GNLY", "FCGR3A"]  # of B cells, T cells, NK cells and some monocytes


def run(arguments: Namespace) -> None:
    commands = {
        "impute": _impute,
        "fit": _fit,
        "markers": markers,
        "responses": responses,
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
    started = time.perf_counter()
    method = LAYER_WRITERS[arguments.method]
    function = getattr(pp, arguments.method)
    is_cleaning = function is pp.remove_ambient
    options = options_of(arguments, function)
    key = options.get("key_added", method.key)
    suffix = arguments.output.suffix.lower()
    if arguments.scheduler and (method.whole_matrix or not is_zarr(arguments.input) or suffix != ".zarr"):
        raise ValueError("--scheduler needs zarr in, zarr out, and a method that streams.")
    if is_cleaning and arguments.genes and suffix != ".csv":
        raise ValueError("remove_ambient cleans all genes. Leave --genes out, or write them as a .csv table.")
    if method.whole_matrix:
        _say(f"{arguments.method} cannot stream: it holds the whole matrix in memory.")
    with (into_table if suffix == ".csv" else editing)(arguments, options, key, method.whole_matrix) as adata:
        if not is_cleaning:
            options |= chosen_mask(adata, arguments)
        _attach_network(adata, arguments)
        _say(f"Running {arguments.method} on {adata.n_obs:,} cells × {adata.n_vars:,} genes")
        function(adata, **options)
    if keys.STORED_MODEL in adata.uns[key]:
        _say("The input's stored model was used, so none was fitted.")
    _say_samples(adata, key)
    if not is_cleaning:
        print(_summary(adata, key))
    _print_ambient(adata.uns[key])
    written = "a column for each gene" if suffix == ".csv" else f"layer {key!r}"
    print(f"Wrote {arguments.output}, {written}, in {time.perf_counter() - started:.1f} s.")


def _fit(arguments: Namespace) -> None:
    started = time.perf_counter()
    options = options_of(arguments, tl.fit_factors)
    with editing(arguments, options, keys.FACTORS) as adata:
        _attach_network(adata, arguments)
        _say(f"Fitting the factor model to {adata.n_obs:,} cells")
        tl.fit_factors(adata, **options)
    _say_samples(adata, keys.FACTORS)
    genes = adata.var[keys.of(keys.FACTORS, "evidence")]
    cells = adata.obs[keys.of(keys.FACTORS, keys.UNEXPLAINED)]
    print(f"{genes.sum():,} of {len(genes):,} genes can be imputed, in {(~cells).sum():,} of {len(cells):,} cells.")
    _print_ambient(adata.uns[keys.FACTORS])
    print(f"Wrote {arguments.output}, with the model, in {time.perf_counter() - started:.1f} s.")


def _predict(arguments: Namespace) -> None:
    from .. import get
    from .._anndata.prediction import Matched, Prediction, is_for_plots

    started = time.perf_counter()
    output = arguments.output
    given = options_of(arguments, get.predicted)
    if is_same_file(output, arguments.reference_file):
        raise ValueError(f"{output} is the reference, and the result would replace it. Name another file.")
    layer = given.pop("reference_layer", None)
    mask = None
    options = replace(Options(batch_key="auto", rng=0), **given)
    with files(arguments) as (file, draft), serial_libraries():
        with opened(arguments.reference_file) as reference:
            matched = Matched.of(file.data(given), reference.data({"layer": layer}), options, layer)
        if arguments.genes:
            var = matched.reference_var
            mask = gene_mask(AnnData(var=var), chosen_genes(arguments.genes, var, matched.genes.reference_names))
        targets = matched.chosen(mask)
        require_disk(4 * matched.panel.adata.n_obs * len(targets), shutil.disk_usage(file.scratch).free)
        prediction = Prediction.of(matched, targets)
        panel = file.root
        with reading(file.name):
            obs = ad.io.read_elem(panel["obs"])
            obsm = read_slot(panel, "obsm")
            uns = read_slot(panel, "uns", lambda names: filter(is_for_plots, names))
        with open_unbuffered(draft) as root:
            write_blocks(root, "X", prediction.blocks(), prediction.shape, np.float32, None, arguments.compression)
            result = prediction.annotated(None, obs, obsm, uns)
            write_annotations(root, {slot: getattr(result, slot) for slot in ("obs", "var", "obsm", "varm", "uns")})
    print(result.uns[keys.PREDICTED]["summary"])
    print(f"{result.obs[keys.UNLIKE_REFERENCE].sum():,} of {result.n_obs:,} cells are unlike any in the reference.")
    print(f"Wrote {output}, with {result.n_vars:,} genes, in {time.perf_counter() - started:.1f} s.")


def _learn_network(arguments: Namespace) -> None:
    options = options_of(arguments, tl.learn_network)
    with editing(arguments, options, keys.NETWORK) as adata:
        options |= chosen_mask(adata, arguments)
        _say(f"Learning a network from {adata.n_obs:,} samples × {adata.n_vars:,} genes")
        tl.learn_network(adata, **options)
    record = adata.uns[keys.NETWORK]
    print(f"Wrote {arguments.output}: {record['n_edges']:,} edges for {record['n_targets']:,} genes.")


def _assess(arguments: Namespace) -> None:
    from ._examples import chosen_columns, find_examples
    from ._report import report_html, verdict_in_commands

    if (arguments.genes or arguments.basis) and not arguments.output:
        raise ValueError("--genes and --basis choose what the report draws. Add --report report.html.")
    options = options_of(arguments, tl.assess)
    with files(arguments) as (file, draft):
        adata = file.data(options)
        symbols = arguments.gene_symbols
        _attach_network(adata, arguments)
        use_raw = options.get("use_raw", False)
        genes = chosen_columns(adata, arguments.genes, symbols, use_raw) if arguments.genes else None
        basis = file.basis(arguments.basis) if draft else None
        table = tl.assess(adata, **options)
        if draft:
            examples = find_examples(adata, genes, basis, symbols, arguments.n_jobs)
            draft.write_text(report_html(adata, arguments.input.name, examples), encoding="utf-8")
    verdict = verdict_in_commands(adata.uns[keys.ASSESSMENT], str(arguments.input))
    print(table.T.to_string(na_rep=""), verdict, sep="\n\n")
    _print_ambient(adata.uns[keys.ASSESSMENT])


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


def _print_ambient(record: Mapping[str, Any]) -> None:
    if record.get(keys.AMBIENT):
        print(ambient_in_words(record[keys.AMBIENT]))


def _summary(adata: AnnData, key: str) -> str:
    record = adata.uns[key]
    counts = adata.var[keys.status(key)].value_counts()
    return (
        f"Filled {record['n_filled']:,} zeros ({record['n_filled'] / adata.n_obs / adata.n_vars:.1%} of all entries). "
        f"Scale: {record['scale']}{', of UMIs' if record['umi'] else ''}.\n"
        f"Genes: {', '.join(f'{count:,} {status}' for status, count in counts.items())}."
    )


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
