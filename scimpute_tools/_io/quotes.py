"""Quotes in delimited text. A parser takes all between two stray ones for one field, and so loses rows unnoticed."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise


def mend_quotes(lines: Iterable[str], separator: str, n_fields: int) -> Iterator[str]:
    """The lines, with a quote made plain text if it is left open in a whole row that another whole row follows.

    A field that really spans lines, as a spreadsheet's can, leaves part of a row on one of them.
    """
    held: list[str] = []  # a line, and the empty rows after it
    last_row = separator.join("0" * n_fields)  # stands for the end of the file
    for line, following in pairwise(chain(lines, [last_row])):
        held.append(line)
        if following.strip(separator + " \r\n"):
            are_whole = '"' in held[0] and min(held[0].count(separator), following.count(separator)) >= n_fields - 1
            yield close_quote(held[0], separator) if are_whole else held[0]
            yield from held[1:]
            held = []


def close_quote(line: str, separator: str) -> str:
    """A field that opens a quote and never closes it is rewritten, so that it holds the quote as text."""
    fields = next(csv.reader([line[: line.rfind('"') + 1] + "\n"], delimiter=separator, skipinitialspace=True))
    if not fields or not fields[-1].endswith("\n"):
        return line
    mark = re.escape(separator)
    *_, stray = re.finditer(rf'(?:^|(?<={mark})) *"(?!"(?:{mark}|$))[^{mark}\r\n]*', line)
    escaped = stray[0].replace('"', '""')
    return f'{line[: stray.start()]}"{escaped}"{line[stray.end() :]}'


class LineStream(io.TextIOBase):
    """Lines as a file for pandas, which takes pieces of any length."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = iter(lines)

    def read(self, size: int | None = -1) -> str:
        return next(self.lines, "")
