"""The functions that the ensemble can choose among."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from .._table import METHODS


def member_functions() -> dict[str, Callable[..., Any]]:
    return {name: getattr(import_module(f"._{name}", __package__), name) for name in METHODS if name != "ensemble"}
