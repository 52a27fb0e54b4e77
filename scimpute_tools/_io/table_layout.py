"""How a table of counts is laid out, as told from its first lines."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from statistics import mode

from .text import text_file

#: Lines that are looked at, not counting empty ones and comments. Each can be megabytes long.
_HEAD = 40
_SEPARATORS = "\t;,| "  # by preference, since a decimal comma or a space may come with an earlier one
_MISSING = ("", "na", "nan", "n/a", "null")
_ANNOTATION = re.compile(r"chr(om(osome)?)?|start|end|strand|width|((gene|effective)[ _.]?)?length|entrez.*", re.I)
_CORNER = re.compile(r"|.*(gene|feature|symbol|name|id|cell|barcode|sample|index)s?", re.I)

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.I)


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    header_line: int  # from 1
    header: list[str]  # as long as a row
    n_labels: int  # leading columns that hold names and annotations
    n_fields: int  # with the empty ones that end a row


def find_layout(path: Path) -> Layout:
    with text_file(path) as file:
        numbered = enumerate(file, 1)
        lines = dict(islice(((at, line) for at, line in numbered if not _is_remark(line)), _HEAD))
    separator = max(_SEPARATORS, key=lambda mark: sum(_has_counts(_split(line, mark)) for line in lines.values()))
    rows = {at: _split(line, separator) for at, line in lines.items()}
    if not (widths := [len(row) for row in rows.values() if _has_counts(row)]):
        first = next(iter(lines.values()), "").strip()[:60]
        raise ValueError(
            f"it has no rows of numbers separated by commas, tabs or semicolons. It starts with {first!r}."
        )
    width = mode(reversed(widths))
    header_line, header = _find_header(rows, width)
    body = [row for at, row in rows.items() if at > header_line and len(row) == width]
    n_labels = 1 + len(list(takewhile(lambda at: _is_label(header[at], [row[at] for row in body]), range(1, width))))
    decimal = _decimal_mark([value for row in body for value in row[n_labels:] if not value.isdigit()], separator)
    n_fields = 1 + max(line.count(separator) for at, line in lines.items() if at >= header_line)
    return Layout(separator, decimal, header_line, header, n_labels, max(n_fields, width))


def _is_remark(line: str) -> bool:
    return not line.strip(_SEPARATORS + '"\n') or line.startswith(("# ", "##", "!"))


def _split(line: str, separator: str) -> list[str]:
    """The fields, without the empty ones at the end."""
    try:
        fields = [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:  # with the wrong separator, a long line is one field that is too long
        return []
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _has_counts(row: list[str]) -> bool:
    return len(row) > 1 and bool(NUMBER.fullmatch(row[-1]))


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


def _is_label(name: str, values: list[str]) -> bool:
    n_words = sum(value.lower() not in _MISSING and not NUMBER.fullmatch(value) for value in values)
    has_numbers = any(map(NUMBER.fullmatch, values))
    return bool(_ANNOTATION.fullmatch(name)) or (n_words > 0 and not has_numbers and not _are_grouped(values))


def _are_grouped(values: list[str]) -> bool:
    """Numbers such as 1,234,567 or 1 234 are mistakes to report, and no annotation."""
    return all(re.fullmatch(r"[\d\s.,'%−-]*", value) for value in values)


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
