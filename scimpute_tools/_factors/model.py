"""The fitted model: placing cells in it, and what it expects of them."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, places_in
from .._engine.dataset import Dataset
from .._numerics.products import product
from .._numerics.sparse import add_rows, take_rows
from .._numerics.strips import from_strips
from .._numerics.workers import slices
from .ambient.model import Ambient
from .encoder import Profiles, Projection, encode
from .genes import GeneModel, scale_rates, to_rates
from .molecules import Noise, Parts, parts_of
from .refinement import LOCAL_WIDTH, PROJECTION_WIDTH, ROOT, Placement, Refinement
from .sample import Signal, exposure_of, features_of, sizes_of


@dataclass(frozen=True)
class FactorModel:
    """A model of one matrix. Its genes are that matrix's columns, and its cells are named by their rows."""

    umi: bool
    genes: GeneModel
    projection: Projection
    profiles: Profiles
    overlaps: np.ndarray  # axes.T @ axes of the projection, over the genes of the fit
    refinement: Refinement
    ambient: Ambient
    common_size: float | None  # as `sample.common_size`
    group_of: np.ndarray  # per cell of the matrix
    group_names: list[str]
    known: Placement  # cells that need not be placed again, by rising rows. In a stored model, all
    usable: np.ndarray  # per cell of the matrix: neither empty nor badly explained
    size_factor: float = 1.0  # from a cell's total to its size, where the genes are not those of the fit
    n_sampled: int = 0  # the cells that the global factors were fitted on, if that was in this call

    def place(self, cells: Cells) -> Placement:
        """A cell's place depends on the model and that cell alone."""
        places = places_in(self.known.rows, cells.rows) if len(self.known) else np.full(len(cells), -1)
        parts = [self.known[places[places >= 0]]]
        if (new := places < 0).any():
            parts.append(self._encode(cells if new.all() else cells[new]))
        return Placement.joined(parts)

    def global_factors(self, cells: Cells) -> np.ndarray:
        """Those of `place`, without the cost of the compartments."""
        places = places_in(self.known.rows, cells.rows) if len(self.known) else np.full(len(cells), -1)
        factors = np.empty((len(cells), self.known.factors.shape[1]), np.float32)
        factors[places >= 0] = self.known.factors[places[places >= 0]]
        if (new := places < 0).any():
            factors[new] = self._encode_globally(cells if new.all() else cells[new])[1]
        return factors

    def _encode_globally(self, cells: Cells) -> tuple[Signal, np.ndarray]:
        signal = Signal.of(cells, sizes_of(cells, self.common_size) * self.size_factor, self.umi)
        projected = self.projection(features_of(signal, self.projection.scale))
        return signal, encode(projected, cells.embedding, self.profiles, self.umi)

    def _encode(self, cells: Cells) -> Placement:
        signal, factors = self._encode_globally(cells)
        everyone = np.arange(len(cells))
        strips = self.refinement.descend(signal, ROOT, everyone, np.c_[np.ones(len(cells), np.float32), factors])
        local = from_strips(strips, LOCAL_WIDTH, (len(cells), len(self.refinement.compartments)))
        return Placement(cells.rows, signal.size, self.group_of[cells.rows], factors, local)

    def with_cells(self, dataset: Dataset) -> FactorModel:
        """The model with all the dataset's cells among the known ones."""
        rest = replace(dataset, rows=np.setdiff1d(dataset.rows, self.known.rows, assume_unique=True))
        if not len(rest):
            return self
        # Each compartment has a fixed cost in every block.
        stretch = 16 if self.refinement.maps else 1
        placed = rest.map(replace(self, known=self.known[:0]).place, "Placing", stretch)
        return replace(self, known=self.known.merged(placed, len(rest)))

    def rates(
        self,
        placed: Placement,
        per_cell: np.ndarray | None = None,
        per_gene: np.ndarray | None = None,
        keep_off: bool = False,
    ) -> np.ndarray:
        """Cells × genes: the expected signal for an exposure of one, times `per_cell` and `per_gene`.

        With `keep_off`, it is zero where a gene is off.
        """
        genes, rates = self.genes, product(placed.factors, self.genes.table)
        to_rates(rates, genes.ceiling, genes.level, self.umi)
        self.refinement.apply(rates, placed)
        if per_cell is not None or per_gene is not None or keep_off:
            per_cell = np.ones(len(placed), np.float32) if per_cell is None else per_cell
            per_gene = np.ones_like(genes.level) if per_gene is None else per_gene
            scale_rates(rates, per_cell, per_gene, genes.off_below * keep_off)
        return rates

    def expected(self, placed: Placement) -> np.ndarray:
        """Cells × genes: the expected counts, ambient ones included; or for reads the expected log2(CPM + 1)."""
        return self.rates(placed, exposure_of(placed.size, self.umi))

    def parts(self, placed: Placement) -> Parts:
        """The expected counts of UMIs, as each cell's own molecules and its ambient ones."""
        return parts_of(self.expected(placed), self.noise(placed))

    def noise(self, placed: Placement) -> Noise:
        genes, ambient = self.genes, self.ambient
        depth = (placed.size / self.size_factor).astype(np.float32)
        run = ambient.run[placed.rows]
        return Noise(
            dispersion=genes.dispersion,
            usual_count=genes.usual_count,
            evidence=genes.evidence,
            only_below=ambient.only_below,
            soup=ambient.by_run,
            run=run,
            dose=ambient.share[placed.rows] * depth,
            usual_dose=ambient.usual_share[placed.rows] * depth,
            even_dose=ambient.run_share[run].astype(np.float32) * depth,
        )

    def totals(self, placed: Placement, exposure: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Labels × genes: what is expected of each label's cells together, given their `exposure`."""
        totals = np.zeros((labels.max() + 1, len(self.genes.level)), np.float32)
        for part in slices(len(placed), 96):
            add_rows(self.rates(placed[part]), exposure[part].astype(np.float32), labels[part], totals)
        return totals

    def with_genes(self, places: np.ndarray) -> FactorModel:
        """The model over other genes, each with its place among the model's own, or -1 to be left out of it."""
        genes = GeneModel(*(take_rows(getattr(self.genes, field.name), places) for field in fields(GeneModel)))
        projection = Projection(*(take_rows(getattr(self.projection, own.name), places) for own in fields(Projection)))
        ambient = self.ambient.with_genes(places)
        return replace(self, genes=genes, projection=projection, refinement=self.refinement[places], ambient=ambient)

    def with_groups(self, places: np.ndarray, group_of: np.ndarray) -> FactorModel:
        """The model for other groups, each with its place among the model's own, or -1 for the common rates."""
        return replace(self, refinement=self.refinement.with_groups(places), group_of=group_of)

    def pooled(self) -> FactorModel:
        """The model without the groups' own effects."""
        return self.with_groups(np.full(len(self.group_names), -1), self.group_of)

    @property
    def n_components(self) -> int:
        """Of the space in which the global landmarks lie: the PCA, or the user's embedding."""
        return self.profiles.landmarks.shape[1]

    @property
    def retained_share(self) -> float:
        """How much of the global PCA the model's genes still carry."""
        return float((self.projection.axes**2).sum() / np.trace(self.overlaps)) if self.overlaps.any() else 1.0

    def restored(self) -> FactorModel:
        """After a loss of genes: the model that gives cells the components that best explain the genes left."""
        refinement, strips = self.refinement, {}
        for number, (genes, projection) in refinement.maps.items():
            projection = projection.restored(refinement.compartments[number].overlaps)
            strips[number] = genes, np.c_[projection.scale, projection.mean, projection.axes]
        projections = from_strips(strips, PROJECTION_WIDTH, (len(self.genes.level), len(refinement.compartments)))
        refinement = replace(refinement, projections=projections)
        return replace(self, projection=self.projection.restored(self.overlaps), refinement=refinement)

    def switched_off(self, genes: np.ndarray) -> FactorModel:
        """With these genes, a mask, at zero in every group."""
        return replace(self, refinement=self.refinement.switched_off(genes))

    def with_empty_cells(self, rows: np.ndarray) -> FactorModel:
        """With these rows among the known cells. They have no counts, so they stand at the origin."""
        origin = np.zeros((len(rows), self.known.factors.shape[1]), np.float32)
        local = sp.csr_matrix((len(rows), self.known.local.shape[1]), dtype=np.float32)
        nowhere = Placement(rows, np.zeros(len(rows)), self.group_of[rows], origin, local)
        return replace(self, known=Placement.joined([self.known, nowhere]))
