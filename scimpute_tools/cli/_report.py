"""A stored assessment as one HTML page, which needs no other file and runs no script."""

import base64
import io
import shlex
import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from anndata import AnnData

from .. import pl
from .._anndata import keys
from .._anndata.batches import columns_of
from .._anndata.factors.ambient import ambient_in_words
from .._evaluation.assess.verdict import (
    HELPS,
    NO_GAIN,
    NOTHING_TO_GAIN,
    SCORES,
    advise,
    as_text,
    is_outside,
)
from ..pl._canvas import stored
from ._arguments import in_flags
from ._examples import BASIS, LAYER, Example, Examples


def _examples(examples: Examples | None, n_cells: int) -> str:
    if examples is None:
        return ""
    n_drawn = examples.sample.n_obs
    genes = "The genes that you chose" if examples.were_chosen else "The genes that were recovered best"
    drawn = "all cells" if n_drawn == n_cells else f"{n_drawn:,} of the {n_cells:,} cells"
    placing = f"“{examples.basis}”" if examples.basis else "two principal components, since the file has no embedding"
    words = f"{genes}, before and after {examples.method}, in {drawn}. "
    words += f"The cells are placed by {placing}. Zeros are grey."
    if n_drawn < n_cells:
        words += " A run on the whole file may find evidence for more genes."
    figures = "\n".join(_panel(examples.sample, gene, examples.method) for gene in examples.genes)
    return f'<h2>Genes before and after</h2>\n<p>{escape(words)}</p>\n<div class="panels">{figures}</div>'


def _panel(data: AnnData, gene: Example, method: str) -> str:
    from matplotlib.figure import Figure

    figure = Figure((5.6, 2.6), layout="constrained")
    axes = figure.subplots(1, 2)
    pl.genes(data, str(gene.column), key=LAYER, basis=BASIS, size=min(15_000 / data.n_obs, 20), ax=axes, show=False)
    for panel, title in zip(axes, ["measured", f"after {method}"], strict=True):
        panel.set(ylabel="", title=title)
    picture = _image(figure, f"{gene.name} on the embedding, measured and after {method}")
    caption = f"<h3>{escape(gene.name)}</h3>{escape(gene.outcome)}"
    return f"<figure><figcaption>{caption}</figcaption>{picture}</figure>"


def _image(figure: Any, description: str) -> str:
    from matplotlib import rc_context

    file = io.BytesIO()
    # The browser sets the text, so it has the glyphs that matplotlib's font lacks.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "svg.image_inline": True}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", dpi=130, metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'


_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 58rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.6rem } h2 { font-size: 1.2rem; margin-top: 2.2rem } h3 { font-size: 1rem; margin-bottom: .3rem }
.verdict { padding: .8rem 1rem; border-left: .35rem solid #8a8a8a; background: #f3f3f3;
           white-space: pre-line }
.verdict::first-line { font-weight: 600 }
.verdict.good { border-color: #26702b; background: #e9f4e6 }
b.good { color: #26702b } b.bad { color: #b3261e } .note, footer { color: #595959; font-size: .9rem }
.wide { overflow-x: auto } img { width: 100% } .wide img { min-width: 36rem } footer { margin-top: 2rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top }
th { vertical-align: bottom } td:first-child { min-width: 7.5em }
th:first-child, td:first-child, .genes :is(th, td):nth-child(2) { text-align: left }
.genes { display: flex; flex-wrap: wrap; gap: 0 2rem; font-size: .9rem } section { max-width: 100% }
.panels { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 0 2rem }
figure { margin: 0; display: flex; flex-direction: column; justify-content: space-between; font-size: .9rem }
dt { font-weight: 600 } dd { margin: 0 0 .6rem }
"""
_HELPS = ["recovery", "fill_bias", "marker_leak", "rare_markers_kept"]
_INVENTS = [
    "invented_markers",
    "false_correlations",
    "marker_zeros_kept",
    "false_differences",
    "false_fold",
    "crossed_genes",
    "change_spread",
    "false_changes",
]
_ORDER = list(dict.fromkeys([*_HELPS, *_INVENTS, *SCORES]))


def verdict_in_commands(record: Mapping[str, Any], source: str) -> str:
    """The verdict, with advice for the command line."""
    params = record["params"]
    flags = ["--use-raw"] if params["use_raw"] else []
    if "layer" in params:
        flags = ["--layer", params["layer"]]
    named = [] if params.get("auto_batches") else columns_of(params.get("batch_key"))

    def impute(method: str) -> str:
        options = [] if method == "impute" else ["--method", method]
        if named:
            options += ["--batch-key", ",".join(named)]
        if params["scale"] != "auto":
            options += ["--scale", params["scale"]]
        return _command("impute", source, "imputed.h5ad", *options, *flags)

    markers = _command("markers", source, "--groupby", params.get("groupby", "COLUMN"), *flags)
    advice = advise(record["scores"], impute, markers, "which has no command, call tl.coexpression in Python")
    return "\n".join([record["verdict"].splitlines()[0], *advice.values()])


def _command(*words: str) -> str:
    return f"run “{shlex.join(['scimpute-tools', *words])}”"


def report_html(adata: AnnData, title: str, examples: Examples | None = None) -> str:
    """The page for `uns["assessment"]`, to be written as UTF-8. `title` is the name of the input."""
    record = stored(adata, keys.ASSESSMENT, "verdict", "tl.assess")
    helps = (record["scores"]["verdict"] == HELPS).any()
    scores = [name for name in _ORDER if name in record["scores"] and record["scores"][name].notna().any()]
    meanings = "".join(f"<dt>{SCORES[name].title}</dt><dd>{SCORES[name].meaning}</dd>" for name in scores)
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
<p class="{"verdict good" if helps else "verdict"}">{escape(verdict_in_commands(record, title))}</p>
{_reasons(record)}
{_examples(examples, adata.n_obs)}
<h2>Scores</h2>
{_scores(record, scores)}
<h2>Does it help?</h2>
{_figure(adata, [name for name in _HELPS if name in scores])}
<h2>Does it invent anything?</h2>
{_figure(adata, [name for name in _INVENTS if name in scores])}
<p class="note">The range that passes is green, and scores outside it are red. False differences have no such range:
they count against a rank test on the imputed layer, and not against looking at it.</p>
{_samples(record)}
{_ambient(record)}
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
        + (f'<div class="note">{escape(in_flags(note))}</div>' if note else "")
        for (name, verdict), reason, note in zip(verdicts.items(), record["reasons"], record["notes"], strict=True)
    )


def _marked(verdict: str) -> str:
    look = {HELPS: "good", "": "plain", NO_GAIN: "plain", NOTHING_TO_GAIN: "plain"}.get(verdict, "bad")
    return f'<b class="{look}">{escape(verdict)}</b>'


def _scores(record: Mapping[str, Any], scores: Sequence[str]) -> str:
    def cell(score: str, value: float) -> str:
        text = as_text(score, value)
        return f'<b class="bad">{text}</b>' if is_outside(value, record["limits"].get(score)) else text

    table = record["scores"]
    rows = [[SCORES[score].title, *(cell(score, value) for value in table[score])] for score in scores]
    return _table(["", *map(escape, table.index)], [["Verdict", *map(_marked, table["verdict"])], *rows])


def _samples(record: Mapping[str, Any]) -> str:
    if "samples" not in record:
        return ""
    scores = ["zeros_filled", "recovery", "fill_bias"]
    header = ["Sample", "Cells", "Genes per cell", *(SCORES[score].title for score in scores), "Crossed genes"]

    def row(sample: Mapping[Any, Any]) -> list[str]:
        crossed = textwrap.shorten(sample["crossed"], 80, placeholder=" …")
        described = escape(sample["sample"]), f"{sample['n_cells']:,}", f"{sample['genes_per_cell']:,.0f}"
        texts = (as_text(score, sample[score]) for score in scores)
        return [*described, *texts, f'<b class="bad">{escape(crossed)}</b>' if crossed else "none"]

    tables = [
        f"<h3>{escape(method)}</h3>{_table(header, map(row, samples.to_dict('records')))}"
        for method, samples in record["samples"].groupby("method", sort=False, observed=True)
    ]
    words = (
        f"These are the samples of {_batch_columns(record)} from which cells were drawn. Recovery is here taken within "
        "genes. A crossed gene is one that the sample lacks, and that was filled in from other samples."
    )
    return f"<h2>Each sample</h2><p>{escape(words)}</p>{''.join(tables)}"


def _ambient(record: Mapping[str, Any]) -> str:
    if not (ambient := record.get(keys.AMBIENT)):
        return ""
    section = f"<h2>Ambient RNA</h2><p>{escape(ambient_in_words(ambient))}</p>"
    if "runs" not in ambient:
        return section
    rows = [
        [escape(run.run), f"{run.n_cells:,}", f"{run.share:.1%}", escape(run.genes)]
        for run in ambient["runs"].itertuples()
        if run.n_cells
    ]
    words = "These molecules came from other cells. The scores count them, since the hidden molecules hold them too."
    return f"{section}{_table(['Run', 'Cells', 'Ambient share', 'Leading genes'], rows)}<p>{words}</p>"


def _batch_columns(record: Mapping[str, Any]) -> str:
    return " and ".join(f"“{column}”" for column in columns_of(record["params"].get("batch_key")))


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
    from matplotlib.figure import Figure

    n_rows = -(-len(scores) // 3)
    figure = Figure((9, n_rows * (1.1 + 0.33 * len(adata.uns[keys.ASSESSMENT]["scores"]))), layout="constrained")
    axes = [figure.add_subplot(n_rows, min(len(scores), 3), number + 1) for number in range(len(scores))]
    for start in range(0, len(scores), 3):
        pl.assessment(adata, scores=scores[start : start + 3], ax=axes[start : start + 3], show=False)
    described = ", ".join(SCORES[score].title.lower() for score in scores)
    return f'<div class="wide">{_image(figure, f"Bar charts of the table above: {described}")}</div>'


def _procedure(record: Mapping[str, Any]) -> str:
    params = record["params"]
    hidden = {
        "molecules": "Half of the molecules were hidden.",
        "entries": "Up to a tenth of each gene's non-zero values were hidden, and the scores are of logarithms.",
    }[record["held_out"]]
    groups = "clusters" if params.get("groupby") is None else f"the groups of “{params['groupby']}”"
    batches = f", within each of {record['n_batches']} batches of {_batch_columns(record)}"
    return (
        f"Each method was run on {record['n_cells']:,} cells and {record['n_genes']:,} genes, with "
        f"{record['n_decoys']} noise decoys and {record.get('n_marker_decoys', 0)} marker decoys added. "
        "A noise decoy is a gene of pure noise. A marker decoy is high in one group of cells, and equal in the others. "
        f"{hidden} Markers were sought between {groups}"
        f"{batches if record['n_batches'] > 1 else ''}."
    )
