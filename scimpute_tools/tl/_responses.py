"""What changes between conditions, with donors as the replicates."""

from dataclasses import replace

from anndata import AnnData

from .._anndata import keys
from .._anndata.options import Options
from .._anndata.output import reserve
from .._anndata.prepared import prepare
from .._anndata.rankings import grouping_for_scanpy, refuse_estimates
from .._anndata.responses import Study, find_responses
from .._docs import documented


@documented
def responses(
    adata: AnnData,
    condition: str,
    *,
    reference: str,
    sample_key: str | None,
    group: str | None = None,
    groupby: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    scale: str = "auto",
    umi: bool | None = None,
    key_added: str = keys.RESPONSES,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find the genes that change between two conditions in each cell type, with samples as the replicates.

    Each sample's measured counts are summed and tested, so no model is needed.

    Parameters
    ----------
    {adata}
    condition
        A column of `obs` with the conditions.
    reference
        The condition to compare with, such as the control.
    sample_key
        A column of `obs` with the donors or animals. Those that are in both conditions are paired. None is for a
        screen without replicates: cells are then the replicates, and the answer holds for these samples only.
    group
        The condition to test. It need not be named if there are only two.
    groupby
        A column of `obs` with the cell types, each of which is tested alone. By default, all cells are one type.
    {layer}
    use_raw
        Read `adata.raw`. As in scanpy, that is the default if there is one and no `layer` is named.
    {reading: scale, umi, key_added, n_jobs, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` as :func:`scanpy.tl.rank_genes_groups` does, with a group for each
    cell type: `names`, `scores`, `logfoldchanges` (shrunk, of log2), `pvals` and `pvals_adj`. It also has the changes'
    `standard_errors`, and the table `samples`, which says for each type what was compared and whether that was enough.
    """
    params = {"condition": condition, "reference": str(reference), "sample_key": sample_key, "layer": layer}
    output = reserve(adata, "responses", key_added, params, copy)
    study = Study.of(adata, condition, str(reference), group, sample_key, groupby)
    refuse_estimates(adata, layer)
    use_raw = layer is None and adata.raw is not None if use_raw is None else use_raw
    data = prepare(adata, Options(layer=layer, use_raw=use_raw, scale=scale, n_jobs=n_jobs, umi=umi))
    tables = find_responses(data, study)
    column, obs = grouping_for_scanpy(adata, groupby or condition, key_added)
    recorded = {"group": study.group, "groupby": column, "use_raw": use_raw, "scale": scale, "umi": umi}
    recorded |= {"method": "pseudobulk", "corr_method": "benjamini-hochberg"}
    return replace(output, params=params | recorded).store(data.description | tables, obs=obs)
