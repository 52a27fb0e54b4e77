"""For the tools that fit a model if the data hold none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anndata import AnnData

from .._anndata import keys
from ._fit_factors import fit_factors


@contextmanager
def with_model(
    adata: AnnData, copy: bool, layer: str | None, use_raw: bool | None, **options: Any
) -> Iterator[AnnData]:
    """`adata` if it has a model. Otherwise it gets one, or with `copy` its copy does. A failure takes it away again."""
    if keys.FACTORS in adata.uns:
        yield adata
        return
    if use_raw is None:  # as in scanpy's own test
        use_raw = layer is None and adata.raw is not None
    before = {slot: set(getattr(adata, slot)) for slot in ("obs", "obsm", "var", "varm", "uns")}
    fitted = fit_factors(adata, layer=layer, use_raw=use_raw, copy=copy, **options)
    try:
        yield adata if fitted is None else fitted
    except BaseException:
        for slot, names in before.items():
            for name in set(getattr(adata, slot)) - names:
                del getattr(adata, slot)[name]
        raise


def model_details(fitted: AnnData) -> dict[str, str]:
    """What a record says of the model that gave the result."""
    return {keys.STORED_MODEL: fitted.uns[keys.FACTORS]["model"]}
