"""Tables of counts, as GEO, R and spreadsheets write them. They are read in chunks, and never held whole."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, NoReturn

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from .._anndata.features import ANNOTATIONS, matching, seem_barcodes, seem_cells, seem_genes
from .._engine.disk import DiskMatrix, StripedMatrix
from .._interrupts import stop_if_interrupted
from .._numerics.sparse import column_sums, row_sums
from .._numerics.workers import Workers
from .._problems import listing, warn
from .errors import text_file
from .matrices import CHUNK, open_unbuffered, write_blocks
from .quotes import LineStream, close_quote, mend_quotes

#: Fields that are parsed at once.
CHUNK_FIELDS = 2**23
#: Lines that are looked at, not counting empty ones and comments. Each can be megabytes long.
_HEAD = 40
#: Totals that vary this many times as much along one axis as along the other are those of genes.
_CLEARLY_WIDER = 2
_MIN_TOTALS = 10  # fewer vary little or much by chance
_SEPARATORS = "\t;,| "  # by preference, since a decimal comma or a space may come with an earlier one
_MISSING = ("", "na", "nan", "n/a", "null")
_GENE_ANNOTATIONS = r"((gene|effective)[ _.]?)?(chr(om(osome)?)?|strand|width|length)|entrez.*"
_POSITION = re.compile(r"(gene[ _.]?)?(start|end)", re.I)
_NUMBER_LIKE = re.compile(r"[\d\s.,'%+−-]*(\de[+-]?\d+)?", re.I)
_CORNER = re.compile(r"|.*(gene|feature|symbol|name|id|cell|barcode|sample|index|entrez)s?", re.I)
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.I)

#: Headers of a column that names the rows.
_OF_CELLS = re.compile(r"(cell|entity|spot)s?[ _.]?(id|index|name)?|.*barcodes?|fov", re.IGNORECASE)
_OF_GENES = re.compile(r".*(gene|feature|symbol|entrez).*", re.IGNORECASE)
_OF_NUMBERING = re.compile(r"unnamed.*|[.\d]+|index|level_0|x", re.IGNORECASE)

logger = logging.getLogger(__name__)


def convert(
    path: Path, cells_in_rows: bool | None, root: h5py.File, scratch: Path, compression: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write `X`, and return `obs` and `var`. `cells_in_rows` is worked out if it is None."""
    table = _Table(path)
    columns = table.columns()
    with TemporaryDirectory(dir=scratch) as folder, open_unbuffered(Path(folder, "rows")) as file:
        try:
            write_blocks(file, "X", table.blocks(), (0, len(columns)), np.float64, CHUNK, "none")  # rows are counted
        except pd.errors.ParserError as error:
            raise ValueError(
                f"a row has more fields than the header, or an open quote. Counting from below the header: {error}"
            ) from None
        rows = table.rows()
        matrix = DiskMatrix(file["X"])
        is_kept = ~matching(ANNOTATIONS, rows.index)
        for at in np.flatnonzero(~is_kept):
            columns[rows.index[at]] = matrix.take(np.array([at])).toarray()[0]
        kept = np.flatnonzero(is_kept & ~_is_background(rows))
        if cells_in_rows is None:
            cells_in_rows = _has_cells_in_rows(rows.index[kept], columns.index, partial(_spreads, matrix, kept))
        else:
            _check_layout(rows.index[kept], columns.index, cells_in_rows)
        if cells_in_rows:
            obs = rows.iloc[kept]
            var = columns
            blocks = matrix.map(lambda block, _: block, kept, Workers(1), "Converting")
        else:
            obs = columns
            var = rows.iloc[kept]
            by_cell = StripedMatrix(file["X"], Path(folder), (len(columns), len(rows)))
            blocks = by_cell.map(lambda block, _: block[:, kept], np.arange(len(obs)), Workers(1), "Converting")
        largest = np.concatenate(table.largest)[kept].max(initial=0)
        dtype = np.float32 if largest <= 2**24 else np.float64  # so that counts stay exact
        write_blocks(root, "X", blocks, (len(obs), len(var)), dtype, file["X/data"].size, compression)
    annotations = f", and the annotations {listing([*obs, *var])}" if [*obs, *var] else ""
    logger.info("The table has a row for each %s%s", "cell" if cells_in_rows else "gene", annotations)
    return obs.rename_axis(None), var.rename_axis(None)


class _Table:
    """Its layout is told from the first lines."""

    def __init__(self, path: Path) -> None:
        with text_file(path) as file:
            lines = dict(islice(((at, line) for at, line in enumerate(file, 1) if not _is_remark(line)), _HEAD))
        self.path = path
        self.separator = max(_SEPARATORS, key=lambda mark: _n_aligned([_split(line, mark) for line in lines.values()]))
        rows = {at: _split(line, self.separator) for at, line in lines.items()}
        if not (width := _usual_width(rows.values())):
            first = next(iter(lines.values()), "").strip()[:60]
            raise ValueError(
                f"it has no rows of numbers separated by commas, tabs or semicolons. It starts with {first!r}."
            )
        header_line, header = _find_header(rows, width)
        below = {at: row for at, row in rows.items() if at > header_line and len(row) == width}
        # Rows of text next to the header, such as the cells' types. Names differ, and such labels repeat.
        notes = [*takewhile(lambda row: _is_text(row[1:]) and not any(map(NUMBER.fullmatch, row[1:])), below.values())]
        self.header, *self.notes = sorted([header, *notes], key=lambda row: -len(set(row)))
        self.n_lines_above = [header_line, *below][len(notes)]
        body = list(below.values())[len(notes) :]
        self.labels = _label_columns(self.header, body)
        self.counts = [at for at in range(width) if at not in self.labels]
        fractions = [row[at] for row in body for at in self.counts if not row[at].isdigit()]
        self.decimal = _decimal_mark(fractions, self.separator)
        # With the empty ones that end a row.
        self.n_fields = max(width, *(1 + line.count(self.separator) for at, line in lines.items() if at >= header_line))
        self.row_labels: list[pd.DataFrame] = []
        self.largest: list[np.ndarray] = []  # per row

    def blocks(self) -> Iterator[sp.csr_matrix]:
        """The values. The names and annotations of the rows are gathered on the way."""
        for chunk in self._chunks():
            stop_if_interrupted()
            labels = chunk[self.labels].fillna("").apply(lambda column: column.str.strip())
            if (too_long := chunk.iloc[:, len(self.header) :].notna().to_numpy().any(axis=1)).any():
                raise ValueError(f"the row {labels.iloc[too_long.argmax(), 0]!r} has more fields than the header.")
            values = self._numbers(chunk[self.counts], labels[0])
            self.row_labels.append(labels)
            self.largest.append(values.max(axis=1, initial=0))
            yield sp.csr_matrix(values)

    def columns(self) -> pd.DataFrame:
        names = pd.Index(self.header, dtype=object)[self.counts]
        return pd.DataFrame({row[0] or "note": np.array(row, object)[self.counts] for row in self.notes}, names)

    def rows(self) -> pd.DataFrame:
        """Their annotations. The index is named after the column that it comes from."""
        if not self.row_labels or not self.counts:
            raise ValueError("it has a header, but no counts.")
        headers = [self.header[at] or "unnamed" for at in self.labels]
        labels = pd.concat(self.row_labels).set_axis(ad.utils.make_index_unique(pd.Index(headers)), axis=1)
        names = _row_names(labels)
        if (names == "").any():
            raise ValueError(f"row {(names == '').argmax() + 1:,} below the header has no name.")
        others = labels.drop(columns=names.name, errors="ignore")
        return pd.DataFrame({name: _typed(column) for name, column in others.items()}, names)

    def _chunks(self) -> Iterator[pd.DataFrame]:
        with text_file(self.path) as file:
            list(islice(file, self.n_lines_above))
            for chunk in pd.read_csv(
                LineStream(mend_quotes(file, self.separator, len(self.header))),
                sep=self.separator,
                decimal=self.decimal,
                names=range(self.n_fields + 1),  # one to spare, since pandas may cut a long row short unasked
                index_col=False,
                dtype=dict.fromkeys(self.labels, object),
                keep_default_na=False,  # NA and nan are genes
                na_values=[""],
                skipinitialspace=True,
                low_memory=False,
                chunksize=max(1, CHUNK_FIELDS // self.n_fields),
            ):
                filled = chunk.dropna(how="all") if chunk[0].hasnans else chunk
                if len(filled):
                    yield filled

    def _numbers(self, fields: pd.DataFrame, names: pd.Series) -> np.ndarray:
        for column, dtype in fields.dtypes.items():
            if dtype.kind not in "iuf":
                text = fields[column].astype(str).str.strip()
                is_number = text.str.fullmatch(NUMBER.pattern, flags=re.I, na=False)
                foreign_mark = text.str.contains("." if self.decimal == "," else ",", regex=False, na=False)
                self._refuse(fields, names, int((~is_number | foreign_mark).to_numpy(bool).argmax()), column)
        values = fields.to_numpy(np.float64)
        if not (finite := np.isfinite(values)).all():
            row, place = np.argwhere(~finite)[0]
            self._refuse(fields, names, row, fields.columns[place])
        return values

    def _refuse(self, fields: pd.DataFrame, names: pd.Series, row: int, column: int) -> NoReturn:
        value = fields[column].iloc[row]
        raise ValueError(
            f"the row {names.iloc[row]!r} has {'no value' if pd.isna(value) else repr(str(value))} in the column "
            f"{self.header[column]!r}. Every count must be a number such as 0 or 1234{self.decimal}5."
        )


def _row_names(labels: pd.DataFrame) -> pd.Index:
    """The first column, unless it only numbers the rows or their fields of view, and another names them."""
    names = first = labels.iloc[:, 0]
    is_label = _OF_CELLS.fullmatch(first.name) or _OF_GENES.fullmatch(first.name)
    is_numbering = _OF_NUMBERING.fullmatch(first.name) or (is_label and not first.is_unique)
    cosmx_key = _cosmx_key(labels)
    if not _is_text(first[:200]) and (is_numbering or first.name in cosmx_key):
        others = labels.iloc[:, 1:].drop(columns=cosmx_key, errors="ignore")
        if named := [column for _, column in others.items() if _could_name_rows(column)]:
            names = named[0]
        elif cosmx_key:
            fov, cell = cosmx_key
            names = (labels[cell] + "_" + labels[fov]).rename("cell")  # as squidpy names them
    if not names.is_unique and all(map(NUMBER.fullmatch, names)):
        raise ValueError("its first column holds numbers that repeat. It must hold the names of the rows.")
    return pd.Index(names, dtype=object)


def _could_name_rows(column: pd.Series) -> bool:
    if 2 * column.nunique() <= len(column):
        return False
    return _is_text(column[:200]) or bool(_OF_CELLS.fullmatch(column.name) and column.is_unique)


def _cosmx_key(labels: pd.DataFrame) -> list[str]:
    """The two columns that identify a cell of CosMx, or none: its field of view, and its number in that field."""
    fovs = [name for name in labels if name.lower() == "fov"]
    cells = [
        name for name in labels if re.fullmatch("cell.ID", name, re.I) and not _is_text(map(str, labels[name][:200]))
    ]
    return [fovs[0], cells[0]] if fovs and cells else []


def _typed(text: pd.Series) -> np.ndarray:
    """As numbers, unless that would lose anything, such as the digits of a long identifier."""
    is_numeric = text.str.fullmatch(r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[+-]?\d+)?").all()
    return (pd.to_numeric(text) if is_numeric else text).to_numpy()


def _is_background(rows: pd.DataFrame) -> np.ndarray:
    """CosMx gives the molecules outside all cells a row in each field of view."""
    key = _cosmx_key(rows)
    found = np.array(rows[key[1]] == 0) if key else np.zeros(len(rows), bool)
    if found.any():
        warn(f"{found.sum():,} rows with cell_ID 0 are left out: CosMx counts there the molecules outside all cells.")
    return found


def _check_layout(rows: pd.Index, columns: pd.Index, cells_in_rows: bool) -> None:
    if seem_barcodes(genes := columns if cells_in_rows else rows):
        flag = "--cells-in-rows" if cells_in_rows else "--genes-in-rows"
        raise ValueError(f"names such as {genes[0]!r} are cell barcodes, not genes. Leave out {flag}.")


class _Spreads(NamedTuple):
    """The coefficients of variation of the totals."""

    of_rows: float
    of_columns: float


def _spreads(matrix: DiskMatrix, rows: np.ndarray) -> _Spreads:
    row_totals = []
    column_totals = np.zeros(matrix.shape[1])
    for block in matrix.map(lambda block, _: abs(block), rows, Workers(1), "Reading"):
        row_totals.append(row_sums(block))
        column_totals += column_sums(block)
    return _Spreads(_variation(np.concatenate(row_totals)), _variation(column_totals))


def _variation(totals: np.ndarray) -> float:
    detected = totals[totals > 0]
    return float(detected.std() / detected.mean()) if len(detected) else 0.0


def _has_cells_in_rows(rows: pd.Index, columns: pd.Index, measure_spreads: Callable[[], _Spreads]) -> bool:
    """By the names, or else by the values, or else by the header of the rows' names."""
    signs_of_cells = sum([seem_cells(rows), seem_genes(columns)])
    signs_of_genes = sum([seem_genes(rows), seem_cells(columns)])
    if signs_of_cells != signs_of_genes:
        return signs_of_cells > signs_of_genes
    # Genes differ in abundance by orders of magnitude, and cells differ in depth by far less.
    spreads = measure_spreads()
    if max(spreads) > _CLEARLY_WIDER * min(spreads) and min(len(rows), len(columns)) >= _MIN_TOTALS:
        return spreads.of_columns > spreads.of_rows
    if _OF_GENES.fullmatch(rows.name) and spreads.of_rows >= spreads.of_columns:
        return False
    if _OF_CELLS.fullmatch(rows.name) and spreads.of_columns >= spreads.of_rows:
        return True
    raise ValueError(
        f"its rows, such as {rows[0]!r}, could be cells or genes. Pass --cells-in-rows or --genes-in-rows."
    )


def _is_remark(line: str) -> bool:
    return not line.strip(_SEPARATORS + '"\n') or line.startswith(("# ", "##", "!"))


def _split(line: str, separator: str) -> list[str]:
    """The fields, without the empty ones at the end."""
    try:
        reader = csv.reader([close_quote(line, separator)], delimiter=separator, skipinitialspace=True)
        fields = [field.strip() for field in next(reader)]
    except csv.Error:  # with the wrong separator, a long line is one field that is too long
        return []
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _usual_width(rows: Iterable[list[str]]) -> int:
    """That of most rows that hold numbers."""
    widths = Counter(len(row) for row in rows if any(map(NUMBER.fullmatch, row[1:])))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _n_aligned(rows: list[list[str]]) -> int:
    """The header counts too, since a mark inside an annotation can split every row but that one."""
    width = _usual_width(rows)
    return sum(max(2, width - 1) <= len(row) <= width for row in rows)


def _find_header(rows: dict[int, list[str]], width: int) -> tuple[int, list[str]]:
    """The first line that is about as wide as the rows of numbers. Those above it are titles."""
    line, header = next((at, row) for at, row in rows.items() if len(row) >= max(2, width - 1))
    if len(header) == width - 1 and header[0]:  # R gives the column of row names no field
        header = ["", *header]
    if len(header) != width:
        raise ValueError(f"its header, in line {line}, has {len(header):,} fields, but its rows have {width:,}.")
    if all(map(NUMBER.fullmatch, header[1:])) and not (
        _CORNER.fullmatch(header[0]) and len({*header[1:]}) == width - 1
    ):
        raise ValueError(f"it has no header that names all {width:,} columns: line {line} holds numbers already.")
    if "" in header[1:]:
        raise ValueError(f"column {header.index('', 1) + 1} has no name in the header, in line {line}.")
    return line, header


def _label_columns(header: list[str], body: list[list[str]]) -> list[int]:
    """The first column, those of text, and those that featureCounts, scanpy and their like add."""
    texts = {at for at in range(len(header)) if _is_text(row[at] for row in body)}
    named = {at for at, found in enumerate(matching(f"{ANNOTATIONS}|{_GENE_ANNOTATIONS}", header)) if found}
    if min(texts, default=0) > 1 and not (0 in named or _CORNER.fullmatch(header[0])):
        raise ValueError(f"the names seem to be in the column {header[min(texts)]!r}. Make that the first column.")
    if named:  # alone, Start and End could be samples
        named |= {at for at, name in enumerate(header) if _POSITION.fullmatch(name)}
    return sorted({0} | texts | named)


def _is_text(values: Iterable[str]) -> bool:
    """By the majority, since Excel turns genes such as MARCH1 into numbers. 1,234,567 is a mistake, and no text."""
    is_word = [not _NUMBER_LIKE.fullmatch(value) for value in values if value.lower() not in _MISSING]
    return 2 * sum(is_word) > len(is_word)


def _decimal_mark(values: list[str], separator: str) -> str:
    """1,234 can mean two things, as can 1.234 among semicolons. Another value must settle it."""
    for mark in ",." if separator == ";" else ",":
        marked = [value for value in values if mark in value and NUMBER.fullmatch(value)]
        if marked and all(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", value) for value in marked):
            raise ValueError(
                f"the mark in {marked[0]!r} may separate thousands or decimals. "
                "Save the table with commas between the fields, decimal points, and no thousands separators."
            )
        if marked and separator != ",":
            return mark
    return "."
