"""How well a cell's own molecules are told from ambient RNA, beside DecontX and SoupX."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import peers
import scipy.sparse as sp
from common import Cost, Folder, run_steps, timed, write_table

import scimpute_tools as sit

OURS, PEERS = "remove_ambient", ("DecontX", "SoupX")
REAL = "pbmc3k", "baron_human", "kang_celltypes"
SEEDS = range(3)


def tissue(folder: Folder, rng: np.random.Generator, n_types: int, n_cells: int, n_runs: int = 1) -> ad.AnnData:
    """Simulated cells without ambient RNA, from the real profiles of sorted cells. The types differ in size."""
    real = folder.read("tabula_muris_facs")
    reads = real.X[:, real.X.getnnz(axis=0) >= 60].toarray()
    labels = real.obs["label_fine"].astype(str)
    names = rng.choice(labels.value_counts().index[:40], n_types, replace=False)
    profiles = [reads[(labels == name).to_numpy()] for name in names]
    profiles = [cells / cells.sum(axis=1, keepdims=True) for cells in profiles]
    highest = np.max([cells.mean(axis=0) for cells in profiles], axis=0)
    sizes = (n_cells * rng.dirichlet(np.full(n_types, 1.5))).astype(int) + 60
    blocks = []
    for cells, size in zip(profiles, sizes, strict=True):
        is_on = cells.mean(axis=0) > 0.03 * highest  # plates leak too
        blends = rng.dirichlet(np.full(len(cells), 2.0), size) @ (cells * is_on)
        depth = rng.lognormal(np.log(2500) + rng.normal(0, 0.4), 0.4, (size, 1))
        blocks.append(sp.csr_matrix(rng.poisson(blends * depth)))
    adata = ad.AnnData(sp.vstack(blocks, format="csr", dtype=np.float32), {"label": np.repeat(names, sizes)})
    if n_runs > 1:
        adata.obs["run"] = rng.integers(n_runs, size=adata.n_obs)
    return adata


def continuum(_: Folder, rng: np.random.Generator, n_cells: int = 3000, n_genes: int = 4000) -> ad.AnnData:
    """A third of the genes rise or fall along one path, and none is ever off. The labels are fifths of the path."""
    position = rng.random(n_cells)
    slope = rng.normal(0, 1.2, n_genes) * (rng.random(n_genes) < 0.33)
    rates = np.exp(rng.normal(0, 1.5, n_genes) + np.outer(position - 0.5, slope))
    counts = rng.poisson(rates / rates.sum(axis=1, keepdims=True) * rng.lognormal(np.log(2500), 0.4, (n_cells, 1)))
    return ad.AnnData(sp.csr_matrix(counts, dtype=np.float32), {"label": (5 * position).astype(int).astype(str)})


#: The cells, and the share of ambient RNA that the first run gets.
SOUPY = {
    "light": (partial(tissue, n_types=12, n_cells=5000), 0.03),
    "usual": (partial(tissue, n_types=12, n_cells=5000), 0.10),
    "heavy": (partial(tissue, n_types=12, n_cells=5000), 0.25),
    "three types": (partial(tissue, n_types=3, n_cells=2000), 0.10),
    "thirty types": (partial(tissue, n_types=30, n_cells=10_000), 0.10),
    "three runs": (partial(tissue, n_types=12, n_cells=7500, n_runs=3), 0.20),
}
CLEAN = {
    "twelve types": (partial(tissue, n_types=12, n_cells=5000), 0.0),
    "one type": (partial(tissue, n_types=1, n_cells=2000), 0.0),
    "a continuum": (continuum, 0.0),
}


def _members(labels: np.ndarray) -> sp.csr_matrix:
    return sp.csr_matrix(labels == np.unique(labels)[:, None], dtype=np.float32)


def soup_of(counts: sp.csr_matrix, labels: np.ndarray, share: float, rng: np.random.Generator) -> sp.csr_matrix:
    """Some types burst more readily than others. A droplet's dose follows its cell's size only in part."""
    totals, size = (_members(labels) @ counts).toarray(), counts.sum(axis=1).A1
    profile = rng.lognormal(0, 0.7, len(totals)) @ totals
    dose = np.sqrt(size) * rng.lognormal(0, 0.4, len(size))
    rows = np.repeat(np.arange(len(size)), rng.poisson(dose / dose.sum() * size.sum() * share / (1 - share)))
    genes = rng.choice(counts.shape[1], len(rows), p=profile / profile.sum())
    return sp.csr_matrix((np.ones(len(rows), np.float32), (rows, genes)), counts.shape)


@dataclass(frozen=True)
class Case:
    own: sp.csr_matrix
    given: sp.csr_matrix
    labels: np.ndarray
    run: np.ndarray

    @classmethod
    def of(cls, adata: ad.AnnData, share: float, rng: np.random.Generator) -> Case:
        """The first run gets `share` of ambient RNA, and each next one half as much."""
        column = next((name for name in ("run", "batch", "condition", "donor") if name in adata.obs), None)
        run = pd.factorize(adata.obs[column])[0] if column else np.zeros(adata.n_obs, int)
        order = np.argsort(run, kind="stable")
        own, run = sp.csr_matrix(adata.X, dtype=np.float32)[order], run[order]
        labels = adata.obs["label"].astype(str).to_numpy()[order]
        soups = [soup_of(own[run == n], labels[run == n], share * 0.5**n, rng) for n in np.unique(run)]
        return cls(own, own + sp.vstack(soups, format="csr"), labels, run)

    def scores(self, cleaned: sp.csr_matrix) -> dict[str, float]:
        by_type = _members(self.labels)
        by_type = by_type[by_type.getnnz(axis=1) >= 50]
        genes = np.argsort(-self.given.sum(axis=0).A1)[:3000]
        true, before, after = ((by_type @ counts[:, genes]).toarray() for counts in (self.own, self.given, cleaned))
        level = true / (by_type @ self.own).sum(axis=1).A
        level /= level.max(axis=0)
        is_marker = np.median(level, axis=0) < 0.1
        is_off, is_on = is_marker & (level < 0.03), is_marker & (level == 1)
        is_weak = (level > 0.15) & (level < 0.5) & (true >= 100)
        scores = {"removed": 1 - cleaned.sum() / self.given.sum()}
        if not is_off.any():
            return scores
        logs = [np.log2(totals / totals.sum(axis=1, keepdims=True) + 2e-5) for totals in (after, true)]
        return scores | {
            "stray": after[is_off].sum() / before[is_off].sum(),
            "kept": after[is_on].sum() / true[is_on].sum(),
            "weak_lost": (after < true / 2)[is_weak].mean(),
            "error": np.sqrt(np.mean((logs[0] - logs[1]) ** 2)),
        }


def ours(case: Case) -> Cost:
    adata = ad.AnnData(case.given.copy(), {"sample": pd.Categorical(case.run)})
    return replace(timed(partial(sit.pp.remove_ambient, adata)), result=adata.layers["cleaned"])


def _peer(peer: str, case: Case) -> Cost:
    with tempfile.TemporaryDirectory() as scratch, ad.settings.override(allow_write_nullable_strings=True):
        source, target = Path(scratch, "in.h5ad"), Path(scratch, "out.npz")
        ad.AnnData(case.given, {"label": case.labels, "run": case.run}).write_h5ad(source)
        script = Path(__file__).with_name("ambient_process.py")
        words = [peers.python_of(peer), "-W", "ignore", script, peer, source, target]
        printed = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout
        return Cost(**json.loads(printed.splitlines()[-1]), result=sp.load_npz(target))


def _methods() -> dict[str, Callable[[Case], Cost]]:
    return {OURS: ours} | {peer: partial(_peer, peer) for peer in PEERS if peers.python_of(peer)}


def simulated(folder: Folder, name: str, seed: int) -> Case:
    cells, share = (SOUPY | CLEAN)[name]
    rng = np.random.default_rng(seed)
    return Case.of(cells(folder, rng), share, rng)


def real(folder: Folder, name: str, share: float = 0.0, seed: int = 0) -> Case:
    return Case.of(folder.read(name), share, np.random.default_rng(seed))


def beside_peers(folder: Folder) -> None:
    ours(simulated(folder, "usual", 0))  # loads the kernels
    rows, speed = [], []
    for name in [*SOUPY, *CLEAN, *REAL]:
        case = real(folder, name) if name in REAL else simulated(folder, name, 0)
        costs = {method: clean(case) for method, clean in _methods().items()}
        results = {"the truth": case.own} if name in SOUPY else {}
        results |= {method: cost.result for method, cost in costs.items()}
        rows += [{"data": name, "method": method} | case.scores(result) for method, result in results.items()]
        if name in ("usual", "thirty types", *REAL):
            times = {f"{method}, s": cost.wall for method, cost in costs.items()}
            fastest = min((costs[peer].wall for peer in PEERS if peer in costs), default=np.nan)
            speed.append({"data": name, **times, "times as fast as the faster peer": fastest / costs[OURS].wall})
    table = pd.DataFrame(rows).round(3)
    write_table("ambient_simulated", table[table["data"].isin(SOUPY)])
    clean = table[table["data"].isin(CLEAN)].pivot_table("removed", "data", "method", sort=False)
    write_table("ambient_clean", clean.reset_index())
    write_table("ambient_real", table[table["data"].isin(REAL)].drop(columns="error"))
    write_table("ambient_speed", speed)


def added_to_real(folder: Folder) -> None:
    rows = []
    for name in (*REAL, "autism_glia"):
        alone, cases = real(folder, name), [real(folder, name, 0.1, seed) for seed in SEEDS]
        row = {"data": name, "removed before": alone.scores(ours(alone).result)["removed"]}
        row["added"] = np.mean([case.scores(case.own)["removed"] for case in cases])
        row["due"] = row["added"] + (1 - row["added"]) * row["removed before"]
        row["removed"] = np.mean([case.scores(ours(case).result)["removed"] for case in cases])
        rows.append(row)
    write_table("ambient_added", pd.DataFrame(rows).round(3))


def main(folder: Folder) -> None:
    run_steps([beside_peers, added_to_real], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
