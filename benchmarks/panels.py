"""Genes that a panel did not measure: accuracy beside SpaGE, speed beside other peers, and large slides."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Cost, Folder, measure, run_steps, write_table
from peers import python_of
from scipy import stats

PAIRS = {
    "starmap_mpfc": "zeisel_cortex_550",
    "merfish_mop": "zeisel_cortex_550",
    "osmfish_cortex": "zeisel_cortex_550",
    "xenium_pancreas": "baron_human",
    "pbmc3k": "kang_donors",
}
PEERS = ("Tangram", "CellMapper", "cellpin")

#: (panel, reference, genes) -> cells × genes on a linear scale, and each gene's reliability or None
Predictor = Callable[[ad.AnnData, ad.AnnData, list[str]], tuple[np.ndarray, np.ndarray | None]]


def _dense(data: ad.AnnData) -> np.ndarray:
    return sp.csr_matrix(data.X, dtype=np.float32).toarray()


def paired(panel: ad.AnnData, reference: ad.AnnData, n_cells: int, least: int) -> tuple[ad.AnnData, ad.AnnData]:
    """A strip of the panel's cells that have `least` molecules. A whole transcriptome is cut to 250 markers."""
    panel.var_names_make_unique()
    reference.var_names_make_unique()
    reference = reference[:, sp.csr_matrix(reference.X).getnnz(axis=0) >= 10]
    reference = reference[np.sort(np.random.default_rng(0).permutation(reference.n_obs)[:8000])].copy()
    genes = panel.var_names.intersection(reference.var_names)
    if len(genes) > 1000:
        genes = genes[panel[:, genes].X.getnnz(axis=0) >= 0.01 * panel.n_obs]
        genes = _markers(reference, genes)
    panel = panel[:, genes]
    panel = panel[np.asarray(panel.X.sum(axis=1)).ravel() >= least]
    place = np.asarray(panel.obsm["spatial"])[:, 0] if "spatial" in panel.obsm else np.arange(panel.n_obs)
    panel = panel[np.sort(np.argsort(np.abs(place - np.median(place)), kind="stable")[:n_cells])]
    return ad.AnnData(pd.DataFrame(_dense(panel), panel.obs_names, panel.var_names)), reference


def _markers(data: ad.AnnData, genes: pd.Index) -> pd.Index:
    logged, labels = np.log1p(_rates(data, genes)), data.obs["label"]
    means = np.array([logged[labels == name].mean(axis=0) for name, n in labels.value_counts().items() if n >= 20])
    return genes[np.argsort(np.median(means, axis=0) - means.max(axis=0))[:250]]


def split(panel: ad.AnnData, fold: int, least: int) -> tuple[ad.AnnData, pd.DataFrame]:
    """Four fifths of the genes, and the rates of the others."""
    hidden = np.isin(np.arange(panel.n_vars), np.random.default_rng(0).permutation(panel.n_vars)[fold::5])
    cells = panel.X[:, ~hidden].sum(axis=1) >= least
    given = panel[cells, ~hidden].copy()
    return given, panel[cells, hidden].to_df() / given.X.sum(axis=1, keepdims=True)


def correlations(given: ad.AnnData, predicted: np.ndarray, measured: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Per gene, of the square roots: over all cells, and within ten clusters."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA

    both = np.sqrt([np.maximum(predicted, 0), measured])
    overall = np.mean(_standard(both[0]) * _standard(both[1]), axis=0)
    points = PCA(min(30, given.n_vars // 2), random_state=0).fit_transform(_logged(given))
    kinds = KMeans(10, n_init=3, random_state=0).fit_predict(points)
    for kind in range(10):
        both[:, kinds == kind] -= both[:, kinds == kind].mean(axis=1, keepdims=True)
    return overall, np.mean(_standard(both[0]) * _standard(both[1]), axis=0)


def score(panel: ad.AnnData, reference: ad.AnnData, predictor: Predictor) -> pd.DataFrame:
    tables = []
    for fold in range(5):
        given, measured = split(panel, fold, least=10)
        predicted, reliability = predictor(given, reference, list(measured))
        overall, within = correlations(given, predicted, measured)
        tables.append(pd.DataFrame({"r": overall, "within": within, "reliability": reliability}))
    return pd.concat(tables)


def _standard(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-9)


def _rates(data: ad.AnnData, genes: pd.Index | list[str]) -> np.ndarray:
    return _dense(data[:, genes]) / np.asarray(data.X.sum(axis=1)).reshape(-1, 1) * 1e4


def _logged(panel: ad.AnnData) -> np.ndarray:
    size = panel.X.sum(axis=1, keepdims=True)
    return np.log1p(panel.X / size * np.median(size))


def spage(panel: ad.AnnData, reference: ad.AnnData, genes: list[str]) -> tuple[np.ndarray, None]:
    """SpaGE (Abdelaal 2020), from its description: 50 neighbours along the principal vectors that both sides share."""
    from sklearn.decomposition import PCA
    from sklearn.neighbors import NearestNeighbors

    known, asked = _standard(np.log1p(_rates(reference, panel.var_names))), _standard(_logged(panel))
    axes = [PCA(min(50, panel.n_vars // 2), random_state=0).fit(side).components_ for side in (known, asked)]
    turn, cosines, _ = np.linalg.svd(axes[0] @ axes[1].T)
    shared = (turn.T @ axes[0])[cosines > 0.3].T
    distances, near = NearestNeighbors(n_neighbors=50, metric="cosine").fit(known @ shared).kneighbors(asked @ shared)
    weights = (1 - distances / distances.sum(axis=1, keepdims=True)) * (distances < 1) + 1e-12
    weights /= weights.sum(axis=1, keepdims=True)
    return np.expm1(np.einsum("ck,ckg->cg", weights, np.log1p(_rates(reference, genes))[near])), None


def product(panel: ad.AnnData, reference: ad.AnnData, genes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    import scimpute_tools as sit

    answer = sit.get.predicted(panel, genes, reference=reference)
    return np.expm1(answer.X), answer.var["reliability"].to_numpy()


def accuracy(folder: Folder) -> None:
    rows = []
    for name, other in PAIRS.items():
        pair = paired(folder.read(name), folder.read(other), 4000, least=20)
        ours, theirs = score(*pair, product), score(*pair, spage)
        rows.append(
            {
                "panel": name,
                "reference": other,
                "r": ours["r"].mean(),
                "over SpaGE's": ours["r"].mean() / theirs["r"].mean(),
                "r within types": ours["within"].mean(),
                "that over SpaGE's": ours["within"].mean() / theirs["within"].mean(),
                "mean reliability": ours["reliability"].mean(),
                "its rank correlation with r": stats.spearmanr(ours["reliability"], ours["r"])[0],
            }
        )
    write_table("panels_accuracy", rows)


def levels(folder: Folder) -> None:
    """pbmc3k cut to a panel, so that the other genes are known."""
    whole, rows = folder.read("pbmc3k"), []
    panel, kang = paired(whole, folder.read("kang_donors"), 4000, least=20)
    cases = {"the other half of pbmc3k": (panel[::2].copy(), whole[1::2].copy()), "kang_donors": (panel, kang)}
    for name, (given, reference) in cases.items():
        detected = whole.var_names[whole.X.getnnz(axis=0) > 0.1 * whole.n_obs]
        genes = list(detected.intersection(reference.var_names).difference(panel.var_names))
        row, truth = {"reference": name, "genes": len(genes)}, _rates(whole[given.obs_names], genes).mean(axis=0)
        guesses = {"predicted": product(given, reference, genes)[0], "the reference's own": _rates(reference, genes)}
        for title, values in guesses.items():
            errors = np.log2(values.mean(axis=0) / truth)
            row[title] = np.mean(np.abs(errors - np.median(errors)) < 1)
        rows.append(row)
    write_table("panels_levels", rows)


def reliability(folder: Folder) -> None:
    """Whole transcriptomes, cut to their own best markers. The other genes then test the stated reliability."""
    blood, sorted_blood, pancreas = map(folder.read, ("pbmc3k", "zheng_sorted", "baron_human"))
    cultured = folder.read("kang_donors")
    cultured, is_third = cultured[cultured.obs["condition"] == "CTRL"][::2], pancreas.obs["donor"] == "human3"
    cases = {
        ("pbmc3k", "kang_donors, controls"): (blood, cultured),
        ("pbmc3k", "zheng_sorted"): (blood, sorted_blood),
        ("kang_donors, controls", "pbmc3k"): (cultured, blood),
        ("zheng_sorted", "kang_donors, controls"): (sorted_blood, cultured),
        ("one donor of baron_human", "the other three"): (pancreas[is_third], pancreas[~is_third]),
    }
    rows = [
        {"slide": name, "reference": other, **_stated_and_reached(slide.copy(), reference.copy())}
        for (name, other), (slide, reference) in cases.items()
    ]
    write_table("panels_reliability", rows)


def _stated_and_reached(slide: ad.AnnData, reference: ad.AnnData) -> dict[str, float]:
    genes = slide.var_names[slide.X.getnnz(axis=0) >= 0.01 * slide.n_obs]
    genes = genes.intersection(reference.var_names[reference.X.getnnz(axis=0) >= 10])
    given = ad.AnnData(slide[:, _markers(slide, genes)].to_df())
    others = list(genes.difference(given.var_names)[::3])
    predicted, stated = product(given, reference, others)
    reached = correlations(given, predicted, slide[:, others].to_df() / given.X.sum(axis=1, keepdims=True).clip(1))[0]
    top = stated >= np.quantile(stated, 0.9)
    scores = {"reliability": stated.mean(), "r": reached.mean()}
    return scores | {"reliability, top tenth": stated[top].mean(), "their r": reached[top].mean()}


def _write(adata: ad.AnnData, path: Path) -> None:
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(path)


def _warm_product(scratch: Path) -> Callable[[], np.ndarray]:
    panel, reference = (ad.read_h5ad(scratch / f"{name}.h5ad") for name in ("panel", "reference"))
    genes = list(reference.var_names[reference.var["asked"]])
    product(panel[::10].copy(), reference, genes)
    return lambda: product(panel, reference, genes)[0]


def _peer(peer: str, scratch: Path) -> Cost:
    words = [python_of(peer), "-W", "ignore", Path(__file__).resolve().with_name("panel_peers.py"), peer, scratch]
    printed = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, cwd=scratch).stdout
    return Cost(**json.loads(printed.splitlines()[-1]), result=np.load(scratch / "predicted.npy"))


def speed(folder: Folder, n_cells: int = 20_000, peers: tuple[str, ...] = PEERS) -> None:
    """The reference is cut to the panel and 2,000 more genes, or cellpin would train for very long."""
    panel, reference = paired(folder.read("xenium_pancreas"), folder.read("baron_human"), n_cells, least=5)
    given, measured = split(panel, 0, least=1)
    given.X = sp.csr_matrix(given.X)
    abundant = reference.var_names[np.argsort(-reference.X.getnnz(axis=0))[:2000]]
    reference = reference[:, panel.var_names.union(abundant)].copy()
    reference.var["asked"] = reference.var_names.isin(measured.columns)
    measured = measured[reference.var_names[reference.var["asked"]]]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _write(given, scratch / "panel.h5ad")
        _write(reference, scratch / "reference.h5ad")
        costs = {"get.predicted": measure(_warm_product, scratch)}
        for peer in peers:
            if python_of(peer):
                costs[peer] = _peer(peer, scratch)
            else:
                print(f"Skipped: {peer} is not installed. docs/benchmarks.md says how to add it.", flush=True)
    ours, given = costs["get.predicted"], ad.AnnData(given.to_df())
    rows = []
    for method, cost in costs.items():
        overall, within = correlations(given, cost.result, measured)
        row = {"method": method, "wall s": cost.wall, "CPU s": cost.cpu, "times as long": cost.wall / ours.wall}
        rows.append(row | {"peak GB": cost.peak, "r": overall.mean(), "r within types": within.mean()})
    write_table("panels_speed", rows)


def _command(*words: object) -> Callable[[], int]:
    from scimpute_tools.cli import main

    return partial(main, ["predict", *map(str, words)])


def _file_to_file(panel: Path, reference: Path, genes: pd.Index) -> dict[str, float]:
    cost = measure(_command, panel, reference, panel.with_name("out.h5ad"), "--force", "--genes", *genes)
    if cost.result != 0:
        raise RuntimeError("scimpute-tools predict failed.")
    return {"wall s": cost.wall, "CPU s": cost.cpu, "peak GB": cost.peak}


def large(folder: Folder, n_cells: int = 1_000_000, n_reference: int = 50_000) -> None:
    from grow import grow

    with folder.grown(n_reference) as reference:
        panel, pancreas = reference.with_name("panel.h5ad"), folder.read("baron_human")
        grow(folder.path("xenium_pancreas"), n_cells, panel)
        genes = pancreas.var_names[np.argsort(-pancreas.X.getnnz(axis=0))[1000:1100]]
        row = {"cells": n_cells, "panel genes": 377, "reference cells": pancreas.n_obs}
        rows = [row | _file_to_file(panel, folder.path("baron_human"), genes)]
        blood = folder.read("pbmc3k")
        blood = blood[:, blood.var_names.isin(folder.read("zheng_sorted").var_names)]
        ranked = blood.var_names[np.argsort(-blood.X.getnnz(axis=0))]
        _write(blood[:, ranked[100:5100]].copy(), source := reference.with_name("source.h5ad"))
        grow(source, n_cells // 50, panel)
        row = {"cells": n_cells // 50, "panel genes": 5000, "reference cells": n_reference}
        write_table("panels_large", [*rows, row | _file_to_file(panel, reference, ranked[:100])])


def quality(folder: Folder) -> None:
    run_steps([accuracy, reliability, levels], folder)


if __name__ == "__main__":
    run_steps([quality, large, speed], Folder.from_command_line())
