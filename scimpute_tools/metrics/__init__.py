"""The measures of the scISR and ADImpute papers. They return their result, and store nothing."""

from ._clusters import ari, jaccard, purity
from ._distance import distance_correlation
from ._genes import dispersion, errors_by_quartile, gene_errors

__all__ = ["ari", "dispersion", "distance_correlation", "errors_by_quartile", "gene_errors", "jaccard", "purity"]
