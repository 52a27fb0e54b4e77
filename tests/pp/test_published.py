"""One switch gives the authors' behaviour."""

import numpy as np
import pytest
from contract_setup import OPTIONS, PREPARE
from helpers import as_adata, cell_types, command, dense, read, write

import scimpute_tools as sit

#: What the manual of release 0.1.0 gave as each paper's behaviour.
RECIPES = {
    "scisr": {"calibrate": False},
    "network": {"dropouts": "all", "calibrate": False},
    "baseline": {"dropouts": "all", "calibrate": False},
    "scimpute": {"calibrate": False, "keep_measured": False},
    "drimpute": {"dropouts": "all", "calibrate": False},
    "saver": {"dropouts": "all", "keep_measured": False},
    "scrabble": {"dropouts": "all", "calibrate": False, "keep_measured": False},
    "knn_smoothing": {"dropouts": "all", "keep_measured": False},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_the_switch_equals_the_arguments_and_is_recorded(name):
    PREPARE.get(name, lambda adata: None)(adata := cell_types())
    switched, spelled, default = (
        getattr(sit.pp, name)(adata, copy=True, **OPTIONS.get(name, {}), **options)
        for options in ({"published": True}, RECIPES[name], {})
    )
    np.testing.assert_array_equal(dense(switched.layers[name]), dense(spelled.layers[name]))
    assert not np.allclose(dense(switched.layers[name]), dense(default.layers[name]))
    assert (switched.uns[name]["params"]["published"], default.uns[name]["params"]["published"]) == (True, False)
    assert RECIPES[name].items() <= switched.uns[name]["params"].items()


@pytest.mark.parametrize(
    "option", [{"dropouts": "neighbors"}, {"dropouts": np.ones((150, 120), bool)}, {"calibrate": True}]
)
def test_an_argument_that_contradicts_it_is_refused(option):
    with pytest.raises(ValueError, match="published=True sets"):
        sit.pp.baseline(cell_types(), published=True, **option)


def test_an_argument_that_agrees_with_it_is_accepted_in_any_type():
    sit.tl.evaluate_methods(adata := cell_types(), "baseline", published=True, shrink=0.0, calibrate=np.False_)
    assert adata.uns["best_method"]["params"]["shrink"] == 0


def test_scrabble_refuses_more_cells_than_it_can_complete_at_once():
    with pytest.raises(ValueError, match="5,000"):
        sit.pp.scrabble(as_adata(np.random.default_rng(0).poisson(2, (5001, 20))), published=True)


def test_the_command_has_it(tmp_path, capsys):
    source = write(adata := cell_types(), tmp_path / "in.h5ad")
    assert command("impute", source, tmp_path / "out.h5ad", "--method", "baseline", "--published") == 0
    sit.pp.baseline(adata, published=True)
    np.testing.assert_array_equal(
        dense(read(tmp_path / "out.h5ad").layers["baseline"]), dense(adata.layers["baseline"])
    )
    assert command("impute", source, tmp_path / "other.h5ad", "--published") == 1
    assert "'published'" in capsys.readouterr().err
