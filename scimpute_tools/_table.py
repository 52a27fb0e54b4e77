"""The table of methods, which the command line, the ensemble and the contract tests all read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """What others need to know about the function of this name in `pp`."""

    summary: str
    key: str  # the default of `key_added`
    fills_all: bool = False  # fills nearly every entry, so that sparse input gives a dense result
    whole_matrix: bool = False  # cannot work block by block: refuses dask, and is not streamed
    fast: bool = False  # a default member of the ensemble


METHODS = {
    "impute": Method("fill zeros where the data give evidence", "imputed", fast=True),
    "denoise": Method("the same model, estimating every entry", "denoised", fills_all=True),
    "scisr": Method("scISR: a hypergeometric test, then regression within gene subspaces", "scisr"),
    "network": Method("ADImpute's Network: predict zeros through an attached gene network", "network", fast=True),
    "baseline": Method("ADImpute's Baseline: the mean of each gene's non-zero values", "baseline", fast=True),
    "scimpute": Method("scImpute: regression on similar cells, with a mixture model of dropouts", "scimpute"),
    "drimpute": Method("DrImpute: cluster means, averaged over many clusterings", "drimpute", fast=True),
    "saver": Method("SAVER: a Poisson-gamma posterior, with a prior from other genes", "saver"),
    "scrabble": Method("SCRABBLE: low-rank completion, with an optional bulk profile", "scrabble", whole_matrix=True),
    "knn_smoothing": Method("kNN-smoothing: counts pooled with the nearest cells", "knn_smoothing", fast=True),
    "ensemble": Method("ADImpute's ensemble: each gene from its best method", "ensemble", whole_matrix=True),
}
