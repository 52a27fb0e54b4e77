"""Values from a stored factor model. These functions return their answer, and change nothing."""

from ._values import coexpression, denoised, detection, imputed, predicted, shares

__all__ = ["coexpression", "denoised", "detection", "imputed", "predicted", "shares"]
