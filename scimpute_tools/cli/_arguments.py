"""The commands and their arguments."""

import argparse
import ast
import re
import textwrap
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .._table import LAYER_WRITERS, METHODS

_INPUT = "an h5ad file, a zarr store, Cell Ranger's .h5 file, a pipeline's folder, or a table of counts (CSV or TSV)"
_OUTPUT = "an .h5ad file or a .zarr store: all that the input holds, and the result"
_ANNDATA = (".h5ad", ".zarr")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"scimpute-tools: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="scimpute-tools", description="Impute dropouts in single-cell RNA-seq.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, suffixes: tuple[str, ...], metavar: str = "IN", note: str = ""
    ) -> argparse.ArgumentParser:
        """One that reads a file, and writes one whose name has one of the `suffixes`."""
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("input", metavar=metavar, type=_path, help=_INPUT + note)
        subparser.set_defaults(suffixes=suffixes, compression="auto")
        return subparser

    methods = "\n".join(
        textwrap.fill(f"  {name:15}{method.summary}", 79, subsequent_indent=" " * 17)
        for name, method in LAYER_WRITERS.items()
    )
    impute = command("impute", "impute from file to file, in fixed memory", (*_ANNDATA, ".csv"))
    impute.epilog = f"methods:\n{methods}"
    impute.formatter_class = argparse.RawDescriptionHelpFormatter
    impute.add_argument("output", metavar="OUT", type=_path, help=f"{_OUTPUT}; or, with --genes, a .csv table of those")
    impute.add_argument(
        "--method", choices=LAYER_WRITERS, default="impute", metavar="NAME", help="see below (default: impute)"
    )
    impute.add_argument("--key-added", metavar="NAME", help="the name of the new layer (default: the method's own)")
    summary = "of the new layer: as the input (the default), counts, or log1p of counts per 10,000"
    impute.add_argument("--output-scale", choices=["input", "counts", "log1p"], help=summary)
    summary = "give the behaviour of the method's authors, without this package's safeguards"
    impute.add_argument("--published", action="store_true", default=None, help=summary)
    impute.add_argument("--scheduler", metavar="ADDRESS", help="work on this dask cluster, from zarr to zarr")
    _add_common(impute, "--use-rep", "--reference", "--compression", "--genes", "--network")

    fit = command("fit", "fit the default method's model and store it, without a layer", _ANNDATA)
    fit.add_argument("output", metavar="OUT", type=_path, help=_OUTPUT)
    summary = "the unfiltered matrix of the same run, whose empty droplets show the ambient RNA"
    fit.add_argument("--empty-droplets", metavar="FILE", type=_path, help=summary)
    _add_common(fit, "--use-rep", "--reference", "--compression", "--network")

    learn = command("learn-network", "learn a gene network from bulk, pseudobulk or single-cell data", _ANNDATA, "BULK")
    learn.add_argument("output", metavar="OUT", type=_path, help=_OUTPUT)
    _add_common(learn, "--compression", "--genes")

    summary = "test whether imputation helps on these data, and whether it invents anything"
    assess = command("assess", summary, (".html", ".htm"))
    summary = "write the verdict, tables and plots as one page"
    assess.add_argument("--report", dest="output", metavar="HTML", type=_path, help=summary)
    summary = "methods of the impute command (default: impute)"
    assess.add_argument("--methods", nargs="+", choices=METHODS, metavar="NAME", help=summary)
    assess.add_argument("--groupby", metavar="COLUMN", help="a column of obs with cell types (default: clusters)")
    summary = "genes to draw in the report: names, or a text file of names (default: those recovered best)"
    assess.add_argument("--genes", nargs="+", metavar="GENE", help=summary)
    summary = "the embedding in obsm to draw them on (default: UMAP or the like, or else principal components)"
    assess.add_argument("--basis", metavar="KEY", help=summary)
    _add_common(assess, "--network")

    summary = "find each group's marker genes, and write them as CSV"
    markers = command("markers", summary, (".csv",), note="; a model that it holds is used")
    markers.add_argument("--groupby", metavar="COLUMN", required=True, help="a column of obs with the groups")
    markers.add_argument("--groups", nargs="+", metavar="GROUP", help="only these groups (default: all)")
    markers.add_argument("--reference", metavar="GROUP", help="the group to compare with (default: the rest)")
    markers.add_argument("--output", "-o", metavar="CSV", type=_path, help="write here (default: print the table)")
    _add_common(markers)

    summary = "find what changes between conditions in each cell type, and write it as CSV"
    responses = command("responses", summary, (".csv",))
    responses.add_argument("--condition", metavar="COLUMN", required=True, help="a column of obs with the conditions")
    summary = "the condition to compare with; leave it out for a trend along numbers, such as doses"
    responses.add_argument("--reference", metavar="NAME", help=summary)
    summary = "a condition to test; may be repeated (default: all the others)"
    responses.add_argument("--group", action="append", metavar="NAME", help=summary)
    replicates = responses.add_mutually_exclusive_group(required=True)
    summary = "a column of obs with the donors; those in both conditions are paired"
    replicates.add_argument("--sample-key", metavar="COLUMN", help=summary)
    replicates.add_argument("--no-replicates", action="store_true", help="compare the cells themselves, as in a screen")
    responses.add_argument("--groupby", metavar="COLUMN", help="a column of obs with cell types (default: one type)")
    summary = "columns of obs to allow for, as in auto,bmi; or none (default: auto, such as batch, sex and age)"
    responses.add_argument("--covariates", action="extend", type=_columns, metavar="COLUMNS", help=summary)
    summary = "a column of obs: test whether the response at each of its levels differs from that at its first"
    responses.add_argument("--interaction", metavar="COLUMN", help=summary)
    responses.add_argument("--output", "-o", metavar="CSV", type=_path, help="write here (default: print the table)")
    _add_common(responses)

    summary = "predict the genes that a spatial panel did not measure, from a single-cell reference"
    predict = command("predict", summary, (".h5ad",), "PANEL")
    predict.add_argument("reference_file", metavar="REFERENCE", type=_path, help="the same tissue, with all its genes")
    predict.add_argument("output", metavar="OUT", type=_path, help="an .h5ad file: the cells, with the predicted genes")
    summary = "the reference's layer to read (default: X, or raw if that has more genes)"
    predict.add_argument("--reference-layer", metavar="NAME", help=summary)
    _add_common(predict, "--genes", "--compression")

    summary = "impute 700 real blood cells, and draw genes before and after"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("folder", nargs="?", type=_path, default=Path(), help="where to write (default: here)")
    demo.add_argument("--force", action="store_true", help="replace the files of an earlier run")
    return parser


def in_flags(advice: str) -> str:
    """A call of a method in a warning, such as `pp.scisr(adata, force=True)`, as the flags that make it."""

    def flags(call: re.Match[str]) -> str:
        return " --option ".join([f"--method {call[1]}", *(call[2] or "adata").split(", ")[1:]])

    return re.sub(rf"\bpp\.({'|'.join(LAYER_WRITERS)})\b(?:\(([^)]*)\))?", flags, advice)


def _add_common(parser: argparse.ArgumentParser, *flags: str) -> None:
    """The flags of all commands, after the `flags` that only some have."""

    def offer(flag: str, summary: str, **options: Any) -> None:
        if flag in flags:
            parser.add_argument(flag, help=summary, **options)

    offer("--use-rep", "your own embedding in obsm, for the default method", metavar="KEY")
    summary = "an output of the fit command: place the cells in its model, and fit none"
    offer("--reference", summary, metavar="FILE", type=_path)
    summary = "of the matrices that are written (default: auto, which follows the input)"
    offer("--compression", summary, choices=["auto", "none", "gzip", "lzf", "zstd"], default="auto")
    summary = "only these genes: names, a text file of names, or a boolean column of var"
    offer("--genes", summary, nargs="+", metavar="GENE")
    summary = "a gene network: an h5ad from learn-network, a CSV or TSV of edges, or ADImpute's .rda"
    offer("--network", summary, metavar="FILE", type=_path)
    rows = parser.add_mutually_exclusive_group()
    summary = "the input is a table with a row for each cell (default: tell from the names)"
    rows.add_argument("--cells-in-rows", action="store_true", default=None, help=summary)
    summary = "the input is a table with a row for each gene"
    rows.add_argument("--genes-in-rows", action="store_false", default=None, dest="cells_in_rows", help=summary)
    parser.add_argument("--layer", metavar="NAME", help="read this layer instead of X")
    parser.add_argument("--use-raw", action="store_true", default=None, help="read raw instead of X")
    summary = "a column of var with the names that --genes, a network or a reference use"
    parser.add_argument("--gene-symbols", metavar="COLUMN", help=summary)
    parser.add_argument(
        "--scale", choices=["auto", "counts", "linear", "log"], help="what the values are (default: auto)"
    )
    summary = (
        "columns of obs with conditions or samples, as in donor,condition; or none "
        "(default: auto, the usual columns of samples, for the default method)"
    )
    parser.add_argument("--batch-key", action="extend", type=_columns, metavar="COLUMNS", help=summary)
    parser.add_argument("--n-jobs", type=int, metavar="N", help="threads (default: all cores)")
    parser.add_argument("--seed", type=int, dest="rng", metavar="N", help="the random seed (default: 0)")
    summary = "any other argument of the Python function, such as umi=false; may be repeated"
    parser.add_argument("--option", action="append", default=[], type=_option, metavar="NAME=VALUE", help=summary)
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _columns(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    literal = value.capitalize() if value.lower() in ("true", "false", "none") else value
    try:
        return name.replace("-", "_"), ast.literal_eval(literal)  # 0.5, (2,5), ['CD3E','MS4A1']
    except (ValueError, SyntaxError):
        return name.replace("-", "_"), value
