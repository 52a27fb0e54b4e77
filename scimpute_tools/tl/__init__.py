"""Analyses that write to `var`, `varp` or `uns`."""

__all__: list[str] = []
