"""The package's own numerical routines beside those of scikit-learn and scipy, at the sizes at which it uses them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.sparse as sp
from common import Folder, write_table
from scipy import optimize
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors

from scimpute_tools._dropouts.mixture import ZERO
from scimpute_tools._methods.scimpute import Predictors
from scimpute_tools._numerics.components import principal_components
from scimpute_tools._numerics.kmeans import hartigan_kmeans, kmeans
from scimpute_tools._numerics.neighbors import nearest
from scimpute_tools._numerics.products import product
from scimpute_tools._numerics.workers import serial_libraries

#: The task, the library's routine, our call and the library's.
Pair = tuple[str, str, Callable[[], object], Callable[[], object]]


def _seconds(work: Callable[[], object]) -> float:
    """The least CPU time of three runs, of which the first may compile."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def _nnls(logged: sp.csr_matrix, points: np.ndarray) -> Pair:
    """Twenty cells on their 500 nearest of 1,000, over the genes that each detects."""
    group, cells = logged[:1000], logged[1000:1020]
    neighbors, detected = nearest(points[1000:1020], points[:1000], 500)[0], cells.toarray() > 0
    problems = [
        (group[own][:, genes].toarray().T + ZERO, cell.data + ZERO)
        for own, genes, cell in zip(neighbors, detected, cells, strict=True)
    ]
    ours = partial(Predictors.of(group).weights, cells, detected, neighbors, np.full(20, 500))
    return "NNLS on 500 cells", "scipy's nnls", ours, lambda: [optimize.nnls(*problem) for problem in problems]


def _pairs(logged: sp.csr_matrix) -> Iterator[Pair]:
    rng, some = np.random.default_rng(0), logged[:3000]
    points = principal_components(logged, 75, rng)[1]
    few, wide, narrow = (np.ascontiguousarray(part) for part in (points[:2000, :20], points[:1500], points[:, :10]))
    block, table = some[:, np.argsort(-some.getnnz(axis=0))[:2000]].toarray(), rng.random((logged.shape[1], 32), "f")
    for task, own, k, ours in [
        ("k-means, 2,000 × 20", few, 4, partial(kmeans, few, 4, rng, 10)),
        ("Hartigan's k-means, 1,500 × 75", wide, 12, partial(hartigan_kmeans, wide, 12, 10, rng)),
    ]:
        yield task, "KMeans", ours, partial(KMeans(k, init="random", n_init=10, random_state=0).fit, own)
    for form, values, library in [
        ("sparse", some, PCA(20, svd_solver="arpack", random_state=0)),
        ("dense", block, PCA(20, svd_solver="randomized", iterated_power=3, random_state=0)),
    ]:
        ours = partial(principal_components, values, 20, rng)
        yield f"PCA of 3,000 cells, {form}", f"PCA, {library.svd_solver}", ours, partial(library.fit_transform, values)
    yield _nnls(logged, points)
    search = NearestNeighbors(n_neighbors=15, algorithm="brute").fit(narrow)
    ours = partial(nearest, narrow, narrow, 15)
    yield "15 neighbours among 10,000 cells", "NearestNeighbors", ours, partial(search.kneighbors, narrow)
    yield "sparse × 32 columns", "scipy's product", partial(product, logged, table), lambda: logged @ table


def compare(folder: Folder) -> list[dict[str, object]]:
    counts = sp.csr_matrix(folder.read("kang_donors").X[:10_000], dtype=np.float32)
    logged = (sp.diags(1e6 / counts.sum(axis=1).A1) @ counts).log1p().sorted_indices() / np.float32(np.log(10))
    with serial_libraries():
        return [
            {"task": task, "library": library, "times as fast": _seconds(theirs) / _seconds(ours)}
            for task, library, ours, theirs in _pairs(logged.astype(np.float32))
        ]


def main(folder: Folder) -> None:
    write_table("routines", compare(folder))


if __name__ == "__main__":
    main(Folder.from_command_line())
