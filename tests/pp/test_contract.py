"""What every call promises, and what each kind of input gets, for every method in the table of methods."""

import inspect
import random
import warnings
from functools import cached_property

import anndata as ad
import dask.array as da
import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from contract_setup import OPTIONS, PREPARE
from helpers import as_adata, cell_types, dense
from scipy import stats
from threadpoolctl import threadpool_info

import scimpute_tools as sit
from scimpute_tools._table import METHODS

pytestmark = pytest.mark.filterwarnings("error")

COUNTS = dense(cell_types().X)


class Runner:
    def __init__(self, name):
        self.name, self.traits, self.key = name, METHODS[name], METHODS[name].key
        self.keeps_measured = name != "denoise"

    @cached_property
    def usual(self):
        """The data after a call with the defaults. Tests must not change it."""
        self.result(adata := self.data())
        return adata

    @property
    def expected(self):
        return dense(self.usual.layers[self.key])

    def data(self, values=None, **slots):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # anndata's own remarks on odd input
            adata = as_adata(sp.csr_matrix(COUNTS) if values is None else values, **slots)
        PREPARE.get(self.name, lambda adata: None)(adata)
        return adata

    def __call__(self, adata, **options):
        return getattr(sit.pp, self.name)(adata, **OPTIONS.get(self.name, {}) | options)

    def result(self, adata, **options):
        assert self(adata, **options) is None
        return dense(adata.layers[self.key])

    def lenient(self, adata, **options):
        """For data on which a method may fairly find nothing to do."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sit.ImputationWarning)
            return self.result(adata, **options)


@pytest.fixture(scope="module", params=METHODS)
def run(request):
    return Runner(request.param)


def quick_for(*names):
    """These methods stand for the rest in the quick tests. The slow tests have the others."""
    methods = [name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in METHODS]
    return pytest.mark.parametrize("run", methods, indirect=True)


#: The default and the papers' methods take two paths.
quick_for_one, quick_for_two = quick_for("impute"), quick_for("impute", "baseline")
#: For what happens before a method sees the cells or after it has answered, in code that all of them share.
shared_by_all = pytest.mark.parametrize(
    "run", ["impute", pytest.param("ensemble", marks=pytest.mark.slow)], indirect=True
)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4)


def snapshot(adata):
    slots = {slot: sorted(map(str, getattr(adata, slot))) for slot in ("layers", "obs", "var", "varm", "varp", "uns")}
    return slots, dense(adata.X).tobytes(), list(adata.obs_names), list(adata.var_names)


def normalised(counts):
    return (counts * (1e4 / counts.sum(1, keepdims=True))).astype(np.float32)


def test_signature(run):
    parameters = inspect.signature(getattr(sit.pp, run.name)).parameters
    common = {"layer": None, "scale": "auto", "mask_var": None, "key_added": run.key}
    common |= {
        "batch_key": "auto" if run.name in ("impute", "denoise") else None,
        "n_jobs": None,
        "rng": 0,
        "copy": False,
        "umi": None,
        "use_raw": False,
        "gene_symbols": None,
        "output_scale": "input",
    }
    assert {name: parameters[name].default for name in common} == common
    assert all(parameters[name].kind is inspect.Parameter.KEYWORD_ONLY for name in common)
    documentation = getattr(sit.pp, run.name).__doc__.splitlines()
    assert [name for name in parameters if name not in documentation] == []


@quick_for_two
def test_every_argument_is_recorded_under_its_name(run):
    adata = run.data(layers={"counts": COUNTS})
    adata.obs["batch"], adata.var["symbol"], adata.var["chosen"] = "one", adata.var_names, True
    given = {"layer": "counts", "use_raw": False, "scale": "counts", "batch_key": "batch", "mask_var": "chosen"}
    given |= {"gene_symbols": "symbol", "key_added": "mine", "output_scale": "log1p", "rng": 7, "umi": True}
    run(adata, **given)
    recorded, parameters = adata.uns["mine"]["params"], inspect.signature(getattr(sit.pp, run.name)).parameters
    defaults = {name: own.default for name, own in parameters.items() if name not in ("adata", "copy")}
    expected = {
        name: value for name, value in (defaults | OPTIONS.get(run.name, {}) | given).items() if value is not None
    }
    np.testing.assert_equal({name: value for name, value in recorded.items() if name != "methods"}, expected)


@quick_for_one
def test_nothing_else_changes(run):
    adata = run.data(layers={"other": COUNTS * 2})
    adata.raw = adata.copy()
    obs, names = adata.obs.copy(), adata.var_names.copy()
    run(adata)
    for kept, original in [(adata.X, COUNTS), (adata.raw.X, COUNTS), (adata.layers["other"], COUNTS * 2)]:
        np.testing.assert_array_equal(dense(kept), original)
    pd.testing.assert_frame_equal(adata.obs, obs)
    assert adata.var_names.equals(names)
    assert not np.shares_memory(adata.layers[run.key].data, adata.X.data)


@shared_by_all
def test_copy_leaves_the_original(run):
    adata = run.data()
    before = snapshot(adata)
    assert_same(dense(run(adata, copy=True).layers[run.key]), run.expected)
    assert snapshot(adata) == before


@shared_by_all
def test_view_does_not_write_through(run):
    parent = run.data(sp.csr_matrix(np.vstack([COUNTS, COUNTS[:7]])))
    before = snapshot(parent)
    assert_same(run.result(parent[: len(COUNTS)]), run.expected)
    assert snapshot(parent) == before


@shared_by_all
def test_layer_and_key_added(run):
    adata = run.data(-COUNTS, layers={"counts": COUNTS})
    run(adata, layer="counts", key_added="mine")
    assert_same(adata.layers["mine"], run.expected)
    assert "mine_status" in adata.var
    run(adata, layer="counts", key_added="mine")  # an earlier result may be replaced


def test_a_foreign_layer_is_never_replaced(run):
    adata = run.data(layers={"counts": COUNTS})
    with pytest.raises(ValueError, match="not a result of"):
        run(adata, key_added="counts")
    with pytest.raises(ValueError, match="overwrite the input"):
        run(adata, layer="counts", key_added="counts")


@quick_for_two
@pytest.mark.parametrize("form", ["counts", "normalised", "logged", "fractional", "reads", "tpm"])
def test_result_is_on_the_scale_of_the_input(run, form):
    rng = np.random.default_rng(0)
    values = {
        "counts": COUNTS,
        "normalised": normalised(COUNTS),
        "logged": np.log1p(normalised(COUNTS)),
        "fractional": COUNTS * rng.uniform(0.8, 1.2, COUNTS.shape),
        "reads": np.ceil(COUNTS * rng.gamma(3, 20, COUNTS.shape)),
        "tpm": normalised(COUNTS * rng.gamma(3, 20, COUNTS.shape)) * 100,
    }[form].astype(np.float32)
    adata = run.data(sp.csr_matrix(values))
    result = run.result(adata, **({"scale": "counts"} if form == "fractional" else {}))
    assert np.isfinite(result).all()
    assert result.min() >= 0
    if run.keeps_measured:
        np.testing.assert_array_equal(result[values > 0], values[values > 0])
    filled = result[(values == 0) & (result > 0)]
    assert adata.uns[run.key]["n_filled"] == len(filled) > 0
    measured = values[:, ((values == 0) & (result > 0)).any(0)]  # of the genes that were filled
    assert 0.002 < filled.mean() / measured[measured > 0].mean() < 1.5
    assert adata.uns[run.key]["scale"] == {"logged": "log", "normalised": "linear", "tpm": "linear"}.get(form, "counts")
    assert adata.uns[run.key]["umi"] == (form not in ("reads", "tpm"))


@shared_by_all
def test_umi_overrides_the_verdict(run):
    adata = run.data()
    run.lenient(adata, umi=False)
    assert adata.uns[run.key]["umi"] is False


def untidy(values):
    """Unsorted indices, each value split over duplicate entries, and stored zeros."""
    rng = np.random.default_rng(0)
    columns = np.array([rng.permutation(values.shape[1]) for _ in values])
    shuffled = np.take_along_axis(values, columns, axis=1)
    data = np.hstack([shuffled // 2, shuffled - shuffled // 2]).ravel()
    indptr = np.arange(len(values) + 1) * 2 * values.shape[1]
    return sp.csr_matrix((data, np.hstack([columns, columns]).ravel(), indptr), shape=values.shape)


def with_index_types(values, indices, indptr):
    matrix = sp.csr_matrix(values)
    matrix.indices, matrix.indptr = matrix.indices.astype(indices), matrix.indptr.astype(indptr)
    return matrix


def read_only(matrix):
    for array in (matrix.data, matrix.indices, matrix.indptr) if sp.issparse(matrix) else (matrix,):
        array.flags.writeable = False
    return matrix


FORMS = {
    "dense": np.array,
    "dense by columns": np.asfortranarray,
    "csc_matrix": sp.csc_matrix,
    "csr_array": sp.csr_array,
    "csc_array": sp.csc_array,
    "float64": lambda values: sp.csr_matrix(values, dtype=np.float64),
    "dense float64": lambda values: values.astype(np.float64),
    "dense float16": lambda values: values.astype(np.float16),
    "int64": lambda values: sp.csr_matrix(values, dtype=np.int64),
    "dense uint8": lambda values: values.astype(np.uint8),
    "untidy": untidy,
    "64-bit indices": lambda values: with_index_types(values, np.int64, np.int64),
    "mixed indices": lambda values: with_index_types(values, np.int32, np.int64),
    "read-only": lambda values: read_only(sp.csr_matrix(values)),
    "dense read-only": lambda values: read_only(values.copy()),
}


#: Every method gets CSR blocks of float32. Only these forms change its result's type, or could reach it uncopied.
FORMS_FOR_EACH = ["dense", "float64", "read-only"]


@quick_for_one
@pytest.mark.parametrize("form", FORMS_FOR_EACH)
def test_the_format_does_not_change_the_answer(run, form):
    assert_format_is_read(run, form)


@shared_by_all
@pytest.mark.slow
@pytest.mark.parametrize("form", [form for form in FORMS if form not in FORMS_FOR_EACH])
def test_every_other_format_is_read(run, form):
    assert_format_is_read(run, form)


def assert_format_is_read(run, form):
    given = FORMS[form](COUNTS)
    adata = run.data(given)
    stored = given.data.copy() if sp.issparse(given) else None
    assert_same(run.result(adata), run.expected)
    result = adata.layers[run.key]
    assert type(result) is (sp.csr_matrix if sp.issparse(given) and not run.traits.fills_all else np.ndarray)
    assert result.dtype == (np.float64 if given.dtype == np.float64 else np.float32)
    if stored is not None:
        np.testing.assert_array_equal(given.data, stored)


@quick_for_two
@pytest.mark.parametrize("sparse", [False, True])
def test_dask_gives_dask(run, sparse):
    lazy = da.from_array(COUNTS, chunks=(64, -1) if sparse else (64, 50))
    adata = run.data(lazy.map_blocks(sp.csr_matrix) if sparse else lazy)
    assert_same(run.result(adata), run.expected)
    assert isinstance(adata.layers[run.key], da.Array)


@quick_for_two
def test_threads_and_blocks_do_not_matter(run, monkeypatch):
    assert_same(run.result(run.data(), n_jobs=1), run.expected)
    monkeypatch.setattr("scimpute_tools._engine.matrix.BLOCK_ENTRIES", 17 * COUNTS.shape[1])
    assert_same(run.result(run.data(), n_jobs=3), run.expected)


@quick_for_one
def test_global_state_is_left_alone(run):
    def state():
        threads = {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}
        return np.random.get_state()[1].tobytes(), random.getstate(), numba.config.NUMBA_NUM_THREADS, threads  # noqa: NPY002

    assert run.expected.any()  # a first call may load libraries, which have threads of their own
    before = state()
    run(run.data(), n_jobs=1)
    assert state() == before


@quick_for_one
@pytest.mark.parametrize("suffix", ["h5ad", pytest.param("zarr", marks=pytest.mark.slow)])
def test_the_record_survives_a_file(run, suffix, tmp_path):
    adata = run.data(sp.csr_matrix(np.vstack([COUNTS, COUNTS])))
    adata.obs["batch"] = np.repeat(["a/b", "ü"], len(COUNTS))
    run(adata, batch_key="batch", mask_var=np.arange(adata.n_vars) > 3, rng=np.random.default_rng(1))
    with ad.settings.override(allow_write_nullable_strings=True), warnings.catch_warnings(action="ignore"):
        getattr(adata, f"write_{suffix}")(tmp_path / f"result.{suffix}")
    back = getattr(ad, f"read_{suffix}")(tmp_path / f"result.{suffix}")
    record = back.uns[run.key]
    assert (record["format"], record["version"], record["scale"]) == (4, sit.__version__, "counts")
    assert record["n_filled"] == adata.uns[run.key]["n_filled"] > 0
    assert record["params"]["batch_key"] == "batch"
    assert record.keys() == adata.uns[run.key].keys()
    assert list(back.var[f"{run.key}_status"]) == list(adata.var[f"{run.key}_status"])
    np.testing.assert_array_equal(dense(back.layers[run.key]), dense(adata.layers[run.key]))


def test_status_tells_which_genes_changed(run):
    adata = run.usual
    changed = ((run.expected > 0) & (COUNTS == 0)).any(0)
    status = adata.var[f"{run.key}_status"]
    assert set(status[changed]) <= ({"imputed"} if run.keeps_measured else {"imputed", "no evidence"})
    assert not status.isna().any()
    if run.keeps_measured:  # a gene whose few zeros are all true ones may have been tried in vain
        assert changed[status == "imputed"].mean() > 0.9 if run.name != "scisr" else changed[status == "imputed"].any()
        assert 0 < (status == "imputed").sum() < 0.9 * adata.n_vars


@quick_for_two
def test_defaults_make_no_markers_of_noise(run):
    if run.name == "scisr":
        pytest.skip("scISR declines data this shallow, and has such a test of its own")
    planted = cell_types((150, 150, 100), n_genes=200)
    adata = run.data(planted.X)
    run(adata)
    noise = (dense(adata.layers[run.key]) / dense(adata.X).sum(1, keepdims=True))[:, planted.var["marker_of"] < 0]
    noise = noise[:, noise.std(0) > 0.01 * noise.mean(0)]
    pvalues = stats.kruskal(*(noise[planted.obs["label"] == label] for label in "012")).pvalue
    assert (pvalues < 1e-4).sum() <= 1


@quick_for_two
def test_mask_var_gives_the_columns_of_a_full_run(run):
    chosen = np.arange(COUNTS.shape[1]) % 3 == 0
    adata = run.data()
    adata.var["chosen"] = chosen
    result = run.result(adata, mask_var="chosen")
    assert_same(result[:, chosen], run.expected[:, chosen])
    np.testing.assert_array_equal(result[:, ~chosen], COUNTS[:, ~chosen])
    assert set(adata.var[f"{run.key}_status"][~chosen]) == {"not selected"}
    assert_same(run.result(run.data(), mask_var=list(adata.var_names[chosen])), result)


@quick_for_two
def test_groups_keep_their_own_levels(run):
    """In one group, three markers are knocked out and three are turned down to a quarter."""
    counts = dense(cell_types((240, 200, 160)).X)
    treated = np.arange(len(counts)) % 2 == 1
    counts[treated, :3] = 0
    counts[treated, 3:6] = np.random.default_rng(0).binomial(counts[treated, 3:6].astype(int), 0.25)
    adata = run.data(sp.csr_matrix(counts))
    adata.obs["batch"] = np.where(treated, "treated", "wild type")
    result = run.result(adata, batch_key="batch")
    assert not result[treated, :3].any()
    if run.name != "scisr":  # which, forced, fills UMI data far too high
        assert result[treated, 3:6].sum() < 0.55 * result[~treated, 3:6].sum()
        assert ((result > 0) & (counts == 0))[~treated, :6].any(0).all()


@quick_for_two
def test_groups_share_the_choice_of_genes(run):
    counts = dense(cell_types((300, 250, 200), n_genes=200).X)
    rng = np.random.default_rng(0)
    counts[:, :45] = rng.binomial(counts[:, :45].astype(int), np.tile(np.geomspace(0.04, 1, 15), 3))  # some barely show
    adata, small = run.data(sp.csr_matrix(counts)), np.arange(len(counts)) % 4 == 0
    adata.obs["batch"] = small.astype(str)
    filled = (run.result(adata, batch_key="batch") > 0) & (counts == 0)
    in_small, in_large = filled[small].any(0), filled[~small].any(0)
    assert in_large.sum() >= 20
    assert (in_small != in_large).sum() <= 0.1 * in_large.sum()


def with_raw(run):
    """The usual scanpy object: a few scaled genes in X, in another order, and all of them in raw."""
    whole, genes = run.data(), np.r_[119:60:-3, 25:5:-1]
    adata = whole[:, genes].copy()
    adata.raw, adata.X = whole, COUNTS[:, genes] - 1
    return adata, genes


@quick_for_two
@pytest.mark.filterwarnings("ignore:Genes were removed")
def test_use_raw_gives_the_columns_of_a_run_on_raw(run):
    adata, genes = with_raw(run)
    raw_var = adata.raw.var.copy()
    result = run.result(adata, use_raw=True)
    pd.testing.assert_frame_equal(adata.raw.var, raw_var)
    if run.name == "network":  # the network itself has lost genes
        assert ((result > 0) & (COUNTS[:, genes] == 0)).any()
    else:
        assert_same(result, run.expected[:, genes])
        assert list(adata.var[f"{run.key}_status"]) == list(run.usual.var[f"{run.key}_status"].iloc[genes])


@shared_by_all
def test_gene_symbols_name_the_genes(run):
    adata = run.data()
    adata.var["symbol"] = [f"S{number}" for number in range(adata.n_vars)]
    result = run.result(adata, mask_var=["S1", "S20"], gene_symbols="symbol")
    assert_same(result[:, [1, 20]], run.expected[:, [1, 20]])
    assert (adata.var[f"{run.key}_status"] != "not selected").sum() == 2


@shared_by_all
def test_output_scale(run):
    values = np.log1p(normalised(COUNTS))
    values[3] = 0
    logged, factor = run.result(run.data(values)), 1e4 / COUNTS.sum(1, keepdims=True)
    assert_same(run.result(run.data(values), output_scale="counts"), np.expm1(logged) / factor)
    assert_same(run.result(run.data(), output_scale="log1p"), np.log1p(run.expected * factor))


@quick_for_one
def test_a_call_that_fills_nothing_warns(run):
    with pytest.warns(sit.ImputationWarning, match="filled nothing|unchanged"):
        run(adata := run.data(COUNTS + 1))
    assert adata.uns[run.key]["n_filled"] == 0


@shared_by_all
@pytest.mark.slow
@pytest.mark.parametrize("note", [None, {}, {"base": None}, {"base": 10}])
def test_values_decide_over_the_log1p_note(run, note):
    for values, scale in [(COUNTS, "counts"), (np.log2(normalised(COUNTS) + 1), "log")]:
        adata = run.data(values, uns={} if note is None else {"log1p": note})
        run(adata)
        assert adata.uns[run.key]["scale"] == scale
    assert adata.uns[run.key]["log_base"] == 2


def bad_inputs():
    def with_value(value):
        values = COUNTS.copy()
        values[[5, 9], [7, 2]] = value
        return values

    return {
        "square roots": (np.sqrt(normalised(COUNTS)), {}, "scale="),
        "negative": (COUNTS - 0.5, {}, "negative.*layer='counts' or use_raw=True"),
        "nan": (with_value(np.nan), {}, "NaN.*'cell5'.*'gene7'"),
        "infinity": (sp.csc_matrix(with_value(np.inf)), {}, "infinity.*'cell5'.*'gene7'"),
        "layer": (COUNTS, {"layer": "nope"}, "'nope'.*'counts'"),
        "layer and raw": (COUNTS, {"layer": "counts", "use_raw": True}, "not both"),
        "output scale": (COUNTS, {"output_scale": "nope"}, "'nope'.*'log1p'"),
        "symbols": (COUNTS, {"gene_symbols": "nope"}, "'nope'.*'chosen'"),
        "batch_key": (COUNTS, {"batch_key": "nope"}, "'nope'.*'gappy'"),
        "missing group": (COUNTS, {"batch_key": "gappy"}, "missing.*'cell0'.*'a'"),
        "mask column": (COUNTS, {"mask_var": "nope"}, "'nope'.*'chosen'"),
        "mask length": (COUNTS, {"mask_var": [True]}, "1 values"),
        "gene name": (COUNTS, {"mask_var": ["nope"]}, "'nope'"),
        "umi": (COUNTS, {"umi": "no"}, "umi must be"),
        "scale": (COUNTS, {"scale": "nope"}, "'nope'.*'counts'"),
    }


@shared_by_all
@pytest.mark.parametrize("case", bad_inputs())
def test_bad_input_gets_a_clear_error_and_changes_nothing(run, case):
    values, options, message = bad_inputs()[case]
    adata = run.data(values, layers={"counts": COUNTS, "scaled": COUNTS - 1})
    adata.raw = as_adata(COUNTS)
    adata.obs["gappy"] = [None] + ["a"] * (adata.n_obs - 1)
    adata.var["chosen"] = True
    before = snapshot(adata)
    with pytest.raises(ValueError, match=message):
        run(adata, **options)
    assert snapshot(adata) == before


@quick_for_two
def test_empty_constant_and_identical(run):
    values = COUNTS.copy()
    values[:, 50], values[:, 51], values[10:30] = 0, 2, values[10]
    values[3] = 0
    result = run.result(run.data(sp.csr_matrix(values)))
    assert np.isfinite(result).all()
    assert not result[3].any()
    assert not result[:, 50].any()


@pytest.mark.parametrize("values", [np.tile(COUNTS[0], (60, 1)), COUNTS * 0], ids=["all alike", "all empty"])
def test_data_without_variation(run, values):
    np.testing.assert_allclose(run.lenient(run.data(values)), values, rtol=0.05)


@pytest.mark.parametrize("values", [COUNTS[:2], COUNTS[:, 60:61]], ids=["cells", "genes"])
def test_too_little_passes_through(run, values):
    with pytest.warns(sit.ImputationWarning, match="too few"):
        np.testing.assert_array_equal(run.result(run.data(values)), values)


@quick_for_two
@pytest.mark.parametrize("shape", [(5, 120), (12, 120), (25, 120), (150, 4), (150, 22)])
def test_small_data_get_no_wild_values(run, shape):
    """With so little to learn from, a method may fill nothing. What it does fill must be modest, and be reported."""
    counts = COUNTS[: shape[0], : shape[1]]
    result = run.lenient(adata := run.data(counts))
    if run.keeps_measured:
        np.testing.assert_array_equal(result[counts > 0], counts[counts > 0])
    else:
        assert result.sum() == pytest.approx(counts.sum(), rel=0.1)
    fills = np.where(counts == 0, result, 0)
    assert adata.uns[run.key]["n_filled"] == np.count_nonzero(fills)
    assert (fills >= 0).all()
    assert (fills <= counts.max(axis=0)).all()


@quick_for_two
def test_a_tiny_group_does_no_harm(run):
    few = cell_types(seed=1)[:2]
    tiny = dense(few.X)
    adata = run.data(sp.csr_matrix(np.vstack([COUNTS, tiny])))
    adata.obs["batch"] = ["large"] * len(COUNTS) + ["tiny"] * 2
    if run.name in ("impute", "denoise", "ensemble"):  # which need no model of the group's own
        result = run.result(adata, batch_key="batch")
        where_off = result[-2:][(few.layers["truth"] < 0.01) & (tiny == 0)]  # in the markers of other types
        assert where_off.mean() < 0.1 if run.name == "denoise" else not where_off.any()
    else:
        with pytest.warns(sit.ImputationWarning, match="'tiny'.*too few"):
            result = run.result(adata, batch_key="batch")
        np.testing.assert_array_equal(result[-2:], tiny)
    assert result[:-2][COUNTS == 0].sum() == pytest.approx(run.expected[COUNTS == 0].sum(), rel=0.2)


@shared_by_all
def test_duplicate_names(run):
    adata = run.data()
    with warnings.catch_warnings(action="ignore"):
        adata.obs_names = ["same"] * adata.n_obs
        adata.var_names = ["twin", "twin", *adata.var_names[2:]]
    assert_same(run.result(adata), run.expected)


@quick_for_two
def test_only_gene_expression_is_used(run):
    def with_antibodies(seed):
        antibodies = np.random.default_rng(seed).poisson(0.7, (len(COUNTS), 5)).astype(np.float32) * 300
        adata = run.data(sp.csr_matrix(np.hstack([COUNTS, antibodies])))
        adata.var["feature_types"] = ["Gene Expression"] * COUNTS.shape[1] + ["Antibody Capture"] * 5
        result = run.result(adata)
        np.testing.assert_array_equal(result[:, -5:], antibodies)
        assert set(adata.var[f"{run.key}_status"].iloc[-5:]) == {"not gene expression"}
        return result[:, :-5]

    assert_same(with_antibodies(0), with_antibodies(1))


@shared_by_all
def test_barcodes_as_genes_warn(run):
    adata = run.data()
    letters = np.random.default_rng(0).choice(list("ACGT"), (adata.n_vars, 16))
    adata.var_names = ["".join(row) + "-1" for row in letters]
    with pytest.warns(sit.ImputationWarning, match="transposed"):
        run(adata)


@quick_for("impute", "baseline", "scrabble", "ensemble")  # the last two have limits of their own
@pytest.mark.parametrize("form", [np.array, sp.csr_matrix])
def test_a_result_too_large_is_refused(run, form, monkeypatch):
    monkeypatch.setattr("scimpute_tools._engine.memory.available_memory", lambda: 1000)
    adata = run.data(form(COUNTS))
    before = snapshot(adata)
    with pytest.raises(MemoryError, match=r"mask_var.*command line"):
        run(adata)
    assert snapshot(adata) == before
