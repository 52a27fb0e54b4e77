"""Learning, attaching and scoring gene networks."""

import logging
import os
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata import keys
from .._anndata.batches import BatchKey
from .._anndata.network.attached import align, attached_network, store_network
from .._anndata.network.profiles import CopyNumber, Profiles, profiles_of
from .._anndata.network.scores import scores_of
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import reserve, start
from .._docs import documented
from .._engine.memory import require_memory
from .._io.networks import NetworkSource, open_network
from .._network.graph import Network, moved, without_diagonal
from .._network.learn import MIN_SAMPLES, Stability, learn
from .._numerics.workers import serial_libraries
from .._problems import warn

logger = logging.getLogger(__name__)


@documented
def learn_network(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    copy_number: CopyNumber = None,
    pool: bool | None = None,
    groupby: str | None = None,
    cutoff: float = 0.6,
    pfer: float = 0.05,
    n_pairs: int = 50,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Learn each gene's predictors by the lasso with stability selection, and their weights by least squares.

    Parameters
    ----------
    adata
        Samples × genes: bulk or pseudobulk profiles, or single cells. Log values may be centred.
    {layer, use_raw, reading: scale}
    batch_key
        A column of `obs` that names each sample's source. Genes are centred within each, and one network is learned.
    mask_var
        The genes of the network, as targets and as predictors: a boolean column of `var`, a boolean array, or a list
        of names. Memory grows with the square of their number: 2.6 GB for 18,000.
    {gene_symbols}
    copy_number
        Each gene's own copy number, as one more candidate predictor: the name of a layer, or a DataFrame of samples ×
        genes, or its key in `obsm`. It may cover only some genes, and hold NaN.
    pool
        Sum similar cells into pools of 20 or more first. By default, if the data have the zeros of single cells.
    groupby
        A column of `obs`: pool the cells of each of its groups instead.
    cutoff
        The share of the fits that must select a predictor.
    pfer
        The most false predictors to be expected per target.
    n_pairs
        How often the samples are split in two. Both halves are fitted.
    {n_jobs, rng, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets

    `varp["gene_network"]`
        At `[i, j]`, the weight of predictor `j` for target `i`.
    `varp["gene_network_frequency"]`
        The share of the fits that selected each predictor. The diagonal is that of the gene's copy number.
    `var["gene_network_target"]`, `var["gene_network_n_predictors"]`
        Whether the gene was modelled, and by how many genes.
    `var["gene_network_copy_number"]`
        With `copy_number`, its weight.
    `uns["gene_network"]`
        The parameters, and `error_bound`: the most false predictors to be expected per target.
    """
    options, params = split_arguments(locals())
    stability = Stability(cutoff, pfer, n_pairs)
    params["copy_number"] = _described(copy_number)
    data, output = start(adata, "learn_network", options, params, signed=True)
    profiles = profiles_of(data, copy_number, pool, groupby)
    _check_size(profiles, stability)
    with serial_libraries():
        weights, frequency = learn(profiles.values, profiles.copy_number, stability, data.seed, data.workers)
    n_genes, n_samples = profiles.values.shape
    own = None if copy_number is None else weights.diagonal()
    places = profiles.genes if data.columns is None else pd.Index(data.columns).get_indexer(profiles.genes)
    network = Network(without_diagonal(weights), np.ones(n_genes, bool), own).moved(places, adata.n_vars)
    if network.weights.nnz == 0:
        warn(f"learn_network found no stable edge in {n_samples} samples. Try more samples, or a higher pfer.")
    logger.info("learn_network: %s edges among %s genes, from %s samples", network.weights.nnz, n_genes, n_samples)
    size = stability.size(n_genes - 1, n_samples)
    bound = stability.bound(size, n_genes - 1)
    details = {"n_samples": n_samples, "pooled": profiles.pooled, "max_selected": size, "error_bound": bound}
    return store_network(output, network, {"scale": data.scale.kind, **details}, moved(frequency, places, adata.n_vars))


@documented
def add_network(
    adata: AnnData, network: NetworkSource, *, gene_symbols: str | None = None, copy: bool = False
) -> AnnData | None:
    """Attach a gene network, matching its genes to the data's by name: exactly, and then ignoring case.

    Of genes with the same name, the first counts. An edge that is listed twice gets its mean weight, and an edge from
    a gene to itself is dropped.

    Parameters
    ----------
    {adata}
    network
        An AnnData with a network, as from :func:`learn_network`; a DataFrame with the columns `source` (the
        predictor), `target` and `weight`; or the path of an h5ad, of such a table as CSV or TSV, or of ADImpute's
        `.rda`, as from :func:`~scimpute_tools.datasets.adimpute_network`.
    gene_symbols
        A column of `var` to match by, instead of `var_names`.
    {copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `varp["gene_network"]`, `var["gene_network_target"]`,
    `var["gene_network_n_predictors"]`, `var["gene_network_copy_number"]` if the network has such weights, and
    `uns["gene_network"]`, where `n_genes` of `n_genes_given` and `n_edges` of `n_edges_given` say what matched.
    """
    origin = Path(network).name if isinstance(network, str | os.PathLike) else f"<{type(network).__name__}>"
    output = reserve(adata, "add_network", keys.NETWORK, {"network": origin, "gene_symbols": gene_symbols}, copy)
    aligned, counts = align(*open_network(network), adata, gene_symbols)
    matched = counts["n_genes"], counts["n_genes_given"], aligned.weights.nnz, counts["n_edges_given"]
    logger.info("add_network: matched %s of %s genes and %s of %s edges", *matched)
    return store_network(output, aligned, counts)


@documented
def score_network(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    copy_number: CopyNumber = None,
    key_added: str = "network_score",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Measure how well the attached network predicts each gene from the others, beside a randomised network.

    Use other samples than those that it was learned from. Zeros count as measured values.

    Parameters
    ----------
    adata
        Samples × genes, with a network from :func:`add_network`. Log values may be centred.
    {layer, use_raw, reading: scale}
    batch_key
        A column of `obs`. Genes are centred within each of its groups, so that their differences earn no credit.
    copy_number
        As for :func:`learn_network`, if the network was learned with it.
    {key_added, n_jobs, rng, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `var[f"{key_added}_correlation"]` and `var[f"{key_added}_mse"]` (the mean squared
    error of log values), and `var[f"{key_added}_random_correlation"]` and `var[f"{key_added}_random_mse"]` for the
    same weights on shuffled predictors. They are NaN for a gene that is constant or has no predictor that varies.
    `uns[key_added]` holds their medians and `n_scored`.
    """
    options, _ = split_arguments(locals())
    data, output = start(adata, "score_network", options, {"copy_number": _described(copy_number)}, signed=True)
    found = scores_of(data, attached_network(data.adata), copy_number)
    n_scored = np.count_nonzero(np.isfinite(found["correlation"]))
    if n_scored == 0:
        warn("score_network scored nothing: no target varies in these data along with one of its predictors.")
    medians = {f"median_{name}": pd.Series(values).median() for name, values in found.items()}
    var = {keys.of(output.key, name): values for name, values in found.items()}
    return output.store_from(data, {"n_scored": n_scored, **medians}, var=var)


def _described(copy_number: CopyNumber) -> str | None:
    return "<DataFrame>" if isinstance(copy_number, pd.DataFrame) else copy_number


def _check_size(profiles: Profiles, stability: Stability) -> None:
    n_genes, n_samples = profiles.values.shape
    if n_samples < MIN_SAMPLES:
        unit, advice = ("pools of cells", "Use more cells or groups") if profiles.pooled else ("samples", "Add more")
        raise ValueError(f"Too few {unit} to learn a network ({n_samples}; it takes {MIN_SAMPLES}). {advice}.")
    if n_genes < 2:
        raise ValueError(f"Too few genes vary within a batch to learn a network ({n_genes}).")
    needed = stability.bytes_needed(n_genes, n_samples)
    require_memory(needed, f"Learning a network of {n_genes} genes", "Choose fewer genes with mask_var.")
