"""Dropout imputation for single-cell RNA-seq, on AnnData."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from ._problems import ImputationWarning

if TYPE_CHECKING:
    from . import datasets, get, metrics, pl, pp, tl

__version__ = "0.4.0"
__all__ = ["ImputationWarning", "__version__", "datasets", "get", "metrics", "pl", "pp", "tl"]


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, so that the command line can answer --help before numpy and anndata are imported.
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
