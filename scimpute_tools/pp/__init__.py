"""Imputation. Each function writes a layer on the scale of its input, and changes nothing else."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors
    from ._cells import drimpute as drimpute
    from ._cells import knn_smoothing as knn_smoothing
    from ._cells import scimpute as scimpute
    from ._default import denoise as denoise
    from ._default import impute as impute
    from ._ensemble import ensemble as ensemble
    from ._genes import baseline as baseline
    from ._genes import network as network
    from ._genes import saver as saver
    from ._genes import scrabble as scrabble
    from ._normalize_tpm import normalize_tpm as normalize_tpm
    from ._scisr import scisr as scisr

_MODULES = {
    "_cells": ["drimpute", "knn_smoothing", "scimpute"],
    "_default": ["denoise", "impute"],
    "_ensemble": ["ensemble"],
    "_genes": ["baseline", "network", "saver", "scrabble"],
    "_normalize_tpm": ["normalize_tpm"],
    "_scisr": ["scisr"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the default method does not wait for the others' imports.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
