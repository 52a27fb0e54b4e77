"""Testing methods on hidden values: as a whole, and gene by gene."""

from dataclasses import replace

import pandas as pd
from anndata import AnnData

from .. import pp
from .._anndata import keys
from .._anndata.arguments import check_adata
from .._anndata.batches import BatchKey
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import start
from .._anndata.prepared import prepare
from .._docs import documented
from .._dropouts.rule import Calibrate
from .._evaluation.assess.run import MIN_CELLS, run_assessment
from .._evaluation.ensemble.members import Members, members_of
from .._evaluation.ensemble.run import run_evaluation
from .._evaluation.ensemble.scores import Plan
from .._evaluation.methods import Candidates, named
from .._problems import check_count
from .._table import METHODS
from ..pp._ensemble import IMPUTERS
from ..pp._shared import as_published


@documented
def assess(
    adata: AnnData,
    methods: Candidates = "impute",
    *,
    groupby: str | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = "auto",
    key_added: str = keys.ASSESSMENT,
    n_jobs: int | None = None,
    rng: Seed = 0,
    umi: bool | None = None,
    n_cells: int = 5000,
) -> pd.DataFrame:
    """Test whether imputation helps on these data, and whether it invents anything.

    Half of the molecules are hidden (of reads or TPM, up to a tenth of the non-zeros), and decoy genes are added:
    pure noise, and markers of one group that are equal in the others. Each method imputes that, and is scored on the
    hidden values and the decoys.

    Parameters
    ----------
    {adata}
    methods
        The name of a function of `pp`, a function, a list of those, or a dict that names them. Give options with
        `functools.partial(sit.pp.baseline, dropouts="all")`. Your own function gets an AnnData whose `X` is on the
        scale of your data, and answers on that scale: it returns a matrix, or changes `X`, or adds one layer.
    groupby
        A column of `obs` with cell types, between which markers are sought. By default, the cells are clustered.
    {layer, use_raw, scale}
    batch_key
        A column of `obs`, or a list of them. It is passed to the functions of `pp`, and all scores are taken within
        its groups. `"auto"` takes the usual columns of samples, and passes them only to the default method. Where
        there are groups, it looks for genes that cross between them, and runs each method again on two made-up
        conditions.
    {key_added, n_jobs, rng, umi}
    n_cells
        Larger data are sampled down to about this many cells.

    Returns
    -------
    A table with a row for doing nothing and one for each method: `verdict`, `recovery`, `bias`, `false_markers`,
    `false_correlations`, `marker_zeros_kept`, `zeros_filled`, `fill_bias`, `invented_markers`, `false_differences`,
    `false_fold`, `marker_leak`, `rare_markers_kept`, `crossed_genes`, `change_spread` and `false_changes`. Sets
    `uns[key_added]`, with that table as `scores`, the overall `verdict` in words, the `advice` for each use, each
    method's `reasons`, the `genes` that each recovers best, scores for each of the `samples`, and each run's
    `ambient` RNA. The default methods are scored with `keep_ambient=True`, since hidden molecules are ambient too.
    """
    options, params = split_arguments(locals())
    functions = named(methods, {name: getattr(pp, name) for name in METHODS})
    check_count("n_cells", n_cells, MIN_CELLS)
    data, output = start(adata, "assess", options, params | {"methods": list(functions)})
    details = run_assessment(data, functions, groupby, n_cells)
    output.store_from(data, details)
    return details["scores"].copy()


@as_published
@documented
def evaluate_methods(
    adata: AnnData,
    methods: Candidates | None = None,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = keys.BEST_METHOD,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: str | None = None,
    calibrate: Calibrate = "auto",
    criterion: str = Plan.criterion,
    masking: str = Plan.masking,
    share: float | None = Plan.share,
    min_entries: int = Plan.min_entries,
    shrink: float = Plan.shrink,
    n_cells: int = Plan.n_cells,
    n_rounds: int = Plan.n_rounds,
) -> AnnData | None:
    """Hide some values, let each method impute them, and choose the best for each gene (Leote, Wu & Beyer 2022).

    :func:`~scimpute_tools.pp.ensemble` then follows that choice. A control that knows only each gene's mean and each
    cell's depth is scored too, and is never chosen. A method that fails or declines is reported, and the others go on.

    Parameters
    ----------
    {adata}
    methods
        The members: names of functions of `pp`, your own functions, or a dict that names them, as in :func:`assess`.
        By default the fast ones: `impute`, `baseline`, `drimpute`, `knn_smoothing`, and `network` if one is attached.
    {layer, use_raw, scale}
    batch_key
        A column of `obs`. Each of its groups is evaluated on its own.
    mask_var
        The genes to score: a boolean column of `var`, a boolean array, or a list of names.
    {gene_symbols, key_added, n_jobs, rng, copy, umi, published}
    dropouts
        The name of a detector, or `"all"`. It is passed to the members that take it. By default each has its own.
    calibrate
        Passed to the members that take it.
    criterion
        `"recovery"` (the measure of :func:`assess`), `"error"` (the lowest mean squared error, as in ADImpute's
        package) or `"correlation"` (as in its paper).
    masking
        `"molecules"` hides single molecules of UMI counts. `"uniform"` hides non-zero entries. `"entries"` does so too,
        but adds at most a quarter to a gene's zeros. `"expression"` hides them as often as genes of that mean are zero.
        `"auto"` is `"molecules"` for UMIs, and otherwise `"entries"`.
    share
        The share to hide. By default 0.2 of the molecules, or 0.1 of the entries.
    min_entries
        Genes that are detected in fewer cells get no best method. A score that rests on fewer values is taken mostly
        from similar genes, or with `shrink=0` is dropped.
    shrink
        One gene's scores are noisy, so each is moved by up to this many standard errors towards the method's usual
        score in similar genes. 0 gives the plain scores.
    n_cells
        Larger groups are sampled down to this many cells.
    n_rounds
        How often to hide values anew. More rounds give surer scores, and take as much longer.

    Returns
    -------
    None, or a copy if `copy`. Sets `var[key_added]`, which is missing where no member was scored;
    `varm[f"{key_added}_scores"]`, with a column for each member and for `"control"`; `varm[f"{key_added}_top"]`, which
    marks the top performers; and `uns[key_added]`, with the members' `problems`. With `batch_key` these are over all
    groups, and group `i` of `uns[key_added]["groups"]` also has a choice and scores under `f"{key_added}_{i}"`. Of UMIs
    joined to reads, the kind with the smaller group has its choice under `f"{key_added}_umis"` or `_reads`.
    """
    options, _ = split_arguments(locals())
    check_adata(adata)
    plan = Plan(criterion, masking, share, min_entries, shrink, n_cells, n_rounds)
    if not isinstance(dropouts, str | None):
        raise TypeError("dropouts must be the name of a detector: a mask cannot know which values will be hidden.")
    chosen = members_of(methods, IMPUTERS, adata, published)
    data = prepare(adata, replace(options, key_added=None))
    return run_evaluation(adata, key_added, Members(data, chosen, dropouts, calibrate, published), plan, copy)
