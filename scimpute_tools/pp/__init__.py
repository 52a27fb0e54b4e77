"""Imputation. Each function writes a layer on the scale of its input, and changes nothing else."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .._table import LAYER_WRITERS

if TYPE_CHECKING:  # for editors
    from ._ambient import remove_ambient as remove_ambient
    from ._cells import drimpute as drimpute
    from ._cells import knn_smoothing as knn_smoothing
    from ._cells import scimpute as scimpute
    from ._default import denoise as denoise
    from ._default import impute as impute
    from ._ensemble import ensemble as ensemble
    from ._genes import baseline as baseline
    from ._genes import network as network
    from ._genes import saver as saver
    from ._genes import scisr as scisr
    from ._genes import scrabble as scrabble
    from ._normalize_tpm import normalize_tpm as normalize_tpm

__all__ = sorted([*LAYER_WRITERS, "normalize_tpm"])


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the default method does not wait for the others' imports.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    files = "_default", "_ambient", "_normalize_tpm", "_genes", "_cells", "_ensemble"
    return next(getattr(own, name) for file in files if hasattr(own := import_module(f".{file}", __name__), name))


def __dir__() -> list[str]:
    return __all__
