"""Steps of scISR and scImpute, on their own."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import mixture_labels
from .._anndata.batches import BatchKey
from .._anndata.imputation import Groupwise, combine, fit_each, groupwise_layer, per_group
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import Output, start
from .._anndata.prepared import Input
from .._docs import documented
from .._dropouts.hypergeometric import (
    LARGE,
    NOT_TESTED,
    TRAINING,
    ZeroTest,
    check_alpha,
    fit_hypergeometric_detector,
    run_test,
)
from .._dropouts.mixture import fit_mixture
from .._engine.dataset import Dataset
from .._engine.layer import Filled
from .._methods.scisr import bounded, logged_columns, subspace_names
from .._methods.subspaces import Subspaces, find_subspaces, ks_of
from .._problems import Declined, check_choice, check_count, check_number

_PER_ENTRY = ("mask", "p_imputable", "p_trustworthy")


@documented
def dropout_test(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    key_added: str = "dropout_test",
    n_jobs: int | None = None,
    copy: bool = False,
    alpha: float = 0.01,
    force: bool = False,
    per_entry: str | Sequence[str] = (),
) -> AnnData | None:
    """Test each zero for being a dropout, and class the genes by the outcome (scISR, Tran et al. 2022).

    A zero is imputable if its gene has significantly more zeros than its cell, and trustworthy if it has significantly
    fewer. All cells are tested, however many there are.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, key_added, n_jobs, copy}
    alpha
        The significance level of both one-sided tests.
    force
        Test faint genes too, and class no gene as `"too sparse"` for being imputable in more than half of the cells.
    per_entry
        The layers to write: `"mask"` (the imputable zeros of imputable genes, fit for `dropouts=`), `"p_imputable"`,
        `"p_trustworthy"`, or several. The p-values are dense float64, and NaN where nothing was tested.

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` and, under `f"{key_added}_{name}"`, the layers asked for and:

    - `var`: `class` (`"training"`, `"imputable"`, `"too sparse"`, `"undecided"` or `"not tested"`), `n_zeros`,
      `n_imputable`, and the numbers of zeros in a cell that make the gene's zero there `imputable_up_to` and
      `trustworthy_from`.
    - `obs`: `n_zeros`, among the tested genes (without those that only `force` admits).
    """
    options, params = split_arguments(locals())
    check_alpha(alpha)
    kinds = [per_entry] if isinstance(per_entry, str) else list(per_entry)
    for kind in kinds:
        check_choice("per_entry", kind, _PER_ENTRY)
    data, output = start(adata, "dropout_test", options, params | {"per_entry": kinds})
    tests = fit_each(data, output.method, lambda own: run_test(lambda step: own.map(step, "Testing"), alpha, force))
    per_gene = {group: {"class": np.full(data.adata.n_vars, NOT_TESTED)} for group in range(len(data.readers))}
    for group, test in tests.items():
        per_gene[group] = {"class": test.classes} | {name: getattr(test, name) for name in keys.DROPOUT_TEST_VAR}
    sizes = {group: {"n_cells": test.n_cells, "n_genes": test.compared.sum()} for group, test in tests.items()}
    layers = {keys.of(output.key, kind): _test_layer(data, output, tests, kind) for kind in kinds}
    zeros = Groupwise.of(data, {group: test.cell_zeros for group, test in tests.items()})
    n_zeros = data.blocks(lambda given, rows: zeros.fill(np.full(len(rows), np.nan), given, rows), "Testing")
    obs, var = {keys.of(output.key, "n_zeros"): np.concatenate(list(n_zeros))}, combine(data, output.key, per_gene)
    return output.store_from(data, per_group(data, sizes), layers=layers, var=var, obs=obs)


def _test_layer(data: Input, output: Output, tests: Mapping[int, ZeroTest], kind: str) -> Any:
    name = keys.of(output.key, kind)
    if kind != "mask":
        p_values = {group: partial(test.p_values, over=kind == "p_imputable") for group, test in tests.items()}
        return groupwise_layer(data, output, name, p_values, np.nan, np.dtype(np.float64))
    genes, dense = np.arange(data.adata.n_vars), not data.matrix.is_sparse
    groups = Groupwise.of(data, {group: partial(test.dropouts, genes=genes) for group, test in tests.items()})
    return output.write(name, data, partial(_mask, groups, dense), np.dtype(bool), dense).values


def _mask(groups: Groupwise, dense: bool, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
    mask = groups.fill(np.zeros(given.shape, bool), given, rows)
    mask[given.nonzero()] = False
    return Filled(mask if dense else sp.csr_matrix(mask))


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
    {gene_symbols, key_added, n_jobs, rng, copy}
    alpha
        The significance level of the test that finds the training genes.
    {k_range}
    n_perturbations
        How many times noise is added.

    Returns
    -------
    None, or a copy if `copy`. Sets `var[key_added]`, which is missing for genes that were not clustered, and
    `uns[key_added]` with `k`, `k_tried`, the `stability` of each, its `agreement` in each perturbation, and `noise`.
    """
    options, params = split_arguments(locals())
    check_alpha(alpha)
    ks = ks_of(k_range)
    check_count("n_perturbations", n_perturbations)
    data, output = start(adata, "gene_subspaces", options, params)

    def cluster(dataset: Dataset) -> tuple[np.ndarray, Subspaces]:
        chosen = dataset.wanted
        if mask_var is None:
            chosen = fit_hypergeometric_detector(dataset, alpha).classes == TRAINING
        if len(genes := np.flatnonzero(chosen)) < ks[0]:
            raise Declined(f"too few genes to cluster ({len(genes)}). Choose others with mask_var.")
        values = logged_columns(bounded(dataset).sample(LARGE), genes)
        return genes, find_subspaces(values, ks, dataset.rng(), dataset.workers, n_perturbations)

    if not (found := fit_each(data, output.method, cluster)):
        return output.store_from(data, {}, var={output.key: subspace_names(data.adata.n_vars)})
    genes, subspaces = found[0]
    names = subspace_names(data.adata.n_vars, (genes, subspaces.labels))
    return output.store_from(data, subspaces.summary(), var={output.key: names})


@documented
def dropout_probability(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "dropout_probability",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    labels_key: str | None = None,
    n_clusters: int | None = None,
    threshold: float = 0.5,
) -> AnnData | None:
    """The probability that each value is a dropout, by scImpute's gamma-normal mixture (Li & Li 2018).

    `adata.layers["dropout_probability"] >= 0.5` can serve any imputing function as `dropouts=`. On UMI counts, the
    probability of a zero is nearly always 1 or undefined.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, n_jobs, rng, copy, umi, labels_key}
    {n_clusters}
    threshold
        A value above the mean of the normal part gets 0 if its probability exceeds this.

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` and the dense `layers[key_added]`, which is NaN for outlying
    cells and wherever a gene has no valid mixture in the cell's group.
    """
    options, params = split_arguments(locals())
    check_number("threshold", threshold, most=1)
    data, output = start(adata, "dropout_probability", options, params)
    labels = mixture_labels(adata, labels_key, n_clusters)
    output.sink.check_room(data.dense_bytes)
    fit = partial(fit_mixture, labels=labels, n_clusters=n_clusters, only_wanted=True)
    mixtures = fit_each(data, output.method, fit)
    functions = {group: partial(mixture.probabilities, threshold=threshold) for group, mixture in mixtures.items()}
    chosen = {group: {"n_groups": len(mixture.fitted_groups)} for group, mixture in mixtures.items()}
    layers = {output.key: groupwise_layer(data, output, output.key, functions, np.nan, data.dtype)}
    return output.store_from(data, per_group(data, chosen), layers=layers)
