"""Correlations of the true rates: the covariance of the model's rates, over deviations that include what it misses.

Values are centred within each of the model's groups, so that a difference between batches makes no correlation. Pairs
that the factors miss, such as two genes that share a regulator with no other, are found in the residuals.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.sparse import column_sums, membership, scale_rows
from .._numerics.workers import Workers, slices, spaced
from .genes import GeneModel
from .model import FittedModel
from .placement import Placement
from .sample import exposure_of
from .shrinkage import posterior

Result = TypeVar("Result")

#: A gene's own variance is poorly known in shallow data, so its dispersion moves this far towards a usual one.
DOUBT, USUAL_DISPERSION = 0.25, 0.05
#: Random directions that sketch the correlations of all genes, which lie close to a few dozen.
SKETCH = 160
#: The cells that are evaluated at a time.
BLOCK_CELLS = 256
#: Genes without evidence are regressed on so many principal components of the rates of so many genes that have some.
N_PROGRAMMES, PROGRAMME_GENES = 24, 256
#: Options for the squared coefficient of variation that such a gene owes to those components.
WEAK_VARIANCES = np.geomspace(1e-4, 10, 11)

#: Only genes that vary much beyond the model can correlate beyond it, so only so many are compared.
MAX_GENES = 1000
#: In standard errors. Among a million pairs, chance reaches about five. From one more, a correlation counts in full.
LEAST_Z = 6.0


@dataclass(frozen=True)
class WeakGenes:
    """What the genes without evidence share with the others, as the product of `programmes` and `weights`."""

    programmes: np.ndarray  # cells × programmes, orthonormal
    weights: np.ndarray  # programmes × genes


@dataclass(frozen=True)
class Rates:
    """The model's values of some genes in some cells."""

    model: FittedModel
    cells: Placement
    workers: Workers
    weak: WeakGenes | None = None

    def with_genes(self, places: np.ndarray) -> Rates:
        weak = self.weak and replace(self.weak, weights=self.weak.weights[:, places] * (places >= 0))
        return replace(self, model=self.model.with_genes(places), weak=weak)

    def correlations(self, residual: sp.csr_matrix) -> np.ndarray:
        """`residual` is added to what the model carries."""
        result = residual.toarray().astype(np.float64)
        for part in self._standardised(lambda values: values.T @ values):
            result += part
        np.fill_diagonal(result, 1)
        return result.clip(-1, 1)

    def partners(self, residual: sp.csr_matrix, count: int, least: float, rng: np.random.Generator) -> sp.csr_matrix:
        """Genes × genes: in each row, the `count` strongest correlations with other genes that reach `least`."""
        n_all = len(self.model.genes.level)
        has_residual = residual.getnnz(axis=1) > 0
        varies = self.model.genes.evidence | has_residual
        if self.weak is not None:
            varies |= self.weak.weights.any(axis=0)
        genes = np.flatnonzero(varies)
        if not len(genes):
            return sp.csr_matrix((n_all, n_all), dtype=np.float32)
        roots = self.with_genes(genes)._roots(rng)
        # No correlation of a gene exceeds the length of its root.
        can_reach = has_residual[genes] | (np.linalg.norm(roots, axis=1) >= least)
        genes, roots = genes[can_reach], roots[can_reach]
        residual = residual[genes][:, genes]
        partners = np.zeros((len(genes), min(count, len(genes))), np.int64)
        values = np.zeros(partners.shape, np.float32)

        def search(part: slice) -> None:
            block = roots[part] @ roots.T
            added = residual[part].tocoo()
            block[added.row, added.col] += added.data
            np.fill_diagonal(block[:, part], 0)
            _strongest(block, np.float32(least), partners[part], values[part])

        self.workers.map(search, slices(len(genes), 128), "Partners")
        rows, ranks = np.nonzero(values)
        entries = values[rows, ranks].clip(-1, 1), (genes[rows], genes[partners[rows, ranks]])
        return sp.csr_matrix(entries, shape=(n_all, n_all))

    def _roots(self, rng: np.random.Generator) -> np.ndarray:
        """Genes × directions, whose product with itself is the correlations (Nyström's approximation).

        Each direction of the sketch sums some of the genes with random signs, which takes no matrix product.
        """
        n_genes = len(self.model.genes.level)
        n_directions = min(SKETCH, n_genes)
        signs = rng.choice(np.array([-1, 1], np.float32), n_genes)
        pulled = np.zeros((n_directions, n_genes))
        for part in self._standardised(lambda values: _folded(values, signs, n_directions).T @ values):
            pulled += part
        squares, rotation = np.linalg.eigh(_folded(pulled, signs, n_directions))
        real = squares > max(1e-5 * squares[-1], 1e-12)
        return pulled.T.astype(np.float32) @ (rotation[:, real] / np.sqrt(squares[real])).astype(np.float32)

    def with_weak_genes(self, signal: sp.csr_matrix) -> Rates:
        """With an estimate for the genes that the model holds flat, from the measured `signal` of all genes.

        Too little evidence to impute a gene still says something of its correlations. The regression is shrunk by
        empirical Bayes, to nothing if such genes are mostly noise.
        """
        genes = self.model.genes
        exposure, weight = self.weights
        totals = column_sums(signal)
        weak = np.flatnonzero(~genes.evidence & (genes.level > 0) & (totals > 0))
        if not (len(weak) and genes.evidence.any()):
            return self
        programmes, spectrum = self._programmes()
        counts = signal[:, weak]
        members = membership(self.group)
        means = (members @ counts).toarray() / (members @ exposure)[:, None]
        scores = (counts.T @ (programmes * weight[:, None])).T
        scores -= (members @ (programmes * (weight * exposure)[:, None])).T @ means
        noise = self.model.variance_ratio[weak] * column_sums(scale_rows(counts, weight**2)) / len(weight)
        scale = np.outer(spectrum, np.bincount(self.group, (weight * exposure) ** 2) @ means**2)
        shares = WEAK_VARIANCES[:, None, None] * scale / (WEAK_VARIANCES[:, None, None] * scale + noise + 1e-30)
        log_likelihood = (shares * scores**2 / (noise + 1e-30) + np.log(1 - shares + 1e-30)).sum(axis=1) / 2
        weights = np.zeros((len(spectrum), len(totals)), np.float32)
        weights[:, weak] = (posterior(log_likelihood)[:, None] * shares).sum(axis=0) * scores
        return replace(self, weak=WeakGenes(programmes, weights))

    def _programmes(self) -> tuple[np.ndarray, np.ndarray]:
        """The leading principal components of the model's rates, and each one's share of the variance."""
        some = self.with_genes(spaced(np.flatnonzero(self.model.genes.evidence), PROGRAMME_GENES))
        values = np.vstack(list(some._standardised(np.asarray)))
        squares, rotation = np.linalg.eigh((values.T @ values).astype(np.float64))
        kept = np.flatnonzero(squares > max(1e-4 * squares[-1], 1e-9))[-N_PROGRAMMES:]
        squares, rotation = squares[kept], rotation[:, kept]
        return values @ (rotation / np.sqrt(squares)).astype(np.float32), squares / squares.sum()

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Groups × genes, the mean rates; and the length of each gene's true deviations."""
        exposure, weight = self.weights
        n_genes = len(self.model.genes.level)

        def sums(part: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            groups, group = np.unique(self.group[part], return_inverse=True)
            by_group = np.zeros((2, len(groups), n_genes), np.float32)
            of_all = np.zeros((2, n_genes), np.float32)
            _add_moments(self.model.expected(self.cells[part]), group, exposure[part], weight[part], by_group, of_all)
            return groups, by_group, of_all

        grouped = np.zeros((2, self.group.max() + 1, n_genes))
        overall = np.zeros((2, n_genes))
        for groups, by_group, of_all in self.workers.stream(sums, slices(len(weight), BLOCK_CELLS), "Correlating"):
            grouped[:, groups] += by_group
            overall += of_all
        total, crossed = grouped
        noise, squares = overall
        mean = total / np.bincount(self.group, exposure)[:, None]
        flat = np.bincount(self.group, (weight * exposure) ** 2) @ mean**2
        modelled = np.maximum(squares - 2 * (mean * crossed).sum(axis=0) + flat, 0)
        if self.weak is not None:
            modelled += (self.weak.weights**2).sum(axis=0)
        dispersion = self.model.genes.dispersion
        if self.model.umi:
            dispersion = dispersion + DOUBT * (USUAL_DISPERSION - dispersion)
        variance = modelled + dispersion * noise
        return mean.astype(np.float32), np.sqrt(variance + 1e-30).astype(np.float32)

    @cached_property
    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's exposure and weight. A shallow cell says less than a deep one, but deep ones count alike."""
        exposure = exposure_of(self.cells.size, self.model.umi)
        return exposure, np.median(exposure) / (exposure + np.median(exposure))

    @cached_property
    def group(self) -> np.ndarray:
        return np.unique(self.cells.group, return_inverse=True)[1]

    def centre(self, values: np.ndarray, mean: np.ndarray, part: slice = slice(None)) -> np.ndarray:
        """The weighted deviations of these cells' `values` from their groups' `mean` rates, in place."""
        exposure, weight = self.weights
        _centre(values, mean.astype(np.float32, copy=False), self.group[part], exposure[part], weight[part])
        return values

    def deviations(self, part: slice = slice(None)) -> np.ndarray:
        """Cells × genes: what the model carries of the weighted deviations."""
        values = self.centre(self.model.expected(self.cells[part]), self.moments[0], part)
        if self.weak is not None:
            values += self.weak.programmes[part] @ self.weak.weights
        return values

    def _standardised(self, function: Callable[[np.ndarray], Result]) -> Iterator[Result]:
        """`function` of each block of cells' deviations, which are scaled so that their products are correlations."""
        scale = 1 / self.moments[1]

        def of_block(part: slice) -> Result:
            values = self.deviations(part)
            values *= scale
            return function(values)

        return self.workers.stream(of_block, slices(len(self.cells), BLOCK_CELLS), "Correlating")


def overdispersed_genes(genes: GeneModel, exposure: float) -> np.ndarray:
    """Per gene: is it among the most overdispersed of those common enough to reach LEAST_Z. `exposure` is the total."""
    dispersion = np.where(genes.level * exposure > LEAST_Z**2 * (1 + genes.dispersion), genes.dispersion, 0)
    chosen = np.zeros(len(dispersion), bool)
    chosen[np.argsort(-dispersion, kind="stable")[:MAX_GENES]] = True
    return chosen & (dispersion > 0)


def residual_correlations(rates: Rates, signal: sp.csr_matrix) -> sp.csr_matrix:
    """Genes × genes: what the measured `signal` adds to the model's correlations, where that is beyond chance."""
    exposure, weight = rates.weights
    measured = signal.toarray()
    members = membership(rates.group)
    counting_noise = weight**2 @ measured if rates.model.umi else 0
    rates.centre(measured, members @ measured / (members @ exposure)[:, None])
    residuals = np.empty_like(measured)
    rates.moments  # noqa: B018  (worked out once, before the threads need it)
    parts = slices(len(measured), 4 * BLOCK_CELLS)
    rates.workers.map(lambda part: np.subtract(measured[part], rates.deviations(part), out=residuals[part]), parts)
    # Among some of the cells, a gene can vary more than its dispersion in all of them says.
    variance = np.maximum(rates.moments[1] ** 2, np.einsum("ij,ij->j", measured, measured) - counting_noise)
    covariance = _gram(residuals, rates.workers)
    # The noise is taken from the products themselves, so that a few outlying cells cannot make a pair.
    squares = np.square(residuals, out=residuals)
    z = np.abs(covariance) / np.sqrt(_gram(squares, rates.workers) + 1e-30)
    real = np.clip(z - LEAST_Z, 0, 1)
    np.fill_diagonal(real, 0)
    return sp.csr_matrix(covariance * real / np.sqrt(variance) / np.sqrt(variance)[:, None])


def _gram(values: np.ndarray, workers: Workers) -> np.ndarray:
    """values.T @ values."""
    total = np.zeros((values.shape[1],) * 2, np.float32)
    for part in workers.stream(lambda rows: values[rows].T @ values[rows], slices(len(values), 2048)):
        total += part
    return total


@kernel
def _add_moments(
    values: np.ndarray,
    group: np.ndarray,
    exposure: np.ndarray,
    weight: np.ndarray,
    by_group: np.ndarray,
    overall: np.ndarray,
) -> None:
    """Sums the values and weight² × exposure × them by group, and weight² × them and their squares overall."""
    for cell in range(len(values)):
        row = values[cell]
        squared = np.float32(weight[cell] ** 2)
        total, crossed = by_group[0, group[cell]], by_group[1, group[cell]]
        noise, squares = overall[0], overall[1]
        cell_exposure = exposure[cell]
        for gene in range(len(row)):
            weighted = squared * row[gene]
            total[gene] += row[gene]
            crossed[gene] += weighted * cell_exposure
            noise[gene] += weighted
            squares[gene] += weighted * row[gene]


@kernel
def _centre(values: np.ndarray, mean: np.ndarray, group: np.ndarray, exposure: np.ndarray, weight: np.ndarray) -> None:
    for cell in range(len(values)):
        row, rates = values[cell], mean[group[cell]]
        cell_exposure, cell_weight = exposure[cell], weight[cell]
        for gene in range(len(row)):
            row[gene] = (row[gene] - cell_exposure * rates[gene]) * cell_weight


@kernel
def _folded(values: np.ndarray, signs: np.ndarray, width: int) -> np.ndarray:
    """Rows × `width`: the sums of the signed columns whose numbers are equal modulo the width."""
    sums = np.zeros((len(values), width), values.dtype)
    for row in range(len(values)):
        total = sums[row]
        for first in range(0, len(signs), width):
            part, part_signs = values[row, first : first + width], signs[first : first + width]
            for column in range(len(part)):
                total[column] += part[column] * part_signs[column]
    return sums


@kernel
def _strongest(block: np.ndarray, least: np.float32, columns: np.ndarray, values: np.ndarray) -> None:
    """Writes each row's entries of the largest size, if they reach `least`. `values` must start as zeros."""
    last = values.shape[1] - 1
    for row in range(len(block)):
        entries, best, best_columns = block[row], values[row], columns[row]
        bound = least
        for column in range(len(entries)):
            size = abs(entries[column])
            if size >= bound:
                at = last
                while at > 0 and abs(best[at - 1]) < size:
                    best[at], best_columns[at] = best[at - 1], best_columns[at - 1]
                    at -= 1
                best[at], best_columns[at] = entries[column], column
                bound = max(least, abs(best[last]))
