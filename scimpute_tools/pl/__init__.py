"""Plots. As in scanpy, each draws on `ax` if given one, and returns its axes if `show` is False."""

from ._genes import dotplot, genes
from ._pairs import scatter, trends
from ._results import dropout_test, network, subspace_stability
from ._scores import assessment, methods_compared

__all__ = [
    "assessment",
    "dotplot",
    "dropout_test",
    "genes",
    "methods_compared",
    "network",
    "scatter",
    "subspace_stability",
    "trends",
]
