"""Small operations on dense arrays, which give zero where a row or a column is constant or empty."""

import numpy as np


def reciprocal(spread: np.ndarray, least: float = 1e-7) -> np.ndarray:
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > least)


def unit_rows(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.sqrt(np.einsum("ij,ij->i", values, values)), 1e-12)[:, None]


def z_scores(values: np.ndarray) -> np.ndarray:
    """Of each column."""
    return (values - values.mean(axis=0)) * reciprocal(values.std(axis=0))


def correlations(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Pearson's, column by column."""
    return np.mean(z_scores(left) * z_scores(right), axis=0)
