"""Real and simulated data."""

from ._real import adimpute_network, pbmc68k_counts
from ._simulations import simulate_correlated_groups, simulate_counts, simulate_normal_dropout, simulate_uniform_dropout

__all__ = [
    "adimpute_network",
    "pbmc68k_counts",
    "simulate_correlated_groups",
    "simulate_counts",
    "simulate_normal_dropout",
    "simulate_uniform_dropout",
]
