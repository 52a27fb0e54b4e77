"""Analyses that write to `var`, `varp` or `uns`."""

from ._network import add_network, learn_network, score_network

__all__ = ["add_network", "learn_network", "score_network"]
