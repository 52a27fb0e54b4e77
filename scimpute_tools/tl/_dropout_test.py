"""scISR's hypergeometric test, on its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import keys
from .._anndata.call import Call
from .._anndata.groupwise import Groupwise, groupwise_layer
from .._anndata.imputation import combine, per_group
from .._docs import documented
from .._dropouts.hypergeometric import NOT_TESTED, ZeroTest, check_alpha, run_test
from .._problems import Declined, check_choice

_PER_ENTRY = ("mask", "p_imputable", "p_trustworthy")


@documented
def dropout_test(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    key_added: str = "dropout_test",
    n_jobs: int | None = None,
    copy: bool = False,
    alpha: float = 0.01,
    force: bool = False,
    per_entry: str | Sequence[str] = (),
) -> AnnData | None:
    """Test each zero for being a dropout, and class the genes by the outcome (scISR, Tran et al. 2022).

    A zero is imputable if its gene has significantly more zeros than its cell, and trustworthy if it has significantly
    fewer. All cells are tested, however many there are.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, key_added, n_jobs, copy}
    alpha
        The significance level of both one-sided tests.
    force
        Test faint genes too, and class no gene as `"too sparse"` for being imputable in more than half of the cells.
    per_entry
        The layers to write: `"mask"` (the imputable zeros of imputable genes, fit for `dropouts=`), `"p_imputable"`,
        `"p_trustworthy"`, or several. The p-values are dense float64, and NaN where nothing was tested.

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` and, under `f"{key_added}_{name}"`, the layers asked for and:

    - `var`: `class` (`"training"`, `"imputable"`, `"too sparse"`, `"undecided"` or `"not tested"`), `n_zeros`,
      `n_imputable`, and the numbers of zeros in a cell that make the gene's zero there `imputable_up_to` and
      `trustworthy_from`.
    - `obs`: `n_zeros`, among the tested genes (without those that only `force` admits).
    """
    call = Call("dropout_test", locals())
    check_alpha(alpha)
    kinds = [per_entry] if isinstance(per_entry, str) else list(per_entry)
    for kind in kinds:
        check_choice("per_entry", kind, _PER_ENTRY)
    results = call.fit(lambda population: run_test(lambda step: population.map(step, "Testing"), alpha, force))
    tests = {group: test for group, test in enumerate(results) if not isinstance(test, Declined)}
    untested = {"class": np.full(call.adata.n_vars, NOT_TESTED)}
    sizes = {group: {"n_cells": test.n_cells, "n_genes": test.compared.sum()} for group, test in tests.items()}
    return call.finish(
        per_group(call, sizes),
        layers={keys.of(call.key, kind): _layer(call, tests, kind) for kind in kinds},
        var=combine(
            call, {group: _per_gene(tests[group]) if group in tests else untested for group in range(len(results))}
        ),
        obs={keys.of(call.key, "n_zeros"): _cell_zeros(call, tests)},
    )


def _per_gene(test: ZeroTest) -> dict[str, np.ndarray]:
    numbers = "n_zeros", "n_imputable", "imputable_up_to", "trustworthy_from"
    return {"class": test.classes} | {name: getattr(test, name) for name in numbers}


def _cell_zeros(call: Call, tests: Mapping[int, ZeroTest]) -> np.ndarray:
    groups = Groupwise.of(call, {group: test.cell_zeros for group, test in tests.items()})
    return np.concatenate(list(call.blocks(lambda given, rows: groups.fill(np.full(len(rows), np.nan), given, rows))))


def _layer(call: Call, tests: Mapping[int, ZeroTest], kind: str) -> Any:
    if kind != "mask":
        p_values = {group: partial(test.p_values, over=kind == "p_imputable") for group, test in tests.items()}
        return groupwise_layer(call, p_values, np.nan, np.dtype(np.float64))
    genes, dense = np.arange(call.adata.n_vars), not call.matrix.is_sparse
    groups = Groupwise.of(call, {group: partial(test.dropouts, genes=genes) for group, test in tests.items()})
    return call.layer_from(partial(_mask, groups, dense), np.dtype(bool), dense)


def _mask(groups: Groupwise, dense: bool, given: sp.csr_matrix, rows: np.ndarray) -> np.ndarray | sp.csr_matrix:
    mask = groups.fill(np.zeros(given.shape, bool), given, rows)
    mask[given.nonzero()] = False
    return mask if dense else sp.csr_matrix(mask)
