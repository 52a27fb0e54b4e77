"""The table of methods, which the command line, the ensemble and the contract tests all read."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MethodInfo:
    """What others need to know about the function of this name in `pp`."""

    summary: str
    key: str  # the default of `key_added`
    fills_all: bool = False  # fills nearly every entry, so that sparse input gives a dense result
    whole_matrix: bool = False  # cannot work block by block: the command loads the matrix
    fast: bool = False  # a default member of the ensemble
    #: The names in its `Fit.var` and `Fit.scores`, and those in its `Fit.varp`.
    var: tuple[str, ...] = ()
    varp: tuple[str, ...] = ()


METHODS = {
    "impute": MethodInfo("fill zeros where the data give evidence", "imputed", fast=True, var=("reliability",)),
    "denoise": MethodInfo("the same model, estimating every entry", "denoised", fills_all=True, var=("reliability",)),
    "scisr": MethodInfo(
        "scISR: a hypergeometric test, then regression within gene subspaces",
        "scisr",
        var=("class", "subspace", "intercept"),
        varp=("weights",),
    ),
    "network": MethodInfo("ADImpute's Network: predict zeros through an attached gene network", "network", fast=True),
    "baseline": MethodInfo("ADImpute's Baseline: the mean of each gene's non-zero values", "baseline", fast=True),
    "scimpute": MethodInfo("scImpute: regression on similar cells, with a mixture model of dropouts", "scimpute"),
    "drimpute": MethodInfo("DrImpute: cluster means, averaged over many clusterings", "drimpute", fast=True),
    "saver": MethodInfo("SAVER: a Poisson-gamma posterior, with a prior from other genes", "saver"),
    "scrabble": MethodInfo(
        "SCRABBLE: low-rank completion, with an optional bulk profile", "scrabble", whole_matrix=True
    ),
    "knn_smoothing": MethodInfo("kNN-smoothing: counts pooled with the nearest cells", "knn_smoothing", fast=True),
    "ensemble": MethodInfo(
        "ADImpute's ensemble: each gene from its best method", "ensemble", whole_matrix=True, var=("method",)
    ),
}
#: With the one that takes molecules out, and so is neither assessed nor a member: all that the impute command runs.
LAYER_WRITERS = METHODS | {"remove_ambient": MethodInfo("the measured values, without ambient RNA", "cleaned")}
#: The two views of the factor model. It is fitted to all samples at once, and `get` gives the same values from it.
DEFAULT_METHODS = ("impute", "denoise")

_UNGUARDED = {"dropouts": "all", "calibrate": False}
#: The arguments of `tl.evaluate_methods` that follow ADImpute's package.
PUBLISHED_PLAN: dict[str, Any] = {"criterion": "error", "masking": "uniform", "share": 0.1, "shrink": 0}
#: What `published=True` sets, in each function that has it.
PUBLISHED: dict[str, dict[str, Any]] = {
    "scisr": {"dropouts": "hypergeometric", "calibrate": False},
    "network": _UNGUARDED,
    "baseline": _UNGUARDED | {"cell_offset": False},
    "scimpute": {"dropouts": "mixture", "calibrate": False, "keep_measured": False},
    "drimpute": _UNGUARDED,
    "saver": {"dropouts": "all", "keep_measured": False},
    "scrabble": _UNGUARDED | {"keep_measured": False, "max_cells": 5000},
    "knn_smoothing": {"dropouts": "all", "keep_measured": False},
    "ensemble": _UNGUARDED | {"undecided": "baseline"},
    "evaluate_methods": _UNGUARDED | PUBLISHED_PLAN,
}
