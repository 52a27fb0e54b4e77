"""Whether cells hold UMIs or reads, from the share of each cell's non-zeros that are one count, and that are few."""

from __future__ import annotations

import numpy as np

UMI_ONES = 0.25  # ones are 39-70% of the non-zeros of UMI data, and 4-16% of reads
_TELLING_GENES = 100


def are_umis(ones: np.ndarray, few: np.ndarray, n_genes: np.ndarray) -> bool:
    """Deep UMI data have fewer ones, but their median stays far below that of reads."""
    return bool(np.average(ones, weights=n_genes) >= UMI_ONES or np.average(few, weights=n_genes) >= 0.5)


def two_protocols(ones: np.ndarray, few: np.ndarray, n_genes: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Which cells are plainly UMIs and which plainly reads, if there are both.

    The shallowest cells of a plate look like UMIs, but they are the thin end of a continuum. Joined data have a gap.
    """
    telling = n_genes >= _TELLING_GENES
    reads = telling & (ones < 0.2) & (few < 0.4)
    # Few genes are enough for UMIs, as in a panel, but only where such cells are many.
    umis = (ones >= 0.35) & (telling | ((~telling).mean() > 0.3))
    droplets = umis & (ones >= 0.6)
    n_umis, n_droplets, n_between = (int(cells.sum()) for cells in (umis, droplets, telling & ~reads & ~umis))
    apart = n_umis > max(n_between, 0.02 * len(ones)) or n_droplets > max(2, n_umis - n_droplets)
    return (umis, reads) if apart and reads.sum() > n_between / 4 else None
