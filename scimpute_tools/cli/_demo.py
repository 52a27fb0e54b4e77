"""The demo: real counts, imputed and drawn."""

from __future__ import annotations

from pathlib import Path

import anndata as ad

from .. import datasets, pp
from ._commands import summary
from ._output import check_output, drafting


def demo(folder: Path, force: bool) -> None:
    data = folder / "scimpute_demo.h5ad"
    folder.mkdir(parents=True, exist_ok=True)
    check_output(data, (".h5ad",), force)
    adata = datasets.pbmc68k_counts()
    pp.impute(adata)
    with drafting(data, force) as draft, ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(draft)
    print(summary(adata, "imputed"))
