"""Imputation. Each function writes a layer on the scale of its input, and changes nothing else."""

from ._impute import denoise, impute

__all__ = [
    "denoise",
    "impute",
]
