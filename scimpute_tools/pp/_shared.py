"""What the papers' methods share.

Each has a public function, and a `NAME_method` that builds its estimator. The ensemble calls only the latter.
"""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from .._anndata.factors.reuse import neighbors_of
from .._anndata.imputation import detector_of
from .._anndata.prepared import Input
from .._dropouts.rule import FillRule
from .._table import PUBLISHED

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
#: A public function's own arguments, by name.
Params: TypeAlias = Mapping[str, Any]


def fill_rule(data: Input, params: Params) -> FillRule:
    detector = detector_of(data, params["dropouts"])
    calibrate, keep_measured = params.get("calibrate", False), params.get("keep_measured", True)
    return FillRule(detector, calibrate, keep_measured, neighbors_of=partial(neighbors_of, data))


def as_published(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """With `published=True`, the function gets its paper's settings. Its docstring lists them at `$settings`."""
    settings = PUBLISHED[function.__name__]

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if kwargs.get("published"):
            for name, value in settings.items():
                given = kwargs.setdefault(name, value)
                if not (np.isscalar(given) and given == value):
                    raise ValueError(f"published=True sets {name}={value!r}. Leave out one of the two arguments.")
        return function(*args, **kwargs)

    listed = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    call.__doc__ = (function.__doc__ or "").replace("$settings", f"`{listed}`")
    return call
