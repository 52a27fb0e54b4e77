"""The argument --genes."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas as pd

from .._problems import listing
from .errors import text_file
from .quotes import close_quote
from .tables import NUMBER

_HEADER = re.compile(r"[x0]|(gene|feature)?[ _.]?(s|symbols?|names?|ids?)?", re.IGNORECASE)


def chosen_genes(words: list[str], var: pd.DataFrame, symbols: pd.Index) -> str | np.ndarray:
    """A value for `mask_var`. Names match those of `var` or its `symbols` exactly, or else ignoring case."""
    genes = var.index.append(symbols)
    if len(words) == 1 and words[0] in var.columns and words[0] not in genes:
        return words[0]
    # The name of a file is seldom long, and a long list of genes makes an invalid one.
    in_file = len(words) == 1 and len(words[0].rpartition("/")[2]) < 200 and Path(words[0]).is_file()
    folded = genes.str.casefold()
    known = set(genes)
    names = _read(Path(words[0]), set(folded)) if in_file else _split(",".join(words), set(folded))
    inexact = {name.casefold(): name for name in names if name not in known}
    if unknown := [inexact[name] for name in inexact.keys() - set(folded)]:
        raise ValueError(
            f"--genes: {listing(sorted(unknown, key=names.index))}: no such gene or file. Give gene names alone, "
            f"or a table with a column headed 'gene'. The data's are like {listing(symbols[:3])}."
        )
    if not names:
        raise ValueError("--genes names no gene.")
    return np.array(np.reshape(genes.isin(names) | folded.isin(list(inexact)), (2, -1)).any(axis=0))


def _read(path: Path, genes: set[str]) -> list[str]:
    """`genes` are the data's names, in folded case."""
    with text_file(path) as file:
        lines = [line for line in file if line.strip(' \t\n,;"')]
    for at, line in enumerate(lines):  # a header can only be above the first gene
        following = "".join(lines[at + 1 : at + 2])
        separator = next((mark for text in (line, following) for mark in "\t;," if mark in text), " ")
        header, below = _fields(line, separator), _fields(following, separator)
        if any(name.casefold() in genes and not (name == "0" and not header[0]) for name in header):
            break
        if _is_header(header, below) or _HEADER.fullmatch(line.strip()):
            return _below_header(header, lines[at + 1 :], separator, genes)
    return _split("".join(lines), genes)


def _is_header(row: list[str], below: list[str]) -> bool:
    if any(name and _HEADER.fullmatch(name) for name in row if name != "0") or row == ["0"]:
        return True
    # Whatever the columns are called, their names are no numbers where the values are. The index has no name.
    has_values = any(NUMBER.fullmatch(field) or field.lower() in ("true", "false") for field in below)
    return len(row) > 1 and has_values and (not row[0] or (all(row) and not any(map(NUMBER.fullmatch, row))))


def _below_header(header: list[str], lines: list[str], separator: str, genes: set[str]) -> list[str]:
    names = _split("".join(lines), genes)
    table = pd.DataFrame([_fields(line, separator) for line in lines]).fillna("")
    if table.shape[1] < 2:
        return names
    if len(header) == table.shape[1] - 1 and table[0].str.isdigit().all():  # R gives its row numbers no field
        header = ["", *header]
    if len(header) == 1:
        return names
    header = [""] * (table.shape[1] - len(header)) + header
    if any(column.str.lower().isin(["true", "false"]).all() and column.nunique() > 1 for _, column in table.items()):
        raise ValueError("--genes: the table has a column of true and false. Give only the rows that you want.")
    found = [at for at in table if table[at].str.casefold().isin(genes).any()]
    headed = [at for at in table if header[at] and _HEADER.fullmatch(header[at])]
    chosen = [at for at in found if at in headed] or found or headed
    return [name for at in chosen for name in table[at] if name] if chosen else names


def _fields(line: str, separator: str) -> list[str]:
    fields = next(csv.reader([close_quote(line.rstrip(), separator)], delimiter=separator, skipinitialspace=True))
    return [field.strip().strip("'") for field in fields]


def _split(text: str, genes: set[str]) -> list[str]:
    fields = [field.strip().strip("\"'").strip() for field in re.split(r"[,;\t\n]", text)]
    return [name for field in fields for name in ([field] if field.casefold() in genes else field.split())]
