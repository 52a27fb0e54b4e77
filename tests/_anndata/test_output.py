"""A call owns the keys that it writes: it replaces its own earlier result, whole, and nothing else."""

import anndata as ad
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from helpers import cell_types, command, dense, read, write
from network_helpers import attach_ring

import scimpute_tools as sit
from scimpute_tools._io.sinks import MODELS_IN_MEMORY
from scimpute_tools._methods.saver import Posterior

SLOTS = ("layers", "obs", "var", "obsm", "varm", "varp", "uns")

CALLS = {
    "saver": lambda adata: sit.pp.saver(adata, standard_errors=True),
    "scisr": lambda adata: sit.pp.scisr(adata, force=True, batch_key="half"),
    "impute": sit.pp.impute,
    "ensemble": lambda adata: sit.pp.ensemble(adata, methods="baseline", batch_key="half"),
    "normalize_tpm": lambda adata: sit.pp.normalize_tpm(adata, np.ones(adata.n_vars)),
    "dropout_test": lambda adata: sit.tl.dropout_test(adata, per_entry=["mask", "p_imputable"], batch_key="half"),
    "dropout_probability": sit.tl.dropout_probability,
    "gene_subspaces": lambda adata: sit.tl.gene_subspaces(adata, mask_var=adata.var_names[:40]),
    "score_network": sit.tl.score_network,
    "coexpression": sit.tl.coexpression,
}


def data():
    attach_ring(adata := cell_types())
    adata.obs["half"] = np.arange(adata.n_obs) % 2
    return adata


def entries(adata):
    return {(slot, name) for slot in SLOTS for name in getattr(adata, slot) if name is not None}


@pytest.mark.parametrize("name", CALLS)
def test_nothing_of_the_users_is_replaced(name):
    done = data()
    CALLS[name](done)
    CALLS[name](done)
    # The first two would be taken for a model whose record was lost, and for a choice that was written by hand.
    written = {entry for entry in entries(done) - entries(data()) if entry[1] != "factors_model"}
    for slot, key in written - {("var", "best_method")}:
        adata = data()
        getattr(adata, slot)[key] = "mine" if slot in ("uns", "obs", "var") else getattr(done, slot)[key]
        before = entries(adata)
        with pytest.raises(ValueError, match=key):
            CALLS[name](adata)
        assert entries(adata) == before
    assert len(written) > 1


@pytest.mark.parametrize("earlier", [False, True])
def test_the_input_is_never_replaced(earlier):
    adata = data()
    if earlier:
        sit.tl.dropout_test(adata, key_added="x", per_entry="mask")
    adata.layers["x_mask"] = adata.X.copy()
    with pytest.raises(ValueError, match="overwrite the input"):
        sit.tl.dropout_test(adata, layer="x_mask", key_added="x", per_entry=() if earlier else "mask")


def test_a_result_is_not_replaced_by_one_of_another_kind():
    sit.tl.fit_factors(adata := data())
    sit.tl.add_network(adata, adata)
    for key in ("factors", "gene_network"):
        with pytest.raises(ValueError, match="holds the result of"):
            sit.pp.baseline(adata, key_added=key)
    sit.pp.impute(adata)
    with pytest.raises(ValueError, match="holds the result of impute"):
        sit.tl.markers(adata, "label", key_added="imputed")


@pytest.mark.parametrize("name", ["saver", "scisr"])
def test_a_rerun_leaves_nothing_of_the_earlier_result(name):
    CALLS[name](adata := data())
    sit.pp.baseline(adata, key_added=name)
    assert entries(adata) == entries(sit.pp.baseline(data(), key_added=name, copy=True))


def test_columns_of_an_earlier_run_do_not_stand_in_the_way_of_a_new_object():
    sit.pp.impute(adata := data())
    table = sit.tl.assess(adata, {"mine": lambda given: sit.pp.impute(given)})
    assert table.loc["mine", "recovery"] > 0
    assert sit.pp.impute(ad.AnnData(adata.X, var=adata.var), copy=True).uns["imputed"]["n_filled"] > 0


def test_a_rerun_of_the_test_leaves_no_layer_that_was_not_asked_for():
    CALLS["dropout_test"](adata := data())
    sit.tl.dropout_test(adata)
    assert entries(adata) == entries(sit.tl.dropout_test(data(), copy=True))


def test_a_declined_rerun_leaves_no_reliability():
    sit.pp.impute(adata := data())
    with pytest.warns(sit.ImputationWarning, match="too few"):
        assert "imputed_reliability" not in sit.pp.impute(adata[:2], copy=True).var


def test_a_layer_that_only_looks_like_ours_survives_a_rerun():
    sit.pp.saver(adata := data())
    adata.layers["saver_se"] = adata.X.copy()
    sit.pp.saver(adata)
    np.testing.assert_array_equal(dense(adata.layers["saver_se"]), dense(adata.X))


@pytest.mark.parametrize("merge", [None, "same"])
def test_after_concat_the_message_says_how_to_go_on(merge):
    sit.pp.impute(whole := data())
    adata = ad.concat([whole[:70], whole[70:]], merge=merge)
    with pytest.raises(ValueError, match=r"ad\.concat") as caught:
        sit.pp.impute(adata)
    exec(str(caught.value).rpartition(": ")[2], {"adata": adata})
    sit.pp.impute(adata)
    assert adata.uns["imputed"]["n_filled"] > 0


@pytest.mark.parametrize("form", [np.array, sp.csr_matrix, da.from_array])
def test_a_mask_is_obeyed_and_not_stored(form):
    adata = data()
    mask = np.random.default_rng(0).random(adata.shape) < 0.3
    sit.pp.baseline(adata, dropouts=form(mask), calibrate=False)
    np.testing.assert_array_equal(dense(adata.layers["baseline"]) != dense(adata.X), mask & (dense(adata.X) == 0))
    assert adata.uns["baseline"]["params"]["dropouts"] == "<mask>"


def test_the_lazy_mask_of_the_test_serves_as_dropouts():
    results = []
    for lazy in (False, True):
        adata = data()
        adata.X = da.from_array(adata.X, chunks=(64, -1), asarray=False) if lazy else adata.X
        sit.tl.dropout_test(adata, per_entry="mask")
        sit.pp.baseline(adata, dropouts=adata.layers["dropout_test_mask"])
        results.append(dense(adata.layers["baseline"]))
    np.testing.assert_allclose(*results, rtol=1e-4)
    assert (results[0] != dense(adata.X)).any()


@pytest.mark.slow
def test_streamed_models_wait_on_disk_and_a_rerun_removes_the_errors(tmp_path, monkeypatch):
    adata = cell_types((120, 90, 60))
    adata.obs["batch"] = np.arange(adata.n_obs) % (MODELS_IN_MEMORY + 1)
    expected = sit.pp.saver(adata, batch_key="batch", standard_errors=True, copy=True)
    from_disk, moments = [], Posterior._moments

    def spy(model, *arguments, **options):
        from_disk.append(isinstance(model.flat_means, np.memmap))
        return moments(model, *arguments, **options)

    monkeypatch.setattr(Posterior, "_moments", spy)
    words = ["--method", "saver", "--batch-key", "batch"]
    source, first, second = write(adata, tmp_path / "in.h5ad"), tmp_path / "first.h5ad", tmp_path / "second.h5ad"
    assert command("impute", source, first, *words, "--option", "standard_errors=true") == 0
    assert set(from_disk) == {True}
    for name in ("saver", "saver_se"):
        np.testing.assert_allclose(dense(read(first).layers[name]), dense(expected.layers[name]), rtol=1e-4)
    assert command("impute", first, second, *words) == 0
    assert entries(read(second)) == entries(expected) - {("layers", "saver_se")}
