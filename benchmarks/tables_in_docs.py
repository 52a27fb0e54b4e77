"""Tables as Markdown, and their places in the docs."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import pandas as pd

ROOT = Path(__file__).parents[1]
#: A table and its two markers. It cannot reach over another marker, so a missing end costs no prose.
PLACE = re.compile(r"^<!-- table: (\w+) -->\n(?:(?!<!--).*\n)*<!-- end of table -->$", re.MULTILINE)


def as_markdown(rows: list[dict[str, Any]] | pd.DataFrame) -> str:
    table = pd.DataFrame(rows)
    lines = [list(table.columns), ["---"] * table.shape[1], *table.astype(object).to_numpy().tolist()]
    return "".join("| " + " | ".join(map(_cell, line)) + " |\n" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _pages() -> dict[Path, str]:
    paths = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    return {path: path.read_text(encoding="utf-8") for path in paths if "_build" not in path.relative_to(ROOT).parts}


def names_in_docs() -> set[str]:
    return {name for text in _pages().values() for name in PLACE.findall(text)}


def write_into_docs(name: str, table: str) -> None:
    start, end = f"<!-- table: {name} -->", "<!-- end of table -->"
    pages = {path: text for path, text in _pages().items() if name in PLACE.findall(text)}
    if not pages:
        raise LookupError(f"No page has a place for the table {name}. Add the lines {start} and {end} to one.")
    for path, text in pages.items():
        updated = PLACE.sub(lambda place: f"{start}\n\n{table}\n{end}" if place[1] == name else place[0], text)
        path.write_text(updated, encoding="utf-8", newline="\n")
