"""The scores of one method's answer to a trial. docs/assess.md defines each."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ..._engine.matrix import block_rows
from ..._numerics.sparse import column_sums, membership, non_zeros, per_entry
from ..._numerics.workers import Workers, slices
from ..methods import Values
from ..recovery import Fills, HiddenValues
from ..trial import MIN_COMPARED, Trial, comparable
from .groups import rank_test, standardised

#: The least signal, filled or hidden, from which a ratio of the two is reported.
MIN_SIGNAL = 50
#: Among thousands of genes, a few look like markers by chance.
MIN_MARKERS = 5
#: A zero counts as kept while it stays under this share of the marker's level in the group that it marks.
FAINT = 0.2
#: A marker is low in a group that has under this share of its top level.
LOW = 0.15
#: The fewest molecules per zero that a leak is measured against. Several times next to nothing is still no leak.
ABSENT = 0.01
#: A pseudocount for fold changes, in detections.
PSEUDOCOUNT = 5.0
#: A rare type has at most this share of the cells, and its markers are this many times as high as in the others.
RARE, SHARP = 0.05, 10
N_SHARPEST = 8  # of each type
#: A sample lacks a gene if it has under this share of the detections that its types lead one to expect, of this many.
LACKING, MIN_EXPECTED = 0.05, 25
#: A gene crosses if such samples are filled to this share of their expected level.
CROSSING = 1 / 3
#: Of the random split: the share of treated cells, the most genes knocked down, and the share of their values left.
TREATED_SHARE, N_LOWERED, LOWERED_TO = 0.35, 20, 0.25


class Scores(NamedTuple):
    table: dict[str, float]  # those that users see
    pattern: float  # the recovery within genes and bands of depth, which only knowledge of the cells can earn
    certainty: float  # of that, in standard errors
    gene_recovery: np.ndarray  # NaN where the gain could be chance
    crossed: pd.DataFrame  # samples × named genes: the sample lacks the gene, and has been given it
    by_sample: pd.DataFrame


class Scorer:
    """Holds what the scores of all methods have in common. `groups` and `samples` are per cell."""

    def __init__(
        self, trial: Trial, names: np.ndarray, groups: np.ndarray, samples: np.ndarray, are_real: bool, workers: Workers
    ) -> None:
        self.trial = trial
        self.names = names
        self.groups = groups
        self.samples = samples
        self.hidden = HiddenValues(trial, workers)
        self.markers = Markers(self.hidden, groups, are_real)
        self.decoys = trial.signal(trial.given[:, trial.n_real :])
        self.p_untouched = self._marker_tests(self._as_tested(self.decoys[:, : trial.n_noise]))
        self.is_compared = comparable(groups, trial.batch)[trial.batch, groups]
        self.lacking, self.expected = _lacking_genes(trial, groups, samples)

    def score(self, answer: Values, fine_groups: np.ndarray) -> Scores:
        """`answer` is on the user's scale, in the shape of `Trial.given`. Rare types are sought in `fine_groups`."""
        trial, hidden = self.trial, self.hidden
        fills = hidden.fills(answer, by_cell=True)
        gains = hidden.pattern_gains(fills)
        gain, square, possible = map(hidden.by_gene, (gains, gains**2, hidden.possible))
        sums = self._sums_by_sample(fills, gains)
        crossed = self._crossed(answer)
        overall = _ratios(*sums.sum(axis=1))
        pattern, fill_bias = overall["recovery"], overall["fill_bias"]
        table = {
            "recovery": hidden.deviance_explained(fills) if trial.molecules else pattern,
            "bias": hidden.bias(fills) if trial.molecules else fill_bias,
            "fill_bias": fill_bias,
            "zeros_filled": overall["zeros_filled"],
            "marker_zeros_kept": self.markers.zeros_kept(answer),
            "marker_leak": self.markers.leak(answer),
            "rare_markers_kept": _rare_markers_kept(hidden, fine_groups, answer, fills, fill_bias),
            "crossed_genes": crossed.any().sum() if crossed.size else np.nan,
            **self._of_decoys(trial.signal(answer[:, trial.n_real :])),
            # These take a run of their own, on a `RandomSplit`.
            "false_changes": np.nan,
            "change_spread": np.nan,
        }
        by_sample = pd.DataFrame([_ratios(*of_sample) for of_sample in sums.T])
        gene_recovery = np.where(gain > 4 * np.sqrt(square + 1), gain / possible.clip(1e-9), np.nan)
        return Scores(table, pattern, gain.sum() / np.sqrt(square.sum() + 1), gene_recovery, crossed, by_sample)

    def _sums_by_sample(self, fills: Fills, gains: np.ndarray) -> np.ndarray:
        """The arguments of `_ratios` × samples."""
        trial, hidden = self.trial, self.hidden
        gain, possible, at_hidden, found = (
            np.bincount(hidden.cell, term, len(trial.rows))
            for term in (gains, hidden.possible, fills.at_hidden, np.where(fills.at_hidden > 0, hidden.values, 0))
        )
        everywhere, n_filled = fills.by_cell
        n_zeros = trial.n_real - np.diff(trial.observed.indptr)
        # A hidden entry is a detection, so the many zeros with nothing behind them say nothing about its level.
        filled = everywhere if trial.molecules else at_hidden
        return np.array([gain, possible, filled, found, n_filled, n_zeros]) @ membership(self.samples).T

    def _crossed(self, answer: Values) -> pd.DataFrame:
        lacks = self.expected > 0
        filled = membership(self.samples) @ _fills(self.trial, answer, self.lacking)
        is_given = filled.sum(axis=0, where=lacks) > CROSSING * self.expected.sum(axis=0)
        return pd.DataFrame(lacks & is_given, columns=self.names[self.lacking])

    def _of_decoys(self, decoys: np.ndarray) -> dict[str, float]:
        n_noise = self.trial.n_noise
        noise, markers = np.hsplit(self._as_tested(decoys), [n_noise])
        p_overall, p_at_depth = p = self.p_untouched.copy()
        if (changed := ~np.isclose(decoys, self.decoys).all(axis=0)[:n_noise]).any():
            p[:, changed] = self._marker_tests(noise[:, changed])
        # Groups that differ in depth make markers of untouched decoys, which are not the method's invention.
        is_marker = p_overall < 0.05 / n_noise
        is_invented = (p_at_depth < 0.05 / n_noise) | (is_marker & (self.p_untouched[0] > 0.01))
        noise = standardised(noise, self.trial.batch)
        correlations = (noise.T @ noise)[np.triu_indices(n_noise, 1)]
        return {
            "false_markers": is_marker.mean(),
            "invented_markers": is_invented.mean(),
            # With few cells, it takes more than 0.2 to stand out from chance.
            "false_correlations": np.mean(np.abs(correlations) > max(0.2, 4.5 / np.sqrt(len(noise)))),
            "false_differences": self._false_differences(markers),
            "false_fold": self._false_fold(decoys[:, n_noise:]),
        }

    def _as_tested(self, decoys: np.ndarray) -> np.ndarray:
        """Log-normalised, and without variation too slight to see, which ranks and correlations would magnify."""
        logged = self.trial.logged(decoys).round(3)
        for batch in np.unique(self.trial.batch):
            in_batch = logged[self.trial.batch == batch]
            varies = in_batch.std(axis=0) > 0.02 * in_batch.mean(axis=0)
            logged[self.trial.batch == batch] = np.where(varies, in_batch, 0)
        return logged

    def _marker_tests(self, tested: np.ndarray) -> np.ndarray:
        """Two p-values for each decoy: from ranks within each batch, and among cells of similar depth."""
        blocks = self.trial.batch, self.trial.depth_bands(40, 25)
        return np.array([rank_test(tested, self.groups, within) for within in blocks])

    def _false_differences(self, tested: np.ndarray) -> float:
        """The share of marker decoys that a rank test calls different between the groups in which they are equal."""
        marked = self.trial.marked
        called = 0
        for group in np.unique(marked):
            cells = self.is_compared & (self.groups != group)
            p = rank_test(tested[cells][:, marked == group], self.groups[cells], self.trial.batch[cells])
            called += int(np.count_nonzero(p < 0.05 / len(marked)))
        return called / len(marked) if len(marked) else np.nan

    def _false_fold(self, markers: np.ndarray) -> float:
        """Of those groups, the highest level over the lowest: a geometric mean over decoys and batches."""
        trial = self.trial
        detections = np.count_nonzero(self.decoys[:, self.trial.n_noise :], axis=0)
        values = markers if trial.molecules else np.expm1(markers)
        logs = []
        values = values * (detections / values.sum(axis=0).clip(1e-9))  # so that no method's scale counts
        for batch in np.unique(trial.batch[self.is_compared]):
            cells = self.is_compared & (trial.batch == batch)
            present, groups = np.unique(self.groups[cells], return_inverse=True)
            is_equal = present[:, None] != trial.marked
            sums = membership(groups) @ values[cells]
            sizes = np.bincount(groups, trial.size[cells])[:, None]
            rate = sums.sum(axis=0, where=is_equal) / np.where(is_equal, sizes, 0).sum(axis=0).clip(1e-9)
            levels = np.ma.array(np.log((sums + PSEUDOCOUNT) / (sizes * rate + PSEUDOCOUNT)), mask=~is_equal)
            logs += list((levels.max(axis=0) - levels.min(axis=0))[is_equal.sum(axis=0) >= 2])
        return float(np.exp(np.mean(logs))) if logs else np.nan


class Markers:
    """Genes that are on in one group of cells, and off or low in another. The tables are groups × genes."""

    def __init__(self, hidden: HiddenValues, groups: np.ndarray, are_real: bool) -> None:
        """Clusters that are not real have no markers, only the genes whose chance zeros they were drawn around."""
        self.trial = trial = hidden.trial
        self.groups = groups
        whole = trial.observed + trial.hidden
        n_cells = np.bincount(groups)[:, None]
        detected = _sums(groups, non_zeros(whole)) / n_cells.clip(1)
        exposure = np.bincount(groups, trial.size)[:, None] * (2 if trial.molecules else 1)
        level = _sums(groups, whole) / exposure.clip(1e-9)
        at_least = level * (1 - 2 / np.sqrt((detected * n_cells).clip(4)))  # so that a few cells cannot win by chance
        self.highest = at_least.argmax(axis=0)

        on = (detected >= 0.2) & (n_cells >= 10)
        self.peak = _highest(level, on)
        peak_detected = _highest(detected, on)
        # A small or shallow group can lack a gene by chance.
        would_show = (peak_detected * n_cells >= 15) & (self.peak * exposure >= 15)
        self.off = (detected <= 0.01) & (level <= 0.05 * self.peak) & would_show
        self.off &= are_real and self.off.any(axis=0).sum() >= MIN_MARKERS

        is_large = (n_cells >= 50) & are_real & trial.molecules
        is_common = _highest(detected, is_large) > 0.2
        self.low = is_large & is_common & (level < LOW * _highest(level, is_large))
        self.n_zeros = n_cells - _sums(groups, hidden.measured)
        self.hidden_where_low = hidden.values[self.low[groups[hidden.cell], hidden.gene]].sum()

    def zeros_kept(self, answer: Values) -> float:
        genes = np.flatnonzero(self.off.any(axis=0))
        n_zeros = self.n_zeros[self.off].sum()
        is_clear = _fills(self.trial, answer, genes) > np.outer(self.trial.size, FAINT * self.peak[genes])
        return 1 - np.count_nonzero(is_clear & self.off[:, genes][self.groups]) / n_zeros if n_zeros else np.nan

    def leak(self, answer: Values) -> float:
        genes = np.flatnonzero(self.low.any(axis=0))
        leaked = (membership(self.groups) @ _fills(self.trial, answer, genes))[self.low[:, genes]].sum()
        return _ratio(leaked, max(self.hidden_where_low, ABSENT * self.n_zeros[self.low].sum()))


def _rare_markers_kept(hidden: HiddenValues, groups: np.ndarray, answer: Values, fills: Fills, bias: float) -> float:
    """What a rare type's marker is given there over what was hidden: the lower quartile of those that were filled.

    The markers are chosen on the observed molecules alone, so that the hidden ones are a fair measure.
    """
    trial = hidden.trial
    n_cells = np.bincount(groups)[:, None]
    is_rare = (n_cells >= MIN_COMPARED) & (n_cells <= RARE * len(groups))
    if not (trial.molecules and is_rare.any() and fills.by_gene.any()):
        return np.nan
    totals = _sums(groups, trial.observed)
    size = np.bincount(groups, trial.size)[:, None]
    level = totals / size.clip(1e-9)
    rest = (totals.sum(axis=0) - totals) / (size.sum() - size).clip(1e-9)
    is_common = _sums(groups, hidden.measured) > (0.2 * n_cells).clip(10)
    sharpness = np.where(is_rare & is_common, level / (rest + 1 / size.sum()), 0)
    is_marker = sharpness > np.sort(sharpness, axis=1)[:, [-N_SHARPEST - 1]].clip(SHARP)
    group, genes = np.nonzero(is_marker & (fills.by_gene > 0))
    if len(genes) < MIN_MARKERS:
        return np.nan
    is_own = groups[:, None] == group
    filled = _fills(trial, answer, genes).sum(axis=0, where=is_own) / np.nan_to_num(bias, nan=1)
    found = hidden.behind_zeros[:, genes].toarray().sum(axis=0, where=is_own)
    return float(np.quantile((filled + 1) / (found + 1), 0.25))


def _lacking_genes(trial: Trial, groups: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Genes that a sample lacks although it has cells of the types that express them, as women lack Y genes.

    Also, samples × those genes: the signal that the sample's types have on average, or zero unless it lacks the gene.
    """
    if not samples.any():
        return np.zeros(0, int), np.zeros((1, 0))
    sizes = _sums(samples, sp.diags(trial.size) @ membership(groups).T)
    shares = sizes / sizes.sum(axis=0).clip(1e-9)
    detected = non_zeros(trial.observed + trial.hidden)
    expected = shares @ _sums(groups, detected)
    lacks = (expected >= MIN_EXPECTED) & (_sums(samples, detected) < LACKING * expected)
    genes = np.flatnonzero(lacks.any(axis=0))
    return genes, np.where(lacks[:, genes], shares @ _sums(groups, trial.observed[:, genes]), 0)


class RandomSplit:
    """Two conditions that differ only in a few genes, which are knocked down in the largest group and those like it."""

    def __init__(self, trial: Trial, groups: np.ndarray, are_real: bool, rng: np.random.Generator) -> None:
        self.trial = trial
        self.treated = rng.random(len(groups)) < TREATED_SHARE
        n_cells = np.bincount(groups)
        detected = _sums(groups, non_zeros(trial.observed)) / n_cells.clip(1)[:, None]
        largest = n_cells.argmax()
        common = np.flatnonzero(detected[largest] > 0.1)
        # A cluster may be half of a type, so similar ones respond too, and only distant groups count as bystanders.
        distance = np.linalg.norm(detected - detected[largest], axis=1)[groups]
        responds = distance <= np.quantile(distance, 1 / 3, method="lower")
        bystanders = ~responds & (distance >= np.quantile(distance, 2 / 3, method="lower"))
        # Common on both sides, with zeros left to fill.
        elsewhere = column_sums(non_zeros(trial.observed[bystanders])) / max(bystanders.sum(), 1)
        fitting = np.flatnonzero((np.abs(np.array([detected[largest], elsewhere]) - 0.45) < 0.3).all(axis=0))
        n_lowered = min(N_LOWERED, len(common) // 10) if are_real else 0
        self.lowered = rng.permutation(fitting)[:n_lowered]
        self.untouched = np.setdiff1d(common, self.lowered)
        self.largest = self._sides(groups == largest)
        self.bystanders = self._sides(bystanders)
        self.given = given = trial.given.copy()
        hit = per_entry(given, self.treated & responds) & np.isin(given.indices, self.lowered)
        given.data[hit] *= rng.random(np.count_nonzero(hit)) < LOWERED_TO  # whole entries, which suits any scale
        given.eliminate_zeros()

    def _sides(self, cells: np.ndarray) -> list[np.ndarray]:
        """Of a mask of cells, the treated and the others; or nothing if either are too few."""
        sides = [np.flatnonzero(cells & (self.treated == side)) for side in (True, False)]
        return sides if min(map(len, sides)) >= MIN_COMPARED else []

    def false_changes(self, answer: Values) -> float:
        """The share of the untouched genes that change twofold in the largest group, by scanpy's fold change."""
        if not (len(self.untouched) and self.largest):
            return np.nan
        first, second = (np.expm1(self._mean_log(answer, cells)) + 1e-9 for cells in self.largest)
        return float(np.mean(np.abs(np.log2(first / second)) > 1))

    def spread(self, answer: Values) -> float:
        """By what factor the knocked-down genes' fills fall among the bystanders: the median of the genes filled."""
        if not self.bystanders:
            return np.nan
        fills = _fills(self.trial, answer, self.lowered)
        zeros = self.given[:, self.lowered].toarray() == 0
        treated, control = (
            fills[cells].sum(axis=0) / (self.trial.size[cells] @ zeros[cells]).clip(1e-9) for cells in self.bystanders
        )
        if np.count_nonzero(filled := control > 0) < MIN_MARKERS:
            return np.nan
        return float(np.median(control[filled] / np.maximum(treated[filled], control[filled] / 100)))

    def _mean_log(self, answer: Values, cells: np.ndarray) -> np.ndarray:
        total = np.zeros(len(self.untouched))
        for part in slices(len(cells), block_rows(answer.shape[1])):
            rows = cells[part]
            total += self.trial.logged(self.trial.signal(answer[rows][:, self.untouched], rows), rows).sum(axis=0)
        return total / len(cells)


def _fills(trial: Trial, answer: Values, genes: np.ndarray) -> np.ndarray:
    """Cells × some real genes: the answer's signal at their zeros, and zero elsewhere."""
    fills = trial.signal(answer[:, genes])
    fills[trial.observed[:, genes].nonzero()] = 0
    return fills


def _highest(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Per gene, the highest value `among` some groups, or zero if there are none."""
    return values.max(axis=0, where=among, initial=0)


def _sums(labels: np.ndarray, values: sp.csr_matrix) -> np.ndarray:
    return (membership(labels) @ values).toarray()


def _ratios(gain: float, possible: float, filled: float, found: float, n_filled: int, n_zeros: int) -> dict[str, float]:
    recovery = gain / max(possible, 1e-9)
    return {"recovery": recovery, "fill_bias": _ratio(filled, found), "zeros_filled": n_filled / max(n_zeros, 1)}


def _ratio(filled: float, hidden: float) -> float:
    return filled / max(hidden, 1) if max(filled, hidden) >= MIN_SIGNAL else np.nan
