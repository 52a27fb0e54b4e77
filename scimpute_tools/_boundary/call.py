"""One call of a public function: its checked input, and the way back into the AnnData."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._engine import collect
from .._engine.memory import require_memory
from .._engine.population import Population
from .._engine.scale import KINDS, Scale
from .._engine.workers import Workers, serial_libraries, spaced
from .._problems import Declined, check_choice, listing, warn
from .._table import METHODS
from . import arguments, store
from .features import expression_columns
from .inspection import inspect_values
from .streamed import destination_of

Result = TypeVar("Result")

MIN_CELLS = 3
MIN_GENES = 2

#: Set by the ensemble around calls on the same single group with the same seed, so that they share `Population.memo`.
SHARED_MEMO: ContextVar[dict[Any, Any]] = ContextVar("shared memo")


class Call:
    """Start a public function with `call = Call("name", locals())`, which checks the input and records the arguments.

    Of the arguments, `adata`, `layer`, `scale`, `umi`, `batch_key`, `mask_var`, `use_rep`, `key_added`, `n_jobs`, `rng`
    and `copy` are acted on here. All but the first may be absent. With `signed`, negative values are taken for
    centred logarithms, which `reader` must not be given.
    """

    def __init__(self, name: str, given: Mapping[str, Any], signed: bool = False) -> None:
        self.name = name
        self.params = dict(given)
        self.adata: AnnData = self.params.pop("adata")
        arguments.check_adata(self.adata)
        self.copy: bool = self.params.pop("copy", False)
        self.workers = Workers(self.params.pop("n_jobs", None))
        self.key: str = self.params.get("key_added") or name
        self.layer: str | None = self.params.get("layer")
        check_choice("scale", self.params.get("scale", "auto"), KINDS)
        if self.params.get("umi") not in (None, True, False):
            raise ValueError(f"umi must be True, False or None, not {self.params['umi']!r}.")
        store.check_key(self.adata, self.key, self.layer)
        self.group_of, self.group_names = arguments.groups_of(self.adata, self.params.get("batch_key"))
        self.matrix = arguments.open_matrix(self.adata, self.layer, len(self.group_names))
        self.is_lazy = hasattr(self.matrix, "map_lazily")
        if self.is_lazy and name in METHODS and METHODS[name].whole_matrix:
            raise ValueError(f"pp.{name} needs the whole matrix in memory, not a dask array. Use adata.to_memory().")
        self.destination = destination_of(self.adata)
        self.is_expression = expression_columns(self.adata)
        self.selected = arguments.gene_mask(self.adata, self.params.get("mask_var"))
        self.seed = arguments.seed_of(self.params.get("rng", 0))
        arguments.warn_if_transposed(self.adata)
        self.inspection = inspect_values(
            self.adata, self.matrix, self.params, self.is_expression, self.group_of, self.workers, signed
        )
        self.survey, self.readers = self.inspection.survey, self.inspection.readers
        #: Per cell: its group, or -1 if it passes through.
        self.usable_group = np.where(self.survey.genes_per_cell > 0, self.group_of, np.int32(-1))
        #: That of the largest group.
        self.reader = self.readers[np.bincount(self.group_of, self.usable_group >= 0).argmax()]
        #: Groups × genes: what may be imputed.
        self.wanted = self.selected & (self.survey.cells_per_gene > 0)

    @property
    def scale(self) -> Scale:
        return self.reader.scale

    @property
    def dtype(self) -> np.dtype:
        """Of results: float32, unless that would round measured values."""
        given = self.matrix.dtype
        wide = given.itemsize > 4 if given.kind == "f" else self.survey.largest > 2**24
        return np.dtype(np.float64 if wide else np.float32)

    @property
    def dense_bytes(self) -> int:
        """The size of a dense result."""
        return self.adata.n_obs * self.adata.n_vars * self.dtype.itemsize

    def populations(self) -> Iterator[Population]:
        """One for each group, in the order of `group_names`."""
        detected = self.survey.genes_per_cell
        for group, cells_per_gene in enumerate(self.survey.cells_per_gene):
            rows = np.flatnonzero(self.usable_group == group)
            yield Population(
                self.matrix,
                self.readers[group],
                rows,
                detected[rows],
                cells_per_gene,
                self.wanted[group],
                self.workers,
                self.seed,
                SHARED_MEMO.get({}),
            )

    def fit(self, function: Callable[[Population], Result]) -> list[Result | Declined]:
        """`function` of each group's cells. Where it declines, or has too little to go on, the user is warned."""
        with serial_libraries():
            results = [_try(function, population) for population in self.populations()]
        declined = {name: why for name, why in zip(self.group_names, results, strict=True) if isinstance(why, Declined)}
        if declined:
            batch_key = self.params.get("batch_key")
            which = "the data" if batch_key is None else f"{listing(declined)} of obs[{batch_key!r}]"
            first = next(iter(declined.values()))
            warn(f"{self.name} passed {which} through unchanged: {first}", cause=first)
        return results

    def layer_from(self, function: Callable[[sp.csr_matrix, np.ndarray], Any], dtype: np.dtype, dense: bool) -> Any:
        """A matrix of the input's shape, from `function(block of the input, its rows)`. Lazy if the input is."""
        if self.is_lazy:
            return self.matrix.map_lazily(function, dtype, dense)  # type: ignore[attr-defined]
        if self.destination and dense:  # such layers are not streamed
            check_memory(self.matrix.shape[0] * self.matrix.shape[1] * dtype.itemsize)
        with serial_libraries():
            return self.gather(self.blocks(function), dtype, self.plan(function, dtype, dense))

    def blocks(self, function: Callable[[sp.csr_matrix, np.ndarray], Result]) -> Iterator[Result]:
        return self.matrix.map(function, np.arange(self.matrix.shape[0]), self.workers, self.name)

    def plan(self, function: Callable[[sp.csr_matrix, np.ndarray], Any], dtype: np.dtype, dense: bool) -> int | None:
        """Refuse a result that there is no room for. Of a sparse one, a few cells tell about how many values it has."""
        n_cells, n_genes = self.matrix.shape
        if dense:
            self.check_room(n_cells * n_genes * dtype.itemsize)
            return None
        rows = spaced(np.arange(n_cells), min(200, 1 + n_cells // 50))
        expected = int(function(self.matrix.take(rows), rows).nnz / len(rows) * n_cells)
        index_bytes = 4 if self.destination or expected < 2**31 else 12  # scipy then widens the indices, in a copy
        self.check_room(expected * (dtype.itemsize + index_bytes))
        return expected

    def gather(self, blocks: Iterable[Any], dtype: np.dtype, expected: int | None) -> Any:
        """Join blocks in memory. `expected` is from `plan`."""
        if expected is None:
            return collect.put_rows(blocks, np.empty(self.matrix.shape, dtype))
        return collect.collect_sparse(blocks, self.matrix.shape, dtype, expected)

    def check_room(self, n_bytes: int) -> None:
        if self.destination:
            self.destination.check_room(n_bytes)
        elif not self.is_lazy:
            check_memory(n_bytes)

    def finish(self, details: Mapping[str, Any], **slots: Mapping[str, Any]) -> AnnData | None:
        """Store the `slots` (`layers=`, `var=`, `varm=`, `varp=`), and `details` with the arguments in `uns`."""
        scale = self.scale
        described: dict[str, Any] = {"scale": scale.kind, "umi": scale.umi, "counts_recovered": scale.recovered}
        if scale.kind == "log":
            described["log_base"] = scale.base
        entry = store.record(self.name, self.params, **described, **self.inspection.notes, **details)
        return store.store(self.adata, self.copy, **slots, uns={self.key: entry})


def check_memory(n_bytes: int) -> None:
    advice = (
        "Impute fewer genes with mask_var, or use the command line, where most methods work from file to file: "
        "scimpute-tools impute IN OUT."
    )
    require_memory(n_bytes, "This", advice)


def _try(function: Callable[[Population], Result], population: Population) -> Result | Declined:
    try:
        population.require(MIN_CELLS, MIN_GENES)
        return function(population)
    except Declined as declined:
        return declined.with_traceback(None)
