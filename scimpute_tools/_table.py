"""The table of methods, which the command line, the ensemble and the contract tests all read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Method:
    """What others need to know about the function of this name in `pp`."""

    summary: str
    key: str  # the default of `key_added`
    fills_all: bool = False  # fills nearly every entry, so that sparse input gives a dense result
    whole_matrix: bool = False  # cannot work block by block: refuses dask, and is not streamed


METHODS = {
    "impute": Method("fill zeros where the data give evidence", "imputed"),
    "denoise": Method("the same model, estimating every entry", "denoised", fills_all=True),
    "scisr": Method("scISR: a hypergeometric test, then regression within gene subspaces", "scisr"),
    "network": Method("ADImpute's Network: predict zeros through an attached gene network", "network"),
    "baseline": Method("ADImpute's Baseline: the mean of each gene's non-zero values", "baseline"),
}
