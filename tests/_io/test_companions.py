"""What lies beside a matrix reaches the result, and no output replaces a file that the command reads."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import zarr
from file_helpers import assert_result_of, imputed
from helpers import cell_types, command, contents, dense, write

import scimpute_tools as sit

N_CELLS = 150
POSITIONS = np.random.default_rng(0).integers(5000, size=(N_CELLS, 2)) / 2
SHUFFLED = np.random.default_rng(1).permutation(N_CELLS)


def named(cells):
    clean = ad.AnnData(cell_types().X, var=cell_types().var[[]])
    clean.obs_names = list(map(str, cells))
    return clean


def write_lines(path, names):
    path.write_text("".join(f"{name}\n" for name in names))


def write_10x(clean, path, **features):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".h5":
        path.mkdir()
        scipy.io.mmwrite(path / "matrix.mtx", clean.X.T)
        write_lines(path / "barcodes.tsv", clean.obs_names)
        write_lines(path / "features.tsv", clean.var_names)
        return path
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix")
        group.update({name: getattr(clean.X, name) for name in ("data", "indices", "indptr")})
        group["barcodes"] = np.array(clean.obs_names, "S")
        for name, column in {"name": clean.var_names, "id": clean.var_names, **features}.items():
            group[f"features/{name}"] = np.array(column, "S")
    return path


@pytest.mark.parametrize("missing", ["NA", ""])
def test_features_without_a_type_are_genes(missing, tmp_path):
    clean = named(range(N_CELLS))
    source = write_10x(clean, tmp_path / "cellbender_filtered.h5", feature_type=[missing] * clean.n_vars)
    assert_result_of(clean, imputed(source, tmp_path))


@pytest.mark.parametrize(
    ("matrix", "cells"),
    [
        ("cell_feature_matrix.h5", "cells.csv.gz"),
        ("cell_feature_matrix", "cells.csv"),
        ("GSM1_cell_feature_matrix.h5", "GSM1_cells.csv.gz"),
    ],
)
def test_xenium(matrix, cells, tmp_path):
    clean = named(f"aaaa{at:04}-1" for at in range(N_CELLS))
    write_10x(clean, tmp_path / "run" / matrix)
    table = pd.DataFrame(POSITIONS, clean.obs_names, ["x_centroid", "y_centroid"]).assign(cell_area=range(N_CELLS))
    table.iloc[SHUFFLED].to_csv(tmp_path / "run" / cells, index_label="cell_id")
    assert_result_of(clean, result := imputed(tmp_path / "run", tmp_path))
    np.testing.assert_array_equal(result.obsm["spatial"], POSITIONS)
    assert list(result.obs["cell_area"]) == list(range(N_CELLS))


def merscope(folder, rows=SHUFFLED):
    clean = named(10**37 + at for at in range(N_CELLS))
    folder.mkdir()
    clean.to_df().to_csv(folder / "cell_by_gene.csv", index_label="cell")
    table = pd.DataFrame(POSITIONS, clean.obs_names, ["center_x", "center_y"]).assign(fov=3, region="cortex")
    table.iloc[rows].to_csv(folder / "cell_metadata.csv", index_label="EntityID")
    return clean


def test_merscope(tmp_path):
    clean = merscope(tmp_path / "run")
    assert_result_of(clean, result := imputed(tmp_path / "run", tmp_path))
    np.testing.assert_array_equal(result.obsm["spatial"], POSITIONS)


def test_cells_that_the_table_lacks_get_no_position(tmp_path, capsys):
    merscope(tmp_path / "run", np.arange(5, N_CELLS))
    positions = imputed(tmp_path / "run", tmp_path).obsm["spatial"]
    assert "cell_metadata.csv lacks 5 of the cells" in capsys.readouterr().err
    assert np.isnan(positions[:5]).all()
    np.testing.assert_array_equal(positions[5:], POSITIONS[5:])


def test_cosmx(tmp_path):
    key = pd.DataFrame({"fov": np.repeat([1, 2], 75), "cell_ID": np.tile(np.arange(1, 76), 2)})
    clean = named(f"{cell}_{fov}" for fov, cell in key.to_numpy())
    key.join(clean.to_df().reset_index(drop=True)).to_csv(tmp_path / "Lung5_exprMat_file.csv", index=False)
    table = key.assign(CenterX_local_px=0, CenterX_global_px=POSITIONS[:, 0], CenterY_global_px=POSITIONS[:, 1])
    table.iloc[SHUFFLED].to_csv(tmp_path / "Lung5_metadata_file.csv", index=False)
    assert_result_of(clean, result := imputed(tmp_path, tmp_path))
    np.testing.assert_array_equal(result.obsm["spatial"], POSITIONS)


@pytest.mark.parametrize("name", ["tissue_positions.csv", "tissue_positions_list.csv"])
def test_visium(name, tmp_path):
    clean = named(f"spot{at}" for at in range(N_CELLS))
    write_10x(clean, tmp_path / "outs" / "filtered_feature_bc_matrix.h5")
    (tmp_path / "outs" / "spatial").mkdir()
    table = pd.DataFrame({"barcode": clean.obs_names, "in_tissue": 1, "array_row": 0, "array_col": 0})
    table[["pxl_row_in_fullres", "pxl_col_in_fullres"]] = POSITIONS[:, ::-1]
    table.iloc[SHUFFLED].to_csv(tmp_path / "outs" / "spatial" / name, index=False, header="list" not in name)
    np.testing.assert_array_equal(imputed(tmp_path / "outs", tmp_path).obsm["spatial"], POSITIONS)


def test_rhapsodys_sample_tags(tmp_path):
    clean = named(range(5, 5 + N_CELLS))
    clean.to_df().to_csv(tmp_path / "a_RSEC_MolsPerCell.csv", index_label="Cell_Index")
    calls = pd.DataFrame({"Sample_Name": np.resize(["x", "y"], N_CELLS)}, clean.obs_names)
    (tmp_path / "a_Sample_Tag_Calls.csv").write_text("####\n## BD\n" + calls[::-1].to_csv(index_label="Cell_Index"))
    assert list(imputed(tmp_path, tmp_path).obs["Sample_Name"]) == list(calls["Sample_Name"])


def test_cellranger_aggr(tmp_path):
    clean = named(f"cell{at}-{1 + at % 2}" for at in range(N_CELLS))
    write_10x(clean, tmp_path / "outs" / "count" / "filtered_feature_bc_matrix.h5")
    write_lines(tmp_path / "outs" / "aggregation.csv", ["sample_id,molecule_h5,diet", "01,a.h5,fat", "02,b.h5,lean"])
    obs = imputed(tmp_path / "outs", tmp_path).obs
    assert obs[["sample_id", "diet"]].to_numpy().tolist() == [["01", "fat"], ["02", "lean"]] * 75


@pytest.mark.parametrize("has_names", [False, True])
def test_kallistos_samples(has_names, tmp_path):
    prefixes, barcodes = np.repeat(["AAAA", "AAAC"], 75), [f"cell{at}" for at in range(75)] * 2
    clean = named(map("".join, zip(prefixes, barcodes, strict=True)))
    (folder := tmp_path / "run" / "counts_unfiltered").mkdir(parents=True)
    scipy.io.mmwrite(folder / "cells_x_genes.mtx", clean.X)
    for name, lines in {"genes": clean.var_names, "barcodes": barcodes, "barcodes.prefix": prefixes}.items():
        write_lines(folder / f"cells_x_genes.{name}.txt", lines)
    if has_names:
        write_lines(folder.parent / "matrix.sample.barcodes", ["AAAA", "AAAC"])
        write_lines(folder.parent / "matrix.cells", ["liver", "lung"])
    assert_result_of(clean, result := imputed(folder.parent, tmp_path))
    assert list(result.obs["sample"]) == list(np.repeat(["liver", "lung"], 75) if has_names else prefixes)


@pytest.mark.parametrize(("name", "suffix"), [("a.h5mu", "h5ad"), ("a.zarr", "zarr")])
def test_mudatas_own_annotations(name, suffix, tmp_path):
    clean = named(f"cell{at}" for at in range(N_CELLS))
    clean.obs["kind"] = "inner"
    columns = {"donor": pd.Categorical(np.resize(["a", "b"], N_CELLS)), "kind": "outer", "rna:kind": "inner"}
    shared = pd.DataFrame(columns, clean.obs_names)
    source = tmp_path / name
    root = zarr.open_group(source, mode="w") if suffix == "zarr" else h5py.File(source, "w")
    with ad.settings.override(allow_write_nullable_strings=True):
        ad.io.write_elem(root, "mod", {"rna": clean})
        ad.io.write_elem(root, "obs", shared.iloc[SHUFFLED])
        ad.io.write_elem(root, "obsm", {"X_umap": POSITIONS[SHUFFLED], "rna": np.ones((N_CELLS, 1), bool)})
    del root
    result = imputed(source, tmp_path, "--batch-key", "donor", suffix=suffix)
    clean.obs["donor"] = shared["donor"]
    assert_result_of(clean, result, batch_key="donor")
    assert result.obs.to_dict("list") == clean.obs.to_dict("list")
    assert list(result.obsm) == ["X_umap"]
    np.testing.assert_array_equal(result.obsm["X_umap"], POSITIONS)


def test_a_stray_quote_loses_no_edge(tmp_path):
    notes = {3: '"5 prime', 8: '3" end'}
    rows = [f"gene{at},gene{at + 1},0.5,{notes.get(at, 'text')}" for at in range(12)]
    write_lines(tmp_path / "edges.csv", ["source,target,weight,note", *rows])
    sit.tl.add_network(adata := cell_types(), tmp_path / "edges.csv")
    assert np.count_nonzero(dense(adata.varp["gene_network"])) == 12


@pytest.mark.parametrize(
    "words",
    [
        "impute in.h5ad other.h5ad --reference other.h5ad",
        "impute in.h5ad other.h5ad --reference link.h5ad",
        "impute in.h5ad other.h5ad --option reference=other.h5ad",
        "impute in.h5ad other.h5ad --reference other.h5ad/mod/rna",
        "impute in.h5ad other.h5ad --method network --network other.h5ad",
        "impute in.h5ad genes.csv --genes genes.csv",
        "impute run run/cell_metadata.csv --genes gene1",
        "fit in.h5ad other.h5ad --reference other.h5ad",
        "fit in.h5ad other.h5ad --empty-droplets other.h5ad",
        "predict in.h5ad other.h5ad other.h5ad",
    ],
)
def test_no_output_replaces_an_input(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("in.h5ad", "other.h5ad"):
        write(cell_types(), tmp_path / name)
    (tmp_path / "link.h5ad").hardlink_to(tmp_path / "other.h5ad")
    write_lines(tmp_path / "genes.csv", ["gene1"])
    merscope(tmp_path / "run")
    before = contents(tmp_path)
    assert command(*words.split(), "--force") == 1
    assert capsys.readouterr().err.endswith(("would replace it. Name another file.\n", "Choose another output.\n"))
    assert contents(tmp_path) == before
