"""`published=True`: one switch for the arguments that give a paper's own behaviour."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def as_published(**settings: Any) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """With `published=True`, the function gets these arguments. Its docstring lists them in place of `$settings`."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if kwargs.get("published"):
                for name, value in settings.items():
                    given = kwargs.setdefault(name, value)
                    if not (isinstance(given, type(value)) and given == value):
                        raise ValueError(f"published=True sets {name}={value!r}. Leave out one of the two arguments.")
            return function(*args, **kwargs)

        listed = ", ".join(f"{name}={value!r}" for name, value in settings.items())
        call.__doc__ = (function.__doc__ or "").replace("$settings", f"`{listed}`")
        return call

    return decorate
