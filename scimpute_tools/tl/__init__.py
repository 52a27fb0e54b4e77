"""Analyses that write to `obs`, `var` and `uns`, and to their matrices."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # for editors
    from ._answers import coexpression as coexpression
    from ._answers import markers as markers
    from ._assess import assess as assess
    from ._assess import evaluate_methods as evaluate_methods
    from ._embed import embed as embed
    from ._fit_factors import fit_factors as fit_factors
    from ._network import add_network as add_network
    from ._network import learn_network as learn_network
    from ._network import score_network as score_network
    from ._responses import responses as responses
    from ._steps import dropout_probability as dropout_probability
    from ._steps import dropout_test as dropout_test
    from ._steps import gene_subspaces as gene_subspaces

_MODULES = {
    "_answers": ["coexpression", "markers"],
    "_assess": ["assess", "evaluate_methods"],
    "_embed": ["embed"],
    "_fit_factors": ["fit_factors"],
    "_network": ["add_network", "learn_network", "score_network"],
    "_responses": ["responses"],
    "_steps": ["dropout_probability", "dropout_test", "gene_subspaces"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    # Loaded on first use, as in `pp`: some of these import scipy.stats, which takes longer than a small fit.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
