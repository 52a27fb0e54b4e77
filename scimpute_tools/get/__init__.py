"""Values from a stored factor model. These functions return their answer, and change nothing."""

from ._values import denoised, imputed

__all__ = ["denoised", "imputed"]
