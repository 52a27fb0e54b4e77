"""Reading networks from h5ad files, edge tables and ADImpute's R file."""

import os
import warnings
from pathlib import Path
from typing import TypeAlias

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import keys
from .._anndata.network.attached import attached_network
from .._network.graph import Network, without_diagonal
from .._problems import listing, warn
from .elements import read_slot
from .errors import text_file
from .quotes import LineStream, mend_quotes

COLUMNS = ["source", "target", "weight"]

NetworkSource: TypeAlias = AnnData | pd.DataFrame | str | os.PathLike[str]


def open_network(source: NetworkSource) -> tuple[pd.Index, Network]:
    """The names of a network's genes, and the network."""
    if isinstance(source, AnnData):
        return source.var_names, attached_network(source)
    if isinstance(source, pd.DataFrame):
        return from_edges(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"A network is an AnnData, a DataFrame of edges or a path, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no network file {path}.")
    if path.suffix.lower() == ".h5ad":
        return open_network(_read_without_values(path))
    return (read_rda if path.suffix.lower() in (".rda", ".rdata") else read_edges)(path)


def from_edges(table: pd.DataFrame, row: str = "row") -> tuple[pd.Index, Network]:
    """The genes' names and their network. Errors name a `row` by the table's index."""
    headers = _plain(table.columns)
    if any(headers.count(column) != 1 for column in COLUMNS):
        raise ValueError(f"An edge table needs one column each of {listing(COLUMNS)}, not {listing(table.columns)}.")
    edges = table.iloc[:, [headers.index(column) for column in COLUMNS]].set_axis(COLUMNS, axis=1)
    edges = edges.astype("string").fillna("").apply(lambda column: column.str.strip())
    edges = edges[(edges != "").any(axis=1)]
    if edges.empty:
        raise ValueError("The edge table has no edges.")
    if (empty := (edges == "").to_numpy(bool)).any():
        at, column = np.argwhere(empty)[0]
        raise ValueError(f"The edge in {row} {edges.index[at]} has no {COLUMNS[column]}.")
    edges = edges.assign(weight=_numbers(edges["weight"], row))
    repeats = edges.groupby(["target", "source"], sort=False)["weight"]
    if (differ := repeats.nunique() > 1).any():
        target, source = differ.idxmax()
        warn(f"{differ.sum()} edges, first {source!r} to {target!r}, are listed with several weights: using the mean.")
    edges = repeats.mean().reset_index()
    return _assemble(edges["target"], edges["source"], edges["weight"].to_numpy(), edges["target"])


def read_edges(path: Path) -> tuple[pd.Index, Network]:
    """From text separated by commas, tabs or semicolons. Lines above the header are skipped."""
    with text_file(path) as file:
        lines = file.readlines()
    if any("\0" in line for line in lines):
        raise ValueError(f"{path} holds NUL bytes, so it is not plain text. Save the edges as CSV UTF-8.")
    start, separator = _find_header(lines, path)
    counts = [line.count(separator) + 1 for line in lines[start:]]
    options = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False, "skipinitialspace": True}
    stream = LineStream(mend_quotes(lines[start:], separator, counts[0]))
    table = pd.read_csv(stream, sep=separator, names=range(max(counts)), **options)
    table = table.fillna("").set_axis(table.index + start + 1)
    if (extra := (table.iloc[:, counts[0] :] != "").any(axis=1)).any():
        raise ValueError(f"{path} has more fields in line {extra.idxmax()} than in its header.")
    return from_edges(table.iloc[1:].set_axis(table.iloc[0], axis=1), "line")


def read_rda(path: Path) -> tuple[pd.Index, Network]:
    """From a sparse matrix of targets × predictors, whose column "O" holds intercepts."""
    try:
        import rdata
    except ImportError as error:
        raise ImportError("Reading an .rda file needs rdata: pip install 'scimpute-tools[networks]'.") from error
    with warnings.catch_warnings(action="ignore"):  # rdata remarks on R classes that it leaves as they are
        try:
            objects = rdata.read_rda(path).values()
        except Exception as error:  # its parser raises whatever the damage happens to cause
            raise ValueError(f"Cannot read {path} as an R data file: {error}") from error
    found = [item for item in objects if "dgCMatrix" in getattr(item, "class", ())]
    if len(found) != 1 or any(names is None for names in found[0].Dimnames):
        raise ValueError(f"{path} must hold one dgCMatrix of targets × predictors, with row and column names.")
    matrix = sp.csc_matrix((found[0].x, found[0].i, found[0].p), shape=found[0].Dim).tocoo()
    targets, predictors = (pd.Index(names, dtype=object) for names in found[0].Dimnames)
    # R has rewritten the column names (HLA-DRA as HLA.DRA), and the row names still show the true spelling.
    spelling = dict(zip(targets.str.replace(r"[^\w.]", ".", regex=True), targets, strict=True))
    predictors = predictors.where(predictors.isin(targets), [spelling.get(name, name) for name in predictors])
    edge = (predictors != "O")[matrix.col] & ~targets.duplicated()[matrix.row] & ~predictors.duplicated()[matrix.col]
    if not np.isfinite(matrix.data[edge]).all():
        raise ValueError(f"{path} has weights that are missing or infinite.")
    return _assemble(targets[matrix.row[edge]], predictors[matrix.col[edge]], matrix.data[edge], targets)


def _assemble(
    targets: pd.Series, sources: pd.Series, weights: np.ndarray, modelled: pd.Series
) -> tuple[pd.Index, Network]:
    names = pd.Index(np.concatenate([modelled, sources]), dtype=object).unique()
    places = names.get_indexer(targets), names.get_indexer(sources)
    matrix = sp.csr_matrix((weights, places), shape=(len(names), len(names)))
    return names, Network(without_diagonal(matrix), names.isin(modelled))


def _plain(headers: list[str]) -> list[str]:
    return [str(header).strip().casefold() for header in headers]


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    for number, line in enumerate(lines[:100]):
        for separator in ",\t;":
            if set(COLUMNS) <= set(_plain(line.replace('"', "").split(separator))):
                return number, separator
    first = next((line.strip()[:80] for line in lines if line.strip()), "")
    raise ValueError(
        f"{path} has no header that names the columns {listing(COLUMNS)}, separated by commas, tabs or semicolons. "
        f"It starts with {first!r}."
    )


def _numbers(text: pd.Series, row: str) -> np.ndarray:
    """Commas are read as decimal marks if no weight has a point, and one of them cannot be a thousands separator."""
    plain = text.str.replace("−", "-")
    commas = plain[plain.str.contains(",")]
    if not plain.str.contains(".", regex=False).any() and not commas.str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").all():
        plain = plain.str.replace(",", ".")
    numbers = pd.to_numeric(plain, errors="coerce").to_numpy(float, na_value=np.nan)
    if not (usable := np.abs(numbers) < np.finfo(np.float32).max).all():
        at = usable.argmin()
        raise ValueError(f"The weight in {row} {text.index[at]} is {text.iloc[at]!r}. Write a number such as -0.25.")
    return numbers


def _read_without_values(path: Path) -> AnnData:
    if not h5py.is_hdf5(path):
        raise ValueError(f"{path} is not an h5ad file.")
    with h5py.File(path) as file:
        slots = {slot: read_slot(file, slot, {keys.NETWORK}.intersection) for slot in ("varp", "uns")}
        if not slots["varp"]:
            raise ValueError(f"{path} has no varp[{keys.NETWORK!r}]. Learn one with tl.learn_network, and save that.")
        with warnings.catch_warnings(action="ignore"):  # about duplicate names, for which there is a rule
            return AnnData(var=ad.io.read_elem(file["var"]), **slots)
