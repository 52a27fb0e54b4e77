"""Imputation. Each function writes a layer on the scale of its input, and changes nothing else."""

from ._impute import denoise, impute
from ._network import baseline, network
from ._scisr import scisr

__all__ = [
    "baseline",
    "denoise",
    "impute",
    "network",
    "scisr",
]
