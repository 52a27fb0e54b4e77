"""scISR (Tran et al. 2022): each gene with dropouts is regressed on similar genes that have none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from .._dropouts.hypergeometric import LARGE, TRAINING, ZeroTest, working_size
from .._engine.cells import Cells, unlogged
from .._engine.dataset import Dataset, Groups
from .._engine.model import IMPUTED, NOT_SELECTED, Estimate, Fit
from .._jit import kernel
from .._numerics.products import STRIP, Csr, product, rows_of
from .._numerics.sparse import row_maxima, select_columns
from .._numerics.workers import Workers, slices
from .._problems import Declined
from .subspaces import find_subspaces

MAX_PREDICTORS = 100
MIN_CELLS_TO_FIT = 10
MIN_ZEROS_TO_FILL = 3
TARGETS_PER_TASK = 256

#: Directions with less than this share of the largest variance are rounding errors of float32 values.
_NEGLIGIBLE = 1e-11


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
        known = logged_columns(cells, self.predictors)
        values = np.empty((len(cells), len(self.genes)), np.float32)
        for part in slices(len(cells), STRIP):  # few enough cells for both transpositions to stay in the cache
            np.add(product(self.weights, known[part].T).T, self.intercepts, out=values[part])
        np.minimum(values, self.ceilings, out=values)
        per_count = cells.unit if self.typical_depth is None else cells.unit * self.typical_depth / cells.depth
        return Estimate(unlogged(values, per_count))


def logged_columns(cells: Cells, genes: np.ndarray) -> np.ndarray:
    """Cells × `genes`, on the scale that scISR works on: log2(x + 1) of the input as it is, with no normalisation."""
    values = select_columns(cells.counts, np.arange(len(cells)), genes).toarray()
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
    cells = dataset.sample(LARGE)
    training = np.flatnonzero(test.classes == TRAINING)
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

    n_genes = len(status)
    var = {
        "class": test.classes,
        "subspace": subspace_names(n_genes, (training, subspaces.labels), (genes, homes)),
        "intercept": np.full(n_genes, np.nan, np.float32),
    }
    var["intercept"][genes] = intercepts
    entries = weights.tocoo()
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
    if force:
        return
    least_training, least_others = (500, 500) if test.by_gene else (2000, 100)
    advice = "Use pp.impute, or force=True to run scISR regardless, which can blur cell types and make false markers."
    if n_training <= least_training:
        raise Declined(
            f"it needs over {least_training:,} training genes (whose zeros are all trustworthy), and found "
            f"{n_training:,}. {_why_few_training_genes(test, least_training)} {advice}",
            "too few training genes",
        )
    if n_others <= least_others:
        raise Declined(
            f"it needs over {least_others} genes with zeros that may be dropouts, and found {n_others:,}. In the other "
            f"{n_training:,} tested genes, its test trusts every zero. {advice}",
            "too few genes with dropouts",
        )


def _why_few_training_genes(test: ZeroTest, least_training: int) -> str:
    n_tested = np.count_nonzero(test.tested)
    if n_tested <= least_training:
        return f"Only {n_tested:,} genes could be tested at all."
    zero_share = test.n_zeros[test.tested].mean() / test.n_cells
    return (
        f"A training gene must have clearly fewer zeros than every cell that lacks it, and few of the {n_tested:,} "
        f"tested genes do: {zero_share:.0%} of their values are zero."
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
    weights = np.zeros(predictors.shape, np.float32)
    intercepts = np.zeros(len(homes), np.float32)

    def regress(some: np.ndarray) -> None:
        some_targets = targets[:, some]
        chosen = top_predictors(by_cell, some_targets, n_predictors)
        predictors[some, : chosen.shape[1]] = members[chosen]
        weights[some, : chosen.shape[1]], intercepts[some] = least_squares(by_gene, some_targets, chosen)

    for home in np.unique(homes):
        members = np.flatnonzero(labels == home)
        at_home = np.flatnonzero(homes == home)
        by_cell = candidates.take(members, axis=1)
        by_gene = np.asfortranarray(by_cell)
        workers.map(regress, [at_home[part] for part in slices(len(at_home), TARGETS_PER_TASK)], "Regressing")
    kept = weights.nonzero()
    return sp.csr_matrix((weights[kept], (kept[0], predictors[kept])), shape=(len(homes), len(labels))), intercepts


def top_predictors(candidates: np.ndarray, targets: sp.csc_matrix, n_predictors: int) -> np.ndarray:
    """Targets × predictors: the candidates with the largest absolute Pearson correlation, best first.

    Both are cells × genes. A target counts only in the cells where it has a stored entry, which may be a zero.
    """
    chosen = np.zeros((targets.shape[1], min(n_predictors, candidates.shape[1])), np.int32)
    _choose(np.ascontiguousarray(candidates, np.float32), rows_of(targets), chosen)
    return chosen


def least_squares(candidates: np.ndarray, targets: sp.csc_matrix, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights of each target's `chosen` candidates, and its intercept.

    Where predictors are collinear or outnumber the cells, the weights are the smallest that fit. A constant gets none.
    Candidates in Fortran order are not copied.
    """
    n_targets, n_predictors = chosen.shape
    means = np.zeros((n_targets, n_predictors + 1))
    products = np.zeros((n_targets, n_predictors + 1, n_predictors + 1))
    by_gene = np.ascontiguousarray(candidates.T, np.float32)
    _moments(by_gene, rows_of(targets), chosen, means, products)
    variances, axes = np.linalg.eigh(products[:, :-1, :-1])
    variances[variances <= _NEGLIGIBLE * variances[:, -1:]] = np.inf
    weights = np.einsum("tij,tj->ti", axes, np.einsum("tij,ti->tj", axes, products[:, -1, :-1]) / variances)
    return weights, means[:, -1] - (weights * means[:, :-1]).sum(axis=1)


@kernel
def _choose(candidates: np.ndarray, targets: Csr, out: np.ndarray) -> None:
    data, cells, indptr = targets
    best = np.empty(out.shape[1], np.float32)
    scratch = np.empty((3, candidates.shape[1]), np.float32)
    for target in range(len(out)):
        entries = slice(indptr[target], indptr[target + 1])
        best[:] = -1
        scores = _scores(candidates, cells[entries], data[entries], scratch)
        for gene in range(len(scores)):
            place = len(best) - 1
            if scores[gene] > best[place]:
                while place > 0 and scores[gene] > best[place - 1]:
                    best[place], out[target, place] = best[place - 1], out[target, place - 1]
                    place -= 1
                best[place], out[target, place] = scores[gene], gene


@kernel
def _scores(candidates: np.ndarray, cells: np.ndarray, values: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Per candidate: its squared correlation with `values` over `cells`, times their sum of squares.

    Candidates are measured from their value in the first cell. That keeps float32 precise, and a constant exactly zero.
    """
    total = 0.0
    for value in values:
        total += value
    n = len(cells)
    mean = np.float32(total / n)
    origin = candidates[cells[0]]
    sums, squares, products = totals[0], totals[1], totals[2]
    totals[:] = 0
    # Four cells at a time, to load and store the totals less often. The first cell adds nothing, so it pads the end.
    for h in range(1, n, 4):
        i = h + 1 if h + 1 < n else 0
        j = h + 2 if h + 2 < n else 0
        k = h + 3 if h + 3 < n else 0
        row_a, row_b = candidates[cells[h]], candidates[cells[i]]
        row_c, row_d = candidates[cells[j]], candidates[cells[k]]
        y_a, y_b, y_c, y_d = values[h] - mean, values[i] - mean, values[j] - mean, values[k] - mean
        for gene in range(len(origin)):
            zero = origin[gene]
            a, b, c, d = row_a[gene] - zero, row_b[gene] - zero, row_c[gene] - zero, row_d[gene] - zero
            sums[gene] += a + b + c + d
            squares[gene] += a * a + b * b + c * c + d * d
            products[gene] += a * y_a + b * y_b + c * y_c + d * y_d
    share = np.float32(1 / n)
    for gene in range(len(origin)):
        spread = squares[gene] - sums[gene] * sums[gene] * share
        products[gene] = products[gene] * products[gene] / spread if spread > 0 else np.float32(0)
    return products


@kernel
def _moments(by_gene: np.ndarray, targets: Csr, chosen: np.ndarray, means: np.ndarray, products: np.ndarray) -> None:
    """Per target, in float64: the means and centred products (lower triangle) of its predictors and, last, itself."""
    data, cells, indptr = targets
    width = chosen.shape[1]
    for target in range(len(chosen)):
        rows = cells[indptr[target] : indptr[target + 1]]
        values = data[indptr[target] : indptr[target + 1]]
        n = len(rows)
        table = np.empty((width + 1, n))
        for column in range(width):
            predictor = by_gene[chosen[target, column]]
            for entry in range(n):
                table[column, entry] = predictor[rows[entry]]
        for entry in range(n):
            table[width, entry] = values[entry]
        for column in range(width + 1):
            first, excess = table[column, 0], 0.0
            for entry in range(n):
                excess += table[column, entry] - first  # so that the mean of a constant is exact
            mean = means[target, column] = first + excess / n
            for entry in range(n):
                table[column, entry] -= mean
            for other in range(column + 1):
                total = 0.0
                for entry in range(n):
                    total += table[column, entry] * table[other, entry]
                products[target, column, other] = total
