"""Values from a stored model or result. These functions return their answer, and change nothing."""

from ._predicted import predicted
from ._responses import responses
from ._shares import detection, shares
from ._values import coexpression, denoised, imputed

__all__ = ["coexpression", "denoised", "detection", "imputed", "predicted", "responses", "shares"]
