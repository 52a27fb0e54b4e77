"""scImpute, DrImpute, SAVER, SCRABBLE and kNN-smoothing: agreement with the originals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anndata as ad
import numpy as np
import scipy.sparse as sp
from common import Folder, measure, write_table

import scimpute_tools as sit

NAMES = {
    "scimpute": "scImpute",
    "drimpute": "DrImpute",
    "saver": "SAVER",
    "scrabble": "SCRABBLE",
    "knn_smoothing": "kNN-smoothing",
}

#: Per method: the file of the original's output, its CPU seconds, and the options of that run.
ORIGINALS: dict[str, tuple[str, float, dict[str, Any]]] = {
    "scimpute": ("scimpute_labeled", 14, {"labels_key": "label"}),
    "drimpute": ("drimpute", 16, {}),
    "saver": ("saver", 171, {}),
    "scrabble": ("scrabble", 160, {"bulk": "mean"}),
    "knn_smoothing": ("knn_smoothing", 0.2, {"k": 16}),
}


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sp.issparse(matrix) else matrix


def _published_run(folder: Folder, method: str) -> Callable[[], np.ndarray]:
    adata = ad.read_h5ad(folder.root / "reference" / "members_input.h5ad")
    counts = _dense(adata.X)
    adata.var["mean"] = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0) * counts.sum(axis=1).mean()

    def run() -> np.ndarray:
        getattr(sit.pp, method)(adata, published=True, n_jobs=1, **ORIGINALS[method][2])
        return _dense(adata.layers[method])

    run()
    return run


def main(folder: Folder) -> None:
    counts = _dense(ad.read_h5ad(folder.root / "reference" / "members_input.h5ad").X)
    to_cpm, rows = 1e6 / counts.sum(axis=1, keepdims=True), []
    for method, (file, seconds, _) in ORIGINALS.items():
        cost = measure(_published_run, folder, method)
        ours, theirs = cost.result, np.load(folder.root / "reference" / f"members_{file}.npz")["X"]
        if method in ("saver", "knn_smoothing"):
            ours, theirs = ours / ours.sum(axis=1, keepdims=True), theirs / theirs.sum(axis=1, keepdims=True)
        ours = {"drimpute": np.log2(ours * to_cpm + 1), "scrabble": ours * to_cpm}.get(method, ours)
        r = np.corrcoef(ours[counts == 0], theirs[counts == 0])[0, 1]
        rows.append({"Method": NAMES[method], "r": f"{r:.4f}", "CPU s": cost.cpu, "The original's CPU s": seconds})
    write_table("members_parity", rows)


if __name__ == "__main__":
    main(Folder.from_command_line())
