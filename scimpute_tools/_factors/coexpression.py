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

from .._numerics.sparse import column_sums, membership, scale_rows
from .._numerics.workers import Workers, slices, spaced
from .genes import GeneModel
from .model import FactorModel
from .refinement import Placement
from .sample import exposure_of
from .shrinkage import posterior

Result = TypeVar("Result")

#: A gene's own variance is poorly known in shallow data, so its dispersion moves this far towards a usual one.
DOUBT, USUAL_DISPERSION = 0.25, 0.05
#: Random directions that sketch the correlations of all genes, which lie close to a few dozen.
SKETCH = 192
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

    model: FactorModel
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
        n_all, varies = len(self.model.genes.level), self.model.genes.evidence | (residual.getnnz(axis=1) > 0)
        varying = np.flatnonzero(varies | (self.weak is not None and self.weak.weights.any(axis=0)))
        if not len(varying):
            return sp.csr_matrix((n_all, n_all), dtype=np.float32)
        roots, n_genes = self.with_genes(varying)._roots(rng), len(varying)
        count, residual = min(count, n_genes), residual[varying][:, varying]

        def strongest(part: slice) -> sp.csr_matrix:
            block = roots[part] @ roots.T
            added = residual[part].tocoo()
            block[added.row, added.col] += added.data
            np.fill_diagonal(block[:, part], 0)
            chosen = np.sort(np.argpartition(np.abs(block), -count, axis=1)[:, -count:], axis=1)
            values = np.take_along_axis(block, chosen, axis=1).clip(-1, 1)
            values *= np.abs(values) >= least
            return sp.csr_matrix((values.ravel(), chosen.ravel(), np.arange(len(block) + 1) * count), shape=block.shape)

        found = sp.vstack(self.workers.map(strongest, slices(n_genes, 128), "Partners"), format="csr")
        found.eliminate_zeros()
        entries = found.tocoo()
        return sp.csr_matrix((entries.data, (varying[entries.row], varying[entries.col])), shape=(n_all, n_all))

    def _roots(self, rng: np.random.Generator) -> np.ndarray:
        """Genes × directions, whose product with itself is the correlations (Nyström's approximation)."""
        n_genes = len(self.model.genes.level)
        probe = np.linalg.qr(rng.standard_normal((n_genes, min(SKETCH, n_genes)), np.float32))[0]
        pulled = np.zeros(probe.shape)
        for part in self._standardised(lambda values: values.T @ (values @ probe)):
            pulled += part
        squares, rotation = np.linalg.eigh(probe.T @ pulled)
        real = squares > max(1e-5 * squares[-1], 1e-12)
        return (pulled @ (rotation[:, real] / np.sqrt(squares[real]))).astype(np.float32)

    def with_weak_genes(self, signal: sp.csr_matrix) -> Rates:
        """With an estimate for the genes that the model holds flat, from the measured `signal` of all genes.

        Too little evidence to impute a gene still says something of its correlations. The regression is shrunk by
        empirical Bayes, to nothing if such genes are mostly noise.
        """
        genes, (exposure, weight) = self.model.genes, self.weights
        totals = column_sums(signal)
        weak = np.flatnonzero(~genes.evidence & (genes.level > 0) & (totals > 0))
        if not (len(weak) and genes.evidence.any()):
            return self
        programmes, spectrum = self._programmes()
        counts, members = signal[:, weak], membership(self.group)
        means = (members @ counts).toarray() / (members @ exposure)[:, None]
        scores = (counts.T @ (programmes * weight[:, None])).T
        scores -= (members @ (programmes * (weight * exposure)[:, None])).T @ means
        noise = (self.model.umi + genes.dispersion[weak]) * column_sums(scale_rows(counts, weight**2)) / len(weight)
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
        (exposure, weight), n_genes = self.weights, len(self.model.genes.level)

        def sums(part: slice) -> tuple[np.ndarray, ...]:
            values, squared = self.model.expected(self.cells[part]), weight[part] ** 2
            groups, local = np.unique(self.group[part], return_inverse=True)
            members = membership(local)
            by_group = np.array([members @ values, members.multiply(squared * exposure[part]).tocsr() @ values])
            return groups, by_group, np.array([squared @ values, squared @ np.square(values)])

        grouped, overall = np.zeros((2, self.group.max() + 1, n_genes)), np.zeros((2, n_genes))
        for groups, by_group, of_all in self.workers.stream(sums, slices(len(weight), 512), "Correlating"):
            grouped[:, groups] += by_group
            overall += of_all
        (total, crossed), (noise, squares) = grouped, overall
        mean = total / np.bincount(self.group, exposure)[:, None]
        flat = np.bincount(self.group, (weight * exposure) ** 2) @ mean**2
        modelled = np.maximum(squares - 2 * (mean * crossed).sum(axis=0) + flat, 0)
        modelled += 0 if self.weak is None else (self.weak.weights**2).sum(axis=0)
        phi = self.model.genes.dispersion
        variance = modelled + (phi + DOUBT * (USUAL_DISPERSION - phi) * self.model.umi) * noise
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
        values -= exposure[part, None] * mean[self.group[part]]
        values *= weight[part, None]
        return values

    def deviations(self, part: slice = slice(None)) -> np.ndarray:
        """Cells × genes: what the model carries of the weighted deviations."""
        values = self.centre(self.model.expected(self.cells[part]), self.moments[0], part)
        if self.weak is not None:
            values += self.weak.programmes[part] @ self.weak.weights
        return values

    def _standardised(self, function: Callable[[np.ndarray], Result]) -> Iterator[Result]:
        """`function` of each block of cells' deviations, which are scaled so that their products are correlations."""
        deviation = self.moments[1]

        def of_block(part: slice) -> Result:
            return function(self.deviations(part) / deviation)

        return self.workers.stream(of_block, slices(len(self.cells), 512), "Correlating")


def overdispersed_genes(genes: GeneModel, exposure: float) -> np.ndarray:
    """Per gene: is it among the most overdispersed of those common enough to reach LEAST_Z. `exposure` is the total."""
    dispersion = genes.dispersion * (genes.level * exposure > LEAST_Z**2 * (1 + genes.dispersion))
    chosen = np.zeros(len(dispersion), bool)
    chosen[np.argsort(-dispersion, kind="stable")[:MAX_GENES]] = True
    return chosen & (dispersion > 0)


def residual_correlations(rates: Rates, signal: sp.csr_matrix) -> sp.csr_matrix:
    """Genes × genes: what the measured `signal` adds to the model's correlations, where that is beyond chance."""
    (exposure, weight), measured, members = rates.weights, signal.toarray(), membership(rates.group)
    counting_noise = weight**2 @ measured * rates.model.umi
    rates.centre(measured, members @ measured / (members @ exposure)[:, None])
    residuals = measured - rates.deviations()
    # Among some of the cells, a gene can vary more than its dispersion in all of them says.
    variance = np.maximum(rates.moments[1] ** 2, np.einsum("ij,ij->j", measured, measured) - counting_noise)
    covariance = residuals.T @ residuals
    # The noise is taken from the products themselves, so that a few outlying cells cannot make a pair.
    squares = np.square(residuals, out=residuals)
    z = np.abs(covariance) / np.sqrt(squares.T @ squares + 1e-30)
    real = np.clip(z - LEAST_Z, 0, 1)
    np.fill_diagonal(real, 0)
    return sp.csr_matrix(covariance * real / np.sqrt(variance) / np.sqrt(variance)[:, None])
