"""Length normalisation."""

from functools import partial

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._anndata.arguments import GeneValues, gene_values
from .._anndata.options import Options
from .._anndata.output import start
from .._docs import documented
from .._engine.cells import Reader
from .._engine.layer import Filled
from .._numerics.sparse import keep_columns, per_entry, row_sums, with_data
from .._problems import check_number, listing


@documented
def normalize_tpm(
    adata: AnnData,
    lengths: GeneValues = "length",
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    gene_symbols: str | None = None,
    target_sum: float = 1e6,
    key_added: str = "tpm",
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Transcripts per million: divide by each gene's length, and then scale each cell to the same total.

    It is for full-length protocols such as Smart-seq. UMI counts do not grow with a gene's length.

    Parameters
    ----------
    {adata}
    lengths
        The genes' lengths, in any one unit: a column of `var`, a Series indexed by gene names, or an array.
    {layer, use_raw}
    scale
        What the values are: `"counts"`, `"linear"`, `"log"` or `"auto"`. The result is never logged.
    {gene_symbols}
    target_sum
        The total of each cell.
    {key_added, n_jobs, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]` and `uns[key_added]`. Features other than genes pass through.
    """
    check_number("target_sum", target_sum, positive=True)
    options = Options(layer, use_raw, scale, gene_symbols=gene_symbols, key_added=key_added, n_jobs=n_jobs, copy=copy)
    data, output = start(adata, "normalize_tpm", options, {"lengths": lengths, "target_sum": target_sum})
    per_gene = gene_values(data.adata, lengths, "lengths", gene_symbols)
    if (unknown := (data.survey.cells_per_gene[0] > 0) & ~(per_gene > 0)).any():
        raise ValueError(
            f"Detected genes lack a positive length: {listing(data.adata.var_names[unknown], 5)}. "
            "Give them one, or remove them."
        )
    dense = not data.matrix.is_sparse
    block = partial(_tpm, data.reader, per_gene, target_sum, data.dtype, dense)
    written = output.write(output.key, data, block, data.dtype, dense)
    return output.store_from(data, {}, layers={output.key: written.values})


def _tpm(
    reader: Reader, lengths: np.ndarray, total: float, dtype: np.dtype, dense: bool, given: sp.csr_matrix, _: np.ndarray
) -> Filled:
    genes = reader.scale.unlog(keep_columns(given, reader.is_expression))
    rates = with_data(genes, genes.data / lengths[genes.indices])
    values = given.data.astype(dtype)
    values[reader.is_expression[given.indices]] = total * rates.data / per_entry(rates, row_sums(rates))
    return Filled(with_data(given, values).toarray() if dense else with_data(given, values))
