"""Each gene's level, dispersion and threshold for true zeros, given its loadings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Dataset
from .._jit import kernel
from .._numerics.elementary import log
from .._numerics.products import rows_of
from .._numerics.sparse import membership
from .._numerics.workers import Workers, slices
from .effects import GroupEffects
from .genes import GeneModel
from .loadings import Loadings
from .model import FactorModel
from .placement import Placement
from .sample import GeneSample
from .shapes import Shapes
from .shrinkage import posterior

DISPERSIONS = (0.005 * 2 ** np.arange(0, 16, 0.5)).astype(np.float32)
#: A gene helps to place its own cells, so it seems to scatter less around the model than held-out molecules show.
SELF_PREDICTION = 1.15
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(4)

#: As shares of a gene's rate where it is expressed: it is always off under the first, and always on above the second.
ALWAYS_OFF, ALWAYS_ON = 0.1, 1 / 3
#: Between those, it is off where a typical cell expects fewer molecules than this,
FEW_MOLECULES = 0.03
#: provided that the cells thus called off really hold less than this share.
OBSERVED_OFF = 0.145
#: A rare type's marker can have more stray molecules in all other cells than its type has. So a gene that is high in
#: under the first share of the cells is also off under the second share of that rate, if the cells thus called off
#: hold fewer molecules each than the third.
RARE, AMBIENT_RATE, AMBIENT_MOLECULES = 0.05, 0.3, 0.15
#: Logarithms have no molecules to go by. They are off under this share.
LOGARITHM_OFF = 1 / 3
#: A gene's molecules weigh more in a compartment's PCA than in the global one, so its zero lowers its rate further.
#: The threshold of a gene that compartments change is lowered by this factor to match.
LOCAL_OFF = 0.75
#: A gene whose change by refinement is under this keeps its first summary, which would hardly differ.
SMALL_CHANGE = 0.3
TASK_GENES = 96
#: The columns of `Statistics.found`.
_LEVEL, _OFF_BELOW, _GAINED, _POSSIBLE, _RESIDUAL, _USUAL_COUNT = range(6)


@dataclass(frozen=True)
class Statistics:
    """Per gene, the sufficient statistics that `_summarize` writes."""

    found: np.ndarray
    slopes: np.ndarray

    @classmethod
    def empty(cls, n_genes: int) -> Statistics:
        return cls(np.zeros((n_genes, 6)), np.zeros((n_genes, len(DISPERSIONS)), np.float32))

    def measured(self, sample: GeneSample, genes: np.ndarray, shapes: Shapes | None, workers: Workers) -> Statistics:
        """With those of these `genes`, a mask, measured anew. Without `shapes`, they are flat."""
        found, slopes = self.found.copy(), self.slopes.copy()
        by_gene = rows_of(sample.by_gene)
        typical = float(np.median(sample.exposure))
        genes = np.flatnonzero(genes & sample.tested)

        flat = np.ones((1, len(sample.exposure)), np.float32)
        # Each compartment has a fixed cost for every step. Without any, the genes of a step stay in the cache.
        step = TASK_GENES // 4 if shapes is not None and not shapes.parts else TASK_GENES

        def measure(task: slice) -> None:
            for part in slices(task.stop - task.start, step):
                chosen = genes[task][part]
                values = flat if shapes is None else shapes(chosen)
                _summarize(*by_gene, chosen, values, sample.exposure, typical, sample.umi, found, slopes)

        workers.map(measure, slices(len(genes), TASK_GENES))
        return Statistics(found, slopes)


class Summary(NamedTuple):
    """As in `GeneModel`."""

    level: np.ndarray
    dispersion: np.ndarray
    usual_count: np.ndarray
    off_below: np.ndarray
    reliability: np.ndarray


def summarize(
    sample: GeneSample,
    evidence: np.ndarray,
    loadings: Loadings,
    effects: GroupEffects,
    placed: Placement,
    dataset: Dataset,
) -> tuple[GeneModel, Statistics]:
    """The genes of the global model, in which `placed` is the sample's cells."""
    varying = evidence | (effects.table.getnnz(axis=1) > 0)
    shapes = Shapes.of(sample.umi, loadings.weights, loadings.ceiling, [], effects, placed)
    statistics = Statistics.empty(len(evidence)).measured(sample, varying, shapes, dataset.workers)
    statistics = statistics.measured(sample, ~varying, None, dataset.workers)
    genes = GeneModel(
        loadings=loadings.weights,
        ceiling=loadings.ceiling,
        prior_variance=loadings.prior_variance,
        evidence=evidence,
        share=sample.share,
        is_known=dataset.reader.is_expression,
        linear_factor=np.ones(len(evidence), np.float32),
        **_summary(sample, evidence, statistics, loadings.freedom)._asdict(),
    )
    return genes, statistics


def summarize_again(
    model: FactorModel,
    placed: Placement,
    sample: GeneSample,
    statistics: Statistics,
    freedom: np.ndarray,
    workers: Workers,
) -> GeneModel:
    """The genes once compartments and groups have refined the model. `placed` is the sample's cells in it."""
    genes = model.genes
    changed = _relative_change(model, placed) * (1 + sample.totals / len(placed)) > SMALL_CHANGE
    shapes = Shapes.of(model.umi, genes.loadings, genes.ceiling, model.compartments, model.effects, placed)
    statistics = statistics.measured(sample, changed, shapes, workers)
    summary = _summary(sample, genes.evidence, statistics, freedom)
    # The levels stay, since the compartments were fitted to them, and have seen more cells than the sample.
    off_below = summary.off_below * genes.level / np.maximum(summary.level, 1e-30)
    if model.umi:
        is_local = np.zeros(len(changed), bool)
        for compartment in model.compartments:
            is_local[compartment.loadings.genes] = True
        off_below[changed & is_local] *= LOCAL_OFF
    return replace(genes, **summary._replace(level=genes.level, off_below=off_below)._asdict())


def _relative_change(model: FactorModel, placed: Placement) -> np.ndarray:
    """Per gene, about the mean square of the relative change that compartments and groups make."""
    memberships = sp.hstack([np.ones((len(placed), 1)), placed.memberships])
    cell_shares = (membership(placed.group, model.effects.n_groups) @ memberships).toarray() / len(placed)
    change = model.effects.table.power(2) @ cell_shares.ravel()
    for compartment, share in zip(model.compartments, cell_shares.sum(axis=0)[1:], strict=True):
        loadings = compartment.loadings
        # The ceiling and the intercept stand for the exponent.
        change[loadings.genes] += share * (loadings.ceiling**2 + loadings.weights[0] ** 2)
    return change


def _summary(sample: GeneSample, evidence: np.ndarray, statistics: Statistics, freedom: np.ndarray) -> Summary:
    """For logarithms the dispersion is the residual variance over the mean."""
    level, off_below, gained, possible, residual, usual_count = statistics.found.T
    if sample.umi:
        slopes = np.ascontiguousarray(statistics.slopes[sample.tested].T)
        # The trapezoid rule integrates the slopes to log-likelihoods.
        log_likelihoods = (np.cumsum(slopes, axis=0) - slopes / 2) * np.log(DISPERSIONS[1] / DISPERSIONS[0])
        dispersion = np.zeros(len(level))
        dispersion[sample.tested] = DISPERSIONS @ posterior(log_likelihoods)
        if np.quantile(dispersion[sample.tested], 0.25) > 1:
            # Even the steadiest genes are counted in bursts, as on some slides, so φ does not fall with the level.
            usual_count = np.zeros_like(usual_count)
        dispersion[evidence] *= SELF_PREDICTION
        variance_ratio = 1 + dispersion
    else:
        variance_ratio = dispersion = residual / np.maximum(sample.totals, 1e-9)
    # What the loadings gain on the very cells that they were fitted to is too high by their degrees of freedom.
    reliability = (gained - freedom * variance_ratio) / np.maximum(possible, 1e-9)
    return Summary(
        level=level.astype(np.float32),
        dispersion=dispersion.astype(np.float32),
        usual_count=np.where(evidence, usual_count, 0).astype(np.float32),
        off_below=np.where(evidence, off_below, 0).astype(np.float32),
        reliability=np.where(evidence, np.clip(reliability, 0, 1), 0).astype(np.float32),
    )


@kernel
def _summarize(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    genes: np.ndarray,
    shapes: np.ndarray,
    exposure: np.ndarray,
    typical: float,
    umi: bool,
    found: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """`shapes` has each gene's multiples in all cells, or one row for all genes. Writes into `slopes`, and into
    `found`: level, off threshold, half the deviance explained, half of all the deviance, the squared residuals, and
    the geometric mean over the molecules of their cells' expected counts.
    """
    at_values = np.empty(len(exposure), np.float32)
    rates = np.empty(len(exposure), np.float32)
    terms = np.empty((3, len(_NODES) * len(exposure) + 1), np.float32)
    all_exposure = _dot(exposure, np.ones(len(exposure), np.float32))
    for place in range(len(genes)):
        gene = genes[place]
        values, cells = data[indptr[gene] : indptr[gene + 1]], indices[indptr[gene] : indptr[gene + 1]]
        shape = shapes[min(place, len(shapes) - 1)]
        at = at_values[: len(values)]
        total = np.float32(0)
        for entry in range(len(values)):
            at[entry] = max(shape[cells[entry]], np.float32(1e-4))
            total += values[entry]
        weight = max(_dot(shape, exposure), 1e-9)
        level = float(total) / weight
        log_sum = _weighted_logs(values, at)
        found[gene, _LEVEL] = level
        found[gene, _GAINED] = log_sum - total * np.log(weight / all_exposure)
        for entry in range(len(values)):
            rates[entry] = values[entry] / exposure[cells[entry]]
        found[gene, _POSSIBLE] = _weighted_logs(values, rates[: len(values)]) - total * np.log(total / all_exposure)
        if umi:
            expressed = np.exp(log_sum / total)  # the geometric mean over the molecules finds it however rare the type
            cut = _off_below(values, at, shape, exposure, level, expressed, typical)
            found[gene, _OFF_BELOW] = level * _above_ambient(cut, values, at, shape, exposure, typical, all_exposure)
            for entry in range(len(values)):
                at[entry] *= np.float32(level) * exposure[cells[entry]]
            found[gene, _USUAL_COUNT] = np.exp(_weighted_logs(values, at) / total)
            dispersion_slopes(values, at, terms, slopes[gene])
        else:
            squares = _dot(shape, shape)
            found[gene, _OFF_BELOW] = LOGARITHM_OFF * level * squares / weight
            found[gene, _RESIDUAL] = max(_dot(values, values) - 2 * level * _dot(values, at) + level**2 * squares, 0)


@kernel
def _dot(left: np.ndarray, right: np.ndarray) -> float:
    total = np.float32(0)
    for at in range(len(left)):
        total += left[at] * right[at]
    return float(total)


@kernel
def _weighted_logs(weights: np.ndarray, values: np.ndarray) -> float:
    total = np.float32(0)
    for at in range(len(values)):
        total += weights[at] * log(values[at])
    return float(total)


@kernel
def _sum_below(amounts: np.ndarray, shape: np.ndarray, cut: float) -> float:
    total = np.float32(0)
    limit = np.float32(cut)
    for at in range(len(amounts)):
        total += amounts[at] if shape[at] < limit else np.float32(0)
    return float(total)


@kernel
def _off_below(
    counts: np.ndarray,
    at: np.ndarray,
    shape: np.ndarray,
    size: np.ndarray,
    level: float,
    expressed: float,
    typical: float,
) -> float:
    """The multiple of the level under which a gene is off. `at` is the shape at the non-zeros."""
    lowest, highest = ALWAYS_OFF * expressed, ALWAYS_ON * expressed
    faint = min(max(FEW_MOLECULES / (level * typical), lowest), highest)
    faint_counts = faint_size = 0.0
    cut = highest
    while cut > lowest:
        below, below_size = _sum_below(counts, at, cut), _sum_below(size, shape, cut)
        allowed = OBSERVED_OFF * level * expressed * below_size
        if allowed < 1:
            break
        if cut == highest:
            faint_counts, faint_size = _sum_below(counts, at, faint), _sum_below(size, shape, faint)
        # Few cells leave the prediction too high where a gene is off, so above `faint` the counts decide.
        added, added_size = below - faint_counts, below_size - faint_size
        is_faint = cut <= faint or added + 0.5 < FEW_MOLECULES / 2 * added_size / typical
        if is_faint and below + 1 < allowed:
            return cut
        cut = faint if cut > faint > 0.8 * cut else 0.8 * cut
    return lowest


@kernel
def _above_ambient(
    cut: float, counts: np.ndarray, at: np.ndarray, shape: np.ndarray, size: np.ndarray, typical: float, all_size: float
) -> float:
    """A higher cut for the marker of a rare type, whose ambient molecules can be as many as its own."""
    higher = AMBIENT_RATE * _dot(counts, at) / _sum_below(counts, at, np.inf)
    below = _sum_below(size, shape, higher)
    if higher <= cut or below < (1 - RARE) * all_size:
        return cut
    added = _sum_below(counts, at, higher) - _sum_below(counts, at, cut)
    added_size = below - _sum_below(size, shape, cut)
    return higher if added - np.sqrt(added) < AMBIENT_MOLECULES * added_size / typical else cut


@kernel
def dispersion_slopes(counts: np.ndarray, expected: np.ndarray, terms: np.ndarray, slopes: np.ndarray) -> None:
    """The slope of the negative binomial log-likelihood in log φ, at each of DISPERSIONS. `terms` is scratch space.

    The arguments hold one gene's non-zeros. Over all cells, its expected values must sum to its counts.
    """
    # The likelihood has a term log(μ + jφ) for each j below the count. Long runs of j are summed by quadrature.
    steps, means, repeats = terms[0], terms[1], terms[2]
    total = 0.0
    n_terms = 0
    for entry in range(len(counts)):
        total += counts[entry]
        further = np.rint(counts[entry]) - np.float32(1)
        if further <= 1:  # the term is written first and kept by advancing, since no branch could be predicted
            steps[n_terms] = repeats[n_terms] = 1
            means[n_terms] = expected[entry]
            n_terms += 1 if further == 1 else 0
        else:
            for step in range(int(min(further, len(_NODES)))):
                exact = further <= len(_NODES)
                steps[n_terms] = step + 1 if exact else 0.5 + further * (1 + _NODES[step]) / 2
                repeats[n_terms] = 1 if exact else further * _NODE_WEIGHTS[step] / 2
                means[n_terms] = expected[entry]
                n_terms += 1
    for option in range(len(DISPERSIONS)):
        phi = DISPERSIONS[option]
        rise = np.float32(0)
        for term in range(n_terms):
            rise += repeats[term] * steps[term] / (means[term] + steps[term] * phi)
        slopes[option] = phi * rise - total * _AT_ZERO[option]


_AT_ZERO = 1 - np.log1p(DISPERSIONS.astype(np.float64)) / DISPERSIONS
