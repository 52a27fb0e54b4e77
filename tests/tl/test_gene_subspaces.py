"""Perturbation clustering of genes."""

import anndata as ad
import numpy as np
import pytest
from helpers import as_adata
from sklearn.metrics import adjusted_rand_score

import scimpute_tools as sit
from scimpute_tools._methods import subspaces
from scimpute_tools._numerics.kmeans import kmeans


def gene_classes(sizes, means, n_cells=100, sd=1.0, seed=0):
    """Shifted as a whole, which changes no distance, since expression cannot be negative."""
    planted = np.repeat(np.arange(len(sizes)), sizes)
    values = np.random.default_rng(seed).normal(np.array(means)[planted] + 10, sd, (n_cells, len(planted)))
    return as_adata(values.astype(np.float32)), planted


@pytest.mark.parametrize("seed", range(8))
def test_the_papers_example_gives_its_three_classes(seed):
    adata, planted = gene_classes([100] * 3, [0, 1, -1], n_cells=[100, 1000][seed % 2], seed=seed)
    sit.tl.gene_subspaces(adata, scale="log", rng=seed)
    assert adata.uns["subspace"]["k"] == 3
    assert adjusted_rand_score(planted, adata.var["subspace"]) == 1


def test_stability_is_the_area_from_explicit_connectivity_matrices(monkeypatch):
    partitions = {}

    def recording(points, k, *arguments, **options):
        labels, centres = kmeans(points, k, *arguments, **options)
        partitions.setdefault(k, []).append(labels)
        return labels, centres

    monkeypatch.setattr(subspaces, "kmeans", recording)
    adata, _ = gene_classes([15, 10, 12], [0, 1, -1], n_cells=12)
    sit.tl.gene_subspaces(adata, scale="log", n_jobs=1)
    areas = []
    for k in adata.uns["subspace"]["k_tried"]:
        original, *perturbed = [(labels[:, None] == labels).astype(float) for labels in partitions[k]]
        assert len(perturbed) == 20
        difference = np.abs(original - np.mean(perturbed, axis=0))
        steps = np.unique(np.r_[0, difference.ravel(), 1])
        areas.append(np.diff(steps) @ [(difference <= step).mean() for step in steps[:-1]])
    np.testing.assert_allclose(adata.uns["subspace"]["stability"], areas, rtol=1e-12)
    assert max(areas) < 1
    noise = np.median((adata.X * np.log2(adata.uns["subspace"]["log_base"])).std(axis=1, ddof=1))
    assert adata.uns["subspace"]["noise"] == pytest.approx(noise, rel=1e-4)


def test_a_tie_goes_to_the_smaller_k(monkeypatch):
    monkeypatch.setattr(subspaces, "pair_agreement", lambda first, second: float(first.max() in (2, 3)))
    adata, _ = gene_classes([30] * 3, [0, 1, -1])
    sit.tl.gene_subspaces(adata, scale="log")
    assert (list(adata.uns["subspace"]["stability"]), adata.uns["subspace"]["k"]) == ([0, 1, 1, 0], 3)


def test_genes_beyond_the_limit_join_their_class(monkeypatch):
    monkeypatch.setattr(subspaces, "MAX_GENES", 50)
    adata, planted = gene_classes([150, 90], [1, -1])
    sit.tl.gene_subspaces(adata, scale="log")
    assert list(adata.var["subspace"]) == list(planted.astype(str))


def test_the_subspaces_are_those_of_scisr_unless_genes_are_chosen():
    adata = sit.datasets.simulate_uniform_dropout(100, 300)
    sit.tl.gene_subspaces(adata)
    sit.pp.scisr(adata, force=True)
    training = adata.var["scisr_class"] == "training"
    assert list(adata.var["subspace"].notna()) == list(training)
    assert list(adata.var["subspace"][training]) == list(adata.var["scisr_subspace"][training])
    sit.tl.gene_subspaces(adata, mask_var=np.arange(300) < 3)
    assert list(np.flatnonzero(adata.var["subspace"].notna())) == [0, 1, 2]
    assert list(adata.uns["subspace"]["k_tried"]) == [2, 3]


def test_identical_genes_form_one_subspace():
    adata = as_adata(np.tile(np.arange(1.0, 21)[:, None], 12))
    sit.tl.gene_subspaces(adata, scale="counts")
    assert set(adata.var["subspace"]) == {"0"}


def test_too_few_genes_warn_and_leave_a_writable_object(tmp_path):
    adata, _ = gene_classes([10, 10], [1, -1])
    with pytest.warns(sit.ImputationWarning, match="too few genes"):
        sit.tl.gene_subspaces(adata, scale="log", mask_var=["gene0"])
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "none.h5ad")
    assert ad.read_h5ad(tmp_path / "none.h5ad").var["subspace"].isna().all()


@pytest.mark.parametrize(
    "options", [{"k_range": 3}, {"k_range": (5, 2)}, {"k_range": (1, 4)}, {"n_perturbations": 0}, {"key_added": "mine"}]
)
def test_bad_arguments(options):
    adata, _ = gene_classes([10, 10], [1, -1])
    adata.var["mine"] = 1
    with pytest.raises(ValueError, match=next(iter(options))):
        sit.tl.gene_subspaces(adata, scale="log", **options)
