"""Draw UMAPs of scanpy's PCA and of `tl.embed` side by side: python docs/pictures/draw_embedding.py FOLDER"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from draw_tasks import DOCS, save

TITLES = {"PCA": "variable genes and PCA", "embed": "tl.embed"}


def main(root: Path) -> None:
    sys.path.append(str(DOCS.parent / "benchmarks"))
    import atlases
    import embedding
    from common import Folder

    folder = Folder(root)
    data = {"Sorted blood cells": folder.read("zheng_sorted"), "120 simulated types": atlases.planted(folder)}
    _, panels = plt.subplots(2, 2, figsize=(9, 9), layout="constrained")
    for row, (name, adata) in zip(panels, data.items(), strict=True):
        types, labels = pd.factorize(adata.obs["label"])
        is_few = len(labels) <= 10
        palette = plt.cm.tab10(range(10)) if is_few else np.random.default_rng(0).uniform(0.05, 0.9, (len(labels), 3))
        for ax, (kind, draw) in zip(row, embedding.MAPS.items(), strict=True):
            cells = embedding.with_neighbours(draw(embedding.counts_of(adata)))
            sc.tl.umap(cells)
            ax.scatter(*cells.obsm["X_umap"].T, c=palette[types], s=4 if is_few else 1, linewidths=0)
            ax.set(title=f"{name}: {TITLES[kind]}", xticks=[], yticks=[])
        if is_few:
            dots = [plt.Line2D([], [], marker="o", linestyle="", color=colour) for colour in palette[: len(labels)]]
            row[0].legend(dots, labels, frameon=False, fontsize="small")
    save(DOCS / "pictures" / "embedding.png")


if __name__ == "__main__":
    plt.switch_backend("agg")
    main(Path(sys.argv[1]))
