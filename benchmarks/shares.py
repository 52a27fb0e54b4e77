"""`get.detection` and `get.shares`: from some of the molecules, foretell the shares of cells in all of them.

Also how often the intervals of shares and the bands of `pl.trends` cover a truth planted among donors or soup.
"""

from __future__ import annotations

from functools import partial

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Folder, run_steps, write_table
from scipy import special
from sklearn.cluster import KMeans

import scimpute_tools as sit

SETS = ("pbmc3k", "zheng_sorted", "kang_donors", "baron_human")
N_GENES, N_PAIRS, N_SWITCHES, MIN_CELLS = 600, 25, 60, 100
#: Each donor's number of cells.
COHORTS = {
    "3 alike": [500] * 3,
    "8 alike": [200] * 8,
    "8, one with 90% of the cells": [2500] + [40] * 7,
    "24 with 5 to 500 cells": np.geomspace(5, 500, 24).astype(int).tolist(),
}
GENE_OF = {
    "CD3": "CD3E",
    "CD4": "CD4",
    "CD8a": "CD8A",
    "CD19": "CD19",
    "PD-1": "PDCD1",
    "TIGIT": "TIGIT",
    "CD127": "IL7R",
}
QUESTIONS = [
    *(("T", [name]) for name in GENE_OF),
    ("T", ["CD4", "CD8a"]),
    ("B", ["CD19"]),
    ("B", ["CD3"]),
]


def scores(adata: ad.AnnData, times: int = 5, seed: int = 0) -> dict[str, float]:
    """The model sees one molecule in `times`. Errors are mean absolute errors of a type's share."""
    rng, counts = np.random.default_rng(seed), _common_genes(adata)
    seen, means, types = _thinned(counts, times, rng), *_means_of_types(adata)
    common = ((means @ (counts > 0)).toarray().max(axis=0) > 0.2) & (seen.getnnz(axis=0) >= 5)
    genes = rng.permutation(np.flatnonzero(common))[:N_GENES]
    shown = counts[:, genes].toarray() > 0
    truth, truth_of_pairs = means @ shown, means @ (shown[:, 1:] & shown[:, :-1])

    fitted = _fitted(seen, adata, times)
    names = list(fitted.var_names[genes])
    chance = sit.get.detection(fitted, names, "depth", keep_ambient=True).X
    shares = partial(sit.get.shares, fitted, groupby="label", depth="depth", keep_ambient=True)
    single = shares(names).loc[types]
    double = pd.concat([shares(names[at : at + 2], together=True).loc[types] for at in range(N_PAIRS)])
    return {
        "error_measured": np.abs(single["measured"] - truth.ravel()).mean(),
        "error_by_label": np.abs(fit_for_each_label(seen, genes, means, times) - truth).mean(),
        "error": np.abs(means @ chance - truth).mean(),
        "bias": (means @ chance - truth).mean(),
        "error_of_pairs": np.abs(means @ (chance[:, 1:] * chance[:, :-1]) - truth_of_pairs).mean(),
        "error_of_shares": np.abs(single["estimated"] - truth.ravel()).mean(),
        "covered": _covered(single, truth.ravel()),
        "covered_pairs": _covered(double, truth_of_pairs[:, :N_PAIRS].T.ravel()),
    }


def fit_for_each_label(seen: sp.csr_matrix, genes: np.ndarray, means: sp.csr_matrix, times: int) -> np.ndarray:
    """The rival: types × genes, the shares at `times` the depth by a negative binomial for each gene in each type.

    It is fitted by maximum likelihood, with the cells' depths as offsets. A cell that shows the gene counts as one,
    and any other by its chance given its zero.
    """
    shapes, shares = np.geomspace(0.01, 1000, 26), []
    for members in means:
        cells = seen[members.indices]
        counts, size = cells[:, genes].toarray(), np.asarray(cells.sum(axis=1)) + 1e-9
        likelihoods, at_shapes = [], []
        for shape in shapes:
            mean = size * (counts.sum(axis=0) + 1e-9) / size.sum()
            for _ in range(3):
                mean = mean * ((counts + 1e-9) / (shape + mean)).sum(axis=0) / (mean / (shape + mean)).sum(axis=0)
            terms = special.gammaln(counts + shape) - special.gammaln(shape) - shape * np.log1p(mean / shape)
            likelihoods.append((terms + counts * np.log(mean / (mean + shape))).sum(axis=0))
            unseen = ((shape + mean) / (shape + times * mean)) ** shape
            at_shapes.append(np.where(counts > 0, 1, 1 - unseen).mean(axis=0))
        shares.append(np.array(at_shapes)[np.argmax(likelihoods, axis=0), np.arange(len(genes))])
    return np.array(shares)


def covered_switches(adata: ad.AnnData, times: int = 5, seed: int = 0) -> float:
    """As `covered`, for added genes that are on in 5 to 50% of the cells, chosen at random, and off in the others."""
    rng, counts = np.random.default_rng(seed), _common_genes(adata)
    size = np.asarray(counts.sum(axis=1))
    is_on = rng.random((len(size), N_SWITCHES)) < rng.choice([0.05, 0.2, 0.5], N_SWITCHES)
    planted = rng.poisson(is_on * rng.choice([1.5, 4, 10], N_SWITCHES) * size / size.mean())
    fitted = _fitted(_thinned(sp.hstack([counts, sp.csr_matrix(planted)], "csr"), times, rng), adata, times)
    means, types = _means_of_types(adata)
    table = sit.get.shares(fitted, fitted.var_names[-N_SWITCHES:], "label", "depth", keep_ambient=True)
    return _covered(table.loc[types], (means @ (planted > 0)).ravel())


def _common_genes(adata: ad.AnnData) -> sp.csr_matrix:
    counts = sp.csr_matrix(adata.X)
    return counts[:, counts.getnnz(axis=0) >= 20]


def _thinned(counts: sp.csr_matrix, times: int, rng: np.random.Generator) -> sp.csr_matrix:
    seen = counts.copy()
    seen.data = rng.binomial(counts.data.astype(np.int64), 1 / times).astype(np.float32)
    seen.eliminate_zeros()
    return seen


def _means_of_types(adata: ad.AnnData) -> tuple[sp.csr_matrix, pd.Index]:
    labels = adata.obs["label"].astype(str)
    members = pd.get_dummies(labels.where(labels.map(labels.value_counts()) >= MIN_CELLS))
    return sp.csr_matrix((members / members.sum()).to_numpy().T), members.columns


def _fitted(seen: sp.csr_matrix, adata: ad.AnnData, times: int) -> ad.AnnData:
    depth = times * np.maximum(np.asarray(seen.sum(axis=1)).ravel(), 1)
    obs = {"label": adata.obs["label"].astype(str).to_numpy(object), "depth": depth}
    return sit.tl.fit_factors(ad.AnnData(seen, obs), copy=True)


def _covered(table: pd.DataFrame, truth: np.ndarray) -> float:
    return ((table["low"] - 1e-9 <= truth) & (truth <= table["high"] + 1e-9)).mean()


def foretold(folder: Folder) -> None:
    runs = [(name, 5) for name in SETS] + [("baron_human", 20)]
    rows = []
    for name, times in runs:
        adata = folder.read(name)
        rows.append(
            {"data": name, "times": times, **scores(adata, times), "covered_on_off": covered_switches(adata, times)}
        )
    write_table("answers_shares", rows)


def own_scores(soup: float, seed: int = 0) -> dict[str, float]:
    """Six simulated types with 40 markers each, among ambient molecules. The model sees a third of all molecules.

    A marker is off in four types, and at a fifth of its top level in one. The truth counts own molecules alone.
    """
    rng, label, markers = np.random.default_rng(seed), np.arange(2400) % 6, np.arange(240)
    profiles = rng.lognormal(0, 1, 1000) * rng.lognormal(0, 0.3, (6, 1000))
    role = (np.arange(6)[:, None] - markers) % 6
    profiles[:, markers] = np.array([5, 1, 0, 0, 0, 0])[role] * rng.lognormal(0, 1, len(markers))
    size = rng.lognormal(0.7, 0.3, (len(label), 1))
    own = rng.poisson((1 - soup) * size * profiles[label] * rng.gamma(4, 0.25, (len(label), 1000)))
    ambient = rng.poisson(soup * size * rng.gamma(8, 1 / 8, size.shape) * profiles.mean(axis=0))
    adata = ad.AnnData(sp.csr_matrix(own + ambient), {"label": label})
    fitted = _fitted(_thinned(adata.X, 3, rng), adata, 3)
    truth = (_means_of_types(adata)[0] @ (own[:, markers] > 0)).ravel()
    table, kept = (
        sit.get.shares(fitted, markers.astype(str), "label", "depth", keep_ambient=keep) for keep in (False, True)
    )
    is_off = role.ravel() > 1
    return {
        "off_with_ambient": kept["estimated"][is_off].mean(),
        "off": table["estimated"][is_off].mean(),
        "error_where_on": np.abs(table["estimated"] - truth)[~is_off].mean(),
        "covered_off": _covered(table[is_off], truth[is_off]),
        "covered_on": _covered(table[~is_off], truth[~is_off]),
    }


def among_ambient(folder: Folder) -> None:
    write_table("answers_shares_ambient", [{"soup": soup, **own_scores(soup)} for soup in (0, 0.05, 0.2)])


def planted_cohort(n_cells: list[int], seed: int = 0, n_genes: int = 300) -> ad.AnnData:
    """Cells along a pseudotime, in two halves. Each donor has a factor of its own on each gene, and on its slope."""
    rng = np.random.default_rng(seed)
    donor = np.repeat(np.arange(len(n_cells)), n_cells)
    time = rng.beta(*rng.uniform(0.7, 1.5, (2, len(n_cells)))[:, donor])
    var = {
        "level": rng.normal(0, 1, n_genes),
        "slope": rng.normal(0, 1, n_genes),
        "between_donors": rng.choice([0.1, 0.3, 0.8], n_genes),
    }
    adata = ad.AnnData(obs={"donor": donor.astype(str), "time": time, "half": time > 0.5}, var=var)
    effects = rng.normal(size=(2, len(n_cells), n_genes))[:, donor]
    size = n_genes * rng.lognormal(0, 0.3, (len(time), 1))
    rates = size * _fractions(adata.var, time, effects) * rng.gamma(4, 0.25, adata.shape)
    adata.X = sp.csr_matrix(rng.poisson(rates), dtype=np.float32)
    return sit.tl.fit_factors(adata, copy=True)


def _fractions(var: pd.DataFrame, time: np.ndarray, effects: np.ndarray) -> np.ndarray:
    level, slope, between_donors = var[["level", "slope", "between_donors"]].to_numpy().T
    time = time[:, None] - 0.5
    rates = np.exp(level + slope * time + between_donors * (effects[0] + effects[1] * time))
    return rates / rates.sum(axis=1, keepdims=True)


def _of_other_donors(var: pd.DataFrame, time: np.ndarray) -> np.ndarray:
    """The genes' fractions in cells at these times, each of a new donor."""
    return _fractions(var, time, np.random.default_rng(1).normal(size=(2, len(time), len(var))))


def covered_shares(cohort: ad.AnnData, sample_key: str | None = "auto") -> float:
    """The truth is the mean share of all such donors, at three times the cells' depth."""
    depth, truth = 3 * cohort.n_vars, []
    for _, time in cohort.obs.groupby("half")["time"]:
        fractions = _of_other_donors(cohort.var, np.resize(np.random.default_rng(0).permutation(time), 10_000))
        truth.append(1 - ((1 + depth * fractions / 4) ** -4).mean(axis=0))
    table = sit.get.shares(cohort, cohort.var_names, "half", depth, sample_key=sample_key)
    return _covered(table, np.ravel(truth))


def covered_trends(cohort: ad.AnnData, sample_key: str | None = "auto", n_genes: int = 60) -> float:
    """The truth is the mean level of all such donors, at nine times."""
    times = np.linspace(0.1, 0.9, 9)
    truth = np.log1p([1e4 * _of_other_donors(cohort.var, np.full(2000, time)).mean(axis=0) for time in times])
    panels = sit.pl.trends(cohort, cohort.var_names[:n_genes], "time", sample_key=sample_key, show=False)[0]
    bands = [panel.collections[1].get_paths()[0] for panel in panels]
    plt.close("all")
    return np.mean([band.contains_points(np.c_[times, truth[:, gene]]) for gene, band in enumerate(bands)])


def among_donors(folder: Folder) -> None:
    rows = []
    for name, n_cells in COHORTS.items():
        cohorts = [planted_cohort(n_cells, seed) for seed in range(3)]
        row = {"donors": name}
        for answer, covered in {"shares": covered_shares, "trends": covered_trends}.items():
            row[answer] = np.mean([covered(cohort) for cohort in cohorts])
            row[f"{answer}, by cells"] = np.mean([covered(cohort, None) for cohort in cohorts])
        rows.append(row)
    write_table("answers_shares_donors", rows)


def against_antibodies(folder: Folder) -> None:
    """Percentages of the cells of a lymphoid tumour. Antibodies alone say which are T cells, and which are positive."""
    adata = sit.tl.fit_factors(folder.read("cite_malt"), copy=True)
    positive = np.log1p(adata.obsm["protein"]).apply(_upper_mode)
    is_t, is_b = positive["CD3"] & ~positive["CD19"], positive["CD19"] & ~positive["CD3"]
    adata.obs["kind"], rows = np.select([is_t, is_b], ["T", "B"], "other"), []
    for kind, antibodies in QUESTIONS:
        genes, cells = [GENE_OF[name] for name in antibodies], (adata.obs["kind"] == kind).to_numpy()
        found = sit.get.shares(adata, genes, "kind", 10_000, together=True).loc[kind].iloc[0]
        rows.append(
            {
                "cells": kind,
                "genes": " and ".join(genes),
                "antibodies": f"{positive.loc[cells, antibodies].all(axis=1).mean():.0%}",
                "measured": f"{found['measured']:.0%}",
                "get.shares": f"{found['estimated']:.0%} ({found['low']:.0%} to {found['high']:.0%})",
            }
        )
    write_table("answers_antibodies", rows)


def _upper_mode(values: pd.Series) -> np.ndarray:
    """Otsu's threshold, which in one dimension is that of 2-means."""
    clusters = KMeans(2, n_init=5, random_state=0).fit(values.to_frame())
    return clusters.labels_ == clusters.cluster_centers_.argmax()


def main(folder: Folder) -> None:
    run_steps([foretold, among_ambient, among_donors, against_antibodies], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
