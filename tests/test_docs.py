"""The examples of the README and the task pages run as written, and give what their text says.

This file needs only the installed package and the pages. To test a wheel, run `pytest tests/test_docs.py` with its
environment's `pytest`, which unlike `python -m pytest` does not put the checkout on the path.
"""

import contextlib
import inspect
import re
import shlex
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import scimpute_tools as sit

ROOT = Path(__file__).parents[1]
#: A block of code, and the picture right under it, if there is one.
BLOCK = re.compile(r"```(python|bash)\n(.*?)```\n+(?:!\[[^]]*]\(([^)]+)\))?", re.DOTALL)


def run_commands(block):
    for line in block.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if line.startswith("python3 -m venv"):  # installs the package, which .ci/run checks
            continue
        assert program == "scimpute-tools"
        done = subprocess.run([sys.executable, "-m", "scimpute_tools", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def run_page(name, folder, n_warnings=0):
    """Runs a page's blocks in order, and returns their variables."""
    page, names = ROOT / name, {"folder": folder}
    plt.switch_backend("agg")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as seen:
        # The commands must run the package that this process imported, wherever that is.
        patch.setenv("PYTHONPATH", str(Path(sit.__file__).parents[1]))
        warnings.simplefilter("always", sit.ImputationWarning)
        warnings.simplefilter("always", FutureWarning)
        for language, code, picture in BLOCK.findall(page.read_text(encoding="utf-8")):
            if language == "python":
                exec(compile(code, name, "exec"), names)
            else:
                run_commands(code)
            if picture:
                assert plt.get_fignums(), f"nothing was drawn for {picture}"
                assert (page.parent / picture).is_file()
            plt.close("all")
    outdated = [str(warning) for warning in seen if warning.category is FutureWarning and warning.filename == name]
    assert not outdated, outdated[0]
    ours = [str(warning.message) for warning in seen if warning.category is sit.ImputationWarning]
    assert len(ours) == n_warnings, ours
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return run_page("docs/tasks.md", tmp_path_factory.mktemp("tasks"), n_warnings=1)  # of the new sample's B cells


def column(adata, gene):
    return adata[:, gene].to_df()[gene].to_numpy()


def test_readme(tmp_path):
    adata = run_page("README.md", tmp_path).adata
    assert adata.uns["assessment"]["scores"].loc["impute", "verdict"] == "helps"
    assert "CD79A" in adata.uns["markers"]["names"]["CD19+ B"][:3]
    counts, imputed = adata.X.toarray(), ad.read_h5ad(tmp_path / "imputed.h5ad").layers["imputed"].toarray()
    np.testing.assert_array_equal(imputed[counts > 0], counts[counts > 0])
    assert 0.1 < np.mean(imputed[counts == 0] > 0) < 0.6


def test_assessing(tmp_path):
    page = run_page("docs/assess.md", tmp_path)
    assert list(page.scores.loc[["impute", "denoise"], "verdict"]) == ["helps", "helps"]
    assert page.compared.loc["default", "verdict"] == "helps"
    assert "biased" in page.compared.loc["published", "verdict"]
    assert "biased" in page.compared.loc["mine", "verdict"]
    assert "MS4A1" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_marker_fills_in_among_its_own_cells(tasks):
    measured, imputed = column(tasks.adata, "BLK"), column(tasks.imputed, "BLK")
    types = tasks.adata.obs["bulk_labels"]
    np.testing.assert_array_equal(imputed[measured > 0], measured[measured > 0])
    assert np.mean(imputed[(measured == 0) & (types == "CD19+ B")] > 0) > 0.7
    assert not imputed[(measured == 0) & (types == "CD14+ Monocyte")].any()


@pytest.mark.filterwarnings("error::FutureWarning")
def test_the_neighbours_of_b_cells_are_b_cells(tasks):
    newer, older = re.findall(r"`(sc\.pp\.neighbors\(.*?\))`", (ROOT / "docs/tasks.md").read_text(encoding="utf-8"))
    exec(newer if "use" in inspect.signature(tasks.sc.pp.neighbors).parameters else older, vars(tasks))
    is_b = (tasks.adata.obs["bulk_labels"] == "CD19+ B").to_numpy()
    edges = tasks.adata.obsp["connectivities"][is_b]
    assert "X_denoised" in str(tasks.adata.uns["neighbors"]["params"])
    assert edges[:, is_b].sum() > 0.85 * edges.sum()


def test_shares_rise_where_a_gene_is_on_and_few_cells_are_double_positive(tasks):
    cd3g = tasks.shares.xs("CD3G", level="gene")
    assert cd3g.loc["CD4+/CD25 T Reg", "low"] > cd3g.loc["CD4+/CD25 T Reg", "measured"]
    assert cd3g.loc["CD14+ Monocyte", "estimated"] < 0.2
    assert np.average(tasks.double_positive["estimated"], weights=tasks.double_positive["n_cells"]) < 0.1


def test_markers_are_the_known_ones(tasks):
    top = tasks.b_markers.head(10)
    assert {"CD79A", "CD79B", "MS4A1"} <= set(top["names"])
    assert (top["pvals_adj"] < 0.001).all()


def test_genes_of_one_cell_type_go_together(tasks):
    assert tasks.correlations.loc["CD79A", "MS4A1"] > 0.6
    assert tasks.correlations.loc["NKG7", "CST7"] > 0.6
    assert tasks.correlations.loc["CD79A", "NKG7"] < 0
    assert tasks.adata[:, ["CD79A", "MS4A1"]].varp["coexpression"][0, 1] > 0.6


def test_trends_follow_the_simulated_rates(tasks):
    genes = [20, 150, 280]
    denoised = sit.get.denoised(tasks.lineage, tasks.lineage.var_names[genes]).to_df()
    for gene, name in zip(genes, denoised, strict=True):
        assert np.corrcoef(denoised[name], tasks.rates[:, gene])[0, 1] > 0.9


def test_the_knock_down_keeps_its_size_and_is_the_only_change(tasks):
    means = np.expm1(tasks.lyz.to_df()["LYZ"]).groupby(tasks.lyz.obs["condition"], observed=True).mean()
    assert 0.2 < means["treated"] / means["control"] < 0.35
    assert list(tasks.changed["gene"]) == ["LYZ"]
    assert list(tasks.study.uns["responses"]["study"]["covariates"]) == ["kit"]


def test_the_type_that_the_reference_lacks_is_flagged(tasks):
    flagged, is_b = tasks.sample.obs["imputed_unexplained"], tasks.sample.obs["bulk_labels"] == "CD19+ B"
    assert flagged[is_b].mean() > 0.9
    assert flagged[~is_b].mean() < 0.05
    b_cells = tasks.sample[is_b, ["CD79B", "CD3D"]]
    is_zero, is_filled = b_cells.X.toarray() == 0, b_cells.layers["imputed"].toarray() > 0
    own_marker, other_marker = (is_zero & is_filled).sum(axis=0) / is_zero.sum(axis=0)
    assert own_marker > 0.9
    assert other_marker < 0.1


def test_predicted_genes_follow_the_hidden_ones(tasks):
    hidden = tasks.tissue[::2, tasks.predicted.var_names].X.toarray()
    assert not tasks.predicted.var["on_panel"].any()
    for predicted, measured in zip(tasks.predicted.X.T, np.log1p(hidden).T, strict=True):
        assert np.corrcoef(predicted, measured)[0, 1] > 0.6


def test_files_give_what_memory_gives(tasks):
    in_memory = sit.get.imputed(
        sit.tl.fit_factors(sit.datasets.pbmc68k_counts(), copy=True), ["CD3E", "MS4A1"], output_scale="log1p"
    )
    np.testing.assert_allclose(tasks.from_disk.to_df(), in_memory.to_df(), atol=1e-4)
    markers = pd.read_csv(tasks.folder / "markers.csv")
    assert "CD79A" in set(markers.loc[markers["group"] == "CD19+ B", "gene"].head(3))


def test_published_scisr_recovers_the_simulated_values(tasks):
    layers, dropped = tasks.simulated.layers, tasks.simulated.X == 0
    assert tasks.simulated.uns["scisr"]["params"]["published"]
    assert np.abs(layers["scisr"] - layers["truth"])[dropped].mean() < 0.3  # the values are about 3, ± 0.15


def test_the_published_ensemble_fills_nearly_every_zero(tasks):
    assert {"baseline", "network"} <= set(tasks.cells.var["ensemble_method"])
    assert np.mean(tasks.cells.to_df("ensemble").to_numpy() > 0) > 0.95
