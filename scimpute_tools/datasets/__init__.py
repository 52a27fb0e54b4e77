"""Real and simulated data."""

__all__: list[str] = []
