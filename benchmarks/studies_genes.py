"""Studies of the imputed values, against hidden molecules, a simulation's truth, and protein."""

from __future__ import annotations

import numpy as np
import pandas as pd
import yardstick
from common import write_table
from scipy import stats
from studies_data import NOTHING, Case, log_normalised, rank_scores

#: Each antibody's gene. CD15 is a sugar, and CD45RA and CD45RO are isoforms that the counts do not tell apart.
GENES = {
    "CD3": "CD3E",
    "CD4": "CD4",
    "CD8a": "CD8A",
    "CD14": "CD14",
    "CD16": "FCGR3A",
    "CD56": "NCAM1",
    "CD19": "CD19",
    "CD25": "IL2RA",
    "PD-1": "PDCD1",
    "TIGIT": "TIGIT",
    "CD127": "IL7R",
}


def recovery(cases: dict[str, Case]) -> None:
    """The yardstick's scores, as means over the data sets. Clustering has a study of its own."""
    rows = []
    for name, case in cases.items():
        trial, seen = case.trial, case.answers[NOTHING]
        for method, values in case.answers.items():
            parts = seen[:, case.real], trial.hidden[:, case.real], values[:, case.real]
            decoys = np.log1p(values[:, trial.decoy] * (1e4 / seen.sum(axis=1, keepdims=True)))
            scores = yardstick.recovery(*parts) | yardstick.false_signal(decoys, trial.labels)
            rows.append({"Method": method, "data": name} | scores | yardstick.markers(*parts, trial.labels))
    scores = pd.DataFrame(rows).set_index(["Method", "data"]).astype(float)
    shown = ["recovery", "recovery_all", "bias", "false_markers", "false_pairs", "on_filled", "off_kept"]
    means = scores[shown].groupby("Method", sort=False).mean()
    write_table("studies_recovery", means.round(3).reset_index())


def _markers(logged: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Types x genes: higher in the type than in the rest, by a rank test with Bonferroni's correction."""
    z = rank_scores(logged, pd.get_dummies(labels).to_numpy(float).T)
    return z > stats.norm.isf(0.05 / z.size)


def _markers_with_all_molecules(case: Case) -> np.ndarray:
    whole = (case.answers[NOTHING] + case.trial.hidden)[:, case.real]
    return _markers(log_normalised(whole, whole), case.trial.labels)


def _lower_in_hidden_molecules(case: Case) -> np.ndarray:
    """Types x genes: the gene has a smaller share of the type's hidden molecules than of all cells'."""
    pooled = pd.get_dummies(case.trial.labels).to_numpy(float).T @ case.trial.hidden[:, case.real]
    return pooled / pooled.sum(axis=1, keepdims=True) < pooled.sum(axis=0) / pooled.sum()


def markers(cases: dict[str, Case]) -> None:
    rows = []
    for case in cases.values():
        found = {method: _markers(case.logged(values), case.trial.labels) for method, values in case.answers.items()}
        deeper, lower = _markers_with_all_molecules(case), _lower_in_hidden_molecules(case)
        for method, after in found.items():
            gained, lost = after & ~found[NOTHING], found[NOTHING] & ~after
            sets = {"Markers": after, "Gained": gained, "Gained, confirmed": gained & deeper}
            sets |= {"Gained, contradicted": gained & lower, "Lost": lost, "Lost, confirmed": lost & deeper}
            rows.append({"Method": method} | {name: chosen.sum() for name, chosen in sets.items()})
    write_table("studies_markers", pd.DataFrame(rows).groupby("Method", sort=False).sum().reset_index())


def _errors_at_zeros(seen: np.ndarray, hidden: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.where(seen == 0, (values - hidden) ** 2, 0).sum(axis=0, dtype=np.float64)


def kinds_of_gene(cases: dict[str, Case]) -> None:
    """Per kind, the mean over genes of the squared error at the zeros, relative to leaving them."""
    ratios, kinds = [], []
    for case in cases.values():
        seen, hidden = case.answers[NOTHING][:, case.real], case.trial.hidden[:, case.real]
        errors = pd.DataFrame(
            {method: _errors_at_zeros(seen, hidden, values[:, case.real]) for method, values in case.answers.items()}
        )
        detected, is_marker = (seen > 0).mean(axis=0), _markers_with_all_molecules(case).any(axis=0)
        kind = {
            "Detected in under 5%": detected < 0.05,
            "5 to 25%": (detected >= 0.05) & (detected <= 0.25),
            "Over 25%": detected > 0.25,
            "Markers": is_marker,
            "Other genes": ~is_marker,
        }
        scorable = errors[NOTHING] >= 10
        ratios.append(errors.div(errors[NOTHING], axis=0)[scorable])
        kinds.append(pd.DataFrame(kind)[scorable])
    ratio, kind_of = pd.concat(ratios, ignore_index=True), pd.concat(kinds, ignore_index=True)
    table = pd.DataFrame({f"{name} ({genes.sum():,})": ratio[genes].mean() for name, genes in kind_of.items()})
    write_table("studies_genes", table.drop(NOTHING).map("{:.3f}".format).rename_axis("Method").reset_index())


def simulations(cases: dict[str, Case]) -> None:
    """The mean absolute error at the zeros, on the log scale."""
    errors = {}
    for name, case in cases.items():
        zero, truth = case.answers[NOTHING] == 0, case.adata.layers["truth"]
        truth = truth if case.is_logged else case.logged(truth.toarray())
        errors[name] = {
            method: f"{np.abs(case.logged(values) - truth)[zero].mean():.3f}" for method, values in case.answers.items()
        }
    write_table("studies_simulations", pd.DataFrame(errors).rename_axis("Method").reset_index())


def protein(case: Case) -> None:
    """Spearman's correlation of each gene with its antibody's centred log ratio."""
    logged = np.log1p(case.adata.obsm["protein"])
    ratios = logged.sub(logged.mean(axis=1), axis=0)
    detected = case.adata.var_names[(case.answers[NOTHING] > 0).sum(axis=0) >= 10]
    rows = {}
    for method, values in case.answers.items():
        rna = pd.DataFrame(case.logged(values), ratios.index, case.adata.var_names)
        rows[method] = {
            antibody: ratios[antibody].corr(rna[gene], "spearman")
            for antibody, gene in GENES.items()
            if gene in detected
        }
    table = pd.DataFrame(rows).T
    table.insert(0, "Mean", table.mean(axis=1))
    write_table("studies_protein", table.map("{:.2f}".format).rename_axis("Method").reset_index())
