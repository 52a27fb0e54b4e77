"""A stored assessment as one HTML page, which needs no other file and runs no script."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from anndata import AnnData

from .. import pl
from .._anndata import keys
from .._assess.verdict import HELPS, NO_GAIN, NOTHING_TO_GAIN, SCORES, as_text, is_outside
from ..pl._canvas import stored

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 58rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem } h2 { font-size: 1.2rem; margin-top: 2.2rem } h3 { font-size: 1rem; margin-bottom: .3rem }
.verdict { font-size: 1.15rem; padding: .8rem 1rem; border-left: .35rem solid #8a8a8a; background: #f3f3f3 }
.verdict.good { border-color: #26702b; background: #e9f4e6 }
b.good { color: #26702b } b.bad { color: #b3261e } .note, footer { color: #595959; font-size: .9rem }
.wide { overflow-x: auto } img { width: 100%; min-width: 36rem } footer { margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top }
th { vertical-align: bottom } td:first-child { min-width: 7.5em }
th:nth-child(-n+2), td:nth-child(-n+2) { text-align: left }
.genes { display: flex; flex-wrap: wrap; gap: 0 2rem; font-size: .9rem } section { max-width: 100% }
dt { font-weight: 600 } dd { margin: 0 0 .6rem }
"""


def report_html(adata: AnnData, title: str) -> str:
    """The page for `uns["assessment"]`, to be written as UTF-8."""
    record = stored(adata, keys.ASSESSMENT, "verdict", "tl.assess")
    helps = (record["scores"]["verdict"] == HELPS).any()
    meanings = "".join(f"<dt>{words.title}</dt><dd>{words.meaning}</dd>" for words in SCORES.values())
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{escape(title)}</h1>
<p class="verdict{" good" * int(helps)}">{escape(record["verdict"])}</p>
{_reasons(record)}
<h2>Scores</h2>
{_scores(record)}
<h2>Does it help?</h2>
{_figure(adata, ["recovery", "bias"])}
<h2>Does it invent anything?</h2>
{_figure(adata, ["false_markers", "false_correlations", "marker_zeros_kept"])}
<p class="note">The range that passes is green, and scores outside it are red.</p>
{_genes(record)}
<h2>How this was measured</h2>
<p>{escape(_procedure(record))}</p>
<dl>{meanings}</dl>
<footer>scimpute-tools {escape(record["version"])}</footer>
</body>
</html>
"""


def _reasons(record: Mapping[str, Any]) -> str:
    verdicts = record["scores"]["verdict"].iloc[1:]
    return "\n".join(
        f"<h3>{escape(name)}: {_marked(verdict)}</h3><div>{escape(reason)}</div>"
        + (f'<div class="note">{escape(note)}</div>' if note else "")
        for (name, verdict), reason, note in zip(verdicts.items(), record["reasons"], record["notes"], strict=True)
    )


def _marked(verdict: str) -> str:
    look = {HELPS: "good", NO_GAIN: "plain", NOTHING_TO_GAIN: "plain"}.get(verdict, "bad")
    return f'<b class="{look}">{escape(verdict)}</b>'


def _scores(record: Mapping[str, Any]) -> str:
    def cell(score: str, value: float) -> str:
        text = as_text(score, value)
        return f'<b class="bad">{text}</b>' if is_outside(value, record["limits"].get(score)) else text

    return _table(
        ["Method", "Verdict", *(words.title for words in SCORES.values())],
        (
            [escape(name), _marked(row["verdict"]), *(cell(score, row[score]) for score in SCORES)]
            for name, row in record["scores"].iterrows()
        ),
    )


def _genes(record: Mapping[str, Any]) -> str:
    tables = [
        f"<section><h3>{escape(method)}</h3>"
        + _table(
            ["Gene", "Highest in", "Recovery"],
            (
                [escape(row.gene), escape(row.highest_in), as_text("recovery", row.recovery)]
                for row in genes.itertuples()
            ),
        )
        + "</section>"
        for method, genes in record["genes"].groupby("method", sort=False, observed=True)
        if record["scores"].loc[method, "verdict"] == HELPS
    ]
    return f'<h2>Genes recovered best</h2><div class="genes">{"".join(tables)}</div>' if tables else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{text}</th>" for text in header)
    body = "\n".join("<tr>" + "".join(f"<td>{text}</td>" for text in row) + "</tr>" for row in rows)
    return f'<div class="wide"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _figure(adata: AnnData, scores: Sequence[str]) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((9, 1.1 + 0.33 * len(adata.uns[keys.ASSESSMENT]["scores"])), layout="constrained")
    pl.assessment(adata, scores=scores, ax=figure.subplots(1, len(scores)), show=False)
    image = io.BytesIO()
    # The browser sets the text, so it has the glyphs that matplotlib's font lacks.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    described = ", ".join(SCORES[score].title.lower() for score in scores)
    return f'<div class="wide"><img alt="Bar charts of the table above: {described}" src="{source}"></div>'


def _procedure(record: Mapping[str, Any]) -> str:
    params = record["params"]
    hidden = {
        "molecules": "Half of the molecules were hidden.",
        "entries": "Up to a tenth of each gene's non-zero values were hidden, and the scores are of logarithms.",
    }[record["held_out"]]
    groups = "clusters" if params.get("groupby") is None else f"the groups of “{params['groupby']}”"
    batches = f", within each of {record['n_batches']} batches of “{params.get('batch_key')}”"
    return (
        f"Each method was run on {record['n_cells']:,} cells and {record['n_genes']:,} genes, with "
        f"{record['n_decoys']} decoy genes of pure noise added. {hidden} Markers were sought between {groups}"
        f"{batches if record['n_batches'] > 1 else ''}."
    )
