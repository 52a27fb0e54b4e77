"""`tl.markers`, against planted changes and scanpy's readers."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse as sp
from helpers import as_adata, cell_types, command, dense, read, write

import scimpute_tools as sit
from scimpute_tools._statistics.sides import Strata, Tally


def table(adata, group, key="markers"):
    found = sc.get.rank_genes_groups_df(adata, group, key=key)
    return found.assign(error=adata.uns[key]["standard_errors"][group]).set_index("names")


def called(adata, group):
    return table(adata, group).reindex(adata.var_names)["pvals_adj"].to_numpy() < 0.05


@pytest.fixture(scope="module")
def planted():
    return cell_types((300, 250, 200), n_genes=600, n_markers=30)


@pytest.mark.parametrize("kind", ["umi", "reads"])
def test_markers_are_found_and_equal_genes_are_not(planted, kind):
    """The third type's markers have evidence, and are equal in the two that are compared."""
    adata = planted.copy()
    if kind == "reads":
        adata.X = np.ceil(dense(adata.X) * np.random.default_rng(0).gamma(3, 20, adata.shape))
    sit.tl.markers(adata, "label", groups="0", reference="1")
    differs, found = adata.var["marker_of"].isin([0, 1]).to_numpy(), table(adata, "0")
    assert called(adata, "0")[differs].all()
    assert called(adata, "0")[~differs].mean() < 0.02
    assert set(found.index[:30]) == set(adata.var_names[adata.var["marker_of"] == 0])
    assert found["logfoldchanges"].iloc[:30].min() > 4


def test_changes_and_their_errors_cover_the_truth():
    rng = np.random.default_rng(0)
    label, change = np.arange(800) % 2, rng.normal(0, 0.5, 1500)
    rates = rng.lognormal(-1.5, 1, 1500) * np.exp(np.outer([0, 1], change))
    rates *= 600 / rates.sum(1, keepdims=True)
    adata = as_adata(sp.csr_matrix(rng.poisson(rates[label] * rng.lognormal(0, 0.3, (800, 1)))))
    adata.obs["label"] = label
    sit.tl.markers(adata, "label")
    found, truth = table(adata, "1").reindex(adata.var_names), np.log2(rates[1] / rates[0])
    totals = np.array([dense(adata.X)[label == side].sum(0) + 0.5 for side in (0, 1)])
    plain = np.log2(totals[1] / totals[1].sum() / (totals[0] / totals[0].sum()))
    assert np.mean((found["logfoldchanges"] - truth) ** 2) < 0.9 * np.mean((plain - truth) ** 2)
    assert 0.9 < np.mean(np.abs(found["logfoldchanges"] - truth) < 1.96 * found["error"]) < 0.99


@pytest.mark.parametrize("seed", range(3))
def test_shuffled_labels_give_no_markers(planted, seed):
    adata = planted.copy()
    adata.obs["label"] = np.random.default_rng(seed).choice(list("abc"), adata.n_obs, p=[0.8, 0.18, 0.02])
    sit.tl.markers(adata, "label")
    assert sum(called(adata, group).sum() for group in "abc") <= 1


def test_a_batch_effect_is_no_marker(planted):
    """The types are spread unevenly over two batches, which differ in a hundred genes."""
    adata, rng = planted.copy(), np.random.default_rng(0)
    second = rng.random(adata.n_obs) < np.where(adata.obs["label"] == "0", 0.85, 0.15)
    effect = np.r_[np.ones(500), np.tile([0.4, 1.6], 50)]
    adata.X = sp.csr_matrix(rng.poisson(adata.layers["truth"] * np.where(second[:, None], effect, 1)), dtype="f")
    adata.obs["batch"] = second
    sit.tl.fit_factors(adata)
    assert called(sit.tl.markers(adata, "label", batch_key=None, copy=True), "0")[500:].mean() > 0.5
    named = sit.tl.markers(adata, "label", batch_key="batch", copy=True)
    sit.tl.markers(adata, "label")
    pd.testing.assert_frame_equal(table(adata, "0"), table(named, "0"))
    assert list(adata.uns["markers"]["study"]["covariates"]) == ["batch"]
    assert called(adata, "0")[500:].mean() < 0.05
    assert called(adata, "0")[:30].all()
    with pytest.raises(ValueError, match="same batches"):
        sit.tl.markers(adata, "batch", batch_key="batch")


def cohort(n_donors=8, n_cells=100):
    """One type of cell, in donors who differ in every gene."""
    rng, donor = np.random.default_rng(0), np.repeat(np.arange(n_donors), n_cells)
    rates = rng.lognormal(0, 1, 400) * rng.lognormal(0, 0.4, (n_donors, 400))
    adata = as_adata(rng.poisson(rates[donor] * rng.lognormal(0, 0.3, (len(donor), 1))))
    adata.obs["donor"] = donor
    return adata


@pytest.mark.parametrize("kind", ["umi", "reads"])
def test_a_group_in_two_donors_has_only_its_own_markers(kind):
    adata, rng = cohort(), np.random.default_rng(1)
    inside = (adata.obs["donor"] < 2).to_numpy() & (rng.random(adata.n_obs) < 0.6)
    counts = dense(adata.X)
    counts[inside, :10] += rng.poisson(2 * counts[:, :10].mean(axis=0) + 1, (inside.sum(), 10))
    adata.X = counts if kind == "umi" else np.ceil(counts * rng.gamma(3, 20, adata.shape))
    adata.obs["inside"] = inside
    sit.tl.markers(adata, "inside")
    assert called(adata, "True")[:10].all()
    assert called(adata, "True")[10:].sum() <= 2
    for key, cells in {"pts": inside, "pts_rest": ~inside}.items():
        np.testing.assert_allclose(adata.uns["markers"][key]["True"], (counts[cells] > 0).mean(axis=0))


def test_a_group_with_its_own_samples_is_compared_within_donors():
    """Each donor has two samples, and the group is the second, but for a few misplaced cells."""
    adata = cohort()
    is_second = np.arange(adata.n_obs) % 100 < np.where(adata.obs["donor"] < 4, 80, 20)
    adata.obs["sample"] = 2 * adata.obs["donor"] + is_second
    adata.obs["sorted"] = is_second ^ (np.arange(adata.n_obs) % 199 == 0)
    with pytest.warns(sit.ImputationWarning, match="'True' cannot be told from the samples in 'sample'"):
        sit.tl.markers(adata, "sorted", groups=True)
    study = {name: list(values) for name, values in adata.uns["markers"]["study"].items()}
    assert study == {"covariates": ["donor"], "confounded": ["sample"], "confounded_groups": ["True"]}
    assert called(adata, "True").sum() <= 2


def test_the_groups_may_be_the_donors():
    adata = cohort(n_donors=3)
    sit.tl.markers(adata, "donor")
    assert called(adata, "0").mean() > 0.3
    assert not adata.uns["markers"]["study"]


def test_types_with_their_own_samples_keep_their_changes(planted):
    adata = planted.copy()
    adata.obs["sample"] = adata.obs["label"]
    with pytest.warns(sit.ImputationWarning, match="cannot be told"):
        sit.tl.markers(adata, "label")
    found, expected = (
        table(data, "0")["logfoldchanges"].sort_index() for data in (adata, sit.tl.markers(planted, "label", copy=True))
    )
    np.testing.assert_allclose(found, expected, atol=1.5)


@pytest.mark.parametrize("against_rest", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_tally_is_the_weighted_sum_over_cells(seed, against_rest):
    rng = np.random.default_rng(seed)
    group, sample, values = rng.integers(4, size=40), rng.integers(6, size=40), rng.poisson(0.1, (40, 30)) / 3
    strata, weights = Strata.of(group, sample, 3, 6, against_rest), rng.random((2, 3, 6))
    tally = Tally(strata, weights, 30)
    tally.add_table(strata.of_cell, np.arange(30), values)
    for tested in range(3):
        sides = np.array([group == tested, group != tested if against_rest else group == 3])
        np.testing.assert_allclose(tally[tested], (sides * weights[:, tested, sample]) @ values)


def test_every_kind_of_input_gives_the_same_table(planted, tmp_path, small_blocks):
    expected = sit.tl.markers(planted, "label", copy=True)
    assert "factors" not in planted.uns
    lazy, usual = planted.copy(), planted.copy()
    lazy.X = da.from_array(dense(lazy.X), chunks=(200, -1))
    sc.pp.normalize_total(usual)
    sc.pp.log1p(usual)
    usual.raw = usual
    usual = usual[:, :50].copy()
    usual.X = dense(usual.X) - 1
    for adata in (lazy, usual, ad.read_h5ad(write(planted, tmp_path / "in.h5ad"), backed="r")):
        sit.tl.markers(adata, "label")
        pd.testing.assert_frame_equal(table(adata, "2").sort_index(), table(expected, "2").sort_index(), rtol=1e-3)
    sc.pl.rank_genes_groups_dotplot(usual, key="markers", n_genes=2, dendrogram=False, show=False)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_odd_labels_and_a_file(planted, suffix, tmp_path):
    adata = planted.copy()
    adata.obs["label"] = adata.obs["label"].cat.rename_categories(["T/NK", "ü", "B cell"]).cat.add_categories("alone")
    adata.obs.loc[adata.obs_names[:6], "label"] = ["alone", *[None] * 5]
    with pytest.warns(sit.ImputationWarning, match="'alone' cannot be compared"):
        sit.tl.markers(adata, "label")
    pd.testing.assert_frame_equal(
        table(read(write(adata, tmp_path / f"a.{suffix}")), "T/NK"), table(adata, "T/NK"), check_index_type=False
    )


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("name", ["T/NK", "names"])
def test_the_shares_of_any_label_are_kept(planted, name, suffix, tmp_path):
    adata, plain = planted.copy(), sit.tl.markers(planted, "label", copy=True)
    adata.obs["gene"] = adata.obs["label"].cat.rename_categories({"0": name})
    sit.tl.markers(adata, "gene")
    adata = read(write(adata, tmp_path / f"a.{suffix}"))
    found = sc.get.rank_genes_groups_df(adata, None, key="markers").merge(adata.uns["markers"]["pts_table"])
    expected = sc.get.rank_genes_groups_df(plain, None, key="markers")
    np.testing.assert_allclose(found.iloc[:, 2:], expected.iloc[:, 2:])
    sc.tl.filter_rank_genes_groups(adata, key="markers", key_added="kept")
    assert set(pd.Series(adata.uns["kept"]["names"][name]).dropna()) == set(adata.var_names[:30])


def test_a_number_finds_its_label_however_it_is_written(planted):
    adata = planted.copy()
    adata.obs["dose"] = adata.obs["label"].astype(float)
    sit.tl.markers(adata, "dose", groups=[1], reference=0)
    assert adata.uns["markers"]["names"].dtype.names == ("1.0",)
    assert adata.uns["markers"]["params"]["reference"] == "0.0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "nope"}, "'label'"),
        ({"groups": ["9"]}, "'9'.*'0'"),
        ({"reference": "9"}, "'rest'"),
        ({"groups": "0", "reference": "0"}, "other than the reference"),
        ({"key_added": "a/b"}, "without slashes"),
    ],
)
def test_bad_arguments_change_nothing(planted, options, message):
    with pytest.raises(ValueError, match=message):
        sit.tl.markers(planted, **{"groupby": "label"} | options)
    assert not planted.uns


def test_the_command_writes_names_as_text(planted, tmp_path, capsys):
    adata = planted.copy()
    adata.var_names = ["=1+1", "MARCH1", "007", 'a,"b', *adata.var_names[4:]]
    source, target = write(adata, tmp_path / "in.h5ad"), tmp_path / "markers.csv"
    assert command("markers", source, "--groupby", "label", "--groups", "0", "--output", target) == 0
    written, expected = pd.read_csv(target, dtype={"gene": str}), table(sit.tl.markers(adata, "label", copy=True), "0")
    assert list(written["gene"]) == [f"'{name}" if name == "=1+1" else name for name in expected.index]
    np.testing.assert_allclose(written["log2_fold_change"], expected["logfoldchanges"], rtol=1e-3, atol=1e-5)
    assert '"0","007",' in target.read_text()
    assert command("markers", source, "--groupby", "label", "--output", target) == 1
    capsys.readouterr()
    assert command("markers", source, "--groupby", "label", "--groups", "0") == 0
    assert capsys.readouterr().out == target.read_text()


def test_an_abundant_gene_that_falls_is_the_only_marker():
    rng, half = np.random.default_rng(0), np.arange(400) % 2
    rates = np.tile(rng.lognormal(0, 1, 500), (400, 1))
    rates[:, 0] = np.where(half, 100, 400)
    adata = as_adata(rng.poisson(rates * rng.lognormal(0, 0.3, (400, 1))))
    adata.obs["half"] = half
    sit.tl.markers(adata, "half", groups=1)
    assert list(np.flatnonzero(called(adata, "1"))) == [0]


def test_tiny_random_groups_seldom_have_markers():
    """In deep cells of several types, five cells can all lack a gene that is high in many others."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(1, 1, 400) * rng.lognormal(0, 1.2, (5, 400))
    adata = as_adata(rng.poisson(rates[rng.integers(5, size=300)] * rng.gamma(10, 0.1, (300, 400))))
    adata.obs["label"] = np.arange(300) % 60
    sit.tl.markers(adata, "label")
    assert (pd.DataFrame(adata.uns["markers"]["pvals_adj"]) < 0.05).any().sum() <= 7


def test_near_empty_barcodes_are_not_counted(planted):
    rng = np.random.default_rng(0)
    empty = as_adata(sp.csr_matrix(np.eye(600, dtype="f")[rng.integers(5, size=300)] * 2))
    empty.obs["label"] = rng.choice(["0", "1"], 300)
    adata = ad.concat([planted, empty], index_unique="-")
    sit.tl.markers(adata, "label")
    np.testing.assert_allclose(
        adata.uns["markers"]["pts"]["0"], (dense(planted.X)[planted.obs["label"] == "0"] > 0).mean(axis=0)
    )


def test_a_late_failure_leaves_no_model(planted):
    adata = planted.copy()
    adata.obs["batch"] = adata.obs["label"]
    with pytest.raises(ValueError, match="same batches"):
        sit.tl.markers(adata, "label", batch_key="batch")
    assert (list(adata.obs), list(adata.var)) == (["label", "batch"], ["marker_of"])
    assert [*adata.uns, *adata.obsm, *adata.varm] == []


def test_our_own_estimates_are_refused(planted):
    adata = sit.pp.denoise(planted, copy=True)
    with pytest.raises(ValueError, match="estimates"):
        sit.tl.markers(adata, "label", layer="denoised")
    adata.X = adata.layers["denoised"]
    with pytest.raises(ValueError, match="X holds the estimates"):
        sit.tl.markers(adata, "label")


@pytest.mark.parametrize("reference", ["rest", 10])
def test_the_table_serves_scanpy(planted, reference):
    """With numbers as groups, identifiers as var_names, and the counts in a layer."""
    adata = planted.copy()
    adata.obs["cluster"], adata.var["symbol"] = (
        np.array([10, 2, 1])[adata.obs["label"].cat.codes],
        adata.var_names.str.upper(),
    )
    adata.layers["counts"] = adata.X.copy()
    sit.tl.fit_factors(adata, layer="counts")
    sc.pp.log1p(adata)
    sit.tl.markers(adata, "cluster", reference=reference, gene_symbols="symbol")
    assert adata.uns["markers"]["params"]["layer"] == "counts"
    found = sc.get.rank_genes_groups_df(adata, "2", key="markers", gene_symbols="symbol").set_index("names")
    assert (found["symbol"] == found.index.str.upper()).all()
    others = adata.obs["cluster"] != 2 if reference == "rest" else adata.obs["cluster"] == 10
    for column, cells in {"pct_nz_group": adata.obs["cluster"] == 2, "pct_nz_reference": others}.items():
        np.testing.assert_allclose(found[column][adata.var_names], (dense(planted.X)[cells] > 0).mean(axis=0))
    sc.tl.filter_rank_genes_groups(adata, key="markers", key_added="kept")
    assert set(pd.Series(adata.uns["kept"]["names"]["2"]).dropna()) == set(adata.var_names[30:60])
    sc.pl.rank_genes_groups_dotplot(
        adata, key="markers", n_genes=2, gene_symbols="symbol", dendrogram=False, show=False
    )


def test_groups_are_in_natural_order(planted):
    adata = planted.copy()
    adata.obs["label"] = np.array(["c10", "c2", "c1"])[adata.obs["label"].cat.codes]
    assert sit.tl.markers(adata, "label", copy=True).uns["markers"]["names"].dtype.names == ("c1", "c2", "c10")


def test_only_insulin_falls(shared):
    rng, adata = np.random.default_rng(0), ad.read_h5ad(shared / "data" / "baron_human.h5ad")
    adata = adata[adata.obs["label"] == "beta"].copy()
    counts, half, gene = dense(adata.X), rng.random(adata.n_obs) < 0.5, adata.var_names.get_loc("INS")
    counts[half, gene] = rng.binomial(counts[half, gene].astype(int), 0.25)
    adata.X, adata.obs["half"] = counts, half
    sit.tl.markers(adata, "half")
    assert called(adata, "True")[gene]
    assert called(adata, "True").sum() <= 10


def test_sorted_types_have_no_absurd_changes(shared):
    adata = ad.read_h5ad(shared / "data" / "zheng_sorted.h5ad")
    adata.obs["sample"] = adata.obs["label"]
    with pytest.warns(sit.ImputationWarning, match="cannot be told"):
        sit.tl.markers(adata, "label")
    assert pd.DataFrame(adata.uns["markers"]["logfoldchanges"]).abs().max(axis=None) < 15


def test_a_random_group_in_two_real_donors_has_no_markers(shared):
    adata = ad.read_h5ad(shared / "data" / "kang_donors.h5ad")
    adata = adata[(adata.obs["label"] == "CD14 Mono") & (adata.obs["condition"] == "CTRL")].copy()
    in_two = adata.obs["donor"].isin(adata.obs["donor"].value_counts().index[:2])
    adata.obs["inside"] = in_two & (np.arange(adata.n_obs) % 2 == 0)
    sit.tl.markers(adata, "inside")
    assert called(adata, "True").sum() <= 2


@pytest.mark.filterwarnings("ignore::RuntimeWarning:scanpy")
def test_reads_are_tested_about_as_keenly_as_by_a_t_test(shared, questions):
    adata = ad.read_h5ad(shared / "data" / "pollen.h5ad")
    ours, theirs = (questions.single_genes(adata, ranker) for ranker in (questions.product_markers, questions.t_test))
    assert ours["false"] <= 0.05
    assert ours["found"] >= 0.85 * theirs["found"]


def test_random_groups_of_five_real_cells(shared):
    adata = ad.read_h5ad(shared / "data" / "cellbench_celseq2_5cl.h5ad")
    adata.obs["five"] = np.random.default_rng(0).permutation(adata.n_obs) // 5
    sit.tl.markers(adata, "five", groups=range(60))
    assert (pd.DataFrame(adata.uns["markers"]["pvals_adj"]) < 0.05).any().sum() <= 7


@pytest.mark.filterwarnings("ignore::RuntimeWarning:scanpy")
@pytest.mark.parametrize(("name", "of_wilcoxon"), [("pbmc3k", 1), ("kang_celltypes", 0.5)])
def test_real_markers_hold_in_other_cells(shared, questions, name, of_wilcoxon):
    adata = ad.read_h5ad(shared / "data" / f"{name}.h5ad")
    ours, theirs = (questions.markers(adata, ranker) for ranker in (questions.product_markers, questions.wilcoxon))
    assert ours["false_between"] <= 0.05
    assert ours["lone_found"] >= 0.9
    assert ours["contradicted_top"] <= of_wilcoxon * theirs["contradicted_top"]
