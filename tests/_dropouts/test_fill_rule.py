"""Which genes a published method may fill."""

import numpy as np
import pytest
from helpers import as_adata, cell_types, dense

import scimpute_tools as sit


@pytest.mark.parametrize("umi", [True, False])
def test_genes_that_follow_only_the_depth_have_no_evidence(umi):
    """The test's level is 1 in 10,000 for UMIs and 1 in 1,000 for reads, so at most 3 of these are expected to pass."""
    rng, types = np.random.default_rng(0), cell_types((150, 120, 90), n_genes=200, n_markers=20)
    depth = types.layers["truth"].sum(axis=1, keepdims=True)
    rates = rng.lognormal(-1.5, 1, 3000) * rng.gamma(2, 0.5, (types.n_obs, 3000))
    counts = np.hstack([dense(types.X), rng.poisson(depth / depth.mean() * rates)])
    adata = as_adata(np.float32(counts if umi else np.ceil(counts * rng.gamma(1, 80, counts.shape))))
    sit.pp.baseline(adata)
    assert adata.uns["baseline"]["umi"] == umi
    filled = (dense(adata.layers["baseline"]) != adata.X).any(axis=0)
    assert filled[:60].mean() > 0.9
    assert filled[200:].sum() <= (3 if umi else 10)


def test_control_probes_pass_through_and_genes_with_like_names_are_filled():
    probes = ["Blank-1", "NegControlCodeword_0500", "NegProbe-WTX", "Intergenic_Region_1000"]
    genes = ["NEGR1", "BLNK", "Blanks", "antisense_Xist"]
    adata = cell_types()
    adata.var_names = [*probes, *genes, *adata.var_names[8:]]
    sit.pp.baseline(adata, published=True)
    filled = (dense(adata.layers["baseline"]) != dense(adata.X)).any(axis=0)
    assert list(filled[:8]) == [False] * 4 + [True] * 4
