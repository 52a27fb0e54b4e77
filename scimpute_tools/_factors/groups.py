"""Each group's own levels: of a gene in all its cells, and in the kinds of cells where the gene differs from that.

The smallest compartments are the leaves of a tree. For each group and gene, a branch gets a level of its own if it
differs from the rest beyond chance. The rest shares one level, which is shrunk towards the common one.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.cluster import hierarchy

from .._engine.dataset import Dataset
from .._engine.matrix import block_rows
from .._jit import kernel
from .._numerics.kmeans import nearest_centre
from .._numerics.products import rows_of, sparse_product
from .._numerics.sparse import add_rows, averaging, membership
from .._numerics.workers import slices, spaced
from .compartments import Division, divided, factors_in, members_of
from .effects import GroupEffects
from .lacking import lacking_shares, share_log_likelihoods, with_lacking
from .landmarks import fit_landmarks
from .model import FactorModel, FittedModel
from .placement import Placement
from .refinement import ROOT, leaves_of
from .sample import Signal, exposure_of
from .shrinkage import learned_prior, share_likelihoods, trusted_share

#: Groups' effects are located in kinds of about this many cells, or in about this many kinds.
STATE_CELLS, MAX_STATES = 150, 64
STATE_LANDMARKS = 6
#: Of a group's level over the common one.
RATIO_VARIANCES = np.array([1e-4, 0.01, 0.06, 0.4, 3])
#: A branch differs from the rest if its deviance exceeds this, plus twice the log of the number of branches tried.
BRANCH_DEVIANCE = 8.0
#: Of the ratio by which the model misses a gene in one leaf, in all groups alike.
MISFIT_VARIANCE = 0.05
#: The most branches with a level of their own, for one group and gene.
MAX_BRANCHES = 4
#: Smaller effects are not stored.
NEGLIGIBLE = 0.02
#: Groups are taken together until they have this many cells, or this many strata.
CHUNK_CELLS, CHUNK_STRATA = 500, 200
#: Totals of up to this many bytes are kept between the two passes.
KEPT_BYTES = 2**28
#: A gene's deviances are worked out if their cheap approximation reaches this share of the limit.
_SCREEN = np.float32(0.8)


@dataclass(frozen=True)
class Tree:
    """The smallest compartments, joined by their similarity."""

    leaves: np.ndarray  # their numbers, in the tree's order
    leaf_of: np.ndarray  # per cell, a position among the leaves
    branches: np.ndarray  # the first and the end position of each branch


@dataclass(frozen=True)
class Totals:
    """Of the strata of some groups: their cells in one leaf. Strata are sorted by group, and then by leaf."""

    group: np.ndarray
    leaf: np.ndarray
    observed: np.ndarray  # strata × genes
    expected: np.ndarray

    def by_group(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Groups × genes, observed and expected, in units that have Poisson's variance."""
        groups = membership(np.unique(self.group, return_inverse=True)[1])
        return groups @ self.observed / noise, groups @ self.expected / noise


@dataclass(frozen=True)
class Common:
    """The estimates from all groups together, against which each is tested."""

    noise: np.ndarray  # per gene: a total's variance over its mean
    calibration: np.ndarray  # leaves × genes
    lacking: np.ndarray  # per gene: the share of groups that lack it
    others: np.ndarray  # per group: the share of its chance variance that the calibration leaves
    branches: np.ndarray
    threshold: float  # of a branch's deviance


def with_states(model: FactorModel, placed: Placement, dataset: Dataset) -> tuple[FactorModel, Placement]:
    """With the smallest compartments divided once more, into ones that only locate the groups' effects."""
    state_cells = max(STATE_CELLS, len(placed) / MAX_STATES)
    leaves = leaves_of(model.compartments).tolist() or [ROOT]
    large = [number for number in leaves if len(members_of(placed, number)[0]) >= 2 * state_cells]

    def division(number: int) -> Division:
        cells = members_of(placed, number)[0]
        n_states = int(len(cells) / state_cells)
        some = factors_in(model, placed, number, spaced(cells, 3000))
        return Division(fit_landmarks(some, min(STATE_LANDMARKS * n_states, len(some) // 4), dataset.rng()), n_states)

    plan = dict(zip(large, dataset.workers.map(division, large), strict=True))
    return divided(model, placed, plan, dataset.workers)


def refine_groups(model: FittedModel, dataset: Dataset, among_themselves: bool = True) -> FittedModel:
    """`model` with effects for the groups of the dataset's cells, all of which it knows."""
    known = model.known
    placed = known if len(known) == len(dataset) else known[np.searchsorted(known.rows, dataset.rows)]
    return replace(model, effects=fit_effects(model, placed, dataset, among_themselves))


def fit_effects(model: FactorModel, placed: Placement, dataset: Dataset, among_themselves: bool = True) -> GroupEffects:
    """The model's effects, plus those of the groups of the dataset's cells, which are the `placed` ones.

    `among_themselves`, groups are compared with each other, so that what the model misses in all is no group's effect.
    """
    workers = dataset.workers
    some = spaced(placed.factors, 3000)
    tree, pool_centres = workers.both(
        partial(_tree_of, model, placed), partial(fit_landmarks, some, min(128, 1 + len(some) // 4), dataset.rng())
    )
    chunks = _chunks(placed.group, tree.leaf_of)
    noise = model.variance_ratio + np.float32(1e-3)

    def totals_of(cells: np.ndarray) -> Totals:
        return _totals(model, placed[cells], tree.leaf_of[cells], pool_centres, dataset)

    def first_pass(cells: np.ndarray) -> tuple[Totals, np.ndarray]:
        totals = totals_of(cells)
        return totals, share_log_likelihoods(*totals.by_group(noise))

    n_strata = len(np.unique(placed.group.astype(np.int64) * len(tree.leaves) + tree.leaf_of))
    kept = workers.map(first_pass, chunks, "Groups") if 8 * n_strata * len(noise) < KEPT_BYTES else None
    passed = kept or workers.stream(first_pass, chunks, "Groups")
    calibration, likelihoods = _in_common(passed, len(tree.leaves), noise)
    lacking = lacking_shares(likelihoods, np.ravel((model.effects.table == -1).sum(axis=1)))
    others = np.ones(model.effects.n_groups, np.float32)
    if among_themselves:
        # A group is part of the total that it is compared with, so it differs from it less by chance.
        exposure = np.bincount(placed.group, exposure_of(placed.size, model.umi), len(others))
        others = np.maximum(1 - exposure / exposure.sum(), 0.5).astype(np.float32)
    else:
        calibration[:] = 1
    threshold = BRANCH_DEVIANCE + 2 * np.log(max(len(tree.branches), 1) * len(np.unique(placed.group)))
    common = Common(noise, calibration, lacking, others, tree.branches, threshold)

    def effects_of(number: int) -> sp.coo_matrix:
        totals = kept[number][0] if kept else totals_of(chunks[number])
        return _effects(totals, common, tree.leaves + 1, model.effects.table.shape)

    parts = workers.map(effects_of, range(len(chunks)), "Groups")
    data, genes, columns = (np.concatenate([getattr(part, name) for part in parts]) for name in ("data", "row", "col"))
    found = sp.csr_matrix((data, (genes, columns)), shape=parts[0].shape)
    return replace(model.effects, table=model.effects.table + found)


def _tree_of(model: FactorModel, placed: Placement) -> Tree:
    leaves, leaf_of = np.unique(_main_leaves(model, placed), return_inverse=True)
    if len(leaves) == 1:
        return Tree(leaves, leaf_of, np.empty((0, 2), np.int64))
    linkage = hierarchy.ward(averaging(leaf_of) @ placed.factors)
    order = hierarchy.leaves_list(linkage)
    position = np.argsort(order)
    spans = [(at, at + 1) for at in position.tolist()]
    for left, right in linkage[:-1, :2].astype(int).tolist():
        spans.append((min(spans[left][0], spans[right][0]), max(spans[left][1], spans[right][1])))
    return Tree(leaves[order], position[leaf_of], np.array(spans))


def _main_leaves(model: FactorModel, placed: Placement) -> np.ndarray:
    """For each cell, the smallest compartment in which it has its largest membership; or ROOT."""
    is_leaf = np.zeros(len(model.compartments), bool)
    is_leaf[leaves_of(model.compartments)] = True
    return _largest_entries(*rows_of(placed.memberships), is_leaf)


@kernel
def _largest_entries(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, is_allowed: np.ndarray) -> np.ndarray:
    columns = np.full(len(indptr) - 1, ROOT)
    for row in range(len(columns)):
        largest = np.float32(0)
        for entry in range(indptr[row], indptr[row + 1]):
            if is_allowed[indices[entry]] and data[entry] > largest:
                largest = data[entry]
                columns[row] = indices[entry]
    return columns


def _chunks(group: np.ndarray, leaf: np.ndarray) -> list[np.ndarray]:
    """The cells of one group or of several small ones at a time, each in rising order."""
    n_leaves = leaf.max() + 1
    n_cells = np.bincount(group)
    n_strata = np.bincount(np.unique(group.astype(np.int64) * n_leaves + leaf) // n_leaves)
    chunk_of_group = np.zeros(len(n_cells), np.int64)
    chunk = 0
    load = 0.0
    for number, weight in enumerate(np.maximum(n_cells / CHUNK_CELLS, n_strata / CHUNK_STRATA).tolist()):
        if load >= 1 and weight:
            chunk += 1
            load = 0.0
        load += weight
        chunk_of_group[number] = chunk
    chunk_of = chunk_of_group[group]
    return np.split(np.argsort(chunk_of, kind="stable"), np.cumsum(np.bincount(chunk_of))[:-1])


def _totals(
    model: FactorModel, placed: Placement, leaf: np.ndarray, pool_centres: np.ndarray, dataset: Dataset
) -> Totals:
    n_leaves = leaf.max() + 1
    n_genes = len(model.genes.level)
    strata, stratum = np.unique(placed.group.astype(np.int64) * n_leaves + leaf, return_inverse=True)
    observed = np.zeros((len(strata), n_genes), np.float32)
    for part in slices(len(placed), 16 * block_rows(n_genes)):
        signal = Signal.of(dataset.take(placed.rows[part]), placed.size[part], model.umi)
        sparse_product(membership(stratum[part], len(strata)), signal.values, add_to=observed)
    # The similar cells of a stratum are pooled, and the model is evaluated once at their mean.
    nearest = nearest_centre(placed.factors, pool_centres)
    _, first, pool = np.unique(stratum * len(pool_centres) + nearest, return_index=True, return_inverse=True)
    exposure = exposure_of(placed.size, model.umi)
    expected = model.totals(placed.averaged(pool, exposure), np.bincount(pool, exposure), stratum[first])
    return Totals(strata // n_leaves, strata % n_leaves, observed, expected)


def _in_common(
    chunks: Iterable[tuple[Totals, np.ndarray]], n_leaves: int, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Leaves × genes: what all groups together hold, over what the model expects. And the summed log-likelihoods."""
    observed, expected = np.zeros((2, n_leaves, len(noise)), np.float32)
    likelihoods = np.zeros((1, len(noise)))
    for totals, in_chunk in chunks:
        ones = np.ones(len(totals.leaf), np.float32)
        add_rows(totals.observed, ones, totals.leaf, observed)
        add_rows(totals.expected, ones, totals.leaf, expected)
        likelihoods = likelihoods + in_chunk
    prior = noise / np.float32(MISFIT_VARIANCE)
    return (observed + prior) / (expected + prior), likelihoods


def _effects(totals: Totals, common: Common, column_of: np.ndarray, shape: tuple[int, int]) -> sp.coo_matrix:
    """As `GroupEffects.table` has them. `column_of` is each leaf's column among those of one group."""
    # The cells that lack a gene can form leaves of their own, whose calibration would hide that.
    noise, others = common.noise, common.others
    uncalibrated = totals.by_group(noise)
    np.multiply(totals.expected, common.calibration[totals.leaf], out=totals.expected)
    groups, starts = np.unique(totals.group, return_index=True)
    observed, expected = np.zeros((2, len(groups), shape[0]), np.float32)
    found: list[tuple[np.ndarray, ...]] = []
    for at, part in enumerate(map(slice, starts, [*starts[1:], None])):
        spans = np.unique(np.searchsorted(totals.leaf[part], common.branches), axis=0)
        spans = spans[(spans[:, 1] > spans[:, 0]) & (spans[:, 1] - spans[:, 0] < len(totals.leaf[part]))]
        limit = (common.threshold * others[groups[at]] * noise).astype(np.float32)
        strata, genes, ratios = _split_off(
            totals.observed[part], totals.expected[part], spans, limit, observed[at], expected[at]
        )
        found.append((np.full(len(genes), at), column_of[totals.leaf[part][strata]], genes, ratios))
    overall = shrunk_ratios(observed, expected, noise * others[groups, None])
    overall = with_lacking(overall, *uncalibrated, common.lacking) - 1
    overall[np.abs(overall) < NEGLIGIBLE] = 0
    group, genes = np.nonzero(overall)
    found.append((group, np.zeros_like(group), genes, overall[group, genes]))
    group, column, genes, values = map(np.concatenate, zip(*found, strict=True))
    values = np.where(column > 0, values - 1 - overall[group, genes], values)
    return sp.coo_matrix((values, (genes, groups[group] * (shape[1] // len(others)) + column)), shape=shape)


def shrunk_ratios(observed: np.ndarray, expected: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Totals over their expectations, less what chance accounts for. `noise` is a total's variance over its mean."""
    shrunk = np.ones(observed.shape, np.float32)
    some = expected > 0.3
    ratio = observed[some] / expected[some]
    chance = (np.broadcast_to(noise, some.shape)[some] + 1e-3) / expected[some]
    # The square root makes a count's noise nearly normal, except where next to nothing is expected.
    deviation = 2 * np.sqrt(ratio) - 2
    telling = spaced(np.flatnonzero(chance < 0.2), 5000)
    prior = learned_prior(share_likelihoods(deviation[telling], chance[telling], RATIO_VARIANCES)) + np.float32(1e-4)
    shrunk[some] += trusted_share(deviation, chance, RATIO_VARIANCES, prior) * (ratio - 1)
    return shrunk


@kernel
def _split_off(
    observed: np.ndarray,
    expected: np.ndarray,
    spans: np.ndarray,
    limit: np.ndarray,
    rest_observed: np.ndarray,
    rest_expected: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The strata and genes in branches whose deviance from the rest exceeds the gene's `limit`, and their ratios.

    `spans` are the branches' first and end strata. Writes each gene's totals in the rest. Overwrites the input.
    """
    n_strata, n_genes = observed.shape
    for stratum in range(1, n_strata):
        for gene in range(n_genes):
            observed[stratum, gene] += observed[stratum - 1, gene]
            expected[stratum, gene] += expected[stratum - 1, gene]
    largest = _screen(observed, expected, spans)
    n_suspects = 0
    for gene in range(n_genes):
        rest_observed[gene] = observed[-1, gene]
        rest_expected[gene] = expected[-1, gene]
        if largest[gene] > _SCREEN * limit[gene]:
            n_suspects += 1
    strata = np.empty(n_suspects * n_strata, np.int64)
    genes = np.empty(len(strata), np.int64)
    ratios = np.empty(len(strata), np.float32)
    count = 0
    sums = np.zeros((2, n_strata + 1))
    is_left = np.empty(n_strata, np.bool_)
    for gene in range(n_genes):
        if not largest[gene] > _SCREEN * limit[gene]:
            continue
        for stratum in range(n_strata):
            sums[0, stratum + 1] = observed[stratum, gene]
            sums[1, stratum + 1] = expected[stratum, gene]
            is_left[stratum] = True
        for _ in range(MAX_BRANCHES):
            best = _best_branch(sums, spans, limit[gene])
            if best < 0:
                break
            first, end = spans[best]
            branch_observed = sums[0, end] - sums[0, first]
            branch_expected = sums[1, end] - sums[1, first]
            for stratum in range(first, n_strata):
                if stratum < end and is_left[stratum]:
                    strata[count] = stratum
                    genes[count] = gene
                    ratios[count] = (branch_observed + 0.25) / (branch_expected + 0.25)
                    is_left[stratum] = False
                    count += 1
                # The branch leaves the running totals.
                sums[0, stratum + 1] = sums[0, first] if stratum < end else sums[0, stratum + 1] - branch_observed
                sums[1, stratum + 1] = sums[1, first] if stratum < end else sums[1, stratum + 1] - branch_expected
        rest_observed[gene] = max(sums[0, -1], 0)
        rest_expected[gene] = max(sums[1, -1], 0)
    return strata[:count], genes[:count], ratios[:count]


@kernel
def _screen(observed: np.ndarray, expected: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Per gene, the largest in any branch of a statistic that is close to the deviance, and needs no logarithm.

    The arrays are running totals over the strata.
    """
    all_observed, all_expected = observed[-1], expected[-1]
    largest = np.zeros(len(all_observed), np.float32)
    for first, end in spans:
        before = max(first - 1, 0)
        keep = np.float32(1 if first > 0 else 0)
        for gene in range(len(largest)):
            total = observed[end - 1, gene] - keep * observed[before, gene]
            share = (expected[end - 1, gene] - keep * expected[before, gene]) / (all_expected[gene] + np.float32(1e-9))
            fitted = share * all_observed[gene]
            middle = (total + fitted + fitted) * np.float32(1 / 3)
            variance = middle * (np.float32(1) - middle / (all_observed[gene] + np.float32(1e-9))) + np.float32(0.01)
            largest[gene] = max(largest[gene], (total - fitted) * (total - fitted) / variance)
    return largest


@kernel
def _best_branch(sums: np.ndarray, spans: np.ndarray, limit: float) -> int:
    """The branch that deviates most from the rest, or -1. `sums` are running totals, observed and expected."""
    best = -1
    all_observed, all_expected = sums[0, -1], sums[1, -1]
    for at in range(len(spans)):
        observed = sums[0, spans[at, 1]] - sums[0, spans[at, 0]]
        expected = sums[1, spans[at, 1]] - sums[1, spans[at, 0]]
        if not 1e-4 * all_expected < expected < (1 - 1e-4) * all_expected:
            continue
        fitted = all_observed * expected / all_expected
        if (observed - fitted) ** 2 * all_observed < 0.5 * limit * fitted * (all_observed - fitted):
            continue
        deviance = 0.0
        if observed > 0:
            deviance += 2 * observed * np.log(observed / fitted)
        if all_observed > observed:
            deviance += 2 * (all_observed - observed) * np.log((all_observed - observed) / (all_observed - fitted))
        if deviance > limit:
            best = at
            limit = deviance
    return best
