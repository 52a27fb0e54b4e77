"""`tl.responses` beside edgeR and voom: its errors and findings on many designs, and its speed on the same totals."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import anndata as ad
import edger
import joblib
import numpy as np
import pandas as pd
from cohorts import DESIGNS, Study, studies, summed
from common import Folder, run_steps, timed, write_table

import scimpute_tools as sit

LEVEL, N_SEEDS = 0.05, 12
#: A peer counts on a design if at most this share of its calls is false.
MAX_FALSE = 0.08
OURS = "tl.responses"
#: The peers are slow, so their answers are kept here for as long as the totals and the script are the same.
CACHE = Path(__file__).with_name(".peers_cache")


def our_table(study: Study) -> pd.DataFrame:
    """We name no covariate and no pairs."""
    adata = study.adata()
    with warnings.catch_warnings(action="ignore"):
        sit.tl.responses(adata, "arm", sample_key="unit", **study.options, n_jobs=1)
    table = sit.get.responses(adata)
    return table[table["group"] == study.group].set_index("gene").loc[adata.var_names]


def scores(adjusted: np.ndarray, change: np.ndarray) -> dict[str, float]:
    called, planted = adjusted < LEVEL, change != 0
    return {"false": (called & ~planted).sum() / max(called.sum(), 1), "found": called[planted].mean()}


def _peers_answers(questions: list[edger.Question], script: str) -> list[dict[str, edger.Answer]]:
    """`script` is only a part of the cache's key."""
    return edger.answers(questions)


def design_scores(folder: Folder, design: str, n_seeds: int = N_SEEDS, with_peers: bool = True) -> pd.DataFrame:
    """A row for each method, with its means over the cohorts and seeds."""
    rows, questions, changes = [], [], []
    for study in studies(folder, design, range(n_seeds)):
        table = our_table(study)
        covered = ((table["low"] <= study.change) & (study.change <= table["high"]))[study.change != 0].mean()
        rows.append({"method": OURS, "covered": covered, **scores(table["adjusted_p_value"].to_numpy(), study.change)})
        questions.append(edger.Question.of(study.totals(), study.formula))
        changes.append(study.change)
    if with_peers and edger.is_installed():
        found = joblib.Memory(CACHE, verbose=0).cache(_peers_answers)(questions, edger.SCRIPT.read_text())
        for answers, change in zip(found, changes, strict=True):
            rows += [{"method": method, **scores(answer.adjusted, change)} for method, answer in answers.items()]
    return pd.DataFrame(rows).groupby("method", sort=False).mean()


def on_designs(folder: Folder) -> None:
    tables = {design: design_scores(folder, design) for design in DESIGNS}
    rows = []
    for design, table in tables.items():
        peers = table.drop(OURS)
        row = {method: f"{false:.3f}; {found:.2f}" for method, (false, found) in table[["false", "found"]].iterrows()}
        row["over the best peer"] = table.loc[OURS, "found"] / peers["found"][peers["false"] <= MAX_FALSE].max()
        rows.append({"design": design, **row, "covered": table.loc[OURS, "covered"]})
    write_table("responses_designs", rows)

    by_method = pd.concat(tables).groupby("method", sort=False)
    summary = {
        "found": by_method["found"].mean(),
        "false": by_method["false"].mean(),
        "false, at worst": by_method["false"].max(),
        f"designs above {MAX_FALSE}": by_method["false"].agg(lambda false: (false > MAX_FALSE).sum()),
    }
    write_table("responses_summary", pd.DataFrame(summary).reset_index())


def simulated_totals(n_donors: int, paired: bool, n_genes: int = 10_000) -> ad.AnnData:
    rng = np.random.default_rng(0)
    donor = np.arange(2 * n_donors) // 2 if paired else np.arange(2 * n_donors)
    logs = rng.normal(3, 1.5, n_genes) + rng.normal(0, 0.3, (donor.max() + 1, n_genes))[donor]
    counts = rng.poisson(np.exp(logs + rng.normal(0, 0.15, logs.shape))).astype(np.float32)
    return ad.AnnData(counts, {"donor": donor.astype(str), "arm": np.resize(["a", "b"], len(donor))})


def _seconds(totals: ad.AnnData, n_runs: int = 3) -> float:
    call = partial(sit.tl.responses, totals, "arm", reference="a", sample_key="donor", n_jobs=1)
    return min(timed(call).cpu for _ in range(n_runs))


def speed(folder: Folder) -> None:
    blood = folder.read("kang_donors")
    blood = blood[blood.obs["label"] == "CD14 Mono"].copy()
    blood.obs = blood.obs[["donor"]].assign(arm=np.where(blood.obs["condition"] == "STIM", "b", "a"))
    cases: dict[str, Any] = {}
    for design in ("3 v 3", "6 v 6", "10 v 10, 8 and 2 in one batch"):
        study = next(studies(folder, design, [0]))
        cases[design] = study.totals(), study.formula
    cases["8 pairs, interferon"] = summed(blood, ["donor", "arm"]), "~ donor + arm"
    cases["100 v 100, simulated"] = simulated_totals(100, paired=False), "~ arm"
    cases["20 pairs, simulated"] = simulated_totals(20, paired=True), "~ donor + arm"
    rows, warm_up = [], edger.Question.of(*cases["3 v 3"])
    for name, (totals, formula) in cases.items():
        totals = totals[:, totals.X.any(axis=0)].copy()
        ours = _seconds(totals)
        rows.append({"totals": name, "genes": totals.n_vars, "CPU s": ours})
        if edger.is_installed():
            # The first run pays for compiling R's functions.
            answers = edger.answers([warm_up, edger.Question.of(totals, formula)])[-1]
            rows[-1] |= {f"times as fast as {peer}": answer.seconds / ours for peer, answer in answers.items()}
    write_table("responses_speed", rows)


def growth(folder: Folder) -> None:
    seconds = {n_pairs: _seconds(simulated_totals(n_pairs, paired=True), 2) for n_pairs in (100, 1000)}
    rows = [{"pairs": n, "CPU s": cpu, "times as long": cpu / seconds[100]} for n, cpu in seconds.items()]
    write_table("responses_growth", rows)


def main(folder: Folder) -> None:
    run_steps([on_designs, speed, growth], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
