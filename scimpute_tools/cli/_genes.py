"""The argument --genes."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import pandas as pd

from .._problems import listing

_HEADER = re.compile(r"x|(gene|feature)?[ _.]?(s|symbols?|names?|ids?)?", re.IGNORECASE)


def chosen_genes(words: list[str], var: pd.DataFrame) -> str | np.ndarray:
    """A value for `mask_var`. Names match exactly, or else ignoring case."""
    if len(words) == 1 and words[0] in var.columns and words[0] not in var.index:
        return words[0]
    # The name of a file is seldom long, and a long list of genes makes an invalid one.
    in_file = len(words) == 1 and len(words[0].rpartition("/")[2]) < 200 and Path(words[0]).is_file()
    names = _read(Path(words[0]), var.index) if in_file else _split(",".join(words), var.index)
    folded, known = var.index.str.casefold(), set(var.index)
    inexact = {name.casefold(): name for name in names if name not in known}
    if unknown := [inexact[name] for name in inexact.keys() - set(folded)]:
        raise ValueError(
            f"--genes: {listing(sorted(unknown, key=names.index))}: no such gene or file. Give gene names alone, "
            f"without a title or other columns. The data's are like {listing(var.index[:3])}."
        )
    if not names:
        raise ValueError("--genes names no gene.")
    return np.array(var.index.isin(names) | folded.isin(list(inexact)))


def _read(path: Path, genes: pd.Index) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"--genes: {path} is not UTF-8 text. Save it as such, with one gene on each line.") from None
    first, _, rest = text.strip(" \t\n,;").partition("\n")
    is_header = _HEADER.fullmatch(first.strip(' \t,;"')) and first not in genes
    return _split(rest if is_header else text, genes)


def _split(text: str, genes: pd.Index) -> list[str]:
    fields = [field.strip().strip("\"'").strip() for field in re.split(r"[,;\t\n]", text)]
    return [name for field in fields for name in ([field] if field in genes else field.split())]
