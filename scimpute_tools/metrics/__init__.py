"""The measures of the scISR and ADImpute papers. They return their result, and store nothing."""

from ._measures import ari, dispersion, distance_correlation, errors_by_quartile, gene_errors, jaccard, purity

__all__ = ["ari", "dispersion", "distance_correlation", "errors_by_quartile", "gene_errors", "jaccard", "purity"]
