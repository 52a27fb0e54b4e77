"""Imputation. Each function writes a layer on the scale of its input, and changes nothing else."""

from ._drimpute import drimpute
from ._ensemble import ensemble
from ._impute import denoise, impute
from ._knn_smoothing import knn_smoothing
from ._network import baseline, network
from ._normalize_tpm import normalize_tpm
from ._saver import saver
from ._scimpute import scimpute
from ._scisr import scisr
from ._scrabble import scrabble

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
