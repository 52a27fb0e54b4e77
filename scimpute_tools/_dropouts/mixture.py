"""scImpute's dropout probability (Li & Li 2018): a gamma-normal mixture for each gene in each group of cells."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, eigsh

from .._engine.cells import Cells, places_in
from .._engine.dataset import Dataset
from .._engine.model import IMPUTED
from .._jit import kernel
from .._numerics.components import Components, principal_components
from .._numerics.kmeans import kmeans
from .._numerics.neighbors import nearest, neighbor_graph
from .._numerics.sparse import column_sums, keep_columns, per_entry, scale_rows, with_data
from .._numerics.workers import Workers, slices
from .._problems import Declined

#: Cells that the mixtures are fitted on, and that scImpute regresses on.
SAMPLE_SIZE = 6000
_MIN_VALID_GENES = 11
_CELLS_PER_CLUSTER = 50
_MAX_CLUSTERS = 10
_CELLS_PER_LABEL = 1000  # a label keeps this many in the sample, however rare it is

_MAX_COMPONENTS = 50
_GRAPH_NEIGHBORS = 15

PSEUDOCOUNT = 1.01
#: What a zero reads. Sparse matrices hold the excess over it.
ZERO = math.log10(PSEUDOCOUNT)

_MAX_SHAPE = 20.0
#: From this value × rate on, the gamma density underflows at any shape. On UMI data, that holds for most values.
_FAR_ABOVE = 1000.0


def log_excess(cells: Cells) -> sp.csr_matrix:
    """log10(CPM + 1.01), less what a zero reads."""
    scaled = scale_rows(cells.counts, 1e6 / PSEUDOCOUNT / cells.depth)
    return with_data(scaled, np.log1p(scaled.data) / np.float32(np.log(10)))


@dataclass(frozen=True)
class Mixture:
    """Its tables end with an undefined group, which is where the outliers' -1 points."""

    groups_of: Callable[[sp.csr_matrix, np.ndarray], np.ndarray]  # from `log_excess` and rows
    parameters: np.ndarray  # groups × genes × 5
    at_zero: np.ndarray  # groups × genes: the probability that a zero is a dropout

    @property
    def fitted_groups(self) -> list[int]:
        return np.flatnonzero(np.isfinite(self.at_zero).any(axis=1)).tolist()

    def at_measured(self, excess: sp.csr_matrix, groups: np.ndarray, threshold: float) -> np.ndarray:
        """The probability for each stored value. One above the normal part's mean is never a likely dropout."""
        values = excess.data.astype(np.float64) + ZERO
        parameters = self.parameters.reshape(-1, 5)
        rows = per_entry(excess, groups.astype(np.int64) % len(self.parameters) * excess.shape[1]) + excess.indices
        found = probability(values, parameters, rows)
        likely = np.flatnonzero(found > threshold)
        found[likely[values[likely] > parameters[rows[likely], 3]]] = 0
        return found

    def probabilities(self, cells: Cells, threshold: float) -> np.ndarray:
        """Cells × all genes; NaN where undefined."""
        excess = log_excess(cells)
        groups = self.groups_of(excess, cells.rows)
        result = self.at_zero[groups]
        result[per_entry(excess, np.arange(len(cells))), excess.indices] = self.at_measured(excess, groups, threshold)
        return result


def fit_mixture(
    dataset: Dataset, labels: np.ndarray | None = None, n_clusters: int | None = None, only_wanted: bool = False
) -> Mixture:
    """`labels` has a code for each row of the whole matrix. Without them, cells are clustered.

    With `only_wanted`, other genes than `dataset.wanted` may be left without a mixture.
    """
    dataset.require(2 * (n_clusters or 1) + 1, _MIN_VALID_GENES)
    sample = mixture_sample(dataset, labels)
    excess = log_excess(sample)
    n_clusters = n_clusters or int(np.clip(len(sample) // _CELLS_PER_CLUSTER, 1, _MAX_CLUSTERS))
    groups_of: Callable[[sp.csr_matrix, np.ndarray], np.ndarray]
    if labels is None:
        groups_of = _cluster(excess, sample.rows, n_clusters, dataset.rng(), dataset.workers)
        n_groups = n_clusters
    else:
        groups_of = partial(_given_labels, labels)
        n_groups = labels.max() + 1
    groups = groups_of(excess, sample.rows)
    wanted = dataset.wanted | (not only_wanted)
    fitted = dataset.workers.map(lambda group: _fit_group(excess[groups == group], wanted), range(n_groups), "Mixtures")
    parameters = np.array([*fitted, np.full_like(fitted[0], np.nan)])
    parameters[np.isfinite(parameters[..., 0]).sum(axis=1) < _MIN_VALID_GENES] = np.nan
    if np.isnan(parameters).all():
        raise Declined(
            "too few genes fit scImpute's mixture. Each needs two distinct non-zero values in a group of cells.",
            "no mixture",
        )
    rows = np.arange(parameters[..., 0].size)
    at_zero = probability(np.full(len(rows), ZERO), parameters.reshape(-1, 5), rows)
    return Mixture(groups_of, parameters, at_zero.reshape(n_groups + 1, -1).astype(np.float32))


def _given_labels(labels: np.ndarray, excess: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
    return labels[rows]


def _fit_group(excess: sp.csr_matrix, wanted: np.ndarray) -> np.ndarray:
    """Further genes are fitted only until it is clear that the group has enough valid ones."""
    parameters = _fit_genes(keep_columns(excess, wanted))
    others = np.flatnonzero(~wanted)
    for part in slices(len(others), 1000):
        if np.isfinite(parameters[:, 0]).sum() >= _MIN_VALID_GENES:
            break
        parameters[others[part]] = _fit_genes(excess[:, others[part]])
    return parameters


def mixture_sample(dataset: Dataset, labels: np.ndarray | None) -> Cells:
    if labels is None or len(dataset) <= SAMPLE_SIZE:
        return dataset.sample(SAMPLE_SIZE)
    rng = dataset.rng()
    row_labels = labels[dataset.rows]
    drawn = []
    for label, size in zip(*np.unique(row_labels, return_counts=True), strict=True):
        quota = max(_CELLS_PER_LABEL, size * SAMPLE_SIZE // len(dataset))
        drawn.append(rng.permutation(dataset.rows[row_labels == label])[:quota])
    return dataset.take(np.sort(np.concatenate(drawn)))


@dataclass(frozen=True)
class MixtureDetector:
    mixture: Mixture
    threshold: float

    @property
    def status(self) -> np.ndarray:
        return np.where(np.isfinite(self.mixture.at_zero).any(axis=0), IMPUTED, "no mixture")

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        groups = self.mixture.groups_of(log_excess(cells), cells.rows)
        return (self.mixture.at_zero[:, genes] >= self.threshold)[groups]


def fit_mixture_detector(dataset: Dataset, threshold: float = 0.5) -> MixtureDetector:
    return MixtureDetector(fit_mixture(dataset), threshold)


@dataclass(frozen=True)
class Embedding:
    components: Components
    points: np.ndarray  # of the cells that it was fitted on


def embed(excess: sp.csr_matrix, at_least: int, rng: np.random.Generator, workers: Workers | None = None) -> Embedding:
    """The principal components that explain 40% of the variance of the strong, variable genes."""
    chosen = keep_columns(excess, _variable_genes(excess))
    components, scores = principal_components(chosen, max(at_least, _MAX_COMPONENTS), rng, n_rounds=3, workers=workers)
    sums = column_sums(chosen)
    total = np.square(chosen.data, dtype=np.float64).sum() - sums @ sums / len(scores)
    n_comps = max(at_least, np.searchsorted(np.cumsum((scores**2).sum(axis=0)), 0.4 * total, side="right") + 1)
    kept = Components(np.ascontiguousarray(components.axes[:, :n_comps]), components.centre[:n_comps])
    return Embedding(kept, scores[:, :n_comps])


def _variable_genes(excess: sp.csr_matrix) -> np.ndarray:
    """By the mean and the coefficient of variation of each gene's non-zero values."""
    values = excess.data.astype(np.float64) + ZERO
    ones = np.ones(excess.shape[0])
    n, sums, squares = (ones @ with_data(excess, part) for part in (np.ones_like(values), values, values**2))
    means = sums / np.maximum(n, 1)
    variation = np.sqrt(np.maximum(squares - sums * means, 0) / np.maximum(n - 1, 1)) / np.maximum(means, ZERO)
    chosen = (means >= 1) & (n > 1) & (variation >= np.quantile(variation[n > 0], 0.25))
    return chosen if chosen.sum() >= 500 else np.ones_like(chosen)


@dataclass(frozen=True)
class Clusters:
    embedding: Embedding
    rows: np.ndarray
    labels: np.ndarray  # -1 for outliers
    outlier_distance: float

    def __call__(self, excess: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
        """A cell outside the sample joins the cluster of its nearest clustered cell, unless it is an outlier."""
        places = places_in(self.rows, rows)
        labels = self.labels[places]
        if (unseen := places < 0).any():
            points = self.embedding.components.scores(excess[unseen])
            known = self.embedding.points[self.labels >= 0]
            closest = nearest(points, known, 1)[0][:, 0]
            is_near = np.linalg.norm(points - known[closest], axis=1) <= self.outlier_distance
            labels[unseen] = np.where(is_near, self.labels[self.labels >= 0][closest], -1)
        return labels


def _cluster(
    excess: sp.csr_matrix, rows: np.ndarray, n_clusters: int, rng: np.random.Generator, workers: Workers
) -> Clusters:
    embedding = embed(excess, max(3, n_clusters), rng, workers)
    points = embedding.points
    if n_clusters == 1:
        return Clusters(embedding, rows, np.zeros(len(rows), np.int32), np.inf)
    neighbors = nearest(points, points, min(_GRAPH_NEIGHBORS, len(points) - 1), np.arange(len(points)), workers)[0]
    gaps = np.linalg.norm(points - points[neighbors[:, 0]], axis=1)
    lower, upper = np.quantile(gaps, [0.25, 0.75])
    limit = float(upper + 1.5 * (upper - lower))
    graph = neighbor_graph(neighbors, len(points)).astype(np.float64)
    inside = gaps <= limit
    labels = np.full(len(points), -1, np.int32)
    labels[inside] = _spectral((graph + graph.T)[inside][:, inside], n_clusters, rng)
    return Clusters(embedding, rows, labels, limit)


def _spectral(graph: sp.csr_matrix, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Spectral clustering (Ng, Jordan & Weiss), regularised so that disconnected parts give no equal eigenvalues."""
    n = graph.shape[0]
    regularisation = 0.1
    scaling = 1 / np.sqrt(np.asarray(graph.sum(axis=1)).ravel() + regularisation)

    def spread(vector: np.ndarray) -> np.ndarray:
        vector = scaling * vector.ravel()
        return scaling * (graph @ vector + regularisation * vector.mean())

    operator = LinearOperator((n, n), spread, dtype=np.float64)
    vectors = eigsh(operator, n_clusters, which="LA", v0=rng.standard_normal(n), ncv=min(n, 2 * n_clusters + 30))[1]
    return kmeans(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), n_clusters, rng, n_starts=10)[0]


def _fit_genes(excess: sp.csr_matrix) -> np.ndarray:
    """Genes × (dropout share, gamma shape, gamma rate, normal mean, normal deviation); NaN for an invalid gene."""
    columns = excess.tocsc()
    values = columns.data.astype(np.float64) + ZERO
    parameters = np.full((excess.shape[1], 5), np.nan)
    _fit_columns(values, np.log(values), columns.indptr, excess.shape[0], parameters)
    share, shape, rate, mean, deviation = parameters.T
    # Both tests ask whether the normal part stands clear of the dropouts.
    even_odds = np.column_stack([np.full_like(share, 0.5), shape, rate, mean, deviation])
    gamma_wins = probability(mean + 1, even_odds, np.arange(len(mean))) >= 0.5
    parameters[(mean <= math.log10(1 + PSEUDOCOUNT)) | ((mean <= 1) & gamma_wins)] = np.nan
    return parameters


@kernel
def probability(values: np.ndarray, parameters: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Of the gamma part, for each value under the row of `parameters` that `rows` names."""
    out = np.empty(len(values))
    for at in range(len(values)):
        value = values[at]
        row = parameters[rows[at]]
        if row[1] <= _MAX_SHAPE and value * row[2] > _FAR_ABOVE:
            out[at] = 0
        else:
            dropout, expressed = _densities(value, math.log(value), _constants(row[0], row[1], row[2], row[3], row[4]))
            out[at] = 0.0 if dropout == 0 else dropout / (dropout + expressed)
    return out


@kernel
def _constants(share: float, shape: float, rate: float, mean: float, deviation: float) -> tuple[float, ...]:
    log_gamma_height = math.log(share) + shape * math.log(rate) - math.lgamma(shape)
    return log_gamma_height, shape - 1, rate, (1 - share) / (deviation * math.sqrt(2 * math.pi)), mean, 1 / deviation


@kernel
def _densities(value: float, log_value: float, constants: tuple[float, ...]) -> tuple[float, float]:
    log_gamma_height, power, rate, normal_height, mean, precision = constants
    exponent = log_gamma_height + power * log_value - rate * value
    dropout = 0.0 if exponent < -745 else math.exp(exponent)  # the usual case, and slow to underflow
    return dropout, normal_height * math.exp(-0.5 * ((value - mean) * precision) ** 2)


@kernel
def _fit_columns(values: np.ndarray, logs: np.ndarray, indptr: np.ndarray, n_cells: int, out: np.ndarray) -> None:
    for gene in range(len(out)):
        start, end = indptr[gene], indptr[gene + 1]
        if end - start >= 2:
            _fit_gene(values[start:end], logs[start:end], n_cells, out[gene])


@kernel
def _fit_gene(values: np.ndarray, logs: np.ndarray, n_cells: int, out: np.ndarray) -> None:
    """EM, in which the zeros are one weighted point. A failed fit leaves `out` as it is."""
    n_zeros = n_cells - len(values)
    share = n_zeros / n_cells if n_zeros else 0.01
    shape = 0.5
    rate = 1.0
    mean = deviation = previous = 0.0
    for value in values:
        mean += value / len(values)
    for value in values:
        deviation += (value - mean) ** 2 / (len(values) - 1)
    deviation = math.sqrt(deviation)
    for done in range(102):
        if not deviation > 1e-7:  # the normal part has collapsed on one value
            return
        constants = _constants(share, shape, rate, mean, deviation)
        log_height = math.log(constants[3])
        likelihood = lost = lost_sum = lost_logs = kept = kept_sum = kept_squares = 0.0
        for at in range(-1 if n_zeros else 0, len(values)):
            value, log_value, weight = (values[at], logs[at], 1) if at >= 0 else (ZERO, math.log(ZERO), n_zeros)
            exponent = -0.5 * ((value - mean) / deviation) ** 2
            if value * rate > _FAR_ABOVE and shape <= _MAX_SHAPE and exponent > -700:  # spares exp and log
                part = 0.0
                likelihood += weight * (log_height + exponent) / math.log(10)
            else:
                dropout, expressed = _densities(value, log_value, constants)
                part = 0.0 if dropout == 0 else weight * (dropout / (dropout + expressed))
                likelihood += weight * math.log10(dropout + expressed)
            lost, lost_sum, lost_logs = lost + part, lost_sum + part * value, lost_logs + part * log_value
            rest, gap = weight - part, value - mean
            kept, kept_sum, kept_squares = kept + rest, kept_sum + rest * gap, kept_squares + rest * gap**2
        if done:
            change = (likelihood - previous) ** 2
            if math.isnan(change):
                return
            if change <= 0.5:
                break
            previous = likelihood
        if done == 101:
            break
        share = lost / n_cells
        mean = mean + kept_sum / kept
        deviation = math.sqrt(max(kept_squares / kept - (kept_sum / kept) ** 2, 0.0))
        shape = _gamma_shape(math.log(lost_sum / lost) - lost_logs / lost)
        rate = shape * lost / lost_sum
    out[0] = share
    out[1] = shape
    out[2] = rate
    out[3] = mean
    out[4] = deviation


@kernel
def _gamma_shape(spread: float) -> float:
    """The root of ln(shape) - digamma(shape) = `spread`."""
    shape = (3 - spread + math.sqrt((spread - 3) ** 2 + 24 * spread)) / (12 * spread)
    if spread <= 0 or shape >= _MAX_SHAPE:
        return _MAX_SHAPE
    for _ in range(6):  # the left side is nearly proportional to 1 / shape
        digamma = (math.lgamma(shape * 1.0001) - math.lgamma(shape * 0.9999)) / (0.0002 * shape)
        shape *= (math.log(shape) - digamma) / spread
    return shape
