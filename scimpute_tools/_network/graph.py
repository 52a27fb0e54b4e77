"""A gene network, and moving it from one list of genes to another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp


@dataclass(frozen=True)
class Network:
    weights: sp.csr_matrix  # [i, j]: the weight of predictor j for target i. Float32, with an empty diagonal
    is_target: np.ndarray  # per gene: was it modelled, even if no predictor is left
    copy_number: np.ndarray | None = None  # per gene: the weight of its own copy number

    def moved(self, places: np.ndarray, n_genes: int) -> Network:
        """Over `n_genes` other genes, among which each of ours has a place of its own, or -1."""
        move = _mover(places, n_genes)
        copy_number = None if self.copy_number is None else move @ self.copy_number
        return Network(moved(self.weights, places, n_genes), move @ self.is_target > 0, copy_number)


def moved(matrix: sp.csr_matrix, places: np.ndarray, n_genes: int) -> sp.csr_matrix:
    """`Network.moved`, for any matrix of genes × genes."""
    move = _mover(places, n_genes)
    return (move @ matrix @ move.T).sorted_indices()


def _mover(places: np.ndarray, n_genes: int) -> sp.csr_matrix:
    found = np.flatnonzero(places >= 0)
    return sp.csr_matrix((np.ones(len(found), np.float32), (places[found], found)), shape=(n_genes, len(places)))


def without_diagonal(matrix: sp.spmatrix) -> sp.csr_matrix:
    """A copy as float32 CSR, with no stored zeros."""
    matrix = sp.csr_matrix(matrix, dtype=np.float32)
    return (sp.triu(matrix, 1, "csr") + sp.tril(matrix, -1, "csr")).sorted_indices()


def match_names(names: pd.Index, genes: pd.Series) -> np.ndarray:
    """For each of `names`, its place among `genes` or -1: by exact name, and then ignoring case.

    Neither side is used twice, so of equal names the first counts. Missing genes match nothing.
    """
    wanted = pd.Series(names, dtype=object).astype(str)
    free = genes.astype(object).reset_index(drop=True).dropna().astype(str)
    wanted, free = wanted.drop_duplicates(), free.drop_duplicates()
    places = np.full(len(names), -1)
    for spelling in (str, str.casefold):
        ours, theirs = wanted.map(spelling).drop_duplicates(), free.map(spelling).drop_duplicates()
        found = pd.Index(theirs).get_indexer(ours)
        matched = ours.index[found >= 0]
        taken = theirs.index[found[found >= 0]]
        places[matched] = taken
        wanted, free = wanted.drop(matched), free.drop(taken)
    return places
