"""scISR's perturbation clustering of genes, on its own."""

from __future__ import annotations

import numpy as np
from anndata import AnnData

from .._anndata.arguments import GeneMask, Seed
from .._anndata.call import Call
from .._docs import documented
from .._dropouts.hypergeometric import LARGE, TRAINING, check_alpha, fit_hypergeometric_detector
from .._engine.population import Population
from .._methods.scisr import bounded, logged_columns, subspace_names
from .._methods.scisr.subspaces import Subspaces, find_subspaces, ks_of
from .._problems import Declined, check_count


@documented
def gene_subspaces(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "subspace",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    alpha: float = 0.01,
    k_range: tuple[int, int] = (2, 5),
    n_perturbations: int = 20,
) -> AnnData | None:
    """Cluster genes by k-means, with the k whose partition best survives added noise (scISR, Tran et al. 2022).

    Of several equally stable k, the smallest is taken.

    Parameters
    ----------
    {adata, layer, use_raw, scale}
    mask_var
        The genes to cluster: a boolean column of `var`, a boolean array, or a list of names. By default, the training
        genes of :func:`~scimpute_tools.pp.scisr`.
    {gene_symbols}
    {key_added, n_jobs, rng, copy}
    alpha
        The significance level of the test that finds the training genes.
    k_range
        The smallest and the largest number of subspaces to try.
    n_perturbations
        How many times noise is added.

    Returns
    -------
    None, or a copy if `copy`. Sets `var[key_added]`, which is missing for genes that were not clustered, and
    `uns[key_added]` with `k`, `k_tried`, the `stability` of each, its `agreement` in each perturbation, and `noise`.
    """
    call = Call("gene_subspaces", locals())
    check_alpha(alpha)
    ks = ks_of(k_range)
    check_count("n_perturbations", n_perturbations)
    if call.key in adata.var and call.key not in adata.uns:
        raise ValueError(f"var[{call.key!r}] exists and is not a result of scimpute-tools. Choose another key_added.")

    def cluster(population: Population) -> tuple[np.ndarray, Subspaces]:
        chosen = population.wanted
        if mask_var is None:
            chosen = fit_hypergeometric_detector(population, alpha).classes == TRAINING
        if len(genes := np.flatnonzero(chosen)) < ks[0]:
            raise Declined(f"too few genes to cluster ({len(genes)}). Choose others with mask_var.")
        values = logged_columns(bounded(population).sample(LARGE), genes).toarray()
        return genes, find_subspaces(values, ks, population.rng(), population.workers, n_perturbations)

    (found,) = call.fit(cluster)
    if isinstance(found, Declined):
        return call.finish({}, var={call.key: subspace_names(call.adata.n_vars)})
    genes, subspaces = found
    return call.finish(
        subspaces.summary(), var={call.key: subspace_names(call.adata.n_vars, (genes, subspaces.labels))}
    )
