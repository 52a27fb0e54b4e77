"""Held-out validation: a sample of cells with part of their values hidden, and decoy genes as negative controls."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.scales.scale import Scale
from .._engine.survey import ALWAYS_EMPTY, WHOLE_TRANSCRIPTOME
from .._numerics.sparse import column_sums, dense, row_minima, row_sums, scale_rows, with_data
from .._problems import check_choice, check_number

MASKINGS = ("auto", "molecules", "entries", "uniform", "expression")
HIDDEN_ENTRIES = 0.1
#: The negative binomial dispersions of decoys, and how many times as high a marker decoy is in its own group.
NOISE_DISPERSION, MARKER_DISPERSION, MARKER_FOLD = 2.0, 0.5, 8.0
#: Of all molecules. More would help a method to tell the groups apart.
MARKER_SHARE = 0.03
#: The fewest cells of a group, in one batch, for it to be marked or compared.
MIN_COMPARED = 20


class Masking(NamedTuple):
    kind: str
    share: float | None  # None where it follows from the gene


def masking_for(scale: Scale, hidden_molecules: float, kind: str = "auto", share: float | None = None) -> Masking:
    """Checked, and chosen for these values. `hidden_molecules` is the default share for UMIs."""
    check_choice("masking", kind, MASKINGS)
    if kind == "molecules" and not scale.umi:
        raise ValueError("masking='molecules' needs UMI counts. Use masking='uniform', or umi=True if they are.")
    if kind == "auto":
        kind = "molecules" if scale.umi else "entries"
    if share is None:
        return Masking(kind, {"molecules": hidden_molecules, "expression": None}.get(kind, HIDDEN_ENTRIES))
    if kind == "expression":
        raise ValueError("masking='expression' takes each gene's share from the data. Leave share out.")
    check_number("share", share, positive=True, most=0.9)
    return Masking(kind, share)


class Split:
    """Counts parted into observed and hidden. It keeps `genes`, or those that several cells still show."""

    def __init__(
        self,
        cells: Cells,
        batch: np.ndarray,
        masking: Masking,
        rng: np.random.Generator,
        genes: np.ndarray | None = None,
    ) -> None:
        observed, hidden = _masked(cells, masking, rng)
        if genes is None:
            genes = np.flatnonzero(observed.getnnz(axis=0) >= np.clip(len(cells) // 100, 3, 10))
        observed = observed[:, genes]
        hidden = hidden[:, genes]
        # A cell that is left near empty would pass through, and stand out in every gene.
        detected = np.diff(observed.indptr)
        if not (kept := detected > 2 * ALWAYS_EMPTY * min(np.median(detected), WHOLE_TRANSCRIPTOME)).all():
            cells = cells[kept]
            batch = batch[kept]
            observed = observed[kept]
            hidden = hidden[kept]
        self.cells = cells
        self.batch = batch
        self.genes = genes
        self.observed = observed
        self.hidden = hidden
        self.molecules = masking.kind == "molecules"  # were split, rather than whole entries hidden
        # Genes that were dropped after normalising still count towards the depth.
        self.depth = row_sums(observed) + (cells.depth - row_sums(cells.counts)).clip(0) * (1 - (masking.share or 0))
        scale = cells.scale
        self.has_equal_totals = scale.kind != "counts" and cells.depth.std() < 0.01 * cells.depth.mean()
        #: To each cell's total, rather than logarithms that someone else has put on a common scale.
        self.is_relative = scale.kind != "log" or scale.recovered or self.has_equal_totals


class Decoys(NamedTuple):
    """Genes whose truth is known: first pure noise, and then markers of one group that are equal in all the others."""

    counts: np.ndarray  # cells × decoys
    models: np.ndarray  # per decoy, the gene of the split that it imitates
    marked: np.ndarray  # per marker, its group


class Trial:
    """What a method is given, and the truth to score it by.

    Scores are taken on the *signal*: molecules where those were split, and otherwise logarithms.
    """

    def __init__(self, split: Split, decoys: Decoys | None = None) -> None:
        cells, observed, hidden = split.cells, split.observed, split.hidden
        added, models, self.marked = decoys or Decoys(np.zeros((len(cells), 0)), np.zeros(0, int), np.zeros(0, int))
        scale, unit = cells.scale, cells.unit
        if split.molecules:
            depth = split.depth + added.sum(axis=1)
            if scale.total is not None:  # as if the cell had been normalised with only these molecules
                unit = unit * cells.depth / depth
            factor = 1 / unit
        else:
            if split.has_equal_totals and not scale.recovered:
                # Were the totals to differ by what was hidden, a method that reads them would make markers of decoys.
                refill = (cells.depth - added.sum(axis=1)).clip(cells.depth / 10) / row_sums(observed)
                observed, hidden = scale_rows(observed, refill), scale_rows(hidden, refill)
            depth = np.diff(observed.indptr)
            totals = row_sums(observed) + added.sum(axis=1)
            factor = np.ones(len(cells)) if scale.kind == "log" else 1e6 / (unit * totals)
        #: On the user's scale: the real genes, and then the decoys.
        self.given = scale_rows(sp.hstack([observed, sp.csr_matrix(added, dtype=np.float32)], format="csr"), unit)
        scale.apply_log(self.given.data)
        if not split.molecules:
            observed, hidden = (scale_rows(part, unit * factor).log1p() for part in (observed, hidden))
        self.observed, self.hidden = observed, hidden  # the signal of the real genes
        self.rows, self.columns = cells.rows, np.r_[split.genes, split.genes[models]]  # in the user's matrix
        self.n_real = len(split.genes)
        self.n_noise = len(models) - len(self.marked)
        self.batch = split.batch
        self.scale = scale
        self.molecules = split.molecules
        self.depth = depth.astype(np.float32)  # each cell's molecules, or else its detected genes
        self.factor = factor.astype(np.float32)  # from unlogged values to counts, or to the values that are logged
        #: Per cell: what the signal of a gene without structure is proportional to.
        self.size = self.depth if split.molecules else np.ones_like(self.depth)

    def signal(self, block: np.ndarray | sp.csr_matrix, cells: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Dense, from these cells' rows on the user's scale. Negative values count as zeros."""
        values = self.scale.undo_log(np.maximum(dense(block), 0, dtype=np.float32, order="C"))
        values *= self.factor[cells, None]
        return values if self.molecules else np.log1p(values, out=values)

    def logged(self, signal: np.ndarray, cells: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Some genes' signal, log-normalised as for a marker test."""
        return np.log1p(signal * (1e4 / self.depth[cells, None])) if self.molecules else signal

    def depth_bands(self, n_cells: int, most: int) -> np.ndarray:
        """Each cell's band: up to `most` in each batch, of at least `n_cells` cells of similar depth."""
        band = np.empty(len(self.rows), np.int64)
        for batch in np.unique(self.batch):
            cells = np.flatnonzero(self.batch == batch)
            n_bands = np.clip(len(cells) // n_cells, 1, most)
            by_depth = cells[np.argsort(self.depth[cells], kind="stable")]
            band[by_depth] = int(batch) * most + np.arange(len(cells)) * n_bands // len(cells)
        return np.unique(band, return_inverse=True)[1]


def _masked(cells: Cells, masking: Masking, rng: np.random.Generator) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    """The observed and the hidden counts. Hidden molecules are scaled to have the same expectation."""
    counts = cells.counts
    kind, share = masking
    if share is None:
        return split_entries(counts, _dropout_rates(cells), rng)
    if kind == "uniform":
        return split_entries(counts, share, rng)
    if kind == "entries":
        # Zeros in a gene that has few would be unlike any real dropout, and mislead methods that trust such genes.
        return split_entries(counts, np.minimum((1 - counts.getnnz(axis=0) / len(cells)) / 4, share), rng)
    if cells.scale.estimated:  # a count of 1.1 is then one molecule, and must not land on both sides
        molecules = np.maximum(counts.data.round(), 1)
        worth = with_data(counts, counts.data / molecules)
        observed, hidden = (part.multiply(worth) for part in split_molecules(with_data(counts, molecules), share, rng))
    else:
        observed, hidden = split_molecules(counts, share, rng)
    return observed, hidden * np.float32((1 - share) / share)


def split_molecules(
    counts: sp.csr_matrix, share: float, rng: np.random.Generator
) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    """Binomial thinning (count splitting): the observed counts, and those hidden with probability `share`.

    Given a cell's true expression the two are independent, and the hidden counts are expected to be
    `share / (1 - share)` times the observed. The fraction of an expected count goes whole to one side, like a molecule.
    """
    whole = np.floor(counts.data)
    hidden = rng.binomial(whole.astype(np.int64), share).astype(counts.dtype)
    if (fraction := counts.data - whole).any():
        hidden += np.where(rng.random(counts.nnz) < share, fraction, 0)
    return _parts(counts, hidden)


def split_entries(
    values: sp.csr_matrix, share: float | np.ndarray, rng: np.random.Generator
) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    """Hide each non-zero entry with probability `share`, which may be per gene: for reads and TPM."""
    chance = np.broadcast_to(share, values.shape[1])[values.indices]
    return _parts(values, np.where(rng.random(values.nnz) < chance, values.data, 0))


def _parts(values: sp.csr_matrix, hidden: np.ndarray) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    parts = with_data(values, values.data - hidden).copy(), with_data(values, hidden).copy()
    for part in parts:
        part.eliminate_zeros()
    return parts


def _dropout_rates(cells: Cells) -> np.ndarray:
    """Per gene, the share of zeros that is usual at its mean: a cubic spline with knots at the deciles."""
    logged = cells.log_normalized()
    means = column_sums(logged) / len(cells)
    zeros = 1 - logged.getnnz(axis=0) / len(cells)
    detected = means > 0
    knots = np.quantile(means[detected], np.arange(1, 10) / 10)
    basis = np.hstack([np.vander(means, 4), np.maximum(means[:, None] - knots, 0) ** 3])
    return np.clip(basis @ np.linalg.lstsq(basis[detected], zeros[detected])[0], 0, 1)


def comparable(groups: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Batches × groups: whether there are enough cells to compare."""
    sizes = np.zeros((batch.max() + 1, groups.max() + 1), int)
    np.add.at(sizes, (batch, groups), 1)
    return sizes >= MIN_COMPARED


def draw_decoys(split: Split, groups: np.ndarray, rng: np.random.Generator) -> Decoys:
    """Noise, and markers of those `groups` that have two others to compare."""
    totals = column_sums(split.observed)
    depth = split.depth
    n_genes = len(split.genes)
    # An abundant decoy would be noise in the depth itself, and so in every real gene.
    noise = rng.choice(np.flatnonzero(totals <= np.quantile(totals, 0.98)), np.clip(n_genes // 5, 20, 300))
    is_large = comparable(groups, split.batch)
    candidates = np.flatnonzero(is_large[is_large.sum(axis=1) >= 3].any(axis=0))
    n_markers = np.clip(n_genes // 30, 6, 60) if len(candidates) else 0
    # Common enough to show a difference, with zeros left to fill.
    fitting = np.argsort(np.abs(split.observed.getnnz(axis=0) / len(groups) - 0.25), kind="stable")[: 3 * n_markers]
    markers = rng.permutation(fitting)[:n_markers]
    marked = np.resize(rng.permutation(candidates), n_markers)
    models = np.r_[noise, markers]
    is_marked = groups[:, None] == marked
    if not split.molecules:
        return Decoys(_shuffled(split, models, np.pad(is_marked, ((0, 0), (len(noise), 0))), rng), models, marked)

    rates = np.outer(depth / depth.sum(), totals[noise])
    half = rates[:, : len(noise) // 2]  # overdispersed, so that variance alone does not reveal the decoys
    half *= rng.gamma(1 / NOISE_DISPERSION, NOISE_DISPERSION, half.shape)
    noise_counts = rng.poisson(rates)
    rates = depth[:, None] * np.where(is_marked, MARKER_FOLD, 1)
    rates *= totals[markers] / rates.sum(axis=0) * min(1, MARKER_SHARE * depth.sum() / max(totals[markers].sum(), 1))
    rates *= rng.gamma(1 / MARKER_DISPERSION, MARKER_DISPERSION, rates.shape)
    return Decoys(np.hstack([noise_counts, rng.poisson(rates)]), models, marked)


def _shuffled(split: Split, models: np.ndarray, is_marked: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Real genes' normalised values, permuted across cells. Marked cells tend to get the highest."""
    cells, observed = split.cells, split.observed
    size = (1 / cells.unit if cells.scale.kind == "log" else cells.depth)[:, None]
    places = np.argsort(rng.random(is_marked.shape) + np.where(is_marked, 0.6, 0), axis=0)
    decoys = np.empty(is_marked.shape)
    np.put_along_axis(decoys, places, np.sort(observed[:, models].toarray() / size, axis=0), axis=0)
    decoys *= size
    if split.is_relative:
        # A value that the cell could not have measured would mislead a method about the cell's depth.
        decoys = np.where(decoys > 0, np.maximum(decoys, row_minima(observed)[:, None]), 0)
    return decoys if (observed.data % 1).any() else decoys.round()
