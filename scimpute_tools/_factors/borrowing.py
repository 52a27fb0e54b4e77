"""Deciding, gene by gene, how far a reference is believed beside the cells' own model.

The two expectations are stacked (Wolpert 1992): a rate is their weighted mean, and the weight is the one that best
foretells counts that neither has seen. The reference has seen none of these. What the own model gains by having seen
them is its degrees of freedom (Akaike 1973), which are taken off, so that it need not be fitted twice.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Dataset
from .._jit import kernel
from .._numerics.elementary import log
from .._numerics.products import rows_of
from .._numerics.sparse import add_rows, column_sums, membership
from .._numerics.workers import slices, spaced
from .genes import GeneModel
from .groups import shrunk_ratios
from .model import FactorModel, Parameters
from .prior import Prior, WithPrior, with_prior
from .sample import MIN_CELLS, Signal, exposure_of
from .shrinkage import posterior
from .transfer import Clusters, ClusterTotals, unlikely_clusters

#: The cells in which the two models are compared.
SAMPLE_CELLS = 5000
WEIGHTS = np.array([0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 1], np.float32)
#: A gene for which the cells give no evidence takes the reference's only with at least this weight.
LEAST_WEIGHT = 0.3
#: A gene that no cell detects is still estimated if the reference expects fewer molecules than this in all of them.
UNSEEN_MOLECULES = 3.0


class _Block(NamedTuple):
    """What the two models expect of some cells, with the groups' effects of the own model."""

    values: sp.csr_matrix
    own: np.ndarray  # at the non-zero values
    borrowed: np.ndarray


@dataclass(frozen=True)
class _Comparison:
    """Both models beside the counts of a sample. Its cells lie in clusters."""

    rows: np.ndarray
    cluster: np.ndarray  # per cell
    blocks: list[_Block]
    own_totals: np.ndarray  # clusters × genes
    borrowed_totals: np.ndarray
    unmixed: ClusterTotals  # with the reference as it stands, for finding the cells that are unlike it


def with_reference(own: FactorModel, reference: FactorModel, dataset: Dataset, is_new_batch: np.ndarray) -> WithPrior:
    """Both models know all cells. `is_new_batch` says of each group that its shifts from the reference are no fault."""
    rows = spaced(dataset.rows, SAMPLE_CELLS)
    clusters = Clusters.of(own.known[rows], is_new_batch, own.umi, dataset.rng())
    compared = _compared(own, reference, rows, clusters, dataset)
    is_unlikely = unlikely_clusters(compared.unmixed, clusters, own.known.group[rows], reference.genes.is_known)
    is_unlike = is_unlikely[clusters.of_cells(own.known, is_new_batch)] & own.usable

    kinds = membership(is_unlikely.astype(np.int64), 2)
    kind = is_unlikely[compared.cluster].astype(np.int64)
    n_cells = np.bincount(kind, minlength=2)
    observed = _observed(compared.blocks, kind)
    borrowed = kinds @ compared.borrowed_totals
    # The reference's levels are shifted to those of the cells that are like it, if there are enough.
    telling = slice(1) if n_cells[0] >= MIN_CELLS else slice(2)
    noise = own.variance_ratio + np.float32(1e-3)
    ratio = shrunk_ratios(observed[telling].sum(axis=0), borrowed[telling].sum(axis=0), noise)

    exposure = exposure_of(own.known.size[rows], own.umi)
    rare_level = _levels_of_rare_genes(own, reference, borrowed.sum(axis=0), ratio, exposure.sum(), dataset)
    own_totals = kinds @ compared.own_totals + np.outer(np.bincount(kind, exposure, 2), rare_level)
    fits = _log_likelihoods(compared.blocks, kind, exposure, rare_level, ratio)
    fits -= np.multiply.outer(own_totals, 1 - WEIGHTS) + np.multiply.outer(borrowed * ratio, WEIGHTS)
    fits /= noise[:, None]
    optimism = np.outer(n_cells / len(dataset), _freedom(own, dataset.rows))
    fits -= np.multiply.outer(optimism, 1 - WEIGHTS)

    is_shared = (reference.genes.level > 0) & (own.genes.level + rare_level > 0)
    weights = np.array([_weights(each, own.genes, reference.genes, is_shared) for each in fits], np.float32)
    shifted = _shifted(reference, ratio)
    genes, weights = _joined_genes(own.genes, rare_level, shifted.genes, weights, n_cells)
    return with_prior(replace(own, genes=genes), Prior(shifted, reference.known, is_unlike, weights))


def _shifted(reference: FactorModel, ratio: np.ndarray) -> Parameters:
    """The reference at the cells' levels, and for their sizes, which its own may count over other genes."""
    if reference.umi:
        ratio = ratio * np.float32(reference.size_factor)
    genes = replace(reference.genes, level=reference.genes.level * ratio, off_below=reference.genes.off_below * ratio)
    return replace(reference.pooled().without_cells(), genes=genes, size_factor=1.0)


def _compared(
    own: FactorModel, reference: FactorModel, rows: np.ndarray, clusters: Clusters, dataset: Dataset
) -> _Comparison:
    shape = len(clusters), len(own.genes.level)
    pooled = reference.pooled()

    def of_chunk(chunk: slice) -> tuple[np.ndarray, list[_Block]]:
        totals, blocks = np.zeros((3, *shape), np.float32), []
        cells = dataset.take(rows[chunk])
        values = Signal.of(cells, own.known.size[cells.rows], own.umi).values
        for part in slices(len(cells), 128):
            ours, theirs = own.known[cells.rows[part]], reference.known[cells.rows[part]]
            cluster, measured = clusters.nearest[chunk][part], values[part]
            borrowed = pooled.rates(theirs)
            unmixed = borrowed
            if reference.effects.table.nnz:
                unmixed = borrowed.copy()
                reference.effects.apply(unmixed, theirs)
            exposure = exposure_of(theirs.size, own.umi)
            totals[0] += (clusters.members[:, chunk][:, part] @ sp.diags(exposure)) @ unmixed
            own.effects.apply(borrowed, ours)
            at_values = _summed(borrowed, exposure, cluster, totals[1], measured)
            blocks.append(
                _Block(
                    measured,
                    _summed(own.rates(ours), exposure_of(ours.size, own.umi), cluster, totals[2], measured),
                    at_values,
                )
            )
        return totals, blocks

    totals, blocks = np.zeros((3, *shape), np.float32), []
    for found, more in dataset.workers.stream(of_chunk, slices(len(rows), 1024), "Comparing"):
        totals += found
        blocks += more
    values = sp.vstack([block.values for block in blocks], format="csr")
    unmixed = ClusterTotals.of(clusters, values, totals[0])
    return _Comparison(rows, clusters.nearest, blocks, totals[2], totals[1], unmixed)


def _summed(
    rates: np.ndarray, exposure: np.ndarray, cluster: np.ndarray, totals: np.ndarray, values: sp.csr_matrix
) -> np.ndarray:
    """Adds the cells' expectations to their clusters' `totals`, and returns those at the non-zero `values`."""
    add_rows(rates, exposure, cluster, totals)
    return _at_entries(rates, exposure, values.indices, values.indptr)


@kernel
def _at_entries(rates: np.ndarray, exposure: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    found = np.empty(len(indices), np.float32)
    for cell in range(len(rates)):
        row = rates[cell]
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            found[entry] = row[np.uint32(indices[entry])] * exposure[cell]
    return found


def _parts(blocks: list[_Block]) -> list[slice]:
    ends = np.cumsum([block.values.shape[0] for block in blocks]).tolist()
    return list(map(slice, [0, *ends], ends))


def _observed(blocks: list[_Block], kind: np.ndarray) -> np.ndarray:
    values = sp.vstack([block.values for block in blocks], format="csr")
    return np.array([column_sums(values[kind == each]) for each in range(2)], np.float32)


def _levels_of_rare_genes(
    own: FactorModel, reference: FactorModel, expected: np.ndarray, ratio: np.ndarray, exposure: float, dataset: Dataset
) -> np.ndarray:
    """The reference's mean rate in these cells, for genes that are too rare in them to have a level of their own."""
    is_estimated = (dataset.cells_per_gene > 0) | may_be_unseen(reference.genes, expected, own.umi)
    return np.where((own.genes.level == 0) & is_estimated, expected * ratio / exposure, 0).astype(np.float32)


def may_be_unseen(genes: GeneModel, expected: np.ndarray, umi: bool) -> np.ndarray:
    """Whether a gene that no cell detects is estimated all the same. `expected` is its total by the reference."""
    # A logarithm of reads is about so high when it is measured, which makes a total of them a number of detections.
    return genes.evidence & (expected < UNSEEN_MOLECULES * (1 if umi else 5))


def _log_likelihoods(
    blocks: list[_Block], kind: np.ndarray, exposure: np.ndarray, rare_level: np.ndarray, ratio: np.ndarray
) -> np.ndarray:
    """Kinds of cells × genes × WEIGHTS: the part of Poisson's that the non-zero values give."""
    sums = np.zeros((2, len(ratio), len(WEIGHTS)), np.float32)
    for block, part in zip(blocks, _parts(blocks), strict=True):
        _add_logs(
            *rows_of(block.values), block.own, block.borrowed, kind[part], exposure[part], rare_level, ratio, sums
        )
    return sums


@kernel
def _add_logs(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    own: np.ndarray,
    borrowed: np.ndarray,
    kind: np.ndarray,
    exposure: np.ndarray,
    rare_level: np.ndarray,
    ratio: np.ndarray,
    sums: np.ndarray,
) -> None:
    for cell in range(len(kind)):
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene = indices[entry]
            ours = own[entry] + rare_level[gene] * exposure[cell] + np.float32(1e-6)
            # Relative to the own model, so that the sums stay small enough for float32.
            change = (borrowed[entry] * ratio[gene] + np.float32(1e-6)) / ours - np.float32(1)
            row, value = sums[kind[cell], gene], data[entry]
            for option in range(len(row)):
                row[option] += value * log(max(np.float32(1) + WEIGHTS[option] * change, np.float32(1e-6)))


def _freedom(own: FactorModel, rows: np.ndarray) -> np.ndarray:
    """Per gene, the effective number of its global loadings."""
    placed, genes = own.known[spaced(rows, SAMPLE_CELLS)], own.genes
    exposure = exposure_of(placed.size, own.umi) * (len(rows) / len(placed))
    centred = placed.factors - np.average(placed.factors, axis=0, weights=exposure)
    information = np.linalg.eigvalsh((centred.T * exposure) @ centred).clip(0)
    signal = np.outer(genes.prior_variance * (genes.level if own.umi else 1), information)
    return (signal / (1 + signal)).sum(axis=1) * genes.evidence


def _weights(fits: np.ndarray, ours: GeneModel, theirs: GeneModel, is_shared: np.ndarray) -> np.ndarray:
    """Each gene's posterior mean. Its prior is learned from the genes that have evidence in the same models."""
    weights = np.zeros(len(fits), np.float32)
    category = 2 * ours.evidence + theirs.evidence
    for each in np.unique(category[is_shared]):
        genes = np.flatnonzero(is_shared & (category == each))
        weights[genes] = WEIGHTS @ posterior(fits[genes].T)
    return weights


def _joined_genes(
    ours: GeneModel,
    rare_level: np.ndarray,
    theirs: GeneModel,
    weights: np.ndarray,
    n_cells: np.ndarray,
) -> tuple[GeneModel, np.ndarray]:
    """The genes of the mixed model, and the weights that are kept. A gene without evidence must stay flat."""
    weight = (n_cells / n_cells.sum()).astype(np.float32) @ weights
    is_added = ~ours.evidence & theirs.evidence & (weight >= LEAST_WEIGHT)
    evidence = ours.evidence | is_added
    is_mixed = evidence | ~theirs.evidence
    weight *= is_mixed
    level = ours.level + rare_level
    # Where one part is flat, it only lifts the rates, so the threshold is lifted with them.
    own_limit = np.where(ours.evidence, ours.off_below, level)
    their_limit = np.where(theirs.evidence, theirs.off_below, theirs.level)
    joined = replace(
        ours,
        level=level,
        dispersion=np.where(rare_level > 0, theirs.dispersion, ours.dispersion),
        usual_count=np.where(is_added, theirs.usual_count, ours.usual_count),
        off_below=((1 - weight) * own_limit + weight * their_limit) * evidence,
        evidence=evidence,
        reliability=np.maximum(ours.reliability, weight * theirs.reliability) * evidence,
    )
    return joined, weights * is_mixed
