"""Imputation. Each function writes a layer on the scale of its input, and changes nothing else."""

from ._ensemble import ensemble
from ._impute import denoise, impute
from ._members import drimpute, knn_smoothing, saver, scimpute, scrabble
from ._network import baseline, network
from ._normalize_tpm import normalize_tpm
from ._scisr import scisr

__all__ = [
    "baseline",
    "denoise",
    "drimpute",
    "ensemble",
    "impute",
    "knn_smoothing",
    "network",
    "normalize_tpm",
    "saver",
    "scimpute",
    "scisr",
    "scrabble",
]
