"""Values from a stored factor model. These functions return their answer, and change nothing."""

from ._predicted import predicted
from ._shares import detection, shares
from ._values import coexpression, denoised, imputed

__all__ = ["coexpression", "denoised", "detection", "imputed", "predicted", "shares"]
