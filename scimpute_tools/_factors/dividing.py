"""Whether the cells get compartments. These cost time, and add a little noise where one PCA has found all."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Dataset
from .._numerics.dense import unit_rows
from .compartments import COMPARTMENT_CELLS, SAMPLE_CELLS
from .folds import Folds
from .model import FactorModel
from .placement import Placement

#: The global PCA is full if held-out genes confirm this share of its last component.
FULL = 0.2
#: So many genes are searched for structure that the global model left, which must be this many times that of chance.
RESIDUAL_GENES, ABOVE_CHANCE = 256, 1.5


def outgrows_one_pca(dataset: Dataset, folds: Folds) -> bool:
    """Whether there are more cells than one compartment samples, or even the last component is real."""
    return len(dataset) > SAMPLE_CELLS or bool(folds.signal_share[-1] > FULL)


def may_hide_a_response(dataset: Dataset) -> bool:
    """A named group's response in one type shows only among that type's relatives."""
    return dataset.groups.are_named and dataset.groups.are_several and len(dataset) > COMPARTMENT_CELLS / 2


def may_be_divided(dataset: Dataset, folds: Folds) -> bool:
    return len(dataset) > COMPARTMENT_CELLS or outgrows_one_pca(dataset, folds) or may_hide_a_response(dataset)


def has_residual_structure(model: FactorModel, sampled: Placement, by_gene: sp.csr_matrix) -> bool:
    """Whether the most overdispersed genes still vary together, as the markers of types too close for the PCA do.

    The largest eigenvalue of the correlations of their Pearson residuals is compared with the edge of the law of
    Marchenko and Pastur, which is what chance gives. `by_gene` holds the values of the `sampled` cells.
    """
    genes = np.flatnonzero(model.genes.evidence)
    genes = np.sort(genes[np.argsort(-model.genes.dispersion[genes], kind="stable")[:RESIDUAL_GENES]])
    expected = model.with_genes(genes).expected(sampled)
    variance = expected if model.umi else expected * model.genes.dispersion[genes]
    residuals = ((by_gene[genes].toarray().T - expected) / np.sqrt(variance + 0.1)).clip(-3, 3)
    standardised = unit_rows((residuals - residuals.mean(axis=0)).T)
    edge = (1 + np.sqrt(len(genes) / len(residuals))) ** 2
    return bool(np.linalg.eigvalsh(standardised @ standardised.T)[-1] > ABOVE_CHANCE * edge)
