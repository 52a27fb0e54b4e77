"""Refusing work that the memory at hand cannot hold."""

from pathlib import Path

import psutil


def available_memory() -> int:
    """Bytes that can still be had, minding the limit of a container or a cluster job."""
    available = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        available = min(available, int(text) - psutil.Process().memory_info().rss)
    return available


def require_memory(n_bytes: int, what: str, advice: str) -> None:
    if n_bytes > (available := available_memory()):
        raise MemoryError(
            f"{what} would take about {n_bytes / 1e9:.1f} GB, and {available / 1e9:.1f} GB of memory is free. {advice}"
        )
