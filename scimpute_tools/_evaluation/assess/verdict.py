"""From scores to plain words."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._problems import listing
from .scores import Scores

HELPS = "helps"
NO_GAIN = "no gain"
NOTHING_TO_GAIN = "nothing to gain"

#: How far the share of decoys, or of their pairs, may rise above that of the untouched data.
MORE_MARKERS = 0.05
MORE_CORRELATIONS = 0.01
MORE_CHANGES = 0.05
MIN_ZEROS_KEPT = 0.8
MAX_LEAK = 1.5
MIN_RARE_KEPT = 0.5
MAX_SPREAD = 1.15
#: Filling a gene's zeros rightly raises its level more in a shallow group, which has more of them, than in a deep one.
MORE_FOLD = 1.25
MOLECULE_BIAS = (0.5, 2.0)
#: On logarithms. Well under 1 is no fault: a method cannot know that a zero hides a detection.
ENTRY_BIAS = (0.1, 1.25)
MIN_CERTAINTY = 4.0
#: A smaller recovery could come from depth alone, and counts only in data that show structure.
CLEAR_RECOVERY = 0.02
DECIMALS = 4


class Wording(NamedTuple):
    title: str
    aim: str
    meaning: str


#: The scores that users see.
SCORES = {
    "recovery": Wording(
        "Recovery",
        "higher is better",
        "The share of the variation hidden behind the zeros that the method predicts, beyond each gene's mean and each "
        "cell's depth. Most of that variation is chance, so a few percent is a good result. Below zero, the filled "
        "values are noisier than the gene's mean.",
    ),
    "bias": Wording(
        "Bias",
        "1× is right",
        "What was filled in, over what was hidden behind all zeros of the genes that were filled.",
    ),
    "false_markers": Wording(
        "False markers",
        "lower is better",
        "The share of noise decoys that a rank test calls different between groups of cells. Depth causes some.",
    ),
    "false_correlations": Wording(
        "False correlations", "lower is better", "The share of pairs of noise decoys that are clearly correlated."
    ),
    "marker_zeros_kept": Wording(
        "Marker zeros kept",
        "higher is better",
        "The share of marker genes' zeros that stay at or near zero in the groups where the marker is off.",
    ),
    "zeros_filled": Wording("Zeros filled", "neither good nor bad", "The share of all zeros that got a value."),
    "fill_bias": Wording(
        "Bias of fills", "1× is right", "What was filled in, over what was hidden at those very zeros."
    ),
    "invented_markers": Wording(
        "Invented markers", "lower is better", "The false markers, other than those that depth alone made."
    ),
    "false_differences": Wording(
        "False differences",
        "lower is better",
        "The share of marker decoys that a rank test calls different between the groups in which they are equal.",
    ),
    "false_fold": Wording(
        "False fold change",
        "lower is better",
        "A marker decoy's highest level over its lowest, among the groups in which it is equal. Chance makes some.",
    ),
    "marker_leak": Wording(
        "Marker leak",
        "up to 1× is right",
        "What was filled into markers' zeros in the groups where they are low, over what was hidden there.",
    ),
    "rare_markers_kept": Wording(
        "Rare markers kept",
        "higher is better",
        "What was filled into a rare type's markers in that type, over what was hidden there. A quarter of such "
        "markers keep less than this.",
    ),
    "crossed_genes": Wording(
        "Crossed genes",
        "lower is better",
        "The number of genes that are filled into samples that lack them, as a Y gene into women.",
    ),
    "change_spread": Wording(
        "Spread of a change",
        "1× is right",
        "Some genes are knocked down in one group of cells. This is how far their filled values fall in other groups.",
    ),
    "false_changes": Wording(
        "False changes",
        "lower is better",
        "The share of genes that change twofold between two conditions that are a random split of the cells.",
    ),
}
#: Those that need groups, samples or conditions, which not all data have.
BLURRING = list(SCORES)[list(SCORES).index("false_differences") :]
BIASES = ("bias", "fill_bias")
RATIOS = (*BIASES, "false_fold", "marker_leak", "change_spread")
COUNTS = ("crossed_genes",)


def as_text(score: str, value: float) -> str:
    if np.isnan(value):
        return "n/a"
    if score in COUNTS:
        return f"{value:,.0f}"
    return f"{value:,.{2 if value < 10 else 0}f}×" if score in RATIOS else f"{value:z.1%}".replace("-", "−")


def limits(nothing: Mapping[str, float], molecules: bool) -> dict[str, tuple[float, float]]:
    """The range in which each score must lie. `false_differences` has none: it judges a rank test, not the method."""
    ranges = {
        "fill_bias": MOLECULE_BIAS if molecules else ENTRY_BIAS,
        "invented_markers": (0.0, nothing["invented_markers"] + MORE_MARKERS),
        "false_correlations": (0.0, nothing["false_correlations"] + MORE_CORRELATIONS),
        "marker_zeros_kept": (MIN_ZEROS_KEPT, 1.0),
        "false_fold": (1.0, nothing["false_fold"] * MORE_FOLD),
        "marker_leak": (0.0, MAX_LEAK),
        "rare_markers_kept": (MIN_RARE_KEPT, np.inf),
        "crossed_genes": (0.0, 0.0),
        "change_spread": (0.0, MAX_SPREAD),
        "false_changes": (0.0, nothing["false_changes"] + MORE_CHANGES),
    }
    # Rounded as the scores are, so that a score that passes is never shown outside its range.
    return {name: (low, round(high, DECIMALS)) for name, (low, high) in ranges.items() if not np.isnan(high)}


def is_outside(value: float, ends: Sequence[float] | None) -> bool:
    """A score that has no limits, or could not be measured, is not."""
    return ends is not None and bool(value < ends[0] or value > ends[1])


def judge(
    scores: Scores, nothing: Mapping[str, float], ranges: Mapping[str, Sequence[float]], has_structure: bool
) -> tuple[str, str]:
    """A method's verdict, and the reason. `nothing` holds the scores of the untouched data."""
    table = scores.table
    faults = _faults(scores, nothing, {name for name, ends in ranges.items() if is_outside(table[name], ends)})
    is_certain = table["recovery"] > 0 and scores.certainty > MIN_CERTAINTY
    if gains := is_certain and (scores.pattern > CLEAR_RECOVERY or has_structure):
        outcome = f"It recovers {table['recovery']:.1%} of the variation hidden behind the zeros."
    elif table["zeros_filled"] == 0:
        outcome = "It filled no zero."
    else:
        outcome = "It predicts the hidden values no better than each gene's mean does."
    if faults:
        return ", ".join(faults), " ".join([*faults.values(), outcome])
    if gains:
        return HELPS, f"{outcome} It passes the checks for bias, false signal and blurring."
    return NO_GAIN if has_structure else NOTHING_TO_GAIN, outcome


def _faults(scores: Scores, nothing: Mapping[str, float], fails: set[str]) -> dict[str, str]:
    """Each verdict that the failing scores earn, with its reason."""
    table = scores.table
    faults = {}

    def failing(joint: str, **phrases: str) -> str:
        return joint.join(words for name, words in phrases.items() if name in fails)

    def rise(name: str, words: str) -> str:
        return f"{table[name]:.0%} {words} ({nothing[name]:.0%} before)"

    if found := failing(
        " and ",
        invented_markers=rise("invented_markers", "become markers"),
        false_correlations=rise("false_correlations", "of pairs become correlated"),
    ):
        faults["false signal"] = f"It invents signal: of genes that are pure noise, {found}."
    if "fill_bias" in fails:
        faults["biased"] = f"What it fills in is {as_text('fill_bias', table['fill_bias'])} what was hidden there."
    if "marker_zeros_kept" in fails:
        share = 1 - table["marker_zeros_kept"]
        faults["fills true zeros"] = f"It fills {share:.0%} of the zeros of marker genes in groups where they are off."
    if found := failing(
        ", and ",
        marker_leak=f"where markers are low, it fills in {table['marker_leak']:.1f}× what was hidden",
        rare_markers_kept=f"many markers of rare types keep under {table['rare_markers_kept']:.0%} of their level",
        false_fold=f"genes differ {table['false_fold']:.1f}-fold between groups in which they are equal",
    ):
        faults["blurs types"] = f"It blurs the groups of cells: {found}."
    if "crossed_genes" in fails:
        genes = listing(scores.crossed.columns[scores.crossed.any()], 6)
        faults["mixes samples"] = f"It fills {genes} into samples that lack them."
    changes = rise("false_changes", "of genes change twofold")
    if found := failing(
        " ",
        false_changes=f"Between two conditions that are a random split, {changes}.",
        change_spread=f"Genes that were knocked down in one group of cells are filled {table['change_spread']:.1f} "
        "times lower in other groups too.",
    ):
        faults["false changes"] = found
    return faults


def helpful(table: pd.DataFrame) -> list[str]:
    """The methods of a table of scores that help, the best first."""
    return list((-table["recovery"][table["verdict"] == HELPS]).sort_values(kind="stable").index)


def conclude(table: pd.DataFrame, scores: Mapping[str, Scores], has_structure: bool) -> str:
    """Whether to impute these data."""
    if best := helpful(table):
        rank = f", and recovers the most of the {len(best)} methods that do" if len(best) > 1 else ""
        return f"{best[0]} helps on these data{rank}."
    if not has_structure and all(found.pattern <= CLEAR_RECOVERY for found in scores.values()):
        return "There is nothing to gain: these cells show no structure to impute from."
    which = f"{next(iter(scores))} does not help" if len(scores) == 1 else "None of these methods helps"
    return f"{which} on these data. They do show structure, so another method might."


def advise(
    table: pd.DataFrame,
    imputing: Callable[[str], str],
    markers: str = "call tl.markers(adata, groupby)",
    coexpression: str = "call get.coexpression(adata, genes), or tl.coexpression(adata) for all genes",
) -> dict[str, str]:
    """For each use, what to do. The arguments say how, for `imputing` by the method's name."""
    best = helpful(table)
    name = best[0] if best else table.index[1]
    found = table.loc[name]
    nothing = table.iloc[0]
    markers = f"For markers, {markers}, and test no imputed layer."
    if found["false_differences"] > MORE_MARKERS:
        markers += (
            f" After {name}, a rank test calls {found['false_differences']:.0%} of decoy genes different between "
            f"groups in which they are equal ({nothing['false_differences']:.0%} before). They differ "
            f"{found['false_fold']:.1f}-fold there ({nothing['false_fold']:.1f}-fold before)."
        )
    return {
        "looking": f"To look at genes, {imputing(name) if best else 'keep the data as they are'}.",
        "markers": markers,
        "coexpression": f"For co-expression, {coexpression}. Correlations within an imputed layer are inflated.",
    }
