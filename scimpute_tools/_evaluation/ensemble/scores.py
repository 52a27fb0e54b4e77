"""Each member's score in each gene, shrunk by empirical Bayes so that noise does not choose the winner.

A scorer reduces an answer to sufficient statistics, which add up over rounds: sums × jackknife parts × genes. The first
three count the values that were hidden, compared and filled. The others depend on the criterion.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..._dropouts.detectors import NeighborDetector
from ..._engine.dataset import Dataset
from ..._engine.scales.scale import Scale
from ..._numerics.sparse import column_sums, membership, row_sums, with_data
from ..._numerics.workers import Workers
from ..._problems import check_choice, check_count, check_number
from ..methods import Values, trial_data
from ..recovery import HiddenValues
from ..trial import Masking, Split, Trial, masking_for
from .members import Given, Members

MIN_CELLS = 20
MIN_GENES = 2
#: With more hidden, the members would be judged on data much shallower than those they impute.
HIDDEN_MOLECULES = 0.2
#: ADImpute's package trains on only this share of the cells.
PUBLISHED_CELLS = 0.7
#: As in `tl.assess`, a member is forgiven one common factor on all its fills of UMIs. But its values go into the
#: result as they are, so that factor is at most this.
MAX_BIAS = 1.5
CRITERIA = ("recovery", "error", "correlation")

#: Groups of cells for the delete-a-group jackknife, which gives the standard errors.
N_PARTS = 20
#: Genes are compared with others of similar expression, in at most this many bands of at least this many genes.
N_BANDS, BAND_GENES = 8, 200
#: The paper's top performers: within this of the best correlation, or this share of the gene's range of errors.
TOP_CORRELATION, TOP_ERROR = 0.1, 0.05


@dataclass(frozen=True)
class Plan:
    """The arguments of `tl.evaluate_methods` that say how to evaluate."""

    criterion: str = "recovery"
    masking: str = "auto"
    share: float | None = None
    min_entries: int = 10
    shrink: float = 2.0
    n_cells: int = 5000
    n_rounds: int = 1

    def __post_init__(self) -> None:
        check_choice("criterion", self.criterion, CRITERIA)
        check_count("min_entries", self.min_entries)
        check_number("shrink", self.shrink)
        check_count("n_cells", self.n_cells, MIN_CELLS)
        check_count("n_rounds", self.n_rounds)

    def masking_for(self, scale: Scale) -> Masking:
        return masking_for(scale, HIDDEN_MOLECULES, self.masking, self.share)


def evaluate(dataset: Dataset, members: Members, plan: Plan) -> np.ndarray:
    """The user's genes × the members and then the control: scores, or NaN. Only `dataset.wanted` are scored."""
    dataset.require(MIN_CELLS, MIN_GENES)
    n_cells = plan.n_cells
    if members.published:
        n_cells = min(n_cells, max(MIN_CELLS, int(PUBLISHED_CELLS * len(dataset))))
    cells = dataset.sample(n_cells)
    scale = dataset.scale
    rng = np.random.default_rng([dataset.seed, 2])
    detections = cells.counts.getnnz(axis=0)
    genes = np.flatnonzero((dataset.wanted & (detections >= plan.min_entries))[members.columns])
    scores = np.full((len(detections), len(members.by_name) + 1), np.nan, np.float32)
    if len(genes) == 0:
        return scores

    part_of = rng.permutation(len(cells)) % N_PARTS
    one_batch = np.zeros(len(cells), np.int32)
    kind = RecoveryScorer if plan.criterion == "recovery" else ErrorScorer
    sums: dict[str, np.ndarray] = {}
    names = list(members.by_name)
    control = np.zeros(1)
    for _ in range(plan.n_rounds):
        trial = Trial(Split(cells, one_batch, plan.masking_for(scale), rng, members.columns))
        scorer = kind(trial, genes, part_of[np.searchsorted(cells.rows, trial.rows)], dataset.workers)
        control = control + scorer.control()
        given = Given(members, trial_data(members.data, trial), scale)
        for name in list(names):
            if (answer := members.answer(name, members.by_name[name], given, genes)) is None:
                names.remove(name)
            else:
                sums[name] = sums.get(name, 0) + scorer.answer(answer)
            del answer

    stacked = np.stack([*(sums[name] for name in names), control], axis=-1)
    rows = members.columns[genes]
    ran = np.array([*(name in names for name in members.by_name), True])
    # Hiding values costs some genes their evidence, so that the members fill them in the real data alone.
    real = members.neighbors[scale.umi]() if plan.shrink and members.dropouts in (None, "neighbors") else None
    fillable = real.has_evidence[rows] if isinstance(real, NeighborDetector) else np.zeros(len(rows), bool)
    found = scores_of(stacked, plan.criterion, plan.min_entries, plan.shrink, detections[rows], fillable)
    scores[np.ix_(rows, ran)] = found
    idle = [name for name in names if not sums[name][2].any()]
    if len(idle) < len(names):  # else it is the data, and the call says so
        members.problems = dict.fromkeys(idle, "filled none of the hidden values") | members.problems
    return scores


class RecoveryScorer:
    """`tl.assess`'s recovery, gene by gene. The further sums are the gain, and that of a perfect answer."""

    def __init__(self, trial: Trial, genes: np.ndarray, part_of: np.ndarray, workers: Workers) -> None:
        self.genes = genes
        self.hidden = HiddenValues(trial, workers)
        self.place = part_of[self.hidden.cell] * trial.n_real + self.hidden.gene
        self.n_hidden = self._by_part(None)
        # Every zero is compared, whether or not something is hidden there.
        detections = (membership(part_of, N_PARTS) @ self.hidden.measured)[:, genes].toarray()
        self.n_zeros = np.bincount(part_of, minlength=N_PARTS)[:, None] - detections
        if trial.molecules:
            self.possible = self._likelihood_gain(self.hidden.values, self.hidden.totals)
        else:
            self.possible = self._by_part(self.hidden.possible)

    def answer(self, values: Values) -> np.ndarray:
        fills = self.hidden.fills(values)
        if self.hidden.trial.molecules:
            bias = np.clip(np.nan_to_num(self.hidden.bias(fills), nan=1), 1 / MAX_BIAS, MAX_BIAS)
            gain = self._likelihood_gain(*self.hidden.prediction(fills, bias))
        else:
            gain = self._by_part(self.hidden.pattern_gains(fills))
        n_filled = np.where(fills.by_gene[self.genes] > 0, self.n_zeros, 0)
        return np.array([self.n_hidden, self.n_zeros, n_filled, gain, self.possible])

    def control(self) -> np.ndarray:
        """Recovery is what is gained beyond a gene's mean and a cell's depth, so those gain nothing."""
        return np.array([self.n_hidden, self.n_zeros, self.n_zeros, np.zeros_like(self.possible), self.possible])

    def _likelihood_gain(self, predicted: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """Of a Poisson prediction over the null model's. `totals` are its sums over each gene's zeros."""
        at_hidden = self._by_part(self.hidden.values * np.log(predicted / self.hidden.null))
        return at_hidden - (totals - self.hidden.null_totals)[self.genes] / N_PARTS

    def _by_part(self, weights: np.ndarray | None) -> np.ndarray:
        sums = np.bincount(self.place, weights, N_PARTS * self.hidden.trial.n_real)
        return sums.reshape(N_PARTS, -1)[:, self.genes].astype(np.float64)


class ErrorScorer:
    """For the error and the correlation. The further sums total x, x², y, y² and xy of answer x and truth y.

    Molecules are compared at every zero, whether or not something is hidden there. Masked entries are compared alone.
    """

    def __init__(self, trial: Trial, genes: np.ndarray, part_of: np.ndarray, workers: Workers) -> None:
        self.trial = trial
        self.genes = genes
        self.workers = workers
        self.parts = [np.flatnonzero(part_of == part) for part in range(N_PARTS)]
        self.observed = trial.observed[:, genes]
        hidden = trial.hidden[:, genes]
        self.hidden = hidden - hidden.multiply(self.observed > 0)

    def answer(self, values: Values) -> np.ndarray:
        return self._sums(lambda cells: self.trial.signal(values[cells][:, self.genes], cells))

    def control(self) -> np.ndarray:
        """The gene's mean plus the cell's offset, in logarithms. For molecules, that is mean times depth."""
        observed, depth = self.trial.observed, self.trial.depth
        totals = column_sums(observed)
        if self.trial.molecules:
            rates = (totals[self.genes] / depth.sum(dtype=np.float64)).astype(np.float32)
            return self._sums(lambda cells: np.outer(depth[cells], rates))
        means = totals / observed.getnnz(axis=0).clip(1)
        offsets = row_sums(with_data(observed, observed.data - means[observed.indices])) / observed.getnnz(axis=1).clip(
            1
        )
        return self._sums(lambda cells: np.maximum(offsets[cells, None] + means[self.genes], 0))

    def _sums(self, predict: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        def of_part(cells: np.ndarray) -> np.ndarray:
            guess = predict(cells)
            hidden = self.hidden[cells].tocoo()
            x, y = guess[hidden.row, hidden.col].astype(np.float64), hidden.data.astype(np.float64)
            terms = np.ones_like(y), x > 0, x, x * x, y, y * y, x * y
            n_hidden, *sums = (np.bincount(hidden.col, term, len(self.genes)) for term in terms)
            n_compared = n_hidden
            if self.trial.molecules:
                observed = self.observed[cells]
                guess[observed.nonzero()] = 0
                n_compared = len(cells) - observed.getnnz(axis=0)
                sums[:3] = (term.sum(axis=0, dtype=np.float64) for term in (guess > 0, guess, guess * guess))
            return np.array([n_hidden, n_compared, *sums])

        return np.stack(self.workers.map(of_part, self.parts), axis=1)


def scores_of(
    sums: np.ndarray, criterion: str, min_entries: int, shrink: float, level: np.ndarray, fillable: np.ndarray
) -> np.ndarray:
    """Genes × members, NaN where unscored. `sums` is sums × parts × genes × members; the last member is the control.

    A score is trusted if `min_entries` values were hidden, and as many filled. Without `shrink` the others are dropped.
    With it, all lean on genes of similar `level`, whose leader also gets the `fillable` genes that no member filled.
    """
    total = sums.sum(axis=1)
    scores = _score(total, criterion)
    trusted = (total[0] >= min_entries) & (total[2] >= min_entries)
    scored = np.isfinite(scores) & (total[2] > 0 if shrink else trusted)
    if not (shrink and (decided := scored[:, :-1].any(axis=1)).any()):
        return np.where(scored, scores, np.nan)
    rest = total[:, None] - sums
    merits, left_out = (np.nan_to_num(merit(x, criterion)) for x in (scores, _score(rest, criterion)))
    # Errors grow with expression, so genes are comparable only relative to their own.
    unit = np.maximum(-merits.mean(axis=1), 1e-12) if criterion == "error" else np.ones(len(merits))
    n_bands = np.clip(decided.sum() // BAND_GENES, 1, N_BANDS)
    band_of = np.searchsorted(np.quantile(level[decided], np.arange(1, n_bands) / n_bands), level)
    for band in np.unique(band_of[decided]):
        in_band = decided & (band_of == band)
        leader = (merits[in_band, :-1] / unit[in_band, None]).sum(axis=0).argmax()
        gaps = (merits[in_band] - merits[in_band, leader, None]) / unit[in_band, None]
        noise = (
            (N_PARTS - 1)
            * (left_out[:, in_band] - left_out[:, in_band, leader, None]).var(axis=0)
            / unit[in_band, None] ** 2
        )
        paired, sure = (flags[in_band] & flags[in_band, leader, None] for flags in (scored, scored & trusted))
        merits[in_band] += unit[in_band, None] * _shifts(gaps, noise, total[0, in_band], paired, sure, shrink)
        if 2 * scored[in_band, leader].sum() > in_band.sum():  # unlike a member that has its own few genes
            scored[fillable & (band_of == band) & ~decided & (total[1, :, leader] > 0), leader] = True
    if criterion == "recovery":
        merits[:, -1] = 0  # by definition, so there is no noise to shrink
    return np.where(scored, np.maximum(-merits, 0) if criterion == "error" else merits.clip(-1, 1), np.nan)


def merit(scores: np.ndarray, criterion: str) -> np.ndarray:
    """Scores such that higher is better."""
    return -scores if criterion == "error" else scores


def best_of(scores: np.ndarray, criterion: str) -> np.ndarray:
    """Per gene, the column of the best score, or -1 if there is none. A tie goes to the earlier member."""
    best = np.nan_to_num(merit(scores, criterion), nan=-np.inf).argmax(axis=1)
    return np.where(np.isnan(scores).all(axis=1), -1, best)


def top_performers(scores: np.ndarray, criterion: str) -> np.ndarray:
    merits = merit(scores, criterion)
    best, worst = np.fmax.reduce(merits, axis=1, keepdims=True), np.fmin.reduce(merits, axis=1, keepdims=True)
    return merits >= best - (TOP_CORRELATION if criterion == "correlation" else TOP_ERROR * (best - worst))


def _score(sums: np.ndarray, criterion: str) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        if criterion == "recovery":
            gain, possible = sums[3:]
            return np.where(possible > 0, gain / possible, np.nan).clip(-1, 1)
        _, n, _, x, xx, y, yy, xy = sums
        if criterion == "error":
            return np.maximum(xx - 2 * xy + yy, 0) / n
        spread_x, spread_y = xx - x * x / n, yy - y * y / n
        varied = (spread_x > 1e-9 * xx) & (spread_y > 1e-9 * yy)  # beyond rounding
        return np.where(varied, (xy - x * y / n) / np.sqrt(spread_x * spread_y), np.nan).clip(-1, 1)


def _shifts(
    gaps: np.ndarray, noise: np.ndarray, n_hidden: np.ndarray, paired: np.ndarray, sure: np.ndarray, most: float
) -> np.ndarray:
    """How far each gene's gap between a member and the leader should move towards the usual gap.

    The best of several noisy scores is often a worse member that was lucky. So this is empirical Bayes, with each move
    limited to `most` standard errors (Efron & Morris), so that the few genes that truly differ keep their scores.
    """

    def mean(values: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.where(among, values, 0).sum(axis=0) / among.sum(axis=0).clip(1)

    to_usual = mean(gaps, paired) - gaps
    # Counts have long tails: a few genes would inflate a mean, and most have not met the outlier that shows noise.
    spread = np.ma.median(np.ma.array(to_usual**2 - noise, mask=~sure), axis=0).filled(0).clip(0)
    noise = np.maximum(noise, mean(noise * n_hidden, sure) / n_hidden.clip(1))
    limit = np.where(sure, most * np.sqrt(noise), np.inf)
    shrinkage = 1 - spread / np.maximum(spread + noise, 1e-30)
    return np.where(paired, np.clip(to_usual * shrinkage, -limit, limit), 0)
