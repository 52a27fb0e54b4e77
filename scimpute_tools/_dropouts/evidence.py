"""Which genes may be filled at all.

Any fill differs a little between cell types, and so would make a marker of a gene that is only noise.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._engine.dataset import Dataset
from .._engine.model import IMPUTED, NOT_SELECTED, Estimator, Fit
from .detectors import Detector


def gene_status(n_genes: int, *detectors: Detector | None) -> np.ndarray:
    """Per gene: IMPUTED if all the detectors allow it, or else the reason of the first that does not."""
    status = np.full(n_genes, IMPUTED, object)
    for detector in detectors:
        if detector is not None:
            status = np.where(status == IMPUTED, detector.status, status)
    return status


def restricted(estimator: Estimator, status: np.ndarray) -> Estimator:
    """`estimator`, spared the genes whose `status` is not IMPUTED. They are reported with that status."""
    allowed = status == IMPUTED

    def fit(dataset: Dataset) -> Fit:
        found = estimator(replace(dataset, wanted=dataset.wanted & allowed))
        has_no_reason = (found.status == IMPUTED) | (found.status == NOT_SELECTED)
        return replace(found, status=np.where(has_no_reason & ~allowed, status, found.status))

    return fit
