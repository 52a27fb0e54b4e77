"""From scores to plain words."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .scores import Scores

HELPS = "helps"
NO_GAIN = "no gain"
NOTHING_TO_GAIN = "nothing to gain"
FALSE_SIGNAL = "false signal"
BIASED = "biased"
FILLS_TRUE_ZEROS = "fills true zeros"

#: How far the share of decoys, or of their pairs, may rise above that of the untouched data.
MORE_MARKERS = 0.05
MORE_CORRELATIONS = 0.01
MIN_ZEROS_KEPT = 0.8
MOLECULE_BIAS = (0.5, 2.0)
#: On logarithms. Well under 1 is no fault: a method cannot know that a zero hides a detection.
ENTRY_BIAS = (0.1, 1.25)
MIN_CERTAINTY = 4.0
#: A smaller recovery could come from depth alone, and counts only in data that show structure.
CLEAR_RECOVERY = 0.02


@dataclass(frozen=True)
class Wording:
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
    "bias": Wording("Bias", "1× is right", "What was filled in, over what was hidden there."),
    "false_markers": Wording(
        "False markers",
        "lower is better",
        "The share of decoy genes that a rank test calls different between the groups of cells, other than those "
        "that depth alone made so.",
    ),
    "false_correlations": Wording(
        "False correlations", "lower is better", "The share of pairs of decoy genes that are clearly correlated."
    ),
    "marker_zeros_kept": Wording(
        "Marker zeros kept",
        "higher is better",
        "The share of marker genes' zeros that stay at or near zero in the groups where the marker is off.",
    ),
    "zeros_filled": Wording("Zeros filled", "neither good nor bad", "The share of all zeros that got a value."),
}


def as_text(score: str, value: float) -> str:
    if np.isnan(value):
        return "n/a"
    return f"{value:,.{2 if value < 10 else 0}f}×" if score == "bias" else f"{value:z.1%}".replace("-", "−")


@dataclass(frozen=True)
class Verdict:
    short: str
    reason: str


def limits(nothing: Scores, molecules: bool) -> dict[str, tuple[float, float]]:
    """The range in which each score must lie."""
    return {
        "bias": MOLECULE_BIAS if molecules else ENTRY_BIAS,
        "false_markers": (0.0, nothing.false_markers + MORE_MARKERS),
        "false_correlations": (0.0, nothing.false_correlations + MORE_CORRELATIONS),
        "marker_zeros_kept": (MIN_ZEROS_KEPT, 1.0),
    }


def is_outside(value: float, ends: Sequence[float] | None) -> bool:
    """A score that has no limits, or could not be measured, is not."""
    return ends is not None and bool(value < ends[0] or value > ends[1])


def judge(scores: Scores, nothing: Scores, molecules: bool, has_structure: Callable[[], bool]) -> Verdict:
    fails = {name for name, ends in limits(nothing, molecules).items() if is_outside(getattr(scores, name), ends)}
    faults = {}
    invented = [
        f"{getattr(scores, name):.0%} {words} ({getattr(nothing, name):.0%} before)"
        for name, words in [("false_markers", "become markers"), ("false_correlations", "of pairs become correlated")]
        if name in fails
    ]
    if invented:
        faults[FALSE_SIGNAL] = f"It invents signal: of genes that are pure noise, {' and '.join(invented)}."
    if "bias" in fails:
        faults[BIASED] = f"What it fills in is {as_text('bias', scores.bias)} what was hidden there."
    if "marker_zeros_kept" in fails:
        faults[FILLS_TRUE_ZEROS] = (
            f"It fills {1 - scores.marker_zeros_kept:.0%} of the zeros of marker genes in groups where they are off."
        )
    gains = scores.certainty > MIN_CERTAINTY and (scores.recovery > CLEAR_RECOVERY or has_structure())
    if gains:
        outcome = f"It recovers {scores.recovery:.1%} of the variation hidden behind the zeros."
    elif scores.zeros_filled == 0:
        outcome = "It filled no zero."
    else:
        outcome = "It predicts the hidden values no better than each gene's mean does."
    if faults:
        return Verdict(", ".join(faults), " ".join([*faults.values(), outcome]))
    if gains:
        return Verdict(HELPS, f"{outcome} It passes the checks for bias and false signal.")
    return Verdict(NO_GAIN if has_structure() else NOTHING_TO_GAIN, outcome)


def conclude(verdicts: Mapping[str, Verdict], scores: Mapping[str, Scores], has_structure: Callable[[], bool]) -> str:
    """What to do with these data."""
    if helpful := [name for name, verdict in verdicts.items() if verdict.short == HELPS]:
        best = max(helpful, key=lambda name: scores[name].recovery)
        rank = f", and recovers the most of the {len(helpful)} methods that do" if len(helpful) > 1 else ""
        return f"{best} helps on these data{rank}. Use it to look at genes; keep statistical tests on counts."
    if not has_structure() and all(found.recovery <= CLEAR_RECOVERY for found in scores.values()):
        return "There is nothing to gain: these cells show no structure to impute from. Keep the data as they are."
    which = f"{next(iter(verdicts))} does not help" if len(verdicts) == 1 else "None of these methods helps"
    return f"{which} on these data. They do show structure, so another method might."
