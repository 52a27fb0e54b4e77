"""ADImpute's ensemble."""

from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import check_adata
from .._anndata.batches import BatchKey
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import start
from .._docs import documented
from .._dropouts.detectors import Dropouts
from .._dropouts.rule import Calibrate
from .._evaluation.ensemble.members import Imputer, Members
from .._evaluation.ensemble.run import members_for, run_ensemble
from .._evaluation.methods import Candidates
from .._problems import check_choice
from .._table import METHODS
from . import _cells, _default, _genes
from ._shared import as_published

#: What the ensemble can choose among, in the order that breaks ties.
IMPUTERS = {
    name: Imputer(getattr(module, name), getattr(module, f"{name}_method"))
    for name in METHODS
    for module in (_default, _genes, _cells)
    if hasattr(module, name)
}


@as_published
@documented
def ensemble(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "ensemble",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: Dropouts | None = None,
    calibrate: Calibrate = "auto",
    methods: Candidates | None = None,
    undecided: str = "keep",
    choice_key: str = keys.BEST_METHOD,
) -> AnnData | None:
    """Fill each gene's zeros by the method that is best for it (ADImpute; Leote, Wu & Beyer 2022).

    It follows the choice of :func:`~scimpute_tools.tl.evaluate_methods`, and makes one first if none is stored. A
    member is run only for the genes that it won. If it fails or declines, they go to the next best, with a warning.
    It needs the whole matrix in memory.

    {imputing}
    {published}
    dropouts
        Which zeros to fill, as in :func:`baseline`, for all members. By default each has its own detector, and your own
        functions get `"neighbors"`.
    calibrate
        Passed to the members that take it.
    methods
        The members, as in :func:`~scimpute_tools.tl.evaluate_methods`. By default those of the stored choice, or else
        the fast ones. Your own functions are not stored, so pass them again. Other members are evaluated anew.
    undecided
        For genes without a best method: `"keep"` leaves them alone, and `"baseline"` gives them to Baseline, as
        published.
    choice_key
        The column of `var` that holds the choice, or will hold it.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]`, `var[f"{key_added}_method"]` (the
    member that each gene came from) and `uns[key_added]`, with the members' `problems`. If it evaluates, it also sets
    what :func:`~scimpute_tools.tl.evaluate_methods` sets.
    """
    options, params = split_arguments(locals())
    check_choice("undecided", undecided, ("keep", "baseline"))
    check_adata(adata)
    chosen, is_stored = members_for(adata, methods, IMPUTERS, choice_key, published)
    data, output = start(adata, "ensemble", options, params | {"methods": list(chosen)})
    members = Members(data, chosen, dropouts, calibrate, published)
    baseline = IMPUTERS["baseline"] if undecided == "baseline" else None
    return run_ensemble(members, output, choice_key, is_stored, baseline)
