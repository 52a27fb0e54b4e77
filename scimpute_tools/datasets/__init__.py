"""Real and simulated data."""

from ._adimpute import adimpute_network

__all__ = ["adimpute_network"]
