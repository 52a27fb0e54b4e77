"""Runs a peer as its tutorial does, in the peer's environment: python peer_process.py FORM IN.h5ad [OUT.npy]

Prints the cost as JSON, which leaves out reading and normalising. OUT gets the result on the scale of the counts.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial

import anndata as ad
import numpy as np
import scipy.sparse as sp
from common import timed

#: The work that is timed, and the way back from its result to counts.
Plan = tuple[Callable[[], object], Callable[[object], np.ndarray]]


def magic(counts: sp.csr_matrix, depth: np.ndarray, solver: str) -> Plan:
    from magic import MAGIC

    factor = np.median(depth) / depth
    roots = sp.csr_matrix(counts.multiply(factor)).sqrt()
    model = MAGIC(solver=solver, n_jobs=-1, random_state=0, verbose=0)
    return partial(model.fit_transform, roots, genes="all_genes"), lambda out: np.asarray(out).clip(0) ** 2 / factor


def halra(counts: sp.csr_matrix, depth: np.ndarray) -> Plan:
    from halra import core

    logged = sp.csc_matrix(counts.multiply(1e4 / depth)).log1p()
    n_comps = min(100, min(logged.shape) - 1)  # HALRA's 100, which it refuses on fewer cells or genes

    def work() -> sp.spmatrix:
        try:
            rank = core.choose_matrix_rank(logged, 12, 0, n_comps, noise_start=int(0.8 * n_comps), verbose=False)
        except ValueError:
            print("HALRA finds no rank in these data, so they stay as they are.", file=sys.stderr)
            return logged
        return core.halra(logged, *map(np.arange, logged.shape), matrix_rank=rank, verbose=False)[0]

    return work, lambda out: np.expm1(out.toarray()) * depth / 1e4


FORMS = {
    "MAGIC": partial(magic, solver="exact"),
    "MAGIC, approximate solver": partial(magic, solver="approximate"),
    "HALRA": halra,
}


def main(form: str, source: str, target: str | None = None) -> None:
    stored = sp.csr_matrix(ad.read_h5ad(source).X, dtype=np.float32)
    counts = sp.csr_matrix((stored.data, stored.indices, stored.indptr), stored.shape)  # with one index type
    cells, genes = counts.getnnz(axis=1) > 0, counts.getnnz(axis=0) > 0
    work, as_counts = FORMS[form](counts[cells][:, genes], np.asarray(counts.sum(axis=1))[cells])
    cost = timed(work)
    print(json.dumps({"wall": cost.wall, "cpu": cost.cpu, "peak": cost.peak}))
    if target:
        result = np.zeros(counts.shape, np.float32)
        result[np.ix_(cells, genes)] = as_counts(cost.result)
        np.save(target, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
