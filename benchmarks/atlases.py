"""Stand-ins for an atlas of many types: simulated, grown from real profiles, and joined from real studies."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import anndata as ad
import numba
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Folder

JOINED = "kang_donors", "autism_glia", "baron_human", "cellbench_celseq2_5cl", "zheng_sorted", "pbmc3k"
#: The cells that are drawn at a time.
BLOCK = 30_000


def _labels(n_types: int, n_cells: int, rng: np.random.Generator) -> np.ndarray:
    """Types of very unequal size, in random order."""
    shares = rng.permutation(np.arange(3, n_types + 3) ** -0.8)
    return rng.choice(n_types, n_cells, p=shares / shares.sum())


@dataclass(frozen=True)
class Profiles:
    """Each cell is a random blend of its type's profiles, at about 2,500 molecules."""

    shares: np.ndarray  # profiles × genes
    kind: np.ndarray  # per profile

    def blocks(self, labels: np.ndarray, rng: np.random.Generator) -> Iterator[sp.csr_matrix]:
        edges = np.cumsum(self.shares, axis=1, dtype=np.float64)
        edges /= edges[:, -1:]
        guides = np.array([np.searchsorted(own, np.arange(2**14) / 2**14) for own in edges], np.int32)
        for start in range(0, len(labels), BLOCK):
            own, parts = labels[start : start + BLOCK], []
            for kind, size in zip(*np.unique(own, return_counts=True), strict=True):
                parents = self.kind == kind
                blend = rng.dirichlet(np.full(parents.sum(), 2.0), size)
                molecules = rng.poisson(blend * rng.lognormal(np.log(2500), 0.4, (size, 1)))
                found = _sequence(molecules, edges[parents], guides[parents], rng)
                parts.append(sp.csr_matrix(found, shape=(size, edges.shape[1])))
            yield sp.vstack(parts, format="csr")[np.argsort(np.argsort(own, kind="stable"))]

    def cells(self, n_cells: int, rng: np.random.Generator) -> ad.AnnData:
        labels = _labels(self.kind.max() + 1, n_cells, rng)
        return ad.AnnData(sp.vstack(list(self.blocks(labels, rng)), format="csr"), {"label": labels.astype(str)})


@numba.njit
def _sequence(molecules, edges, guides, rng):
    """The parts of a CSR matrix, from cells × profiles of molecules. `guides` say where a search of `edges` starts."""
    data, indices = np.empty(molecules.sum() + 1, np.float32), np.empty(molecules.sum() + 1, np.int32)
    indptr, counts, end = np.zeros(len(molecules) + 1, np.int32), np.zeros(edges.shape[1], np.float32), 0
    for cell in range(len(molecules)):
        for parent in range(molecules.shape[1]):
            for draw in rng.random(molecules[cell, parent]):
                gene = guides[parent, int(draw * guides.shape[1])]
                while edges[parent, gene] < draw:
                    gene += 1
                counts[gene] += 1
        for gene in range(len(counts)):
            data[end], indices[end] = counts[gene], gene
            end += counts[gene] > 0
            counts[gene] = 0
        indptr[cell + 1] = end
    return data[:end].copy(), indices[:end].copy(), indptr


def planted(_: Folder, n_types: int = 120, n_genes: int = 6000, n_cells: int = 30_000) -> ad.AnnData:
    """Families of about eight close types, each type with eight markers of its own."""
    rng = np.random.default_rng(0)

    def changes(rows: int, spread: float, share: float) -> np.ndarray:
        return rng.normal(0, spread, (rows, n_genes)) * (rng.random((rows, n_genes)) < share)

    families = changes(n_types // 8, 1, 0.15)
    rates = np.exp(rng.normal(0, 1.5, n_genes) + rng.choice(families, n_types) + changes(n_types, 0.7, 0.03))
    rates /= rates.sum(axis=1, keepdims=True)
    for kind, own in enumerate(rng.choice(n_genes, (n_types, 8), replace=False)):
        rates[:, own], rates[kind, own] = 2e-6, rng.lognormal(np.log(4e-4), 0.7, 8)
    return Profiles(rates, np.arange(n_types)).cells(n_cells, rng)


def mouse_profiles(folder: Folder) -> Profiles:
    """The deeply read cells of Tabula Muris' 95 types."""
    real = folder.read("tabula_muris_facs")
    reads = real.X[:, real.X.getnnz(axis=0) >= 15].toarray()
    return Profiles(reads / reads.sum(axis=1, keepdims=True), pd.factorize(real.obs["label_fine"])[0])


def grown(folder: Folder) -> ad.AnnData:
    return mouse_profiles(folder).cells(30_000, np.random.default_rng(0))


def grown_blocks(profiles: Profiles, n_cells: int) -> tuple[pd.DataFrame, Iterator[sp.csr_matrix]]:
    """`obs` and the counts of any number of distinct cells, with a donor for every 10,000."""
    rng = np.random.default_rng(0)
    labels = _labels(profiles.kind.max() + 1, n_cells, rng)
    obs = pd.DataFrame({"label": labels, "donor": np.arange(n_cells) // 10_000}).astype(str).astype("category")
    return obs.set_axis(pd.Index([f"cell{i}" for i in range(n_cells)], dtype=object)), profiles.blocks(labels, rng)


def joined(folder: Folder) -> ad.AnnData:
    """Six human studies, on the genes that they share."""
    pieces = []
    for name in JOINED:
        part = folder.read(name)
        part.var_names_make_unique()
        labels = name + part.obs["label"].astype(str) + (part.obs["condition"].astype(str) if "kang" in name else "")
        pieces.append(ad.AnnData(sp.csr_matrix(part.X, dtype=np.float32), labels.to_frame("label"), part.var[[]]))
    return ad.concat(pieces, index_unique="-")
