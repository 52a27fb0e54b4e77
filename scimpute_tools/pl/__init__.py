"""Plots. As in scanpy, each draws on `ax` if given one, and returns its axes if `show` is False."""

from ._dotplot import dotplot
from ._genes import genes
from ._responses import responses
from ._results import assessment, dropout_test, methods_compared, network, subspace_stability
from ._scatter import scatter
from ._trends import trends

__all__ = [
    "assessment",
    "dotplot",
    "dropout_test",
    "genes",
    "methods_compared",
    "network",
    "responses",
    "scatter",
    "subspace_stability",
    "trends",
]
