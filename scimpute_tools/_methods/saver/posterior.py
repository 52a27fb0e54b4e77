"""SAVER (Huang et al. 2018): the posterior of a Poisson count under a gamma prior that other genes predict."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._engine.cells import Cells
from ..._engine.dataset import Dataset
from ..._engine.model import Estimate, Fit, status_of
from ..._jit import kernel
from ..._numerics.products import product
from ..._numerics.sparse import per_entry, row_minima, with_data
from ..._numerics.workers import slices
from .lasso import N_FOLDS, Design, fit_lassos
from .variance import fit_variance

#: Cells that the priors are learned from.
SAMPLE_SIZE = 3000


@dataclass(frozen=True)
class Posterior:
    genes: np.ndarray
    mean_depth: float
    flat_means: np.ndarray  # per gene: the prior mean without a lasso
    powers: np.ndarray
    dispersions: np.ndarray
    predicted: np.ndarray  # the places among `genes` of those with a lasso
    predictor_genes: np.ndarray
    coefficients: sp.csr_matrix  # predicted × (log1p of the predictors' counts, 1, log size factor)
    log_range: np.ndarray  # 2 × predicted: of the sample's prior means, beyond which none is extrapolated

    def predict(self, cells: Cells) -> Estimate:
        return Estimate(self._moments(cells, errors=False))

    def standard_errors(self, cells: Cells) -> np.ndarray:
        """Cells × all genes, on the scale of the input; 0 for a gene without a model."""
        unit = cells.unit[:, None].astype(np.float32)
        errors = self._moments(cells, errors=True) * unit
        if cells.scale.kind == "log":  # to first order
            errors /= (1 + self._moments(cells, errors=False) * unit) * np.float32(np.log(cells.scale.base))
        result = np.zeros(cells.counts.shape, np.float32)
        result[:, self.genes] = errors
        return result

    def _moments(self, cells: Cells, errors: bool) -> np.ndarray:
        counts, one_count = _as_counts(cells)
        sizes = (cells.depth / one_count / self.mean_depth).astype(np.float32)
        logged = counts[:, self.predictor_genes].log1p().T.toarray(order="C")
        log_means = product(self.coefficients, np.vstack([logged, np.ones_like(sizes), np.log(sizes)]))
        np.exp(np.clip(log_means, *self.log_range[:, :, None], out=log_means), out=log_means)
        means = np.repeat(self.flat_means[:, None], len(cells), axis=1)
        means[self.predicted] = log_means
        means = np.ascontiguousarray(means.T)
        values = counts[:, self.genes].toarray()
        _update(values, means, sizes, one_count, self.powers, self.dispersions, errors)
        return values


@kernel
def _update(
    counts: np.ndarray,
    means: np.ndarray,
    sizes: np.ndarray,
    one_count: np.ndarray,
    powers: np.ndarray,
    dispersions: np.ndarray,
    errors: bool,
) -> None:
    """Replace each count by its posterior mean or standard deviation, at the cell's own depth."""
    one = np.float32(1)
    for cell in range(len(counts)):
        size, worth = sizes[cell], np.float32(sizes[cell] * one_count[cell])
        for gene in range(counts.shape[1]):
            mean, power = means[cell, gene], powers[gene]
            rate = (mean if power == 0 else one) / (dispersions[gene] * (mean if power == 2 else one))
            shape = counts[cell, gene] + mean * rate
            counts[cell, gene] = worth * (np.sqrt(shape) if errors else shape) / (size + rate)


def fit_saver(dataset: Dataset) -> Fit:
    dataset.require(2 * N_FOLDS, 2)
    sample = dataset.sample(SAMPLE_SIZE)
    counts, one_count = _as_counts(sample)
    depths = sample.depth / one_count
    design = Design.of(counts, depths / depths.mean())
    genes, sizes = np.flatnonzero(dataset.wanted & (counts.getnnz(axis=0) > 0)), design.sizes
    log_sizes = np.log(sizes)
    with_lasso, coefficients, chosen = fit_lassos(design, dataset.wanted, dataset.rng(), dataset.workers)
    flat_means, powers, dispersions, lowest, highest = np.empty((5, len(genes)), np.float32)

    def fit_variances(part: slice) -> None:
        observed, has_lasso = design.counts[genes[part]].toarray(), np.isin(genes[part], with_lasso)
        flat_means[part] = (observed / sizes).mean(axis=1)
        log_means = np.repeat(np.log(flat_means[part, None]), len(sizes), axis=1)
        log_means[has_lasso] = product(coefficients[np.isin(with_lasso, genes[part])], design.dense)
        np.clip(log_means, -25, 25, out=log_means)
        lowest[part], highest[part] = log_means.min(axis=1), log_means.max(axis=1)
        for gene, (own, logs) in enumerate(zip(observed, log_means, strict=True), part.start):
            powers[gene], dispersions[gene] = fit_variance(own, sizes, log_sizes, np.exp(logs), logs)

    dataset.workers.map(fit_variances, slices(len(genes), 64), "Fitting variances")
    predicted = np.searchsorted(genes, with_lasso)
    log_range, slopes = np.array([lowest, highest])[:, predicted], design.unstandardised(coefficients)
    model = Posterior(genes, depths.mean(), flat_means, powers, dispersions, predicted, design.genes, slopes, log_range)
    status = status_of(genes, dataset.wanted, "too rare")
    return Fit(model, status, chosen={**chosen, "n_predicted": len(predicted)}, layers={"se": model.standard_errors})


def _as_counts(cells: Cells) -> tuple[sp.csr_matrix, np.ndarray]:
    """Counts, and what one is worth. Read as Poisson counts, TPM would make every zero look certain, so where the
    counts cannot be had back, a cell's smallest value stands for one.
    """
    if cells.scale.kind == "counts" or cells.scale.recovered:
        return cells.counts, np.ones(len(cells), np.float32)
    smallest = row_minima(cells.counts)
    return with_data(cells.counts, cells.counts.data / per_entry(cells.counts, smallest)), smallest
