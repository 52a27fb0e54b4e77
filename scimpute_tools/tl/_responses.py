"""What changes between conditions, with donors as the replicates."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anndata import AnnData

from .._anndata import keys
from .._anndata.options import Options
from .._anndata.output import reserve
from .._anndata.rankings import grouping_for_scanpy, refuse_estimates
from .._anndata.responses.plan import Plan
from .._anndata.responses.samples import Samples
from .._anndata.responses.tables import find_responses
from .._docs import documented


@documented
def responses(
    adata: AnnData,
    condition: str,
    *,
    reference: str | float | None = None,
    sample_key: str | None,
    group: str | float | Sequence[str | float] | None = None,
    groupby: str | None = None,
    covariates: str | Sequence[str] | None = "auto",
    interaction: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    scale: str = "auto",
    umi: bool | None = None,
    key_added: str = keys.RESPONSES,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Find the genes that change between conditions in each cell type, with donors as the replicates.

    Each donor's measured counts are summed and tested, so no model is needed. They may be summed already.

    Parameters
    ----------
    {adata}
    condition
        A column of `obs` with the conditions.
    reference
        The condition to compare with, such as the control. Leave it out to test for a trend along a column of numbers,
        such as dose or age.
    sample_key
        A column of `obs` with the donors, animals or samples. If `obs` also has a column with a usual name for donors,
        samples are summed by donor. Donors that are in both conditions are paired. None is for a screen without
        replicates: cells are then the replicates, and the answer holds for these samples only.
    group
        The conditions to test, each against the reference. By default, all the others.
    groupby
        A column of `obs` with the cell types, each of which is tested alone. By default, all cells are one type.
    covariates
        Columns of `obs` to allow for, with labels or numbers. `"auto"` takes those with the usual names, such as
        `batch`, `sex` and `age`, and may stand in a list beside others. None allows for none.
    interaction
        A column of `obs`, which may be `groupby`. The test is then whether the response at each of its levels differs
        from that at its first.
    {layer}
    use_raw
        Read `adata.raw`. As in scanpy, that is the default if there is one and no `layer` is named.
    {reading: scale, umi, key_added, n_jobs, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` as :func:`scanpy.tl.rank_genes_groups` does, with a group for each
    cell type and comparison. Its `logfoldchanges` are the estimated changes, and `logfoldchanges_shrunk` stand beside
    them. The table `samples` says what each group had, and `study` which columns of `obs` were used.
    :func:`~scimpute_tools.get.responses` gives all of it as one table.
    """
    design = {"condition": condition, "sample_key": sample_key, "covariates": covariates, "interaction": interaction}
    output = reserve(adata, "responses", key_added, design | {"layer": layer}, copy)
    plan = Plan.of(adata, condition, reference, group, sample_key, groupby, covariates, interaction)
    use_raw = layer is None and adata.raw is not None if use_raw is None else use_raw
    refuse_estimates(adata, layer, use_raw)
    samples = Samples.of(adata, plan, Options(layer=layer, use_raw=use_raw, scale=scale, n_jobs=n_jobs, umi=umi))
    tables = find_responses(plan, samples)

    column = keys.of(key_added, keys.GROUPS)
    obs = {column: plan.groups()}
    is_by_type = groupby is not None and plan.n_sides == 2
    is_by_condition = groupby is None and not plan.is_numeric
    if interaction is None and (is_by_type or is_by_condition):  # a column of obs has the groups' names already
        column, obs = grouping_for_scanpy(adata, groupby or condition, key_added)
    recorded: dict[str, Any] = {"cell_types": groupby, "use_raw": use_raw, "scale": scale, "umi": umi}
    if not plan.is_numeric:
        control, *tested = plan.conditions
        recorded |= {"control": control, "group": tested[0] if len(tested) == 1 else tested}
    # Unless the reference is "rest", scanpy's filter ignores the stored changes, and compares the cell types instead.
    recorded |= {"groupby": column, "reference": "rest", "method": "pseudobulk", "corr_method": "benjamini-hochberg"}
    return replace(output, params={**output.params, **recorded}).store(samples.data.description | tables, obs=obs)
