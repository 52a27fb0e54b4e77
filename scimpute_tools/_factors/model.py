"""The model's parameters, and the model together with the cells of one matrix."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from .._engine.cells import Cells, places_in
from .._engine.dataset import Dataset
from .._numerics.heap import release_freed_memory
from .._numerics.products import product
from .._numerics.sparse import add_rows
from .._numerics.workers import slices
from .ambient.model import Ambient
from .effects import GroupEffects
from .encoder import Encoder
from .genes import GeneModel, scale_rates, to_rates
from .molecules import Noise, Parts, parts_of
from .placement import Placement
from .refinement import Compartment, find_members
from .sample import Signal, exposure_of, sizes_of


@dataclass(frozen=True, kw_only=True)
class FactorModel:
    """The model itself. It holds no cells: `encode` gives any their factors, and `rates` what is expected of them."""

    umi: bool
    genes: GeneModel
    encoder: Encoder
    compartments: list[Compartment]
    effects: GroupEffects
    common_size: float | None  # as `sample.common_size`
    size_factor: float = 1.0  # from a cell's total to its size, where the genes are not those of the fit

    @property
    def n_components(self) -> int:
        """Of the space in which the global landmarks lie: the PCA, or the user's embedding."""
        return self.encoder.profiles.landmarks.shape[1]

    @property
    def retained_share(self) -> float:
        """How much of the global PCA the model's genes still carry."""
        return self.encoder.retained_share

    def signal_of(self, cells: Cells) -> Signal:
        return Signal.of(cells, sizes_of(cells, self.common_size) * self.size_factor, self.umi)

    def encode(self, cells: Cells, group_of: np.ndarray) -> Placement:
        """A cell's factors depend on the model and that cell alone. `group_of` is per cell of the whole matrix."""
        signal = self.signal_of(cells)
        factors = self.encoder.factors(signal, cells.embedding)
        placed = Placement.of(cells.rows, signal.size, group_of[cells.rows], factors)
        if not self.compartments:
            return placed
        return placed.with_members(find_members(self.compartments, signal, factors), len(self.compartments))

    def encode_rest(self, known: Placement, dataset: Dataset, group_of: np.ndarray) -> Placement:
        """The `known` cells, together with all others of the dataset."""
        rest = replace(dataset, rows=np.setdiff1d(dataset.rows, known.rows, assume_unique=True))
        if not len(rest):
            return known
        # Each compartment has a fixed cost in every block, so the blocks are made longer.
        stretch = 16 if any(compartment.n_factors for compartment in self.compartments) else 4
        model = self.without_cells()  # it may be sent to other processes
        merged = known.merged(rest.map(lambda cells: model.encode(cells, group_of), "Placing", stretch), len(rest))
        release_freed_memory(len(dataset))
        return merged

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
        genes = self.genes
        rates = product(placed.factors, genes.table)
        to_rates(rates, genes.ceiling, genes.level, self.umi)
        for number, members in placed.members.items():
            self.compartments[number].loadings.apply(rates, members)
        self.effects.apply(rates, placed)
        if per_cell is not None or per_gene is not None or keep_off:
            per_cell = np.ones(len(placed), np.float32) if per_cell is None else per_cell
            per_gene = np.ones_like(genes.level) if per_gene is None else per_gene
            scale_rates(rates, per_cell, per_gene, genes.off_below if keep_off else np.zeros_like(genes.off_below))
        return rates

    def expected(self, placed: Placement) -> np.ndarray:
        """Cells × genes: the expected counts, ambient ones included; or for reads the expected log2(CPM + 1)."""
        return self.rates(placed, exposure_of(placed.size, self.umi))

    def totals(self, placed: Placement, exposure: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Labels × genes: what is expected of each label's cells together, given their `exposure`."""
        totals = np.zeros((labels.max() + 1, len(self.genes.level)), np.float32)
        for part in slices(len(placed), 96):
            add_rows(self.rates(placed[part]), exposure[part].astype(np.float32), labels[part], totals)
        return totals

    @property
    def variance_ratio(self) -> np.ndarray:
        """Per gene, a value's variance over its mean. Molecules have Poisson's on top of the dispersion."""
        return 1 + self.genes.dispersion if self.umi else self.genes.dispersion

    def with_genes(self, places: np.ndarray) -> Self:
        """The model over other genes, each with its place among the model's genes, or -1 to be left out of it."""
        n_genes = len(self.genes.level)
        return replace(
            self,
            genes=self.genes.with_genes(places),
            encoder=self.encoder.with_genes(places),
            compartments=[compartment.with_genes(places, n_genes) for compartment in self.compartments],
            effects=self.effects.with_genes(places),
        )

    def with_compartments(self, compartments: list[Compartment]) -> Self:
        """With these in place of the model's own, which they may outnumber."""
        return replace(self, compartments=compartments, effects=self.effects.with_compartments(len(compartments)))

    def restored(self) -> Self:
        """After a loss of genes: the model that gives cells the components that best explain the genes left."""
        compartments = [compartment.restored() for compartment in self.compartments]
        return replace(self, encoder=self.encoder.restored(), compartments=compartments)

    def switched_off(self, genes: np.ndarray) -> Self:
        """With these genes, a mask, at zero in every group."""
        return replace(self, effects=self.effects.switched_off(genes))

    def pooled(self) -> Self:
        """The model without the groups' effects."""
        return replace(self, effects=self.effects.with_groups(np.full(self.effects.n_groups, -1)))

    def without_cells(self) -> FactorModel:
        return FactorModel(**{field.name: getattr(self, field.name) for field in fields(FactorModel)})


@dataclass(frozen=True, kw_only=True)
class FittedModel(FactorModel):
    """A model with the cells of one matrix. Its genes are that matrix's columns, and cells are named by their rows."""

    known: Placement  # cells that need not be encoded again, by rising rows. In a stored model, all
    group_of: np.ndarray  # per cell of the matrix
    group_names: list[str]
    usable: np.ndarray  # per cell of the matrix: neither empty nor badly explained
    ambient: Ambient
    n_sampled: int = 0  # the cells that the global factors were fitted on, if that was in this call

    @classmethod
    def of(cls, model: FactorModel, known: Placement, dataset: Dataset, n_sampled: int) -> FittedModel:
        """A model that has just been fitted on the dataset. It has no ambient RNA yet."""
        group_of = dataset.groups.of_cell
        return cls(
            **vars(model.without_cells()),
            known=known,
            group_of=group_of,
            group_names=[str(number) for number in range(model.effects.n_groups)],
            usable=np.bincount(dataset.rows, minlength=len(group_of)) > 0,
            ambient=Ambient.none(len(model.genes.level), len(group_of)),
            n_sampled=n_sampled,
        )

    def place(self, cells: Cells) -> Placement:
        """Known cells are looked up, and the others encoded."""
        places = self._places_of(cells)
        is_new = places < 0
        parts = [self.known[places[~is_new]]]
        if is_new.any():
            parts.append(self.encode(cells if is_new.all() else cells[is_new], self.group_of))
        return Placement.joined(parts)

    def global_factors(self, cells: Cells) -> np.ndarray:
        """Those of `place`, without the cost of the compartments."""
        places = self._places_of(cells)
        is_new = places < 0
        factors = np.empty((len(cells), self.known.factors.shape[1]), np.float32)
        factors[~is_new] = self.known.factors[places[~is_new]]
        if is_new.any():
            new = cells if is_new.all() else cells[is_new]
            factors[is_new] = self.encoder.factors(self.signal_of(new), new.embedding)
        return factors

    def _places_of(self, cells: Cells) -> np.ndarray:
        return places_in(self.known.rows, cells.rows) if len(self.known) else np.full(len(cells), -1)

    def with_cells(self, dataset: Dataset) -> FittedModel:
        """The model with all the dataset's cells among the known ones."""
        return replace(self, known=self.encode_rest(self.known, dataset, self.group_of))

    def with_empty_cells(self, rows: np.ndarray) -> FittedModel:
        """With these rows among the known cells. They have no counts, so they stand at the origin."""
        origin = np.zeros((len(rows), self.known.factors.shape[1]), np.float32)
        empty = Placement.of(rows, np.zeros(len(rows)), self.group_of[rows], origin, len(self.compartments))
        return replace(self, known=Placement.joined([self.known, empty]))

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

    def with_genes(self, places: np.ndarray) -> FittedModel:
        return replace(super().with_genes(places), ambient=self.ambient.with_genes(places))

    def with_groups(self, places: np.ndarray, group_of: np.ndarray) -> FittedModel:
        """The model for other groups, each with its place among the model's groups, or -1 for the common rates."""
        return replace(self, effects=self.effects.with_groups(places), group_of=group_of)
