"""ADImpute's ensemble."""

from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import check_adata
from .._anndata.batches import BatchKey
from .._anndata.network.attached import attached_weights
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import start
from .._anndata.prepared import Input
from .._docs import documented
from .._dropouts.calibration import Calibrate
from .._dropouts.detectors import Dropouts, uses_neighbors
from .._dropouts.neighbors import NeighborDetector
from .._dropouts.rule import FillRule
from .._engine.dataset import Dataset
from .._engine.model import Fit, Method
from .._evaluation.ensemble.members import Imputer, Members
from .._evaluation.ensemble.run import members_for, run_ensemble
from .._evaluation.methods import Candidates
from .._factors.fit import fit_factor_model
from .._methods.factors import view_of
from .._problems import check_choice
from ._cells import drimpute, drimpute_method, knn_smoothing, knn_smoothing_method, scimpute, scimpute_method
from ._default import denoise, impute
from ._genes import baseline, baseline_method, network, network_method, saver, saver_method, scrabble, scrabble_method
from ._scisr import scisr, scisr_method
from ._shared import Params, as_published


def _factor_method(data: Input, params: Params) -> Method:
    """`pp.impute` with a new model, or without `dropouts`, `pp.denoise`."""
    dropouts, weights = params.get("dropouts"), attached_weights(data.adata)
    keep_off = uses_neighbors(dropouts)  # the model itself knows where a gene is off

    def estimator(dataset: Dataset) -> Fit:
        if isinstance(dropouts, NeighborDetector) and weights is None:
            model = dropouts.model
        else:
            model = fit_factor_model(dataset, weights)
        return view_of(model, dataset.wanted, dropouts is None, keep_off)

    return (lambda joint: estimator) if dropouts is None or keep_off else FillRule(dropouts).around(estimator)


#: What the ensemble can choose among, in the order that breaks ties.
IMPUTERS = {
    "impute": Imputer(impute, _factor_method),
    "denoise": Imputer(denoise, _factor_method),
    "scisr": Imputer(scisr, scisr_method),
    "network": Imputer(network, network_method),
    "baseline": Imputer(baseline, baseline_method),
    "scimpute": Imputer(scimpute, scimpute_method),
    "drimpute": Imputer(drimpute, drimpute_method),
    "saver": Imputer(saver, saver_method),
    "scrabble": Imputer(scrabble, scrabble_method),
    "knn_smoothing": Imputer(knn_smoothing, knn_smoothing_method),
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
    return run_ensemble(
        members, output, choice_key, is_stored, IMPUTERS["baseline"] if undecided == "baseline" else None
    )
