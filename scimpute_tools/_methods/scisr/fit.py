"""scISR (Tran et al. 2022): each gene with dropouts is regressed on similar genes that have none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from ..._dropouts.hypergeometric import LARGE, TRAINING, ZeroTest, working_size
from ..._engine.cells import Cells, unlogged
from ..._engine.dataset import Dataset, Groups
from ..._engine.model import IMPUTED, NOT_SELECTED, Estimate, Fit
from ..._numerics.products import STRIP, product
from ..._numerics.sparse import row_maxima
from ..._numerics.workers import Workers, slices
from ..._problems import Declined
from .regression import least_squares, top_predictors
from .subspaces import find_subspaces

MAX_PREDICTORS = 100
MIN_CELLS_TO_FIT = 10
MIN_ZEROS_TO_FILL = 3
TARGETS_PER_TASK = 256


@dataclass(frozen=True)
class SubspaceRegression:
    genes: np.ndarray
    predictors: np.ndarray  # the columns that any gene is predicted from
    weights: sp.csr_matrix  # genes × predictors, on log2(x + 1)
    intercepts: np.ndarray
    ceilings: np.ndarray  # each gene's largest measured value: a fit on few cells can extrapolate without bound
    #: If set, estimates are multiplied by the cell's depth over this one.
    typical_depth: float | None

    def predict(self, cells: Cells) -> Estimate:
        known, values = logged_columns(cells, self.predictors), np.empty((len(cells), len(self.genes)), np.float32)
        for part in slices(len(cells), STRIP):  # few enough cells for both transpositions to stay in the cache
            np.add(product(self.weights, known[part].T).T, self.intercepts, out=values[part])
        np.minimum(values, self.ceilings, out=values)
        per_count = cells.unit if self.typical_depth is None else cells.unit * self.typical_depth / cells.depth
        return Estimate(unlogged(values, per_count))


def logged_columns(cells: Cells, genes: np.ndarray) -> np.ndarray:
    """Cells × `genes`, on the scale that scISR works on: log2(x + 1) of the input as it is, with no normalisation."""
    values = cells.counts[:, genes].toarray()
    values *= cells.unit[:, None].astype(np.float32)
    return np.divide(np.log1p(values, out=values), np.float32(np.log(2)), out=values)


def subspace_names(n_genes: int, *labelled: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """A `var` column from pairs of genes and their subspaces. Other genes have a missing value."""
    names = np.full(n_genes, None, object)
    for genes, labels in labelled:
        names[genes] = labels.astype(str)
    return names


def bounded(dataset: Dataset) -> Dataset:
    """The dataset, with every sample as large as the test's at most. That includes the calibration's."""
    return replace(dataset, max_sample=working_size(len(dataset)))


def fit_scisr(
    dataset: Dataset, test: ZeroTest, n_dropouts: np.ndarray, n_predictors: int, ks: Sequence[int], calibrated: bool
) -> Fit:
    """`test` is that of all groups, and gives the training genes. `n_dropouts` are each gene's zeros to fill."""
    dataset = bounded(dataset)
    cells, training = dataset.sample(LARGE), np.flatnonzero(test.classes == TRAINING)
    candidates = logged_columns(cells, training)
    subspaces = find_subspaces(candidates, ks, dataset.rng(), dataset.workers)
    eligible = test.tested & (test.classes != TRAINING)
    status = np.select(
        [~eligible, ~dataset.wanted, n_dropouts < MIN_ZEROS_TO_FILL],
        [test.classes, NOT_SELECTED, "too few dropouts"],
        IMPUTED,
    ).astype(object)
    status[(status == IMPUTED) & _scarce_in_a_group(dataset.joint.groups)] = "too few cells"
    genes = np.flatnonzero(status == IMPUTED)
    targets = _cells_to_fit_on(cells, genes, test, calibrated)
    enough = np.diff(targets.indptr) >= MIN_CELLS_TO_FIT
    status[genes[~enough]] = "too few cells"
    genes, targets = genes[enough], targets[:, enough]
    homes = subspaces.assign(targets)
    weights, intercepts = _regress(candidates, subspaces.labels, targets, homes, n_predictors, dataset.workers)
    used = np.unique(weights.indices)
    typical_depth = _typical_depth(dataset.joint) if calibrated and dataset.scale.umi else None
    model = SubspaceRegression(genes, training[used], weights[:, used], intercepts, row_maxima(targets), typical_depth)

    n_genes, entries = len(status), weights.tocoo()
    var = {
        "class": test.classes,
        "subspace": subspace_names(n_genes, (training, subspaces.labels), (genes, homes)),
        "intercept": np.full(n_genes, np.nan, np.float32),
    }
    var["intercept"][genes] = intercepts
    square = sp.csr_matrix((entries.data, (genes[entries.row], training[entries.col])), shape=(n_genes, n_genes))
    chosen = {"n_cells_tested": test.n_cells, "by_gene": test.by_gene, **subspaces.summary()}
    return Fit(model, status, var, {"weights": square}, chosen=chosen)


def _typical_depth(joint: Dataset) -> float:
    """Calibration multiplies by the detection rate at this depth, and leaves the cell's own depth to the estimate.

    The regression does not supply it: at any depth, a detected gene of droplet data reads about one molecule.
    """
    return float(np.median(bounded(joint).sample(LARGE).depth))


def _scarce_in_a_group(groups: Groups) -> np.ndarray:
    """Per gene. Filled in some groups and not in another, it would come to differ between them."""
    detections = groups.detections[groups.n_cells >= 2 * MIN_CELLS_TO_FIT]
    scarce = ((detections > 0) & (detections < MIN_CELLS_TO_FIT)).any(axis=0)
    return np.asarray(scarce & (np.count_nonzero(groups.n_cells) > 1))


def check_applicable(test: ZeroTest, force: bool) -> None:
    n_training = np.count_nonzero(test.classes == TRAINING)
    n_others = np.count_nonzero(test.tested) - n_training
    if n_training == 0:
        raise Declined(
            "no gene has trustworthy zeros only, which leaves too few training genes even for force=True. "
            "Use pp.impute.",
            "too few training genes",
        )
    least_training, least_others = (500, 500) if test.by_gene else (2000, 100)
    if not force and (n_training <= least_training or n_others <= least_others):
        raise Declined(
            f"it needs over {least_training:,} training genes (whose zeros are all trustworthy) and over "
            f"{least_others} other tested genes, and found {n_training:,} and {n_others:,}. Use pp.impute, which suits "
            "shallow droplet data, or force=True to run scISR regardless, "
            "which can blur cell types and make false markers.",
            "too few training genes" if n_training <= least_training else "too few genes with dropouts",
        )


def _cells_to_fit_on(cells: Cells, genes: np.ndarray, test: ZeroTest, calibrated: bool) -> sp.csc_matrix:
    """The measured values of `genes`, with their trustworthy zeros stored too.

    Those are left out where they are to be filled, and where calibration would count them a second time.
    """
    measured = replace(cells, counts=cells.counts[:, genes]).logged(cells.unit).tocsc()
    if test.by_gene or calibrated:
        return measured
    trusted = sp.csr_matrix(test.trustworthy_from[genes, None] <= test.cell_zeros(cells)).T
    # A sum keeps no zeros, so they ride along as a value too small to change any other.
    targets = measured + trusted * np.finfo(np.float32).tiny
    targets.data[targets.data == np.finfo(np.float32).tiny] = 0
    return targets


def _regress(
    candidates: np.ndarray,
    labels: np.ndarray,
    targets: sp.csc_matrix,
    homes: np.ndarray,
    n_predictors: int,
    workers: Workers,
) -> tuple[sp.csr_matrix, np.ndarray]:
    """Weights, targets × candidates, and intercepts. A target draws on the candidates whose label is its home."""
    predictors = np.zeros((len(homes), n_predictors), np.int32)
    weights, intercepts = np.zeros(predictors.shape, np.float32), np.zeros(len(homes), np.float32)

    def regress(some: np.ndarray) -> None:
        own = targets[:, some]
        chosen = top_predictors(by_cell, own, n_predictors)
        predictors[some, : chosen.shape[1]] = members[chosen]
        weights[some, : chosen.shape[1]], intercepts[some] = least_squares(by_gene, own, chosen)

    for home in np.unique(homes):
        members, at_home = np.flatnonzero(labels == home), np.flatnonzero(homes == home)
        by_gene = np.asfortranarray(by_cell := candidates.take(members, axis=1))
        workers.map(regress, [at_home[part] for part in slices(len(at_home), TARGETS_PER_TASK)], "Regressing")
    kept = weights.nonzero()
    return sp.csr_matrix((weights[kept], (kept[0], predictors[kept])), shape=(len(homes), len(labels))), intercepts
