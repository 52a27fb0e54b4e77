"""Coordinates of the denoised cells: the principal components of their logged values, in the best predicted genes.

The model's expectation removes the counting noise. Each cell's own counts stay in with some weight, since they hold
what the model is too smooth for, such as a type of five deeply read cells.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .._engine.cells import Cells
from .._jit import kernel
from .._numerics.elementary import log
from .._numerics.kmeans import nearest_centre
from .._numerics.products import rows_of
from .._numerics.sparse import select_columns
from .._numerics.workers import spaced
from .genes import GeneModel
from .landmarks import evenly, fit_landmarks
from .model import FittedModel
from .placement import Placement
from .sample import MIN_GENES, Signal

N_COORDINATES = 100
#: The most genes that are used. Reads come from deep cells, in which more genes tell the types apart.
UMI_GENES, READ_GENES = 1000, 2000
#: The axes are fitted to a tenth of the cells, within these bounds.
FEWEST_SAMPLED, MOST_SAMPLED = 2000, 8000
#: The sample is drawn from at most this many cells.
CANDIDATE_CELLS = 100_000
#: The states that share the sample equally: so many in all, or so many in each compartment.
GLOBAL_STATES, LOCAL_STATES = 128, 24
#: The bounds of the weight of a measured value. With less, the borders of compartments pinch a continuum.
LEAST_OWN, MOST_OWN = 1 / 2, 2 / 3
#: Molecules are logged as if cells had this multiple of their median total. Denoised values can bear a finer scale.
DEPTH_MULTIPLE = 5


@dataclass(frozen=True)
class LoggedProfiles:
    """Gives cells × `genes`: the values that the coordinates are drawn from.

    Ambient molecules stay in. Each run would lose them at a threshold of its own, which sets the runs further apart.
    """

    genes: np.ndarray
    model: FittedModel  # over those genes
    own_weight: np.ndarray  # per gene
    depth: float

    @classmethod
    def of(cls, model: FittedModel, genes: np.ndarray) -> LoggedProfiles:
        # Without the groups' effects, so that no label in `obs` can set cells apart that their counts do not.
        chosen = model.with_genes(genes).pooled()
        dispersion = chosen.genes.dispersion
        own_weight = (dispersion / (1 + dispersion)).clip(LEAST_OWN, MOST_OWN)
        depth = DEPTH_MULTIPLE * float(np.median(model.known.size[model.known.size > 0]))
        return cls(genes, chosen, own_weight.astype(np.float32), depth)

    def smoother(self) -> LoggedProfiles:
        """For fitting the axes. At its full weight, the sample's noise would take those of the rarest types."""
        return replace(self, own_weight=self.own_weight / 2)

    def __call__(self, cells: Cells) -> np.ndarray:
        placed = self.model.known[cells.rows]
        chosen = replace(cells, counts=select_columns(cells.counts, np.arange(len(cells)), self.genes))
        measured = Signal.of(chosen, placed.size, self.model.umi)
        values = self.model.rates(placed)
        _blend(values, *rows_of(measured.values), measured.exposure, self.own_weight)
        if self.model.umi:  # reads are modelled as logarithms already
            _log_scaled(values.ravel(), np.float32(self.depth))
        return values


@kernel
def _blend(
    rates: np.ndarray,
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    exposure: np.ndarray,
    weight: np.ndarray,
) -> None:
    """In place: each rate moves towards the measured one, by its gene's `weight`."""
    for cell in range(len(rates)):
        row = rates[cell]
        for gene in range(len(row)):
            row[gene] *= np.float32(1) - weight[gene]
        per_count = np.float32(1) / exposure[cell]
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            row[indices[entry]] += weight[indices[entry]] * data[entry] * per_count


@kernel
def _log_scaled(values: np.ndarray, factor: np.float32) -> None:
    for at in range(len(values)):
        values[at] = log(np.float32(1) + values[at] * factor)


def best_predicted(genes: GeneModel, umi: bool) -> np.ndarray:
    """The most reliable genes with evidence, in rising order. If there are too few, the highest others join them."""
    modelled = np.flatnonzero(genes.level > 0)
    reliability = np.where(genes.evidence, genes.reliability, -1)
    ranked = modelled[np.lexsort((-genes.level[modelled], -reliability[modelled]))]
    count = np.clip(np.count_nonzero(genes.evidence[modelled]), MIN_GENES, UMI_GENES if umi else READ_GENES)
    return np.sort(ranked[:count])


def balanced_sample(known: Placement, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Some of the `rows`, in rising order. Every state gets an equal share, so that rare types shape the axes too."""
    size = int(np.clip(len(rows) // 10, FEWEST_SAMPLED, MOST_SAMPLED))
    if len(rows) <= size:
        return rows
    candidates = spaced(rows, CANDIDATE_CELLS)
    order, _ = evenly(_states(known[candidates], rng), rng)
    return np.sort(candidates[order[:size]])


def _states(placed: Placement, rng: np.random.Generator) -> np.ndarray:
    """Each cell's nearest landmark, in the deepest compartment with factors that holds most of it, or else globally."""
    state = _nearest_landmark(placed.factors, GLOBAL_STATES, rng)
    for number, (cells, design) in sorted(placed.members.items()):
        inside = design[:, 0] > 0.5
        factors = design[inside, 1:] / design[inside, :1]
        if len(factors) > LOCAL_STATES and factors.any():
            first = GLOBAL_STATES + number * LOCAL_STATES
            state[cells[inside]] = first + _nearest_landmark(factors, LOCAL_STATES, rng)
    return state


def _nearest_landmark(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    return nearest_centre(points, fit_landmarks(points, count, rng)).astype(np.int64)
