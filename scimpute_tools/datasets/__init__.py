"""Real and simulated data."""

from ._adimpute import adimpute_network
from ._pbmc import pbmc68k_counts

__all__ = ["adimpute_network", "pbmc68k_counts"]
