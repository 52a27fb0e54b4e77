"""Studies as they are really designed. The donors are real, and the changes are planted by thinning their counts."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Folder
from numpy.random import Generator

#: The data set of each cohort, and its cell types. The first type is the one that is scored.
COHORTS = {
    "microglia": ("autism_glia", ["Microglia"]),
    "astrocytes": ("autism_glia", ["AST-FB"]),
    "monocytes": ("kang_donors", ["CD14 Mono"]),
    "t_cells": ("kang_donors", ["CD4 Memory T"]),
    "blood": ("kang_donors", ["CD4 Memory T", "CD14 Mono", "B", "NK"]),
}


@dataclass
class Cohort:
    """The cells of donors that have at least 25, and at most 200 of a type."""

    counts: sp.csr_matrix
    obs: pd.DataFrame
    soup: np.ndarray  # the whole tissue's share of each gene
    genes: pd.Index
    scored: str


@cache
def cohort(folder: Folder, name: str) -> Cohort:
    """Of kang_donors it has the controls, unless the name ends in "_both"."""
    data, labels = COHORTS[name.removesuffix("_both")]
    adata = folder.read(data)
    counts, obs = sp.csr_matrix(adata.X), adata.obs.astype(str).reset_index(drop=True)
    if "sex_inferred" in obs:
        obs["sex"] = obs["sex_inferred"]
    elif "XIST" in adata.var_names:
        xist = pd.Series(adata[:, "XIST"].X.toarray().ravel() > 0).groupby(obs["donor"]).transform("mean")
        obs["sex"] = np.where(xist > 0.1, "female", "male")
    cells = obs[obs["label"].isin(labels) & ((obs["condition"] != "STIM") | name.endswith("_both"))]
    cells = cells.sample(frac=1, random_state=0)
    cells = cells[cells.groupby("donor")["label"].transform("size") >= 25]
    cells = cells.groupby(["donor", "condition", "label"]).head(200)
    genes = counts[cells.index].getnnz(axis=0) >= 40
    soup = np.asarray(counts.sum(axis=0)).ravel()[genes]
    counts = counts[cells.index][:, genes]
    return Cohort(counts, cells.reset_index(drop=True), soup / soup.sum(), adata.var_names[genes], labels[0])


class Study:
    """Some cells of a cohort, to be altered step by step. Arm "b" is compared with arm "a"."""

    def __init__(self, cells: Cohort, rng: Generator, arms: dict[Any, list[str]]) -> None:
        obs = pd.concat([cells.obs[cells.obs["donor"].isin(donors)].assign(arm=arm) for arm, donors in arms.items()])
        self.cohort, self.rng = cells, rng
        self.counts = cells.counts[obs.index]
        self.obs = obs.reset_index(drop=True).assign(unit=lambda table: table["donor"])
        self.n_genes = self.counts.shape[1]
        self.change = np.zeros(self.n_genes)  # the planted one, of log2
        self.covariates: list[str] = []  # the further columns of obs
        self.options: dict[str, Any] = {"reference": "a", "groupby": "label"}  # of tl.responses
        self.group = cells.scored  # in its result
        self.types = [cells.scored]  # those that the peers get
        self.formula = "~ arm"  # for the peers, who test its last coefficient

    @classmethod
    def split(cls, cells: Cohort, rng: Generator, *sizes: int, names: Iterable[Any] = "abc") -> Study:
        donors = rng.permutation(np.unique(cells.obs["donor"]))
        assert len(donors) >= sum(sizes)
        return cls(cells, rng, dict(zip(names, np.split(donors, np.cumsum(sizes))[:-1], strict=False)))

    @property
    def treated(self) -> np.ndarray:
        return (self.obs["arm"] == "b").to_numpy()

    def donors(self, arm: str) -> np.ndarray:
        return self.rng.permutation(np.unique(self.obs["donor"][self.obs["arm"] == arm]))

    def with_covariate(self, name: str, values: Any) -> Study:
        self.obs[name] = values
        self.covariates, self.formula = [name], f"~ {name} + arm"
        return self

    def keep(self, rows: Any) -> Study:
        rows = np.asarray(rows)
        self.counts, self.obs = self.counts[rows], self.obs[rows].reset_index(drop=True)
        return self

    def thin(self, group: np.ndarray, kept: np.ndarray) -> Study:
        """`kept` is groups × genes."""
        entries = self.counts.tocoo()
        chance, values = kept[np.asarray(group, int)[entries.row], entries.col], entries.data.copy()
        some = chance < 1
        values[some] = self.rng.binomial(values[some].astype(np.int64), chance[some])
        return self.set_values(entries, values)

    def set_values(self, entries: sp.coo_matrix, values: np.ndarray) -> Study:
        self.counts = sp.csr_matrix((values, (entries.row, entries.col)), entries.shape, np.float32)
        self.counts.eliminate_zeros()
        return self

    def jitter(self, labels: Any, deviation: float) -> Study:
        """Each label gets its own log-normal factor for every gene."""
        group = pd.factorize(np.asarray(labels))[0]
        effect = self.rng.normal(0, deviation, (group.max() + 1, self.n_genes))
        return self.thin(group, np.exp(effect - effect.max(axis=0)))

    def plant(self, share: float = 0.05, kept: float = 0.25, one_way: bool = False, dose: Any = None) -> Study:
        """Change some genes by the factor `kept` from a `dose` of 0 to one of 1, by default from arm to arm."""
        doses, group = np.unique(np.asarray(self.treated if dose is None else dose, float), return_inverse=True)
        is_planted = self.rng.random(self.n_genes) < share
        falls = one_way | (self.rng.random(self.n_genes) < 0.5)
        self.change = np.where(is_planted, np.where(falls, 1, -1) * np.log2(kept), 0)
        return self.thin(group, np.where(is_planted, kept ** np.where(falls, doses[:, None], 1 - doses[:, None]), 1))

    def adata(self) -> ad.AnnData:
        obs = self.obs[["arm", "unit", "donor", "label", *self.covariates]].astype("category").rename(index=str)
        return ad.AnnData(self.counts.astype(np.float32), obs, pd.DataFrame(index=self.cohort.genes))

    def totals(self) -> ad.AnnData:
        """The sums of each donor in each arm and type, as an expert would make them."""
        cells = self.adata()
        return summed(cells[cells.obs["label"].isin(self.types)], ["donor", "arm", "label"])


def summed(cells: ad.AnnData, columns: list[str]) -> ad.AnnData:
    samples = cells.obs.groupby(columns, observed=True)
    members = sp.csr_matrix((np.ones(cells.n_obs, np.float32), (samples.ngroup(), np.arange(cells.n_obs))))
    return ad.AnnData((members @ cells.X).toarray(), samples.first().reset_index().rename(index=str), cells.var)


def plain(cells: Cohort, rng: Generator, n_a: int, n_b: int, **planting: Any) -> Study:
    return Study.split(cells, rng, n_a, n_b).plant(**planting)


def noisy_few(cells: Cohort, rng: Generator) -> Study:
    """Three against twelve, where the three vary more, as patients do. Their mean stays the controls'."""
    study, deviation = Study.split(cells, rng, 12, 3), 0.4
    group = pd.factorize(study.obs["donor"].where(study.treated, "controls"))[0]
    effect = np.vstack([np.zeros(study.n_genes), rng.normal(-(deviation**2) / 2, deviation, (3, study.n_genes))])
    return study.thin(group, np.exp(effect - 0.8).clip(max=1)).plant()


def unequal_cells(cells: Cohort, rng: Generator, by_arm: bool) -> Study:
    """5 to 200 cells a sample; or 5 to 15 in one arm, and all in the other."""
    study = Study.split(cells, rng, 6, 6)
    donors, high = (study.donors("b"), 15) if by_arm else (np.unique(study.obs["donor"]), 200)
    most = dict(zip(donors, np.exp(rng.uniform(np.log(5), np.log(high), len(donors))), strict=True))
    return study.keep(study.obs.groupby("donor").cumcount() < study.obs["donor"].map(most).fillna(np.inf)).plant()


def outlier(cells: Cohort, rng: Generator) -> Study:
    """One of eight controls is replaced by the same donor's cells after interferon."""
    study = Study.split(cells, rng, 4, 4)
    return study.keep((study.obs["condition"] == "STIM") == (study.obs["donor"] == study.donors("b")[0])).plant()


def depth(cells: Cohort, rng: Generator) -> Study:
    study = Study.split(cells, rng, 6, 6).plant()
    return study.thin(study.treated, np.array([[1], [0.25]]) * np.ones(study.n_genes))


def ambient(cells: Cohort, rng: Generator) -> Study:
    """The tissue's molecules are added: 2% in one arm and 10% in the other, times a factor for each donor."""
    study = Study.split(cells, rng, 4, 4).plant()
    donor = pd.factorize(study.obs["donor"])[0]
    share = np.where(study.treated, 0.10, 0.02) * rng.lognormal(0, 0.3, donor.max() + 1)[donor]
    rows = np.repeat(np.arange(len(share)), rng.poisson(share * study.counts.sum() / len(share)))
    genes = rng.choice(study.n_genes, len(rows), p=cells.soup / cells.soup.sum(dtype=float))
    study.counts = study.counts + sp.csr_matrix((np.ones(len(rows), np.float32), (rows, genes)), study.counts.shape)
    return study


def sex(cells: Cohort, rng: Generator) -> Study:
    """Five men against four women and a man."""
    men, women = (
        list(rng.permutation(np.unique(cells.obs["donor"][cells.obs["sex"] == name]))) for name in ("male", "female")
    )
    study = Study(cells, rng, {"a": men[:5], "b": women[:4] + men[5:6]})
    return study.with_covariate("sex", study.obs["sex"]).plant()


def batch(cells: Cohort, rng: Generator, n: int | None = None, n_first: int | None = None) -> Study:
    """Of `n` donors in each arm, `n_first` and the rest share a batch; by default half. Its log ratios have sd 0.5."""
    n = n or (6 if cells.obs["donor"].nunique() >= 12 else 4)
    study = Study.split(cells, rng, n, n)
    in_a, in_b = study.donors("a"), study.donors("b")
    first = [*in_a[:n_first], *in_b[: n - n_first]] if n_first else [*in_a[: n // 2], *in_b[n // 2 :]]
    study.with_covariate("batch", np.where(study.obs["donor"].isin(first), "1", "2"))
    return study.jitter(study.obs["batch"], 0.5 / np.sqrt(2)).plant()


def real_batch(cells: Cohort, rng: Generator) -> Study:
    """Three and one of four donors are from the run that had interferon: a real and very strong nuisance."""
    study = Study.split(cells, rng, 4, 4)
    second = [*study.donors("a")[:3], *study.donors("b")[:1]]
    study.with_covariate("batch", study.obs["condition"])
    return study.keep((study.obs["condition"] == "STIM") == study.obs["donor"].isin(second)).plant()


def idle_covariates(cells: Cohort, rng: Generator, n: int) -> Study:
    """The study has five covariates, none of which matters. The peers are told of none."""
    study = plain(cells, rng, n, n)
    donor = pd.factorize(study.obs["donor"])[0]
    columns = {name: rng.integers(n_levels, size=2 * n) for name, n_levels in {"batch": 2, "sex": 2, "site": 3}.items()}
    columns |= {name: rng.random(2 * n) for name in ("age", "rin")}
    study.obs = study.obs.assign(**{name: values[donor] for name, values in columns.items()})
    study.covariates = list(columns)
    return study


def older_arm(cells: Cohort, rng: Generator) -> Study:
    """One arm is older on average, and a fifth of the genes change fourfold over the range of ages."""
    study = Study.split(cells, rng, 6, 6)
    age = rng.uniform(0, 0.6, 12)[pd.factorize(study.obs["donor"])[0]] + 0.4 * study.treated
    study.with_covariate("age", age).formula = "~ as.numeric(age) + arm"
    return study.plant(share=0.2, dose=age).plant()


def partly_paired(cells: Cohort, rng: Generator, n_pairs: int, n_a: int, n_b: int) -> Study:
    """A pair is two halves of a donor's cells. Every sample gets noise of its own."""
    study = Study.split(cells, rng, n_a + n_pairs, n_b)
    is_paired = study.obs["donor"].isin(study.donors("a")[:n_pairs])
    is_second = study.obs.groupby("donor").cumcount() % 2 == 1
    study.obs.loc[is_paired & is_second, "arm"] = "b"
    study.keep(is_paired | is_second)
    return study.jitter(study.obs["donor"] + study.obs["arm"], 0.1).plant()


def libraries(cells: Cohort, rng: Generator) -> Study:
    """Each donor has three libraries, which the user names as the samples."""
    study = Study.split(cells, rng, 4, 4)
    study.obs["unit"] = study.obs["donor"] + "_" + (study.obs.groupby("donor").cumcount() % 3).astype(str)
    return study.jitter(study.obs["unit"], 0.1).plant()


def reads(cells: Cohort, rng: Generator) -> Study:
    """Each molecule is amplified at random, by a factor that also depends on its gene and cell."""
    study = Study.split(cells, rng, 4, 4).plant()
    entries = study.counts.tocoo()
    gain = 100 * rng.lognormal(0, 0.5, study.n_genes)[entries.col]
    gain *= rng.lognormal(0, 0.7, entries.shape[0])[entries.row]
    return study.set_values(entries, rng.poisson(rng.gamma(entries.data * 0.7, gain / 0.7)))


def numeric(cells: Cohort, rng: Generator, values: list[float], n_each: int) -> Study:
    """The condition is a number from 0 to 1."""
    study = Study.split(cells, rng, *[n_each] * len(values), names=values)
    study.options["reference"], study.formula = None, "~ as.numeric(arm)"
    return study.plant(dose=study.obs["arm"])


def three_conditions(cells: Cohort, rng: Generator) -> Study:
    """A third arm has changes of its own."""
    study = Study.split(cells, rng, 4, 4, 4)
    study.group, study.formula = f"{cells.scored}: b", "~ I(arm == 'c') + I(arm == 'b')"
    return study.plant(dose=study.obs["arm"] == "c").plant()


def interaction(cells: Cohort, rng: Generator) -> Study:
    """Two strains differ in all genes. Some genes respond in both, which is no finding, and some tenfold in one."""
    study = Study.split(cells, rng, 8, 8)
    second = study.obs["donor"].isin([*study.donors("a")[:4], *study.donors("b")[:4]]).to_numpy()
    study.with_covariate("strain", np.where(second, "y", "x")).jitter(second, 0.2).plant()
    study.options["interaction"] = "strain"
    study.group, study.formula = f"{cells.scored}: y", "~ strain * arm"
    return study.plant(kept=0.1, dose=study.treated & second)


def interaction_of_types(cells: Cohort, rng: Generator) -> Study:
    """The same between two cell types, both of which each donor has."""
    study = Study.split(cells, rng, 4, 4)
    study.types = ["CD14 Mono", cells.scored]
    study.keep(study.obs["label"].isin(study.types)).plant()
    study.options["interaction"] = "label"
    study.formula = f"~ donor + label + I(arm == 'b' & label == '{cells.scored}')"
    return study.plant(dose=study.treated & (study.obs["label"] == cells.scored))


LARGE, MIXED, BOTH = ("microglia", "astrocytes"), ("microglia", "monocytes"), ("monocytes_both", "t_cells_both")
#: Each design, and the cohorts that it is made from.
DESIGNS: dict[str, tuple[Callable[[Cohort, Generator], Study], tuple[str, ...]]] = {
    "6 v 6": (partial(plain, n_a=6, n_b=6), LARGE),
    "2 v 2": (partial(plain, n_a=2, n_b=2), MIXED),
    "3 v 3": (partial(plain, n_a=3, n_b=3), MIXED),
    "3 v 12": (partial(plain, n_a=12, n_b=3), LARGE),
    "3 v 12, the three vary more": (noisy_few, LARGE),
    "6 v 6, 5 to 200 cells each": (partial(unequal_cells, by_arm=False), LARGE),
    "6 v 6, 5 to 15 cells in one arm": (partial(unequal_cells, by_arm=True), LARGE),
    "4 v 4, one odd sample": (outlier, BOTH),
    "6 v 6, one arm a quarter as deep": (depth, LARGE),
    "4 v 4, more ambient RNA in one arm": (ambient, ("blood",)),
    "5 men v 4 women and a man": (sex, ("astrocytes",)),
    "10 v 10, 8 and 2 in one batch": (partial(batch, n=10, n_first=8), ("astrocytes",)),
    "4 v 4, 3 and 1 in a real batch": (real_batch, BOTH),
    "two balanced batches": (batch, MIXED),
    "3 pairs, and 10 v 2 others": (partial(partly_paired, n_pairs=3, n_a=10, n_b=2), LARGE),
    "5 pairs, and 5 v 5 others": (partial(partly_paired, n_pairs=5, n_a=5, n_b=5), LARGE),
    "4 v 4, libraries named as samples": (libraries, MIXED),
    "6 v 6, a third of the genes fall": (partial(plain, n_a=6, n_b=6, share=1 / 3, kept=0.4, one_way=True), LARGE),
    "4 v 4, reads": (reads, MIXED),
    "4 doses of 3 donors": (partial(numeric, values=[0, 0.1, 0.3, 1], n_each=3), LARGE),
    "16 ages": (partial(numeric, values=np.linspace(0, 1, 16).tolist(), n_each=1), LARGE),
    "4 v 4, beside a third condition": (three_conditions, LARGE),
    "interaction, 4 groups of 4": (interaction, LARGE),
    "interaction of cell types, 4 v 4": (interaction_of_types, ("blood",)),
    "3 v 3, five idle covariates": (partial(idle_covariates, n=3), MIXED),
    "6 v 6, one arm older": (older_arm, LARGE),
}


def studies(folder: Folder, design: str, seeds: Iterable[int]) -> Iterator[Study]:
    make, names = DESIGNS[design]
    for name in names:
        for seed in seeds:
            yield make(cohort(folder, name), np.random.default_rng([seed, zlib.crc32(name.encode())]))
