"""One call of a public function: its checked input, and the way back into the AnnData."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._engine import collect
from .._engine.cells import Reader
from .._engine.fill import OUTPUT_SCALES, check_output_scale
from .._engine.memory import require_memory
from .._engine.population import Groups, Population
from .._engine.scale import KINDS, Scale
from .._engine.sparse import take_columns
from .._engine.workers import Workers, serial_libraries, spaced
from .._problems import Declined, check_choice, listing, warn
from .._table import METHODS
from . import arguments, raw, store
from .features import expression_columns
from .inspection import inspect_values
from .streamed import destination_of

Result = TypeVar("Result")

MIN_CELLS = 3
MIN_GENES = 2

#: Set by the ensemble around calls on the same cells with the same seed, so that they share `Population.memo`.
SHARED_MEMO: ContextVar[dict[Any, Any]] = ContextVar("shared memo")


class Call:
    """Start a public function with `call = Call("name", locals())`, which checks the input and records the arguments.

    Of the arguments, `adata`, `layer`, `use_raw`, `scale`, `umi`, `batch_key`, `mask_var`, `gene_symbols`, `use_rep`,
    `output_scale`, `key_added`, `n_jobs`, `rng` and `copy` are acted on here. All but the first may be absent. With
    `signed`, negative values are taken for centred logarithms, which `reader` must not be given.
    """

    def __init__(self, name: str, given: Mapping[str, Any], signed: bool = False, key: str | None = None) -> None:
        self.name = name
        self.params = dict(given)
        #: What results are stored in.
        self.target: AnnData = self.params.pop("adata")
        arguments.check_adata(self.target)
        self.copy: bool = self.params.pop("copy", False)
        self.workers = Workers(self.params.pop("n_jobs", None))
        self.key: str = key or self.params.get("key_added") or name
        self.layer: str | None = self.params.get("layer")
        self.output_scale: str = self.params.get("output_scale", "input")
        check_choice("scale", self.params.get("scale", "auto"), KINDS)
        check_choice("output_scale", self.output_scale, OUTPUT_SCALES)
        if self.params.get("umi") not in (None, True, False):
            raise ValueError(f"umi must be True, False or None, not {self.params['umi']!r}.")
        store.check_key(self.target, self.key, self.layer)
        self.destination = destination_of(self.target)
        self._choose_genes()
        self.group_of, self.group_names = arguments.groups_of(self.adata, self.params.get("batch_key"))
        self.matrix = arguments.open_matrix(self.adata, self.layer, self.destination)
        self.is_lazy = hasattr(self.matrix, "map_lazily")
        if self.is_lazy and name in METHODS and METHODS[name].whole_matrix:
            raise ValueError(f"pp.{name} needs the whole matrix in memory, not a dask array. Use adata.to_memory().")
        self.is_expression = expression_columns(self.adata)
        self.seed = arguments.seed_of(self.params.get("rng", 0))
        arguments.warn_if_transposed(self.adata)
        self.inspection = inspect_values(
            self.adata, self.matrix, self.params, self.is_expression, self.group_of, self.workers, signed
        )
        self.survey, self.readers = self.inspection.survey, self.inspection.readers
        for reader in self.readers:
            check_output_scale(self.output_scale, reader.scale)
        #: Per cell: may it shape a model, and be filled.
        self.usable = self.survey.genes_per_cell > 0
        #: That of the largest group.
        self.reader = self.readers[np.bincount(self.group_of, self.usable).argmax()]
        #: Groups × genes: what may be imputed.
        self.wanted = self.selected & (self.survey.cells_per_gene > 0)
        #: Whether results tell groups apart.
        self.is_grouped = self.params.get("batch_key") is not None
        self._joint = self._joint_populations()
        self._is_joint = False

    def _choose_genes(self) -> None:
        """Sets `adata`, which is read; `columns`, the target's genes in it; and the arguments that go by gene."""
        self.adata, self.dropouts = self.target, self.params.get("dropouts")
        self.columns: np.ndarray | None = None
        self.selected = arguments.gene_mask(self.target, self.params.get("mask_var"), self.params.get("gene_symbols"))
        if self.params.get("use_raw"):
            if self.layer is not None:
                raise ValueError("Give layer or use_raw, not both.")
            self.adata, self.columns = raw.widened(self.target)
            self.selected = np.isin(np.arange(self.adata.n_vars), self.columns[self.selected])
            self.dropouts = raw.widened_mask(self.dropouts, self.columns, self.adata.n_vars)

    def joined(self) -> Call:
        """The same call, for a method that fits all groups at once. Only UMIs and reads are still kept apart."""
        call, kinds = copy(self), list(self._joint.values())
        numbers = np.array([list(self._joint).index(id(reader)) for reader in self.readers], np.int32)
        call.group_of, call.readers = numbers[self.group_of], [kind.reader for kind in kinds]
        call.group_names = ["UMIs" if kind.scale.umi else "reads" for kind in kinds]
        call.survey = replace(self.survey, cells_per_gene=np.array([kind.cells_per_gene for kind in kinds]))
        call.wanted, call.is_grouped, call._is_joint = np.array([kind.wanted for kind in kinds]), len(kinds) > 1, True
        return call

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
        return self.target.n_obs * self.target.n_vars * self.dtype.itemsize

    def populations(self) -> Iterator[Population]:
        """One for each group, in the order of `group_names`."""
        if self._is_joint:
            yield from self._joint.values()
            return
        for group, reader in enumerate(self.readers):
            joint, own = self._joint[id(reader)], np.arange(len(self.readers)) == group
            alone = np.count_nonzero(joint.groups.n_cells) == 1 and joint.groups.n_cells[group] > 0
            yield joint if alone else replace(self._population(own, reader, {}), parent=joint)

    def _joint_populations(self) -> dict[int, Population]:
        """All groups that share a reader, by that reader's identity."""
        readers, shared = {id(reader): reader for reader in self.readers}, SHARED_MEMO.get({})
        return {
            key: self._population(
                np.array([other is reader for other in self.readers]), reader, shared if len(readers) == 1 else {}
            )
            for key, reader in readers.items()
        }

    def _population(self, groups: np.ndarray, reader: Reader, memo: dict[Any, Any]) -> Population:
        rows, per_group = np.flatnonzero(groups[self.group_of] & self.usable), self.survey.cells_per_gene
        detections = per_group[groups].sum(axis=0)
        sizes = np.bincount(self.group_of[rows], minlength=len(groups))
        described = Groups(self.group_of, sizes, per_group)
        wanted, detected = self.selected & (detections > 0), self.survey.genes_per_cell[rows]
        return Population(
            self.matrix, reader, rows, detected, detections, wanted, self.workers, self.seed, described, memo
        )

    def fit(self, function: Callable[[Population], Result], quietly: bool = False) -> list[Result | Declined]:
        """`function` of each group's cells. Where it declines, or has too little to go on, the user is warned."""
        with serial_libraries():
            results = [_try(function, population) for population in self.populations()]
        declined = {name: why for name, why in zip(self.group_names, results, strict=True) if isinstance(why, Declined)}
        if declined and not quietly:
            batch_key = self.params.get("batch_key")
            which = f"{listing(declined)} of obs[{batch_key!r}]" if self.is_grouped else "the data"
            first = next(iter(declined.values()))
            warn(f"{self.name} passed {which} through unchanged: {first}", cause=first)
        return results

    def layer_from(self, function: Callable[[sp.csr_matrix, np.ndarray], Any], dtype: np.dtype, dense: bool) -> Any:
        """A layer, from `function(block of the input, its rows)`. Lazy if the input is."""
        function = partial(_narrowed, function, self.columns)
        if self.is_lazy:
            return self.lazy_layer(function, dtype, dense)
        if self.destination and dense:  # such layers are not streamed
            check_memory(self.target.n_obs * self.target.n_vars * dtype.itemsize)
        with serial_libraries():
            return self.gather(self.blocks(function), dtype, self.plan(function, dtype, dense))

    def lazy_layer(self, function: Callable[[sp.csr_matrix, np.ndarray], Any], dtype: np.dtype, dense: bool) -> Any:
        return self.matrix.map_lazily(function, self.target.n_vars, dtype, dense)  # type: ignore[attr-defined]

    def blocks(self, function: Callable[[sp.csr_matrix, np.ndarray], Result]) -> Iterator[Result]:
        return self.matrix.map(function, np.arange(self.matrix.shape[0]), self.workers, self.name)

    def plan(self, function: Callable[[sp.csr_matrix, np.ndarray], Any], dtype: np.dtype, dense: bool) -> int | None:
        """Refuse a result that there is no room for. Of a sparse one, a few cells tell about how many values it has."""
        n_cells, n_genes = self.target.shape
        if dense:
            self.check_room(n_cells * n_genes * dtype.itemsize)
            return None
        rows = spaced(np.arange(n_cells), min(200, 1 + n_cells // 50))
        expected = int(function(self.matrix.take(rows), rows).nnz / len(rows) * n_cells)
        index_bytes = 4 if expected < 2**31 else 8 if self.destination else 12  # in memory, scipy widens them in a copy
        self.check_room(expected * (dtype.itemsize + index_bytes))
        return expected

    def gather(self, blocks: Iterable[Any], dtype: np.dtype, expected: int | None) -> Any:
        """Join blocks in memory. `expected` is from `plan`."""
        if expected is None:
            return collect.collect_dense(blocks, self.target.shape, dtype, self.workers)
        return collect.collect_sparse(blocks, self.target.shape, dtype, expected, self.workers)

    def check_room(self, n_bytes: int) -> None:
        if self.destination:
            self.destination.check_room(n_bytes)
        elif not self.is_lazy:
            check_memory(n_bytes)

    def finish(self, details: Mapping[str, Any], **slots: Mapping[str, Any]) -> AnnData | None:
        """Store the `slots` (`layers=`, `var=`, `varm=`, `varp=`), and `details` with the arguments in `uns`."""
        scale = self.scale
        described: dict[str, Any] = {
            "scale": scale.kind,
            "umi": scale.umi,
            "counts_recovered": scale.recovered and not scale.estimated,
        }
        if scale.kind == "log":
            described["log_base"] = scale.base
        entry = store.record(self.name, self.params, **described, **self.inspection.notes, **details)
        return store.store(self.target, self.copy, **self.narrowed(slots), uns={self.key: entry})

    def narrowed(self, slots: Mapping[str, Mapping[str, Any]]) -> Mapping[str, Mapping[str, Any]]:
        """Results for the genes that were read, as results for those of the target."""
        return slots if self.columns is None else raw.narrowed(slots, self.columns)


def check_memory(n_bytes: int) -> None:
    advice = (
        "Impute fewer genes with mask_var, or use the command line, where most methods work from file to file: "
        "scimpute-tools impute IN OUT."
    )
    require_memory(n_bytes, "This", advice)


def _narrowed(function: Callable[..., Any], columns: np.ndarray | None, given: sp.csr_matrix, rows: np.ndarray) -> Any:
    return take_columns(function(given, rows), columns)


def _try(function: Callable[[Population], Result], population: Population) -> Result | Declined:
    try:
        population.require(MIN_CELLS, MIN_GENES)
        return function(population)
    except Declined as declined:
        return declined.with_traceback(None)
