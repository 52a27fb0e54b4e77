"""Refusing work that the memory at hand cannot hold."""

import proclimits
import psutil


def available_memory() -> int:
    """Bytes that can still be had, minding the limit of a container or a cluster job."""
    available = psutil.virtual_memory().available
    if budget := proclimits.get_memory_budget():
        # The budget's own `available` counts cached files as used, and reading a large input fills a job with those.
        available = min(available, max(0, budget.limit - psutil.Process().memory_info().rss))
    return available


def require_memory(n_bytes: int, what: str, advice: str) -> None:
    if n_bytes > (available := available_memory()):
        raise MemoryError(
            f"{what} would take about {n_bytes / 1e9:.1f} GB, and {available / 1e9:.1f} GB of memory is free. {advice}"
        )
