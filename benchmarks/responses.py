"""`tl.responses` beside PyDESeq2, on real donors: changes that are planted, real, or absent."""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
import peers
import scipy.sparse as sp
from common import Folder, run_steps, timed, write_table

import scimpute_tools as sit

LEVEL = 0.05
N_SPLITS, N_SWAPS = 10, 20
PEER_SPLITS = 3  # the first ones; each takes it a quarter of a minute
PEER = "PyDESeq2"


class Answer(NamedTuple):
    adjusted: np.ndarray
    change: np.ndarray
    seconds: float  # of CPU time


#: Counts with obs["donor"], and obs["arm"], which is "a" or "b".
Tester = Callable[[ad.AnnData], Answer]


def _answer(adata: ad.AnnData, key: str, seconds: float) -> Answer:
    record = adata.uns[key]
    order = pd.Index(record["names"]["b"]).get_indexer(adata.var_names)
    return Answer(record["pvals_adj"]["b"][order], record["logfoldchanges"]["b"][order], seconds)


def responses(adata: ad.AnnData, covariates: str | None = "auto") -> Answer:
    options = {"reference": "a", "sample_key": "donor", "covariates": covariates, "n_jobs": 1}
    cost = timed(lambda: sit.tl.responses(adata, "arm", **options))
    return _answer(adata, "responses", cost.cpu)


def markers(adata: ad.AnnData) -> Answer:
    cost = timed(lambda: sit.tl.markers(adata, "arm", groups="b", batch_key=None, n_jobs=1))
    return _answer(adata, "markers", cost.cpu)


def pydeseq2(adata: ad.AnnData) -> Answer:
    """It is handed the totals, so its time leaves out the summing."""
    samples = adata.obs.groupby(["donor", "arm"], observed=True)
    members = sp.csr_matrix((np.ones(adata.n_obs), (samples.ngroup(), np.arange(adata.n_obs))))
    donor, arm = np.array(samples.size().index.tolist(), str).T
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch) / "in.npz", Path(scratch) / "out.npz"
        np.savez(source, totals=(members @ adata.X).toarray().astype(int), treated=arm == "b", donor=donor)
        script = Path(__file__).with_name("pydeseq2_process.py")
        subprocess.run([peers.python_of(PEER), "-W", "ignore", script, source, target], check=True)
        with np.load(target) as found:
            return Answer(found["adjusted"], found["change"], float(found["seconds"]))


def _testers() -> dict[str, Tester]:
    ours: dict[str, Tester] = {"tl.responses": responses, "tl.markers": markers}
    if peers.python_of(PEER) is None:
        print(f"Skipped: {PEER} is not installed. docs/benchmarks.md says how to add it.", flush=True)
        return ours
    return ours | {PEER: pydeseq2}


def splits(adata: ad.AnnData, n_splits: int) -> Iterator[ad.AnnData]:
    """The donors are split at random, and one gene in twenty, `var["planted"]`, is thinned to 40% on one side."""
    counts, donor = sp.csr_matrix(adata.X), adata.obs["donor"].astype(str).to_numpy()
    counts, names = counts[:, counts.getnnz(axis=0) >= 40].tocoo(), np.unique(donor)
    for rng in map(np.random.default_rng, range(n_splits)):
        arm = np.isin(donor, rng.permutation(names)[: len(names) // 2])
        planted, side = rng.random(counts.shape[1]) < 0.05, rng.random(counts.shape[1]) < 0.5
        kept = np.where(planted[counts.col] & (arm[counts.row] == side[counts.col]), 0.4, 1)
        thinned = rng.binomial(counts.data.astype(np.int64), kept)
        values = sp.csr_matrix((thinned, (counts.row, counts.col)), counts.shape, np.float32)
        values.eliminate_zeros()
        obs = {"donor": pd.Categorical(donor), "arm": pd.Categorical(np.where(arm, "b", "a"))}
        yield ad.AnnData(values, obs, {"planted": planted})


def _scores(adata: ad.AnnData, answer: Answer) -> dict[str, float]:
    called, planted = answer.adjusted < LEVEL, adata.var["planted"].to_numpy()
    false_share = (called & ~planted).sum() / max(called.sum(), 1)
    return {"found": called[planted].mean(), "false_share": false_share, "seconds": answer.seconds}


def planted_changes(folder: Folder, n_splits: int = N_SPLITS) -> None:
    blood, brain, rows, testers = folder.read("kang_donors"), folder.read("autism_glia"), [], _testers()
    blood = blood[blood.obs["condition"] == "CTRL"]
    for adata, kind in (blood, "CD14 Mono"), (blood, "CD4 Naive T"), (brain, "Microglia"):
        cells = adata[adata.obs["label"] == kind]
        runs = pd.DataFrame(
            {"method": method, **_scores(split, tester(split))}
            for number, split in enumerate(splits(cells, n_splits))
            for method, tester in testers.items()
            if method != PEER or number < PEER_SPLITS
        ).groupby("method", sort=False)
        table = runs.agg({"found": "mean", "false_share": "mean", "seconds": "median"})
        table.insert(0, "splits", runs.size())
        seconds = table.pop("seconds")
        table[f"times as fast as {PEER}"] = seconds.get(PEER, np.nan) / seconds
        data = {"cells": kind, "donors": cells.obs["donor"].nunique()}
        rows += [data | row for row in table.reset_index().to_dict("records")]
    write_table("answers_donors", rows)


def paired_donors(folder: Folder) -> None:
    """The real response to interferon; and the same cells, with the conditions swapped in half of the donors."""
    blood, rows = folder.read("kang_donors"), []
    for kind in ("CD14 Mono", "CD4 Naive T", "B"):
        cells = blood[blood.obs["label"] == kind]
        cells = cells[:, cells.X.getnnz(axis=0) >= 40].copy()
        treated, donors, calls = cells.obs["condition"] == "STIM", np.unique(cells.obs["donor"]), []
        for rng in map(np.random.default_rng, range(N_SWAPS)):
            swapped = cells.obs["donor"].isin(rng.permutation(donors)[: len(donors) // 2])
            cells.obs["arm"] = np.where(treated ^ swapped, "b", "a")
            calls.append([(responses(cells, covariates).adjusted < LEVEL).sum() for covariates in (None, "auto")])
        quiet, quiet_with_covariate = (f"{count} of {N_SWAPS}" for count in (np.array(calls) == 0).sum(axis=0))
        cells.obs["arm"] = np.where(treated, "b", "a")
        ours = responses(cells)
        rows.append({"cells": kind, "swaps without a call": quiet, "allowing for interferon": quiet_with_covariate})
        rows[-1]["most calls in a swap"] = np.max(calls)
        rows[-1]["calls"] = (ours.adjusted < LEVEL).sum()
        if peers.python_of(PEER):
            theirs = pydeseq2(cells)
            called = theirs.adjusted < LEVEL
            rows[-1] |= {
                f"calls of {PEER}": called.sum(),
                "r": np.corrcoef(ours.change[called], theirs.change[called])[0, 1],
            }
    write_table("answers_paired", rows)


def main(folder: Folder) -> None:
    run_steps([planted_changes, paired_donors], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
