"""Imputation. Each function writes a layer on the scale of its input, and changes nothing else."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .._table import METHODS

if TYPE_CHECKING:  # for editors
    from ._baseline import baseline as baseline
    from ._denoise import denoise as denoise
    from ._drimpute import drimpute as drimpute
    from ._ensemble import ensemble as ensemble
    from ._impute import impute as impute
    from ._knn_smoothing import knn_smoothing as knn_smoothing
    from ._network import network as network
    from ._normalize_tpm import normalize_tpm as normalize_tpm
    from ._saver import saver as saver
    from ._scimpute import scimpute as scimpute
    from ._scisr import scisr as scisr
    from ._scrabble import scrabble as scrabble

__all__ = sorted([*METHODS, "normalize_tpm"])


def __getattr__(name: str) -> Any:
    # Each function has the module of its name. It is loaded on first use, so that a call imports only its own method.
    if name in __all__:
        return getattr(import_module(f"._{name}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
