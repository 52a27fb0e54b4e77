"""With `batch_key`: do the methods invent differences between conditions, and do real ones survive."""

from __future__ import annotations

import warnings
from functools import partial

import anndata as ad
import numpy as np
import questions
import scipy.sparse as sp
from common import Folder, run_steps, write_table

import scimpute_tools as sit
from scimpute_tools._table import METHODS

DATA = ("kang_celltypes", "paul15")


def _answer(folder: Folder, method: str, adata: ad.AnnData) -> sp.csr_matrix:
    if method == "network":
        sit.tl.add_network(adata, folder.published_network)
    with warnings.catch_warnings(action="ignore"):
        return questions.product_conditions(adata, method)


def random_split(folder: Folder) -> None:
    rows = {"nothing": {}} | {method: {} for method in METHODS}
    for name in DATA:
        for method in METHODS:
            scores = questions.conditions(folder.read(name), partial(_answer, folder, method))
            rows["nothing"][name], rows[method][name] = scores["false_changes_before"], scores["false_changes"]
            rows[method]["knock-outs filled"] = max(
                scores["knocked_out_filled"], rows[method].get("knock-outs filled", 0)
            )
    write_table("conditions_random", [{"method": method} | row for method, row in rows.items()])


def real_effects(folder: Folder) -> None:
    adata = sit.pp.denoise(folder.read("papalexi_crispr"), batch_key="label", copy=True)
    depth, rows = np.asarray(adata.X.sum(axis=1)).ravel(), []
    sides = [(adata.obs["label"] == label).to_numpy() for label in ("STAT1", "JAK2", "non-targeting")]
    for gene, side in zip(("STAT1", "JAK2"), sides, strict=False):
        row = {"effect": f"papalexi_crispr: {gene} under its guides, over the non-targeting ones"}
        for name, layer in {"measured": None, "estimated": "denoised"}.items():
            values = adata.obs_vector(gene, layer=layer)
            row[name] = (values[side].sum() / depth[side].sum()) / (values[sides[-1]].sum() / depth[sides[-1]].sum())
        rows.append(row)
    adata = folder.read("kang_donors")
    control = (adata.obs["condition"].str.lower() == "ctrl").to_numpy()
    induced = (adata.X[~control].getnnz(axis=0) > 0.1 * (~control).sum()) & (
        adata.X[control].getnnz(axis=0) < 0.01 * control.sum()
    )
    sit.pp.impute(adata, batch_key="condition", mask_var=induced)
    for name, cells in {"control": control, "stimulated": ~control}.items():
        shares = [
            matrix[cells][:, induced].nnz / cells.sum() / induced.sum() for matrix in (adata.X, adata.layers["imputed"])
        ]
        effect = f"kang_donors: non-zeros of {induced.sum()} induced genes in {name} cells"
        rows.append({"effect": effect, "measured": shares[0], "estimated": shares[1]})
    write_table("conditions_real", rows)


def main(folder: Folder) -> None:
    run_steps([random_split, real_effects], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
