"""Files of other tools give the result of a clean one, or advice that works."""

import gzip
import shutil
import subprocess
import sys

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
import zarr
from file_helpers import assert_result_of, imputed, refusal
from helpers import cell_types, command, contents, dense, read, write
from network_helpers import attach_ring

import scimpute_tools as sit


@pytest.fixture
def formats(shared):
    return shared / "data" / "formats"


@pytest.fixture
def reported(formats):
    return formats / "reported"


@pytest.mark.parametrize(
    "name",
    [
        "genes_by_cells.csv.gz",
        "r_write_table.tsv",
        "geo_prefixed",
        "geo_two_columns",
        "geo_v2_gzipped",
        "starsolo",
        "starsolo/matrix.mtx",
    ],
)
def test_reported_files(name, reported, tmp_path):
    assert_result_of(read(reported / "clean.h5ad"), imputed(reported / name, tmp_path))


def test_a_reported_gene_list(reported, tmp_path):
    result = imputed(reported / "clean.h5ad", tmp_path, "--genes", reported / "genes_from_pandas.csv")
    chosen = result.var_names[result.var["baseline_status"] != "not selected"]
    assert list(chosen) == list(pd.read_csv(reported / "genes_from_pandas.csv")["gene"])


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_columns_with_a_slash(suffix, reported, tmp_path):
    source = reported / "slash_in_columns.h5ad"
    result = imputed(source, tmp_path, suffix=suffix)
    assert_result_of(read(reported / "clean.h5ad"), result)
    for slot in ("obs", "var"):
        assert list(getattr(result, slot)["G1/S"]) == list(getattr(read(source), slot)["G1/S"])


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_seuratdisk(suffix, reported, tmp_path):
    clean, result = read(reported / "clean.h5ad"), imputed(reported / "seuratdisk.h5ad", tmp_path, suffix=suffix)
    assert list(result.raw.var_names) == list(clean.var_names)
    np.testing.assert_array_equal(dense(result.raw.X), dense(clean.X))
    assert_result_of(read(reported / "seuratdisk.h5ad").copy(), result)


@pytest.mark.parametrize("name", ["10x_v2.h5", "10x_v3.h5", "10x_v2_mtx", "10x_v3_mtx"])
def test_annotations_are_those_of_scanpy(name, formats, tmp_path):
    import scanpy as sc

    expected = (sc.read_10x_h5 if name.endswith("h5") else sc.read_10x_mtx)(formats / name, gex_only=False)
    result = imputed(formats / name, tmp_path)
    assert list(result.obs_names) == list(expected.obs_names)
    assert result.var[expected.var.columns].to_csv(header=False) == expected.var.to_csv(header=False)


def test_reading_10x_needs_no_scanpy(formats, tmp_path):
    script = """
import sys
from scimpute_tools.cli import main
assert [main(["impute", path, sys.argv[1], "--force", "--method", "baseline"]) for path in sys.argv[2:]] == [0, 0]
assert "scanpy" not in sys.modules
"""
    paths = [tmp_path / "out.h5ad", formats / "10x_v3.h5", formats / "10x_v3_mtx"]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@pytest.mark.parametrize("place", ["filtered_feature_bc_matrix", "filtered_gene_bc_matrices/hg19"])
def test_outs(place, reported, formats, tmp_path, capsys):
    outs = tmp_path / "run" / "outs"
    shutil.copytree(reported / "starsolo", outs / place)
    shutil.copytree(formats / "10x_v2_mtx", outs / "raw_feature_bc_matrix")
    shutil.copy(reported / "molecule_info.h5", outs)
    assert "list of molecules" in refusal(outs / "molecule_info.h5", tmp_path, capsys)
    for folder in (outs, outs.parent):
        assert_result_of(read(reported / "clean.h5ad"), imputed(folder, tmp_path))
        assert f"Reading {outs / place}" in capsys.readouterr().err
    shutil.copy(formats / "10x_v3.h5", outs / "filtered_feature_bc_matrix.h5")
    assert imputed(outs, tmp_path).shape == (1107, 507)


def test_a_folder_of_several_samples(reported, formats, tmp_path, capsys):
    (folder := tmp_path / "GSE1_RAW").mkdir()
    for prefix, sample in [("GSM1_a.", reported / "starsolo"), ("GSM1_a.b_", formats / "10x_v2_mtx")]:
        for file in sample.iterdir():
            (folder / f"{prefix}{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
    matrix = folder / "GSM1_a.matrix.mtx.gz"
    assert repr(str(matrix)) in refusal(folder, tmp_path, capsys)
    assert "Leave it out" in refusal(matrix, tmp_path, capsys, "--cells-in-rows")
    (barcodes := folder / "GSM1_a.barcodes.tsv.gz").rename(aside := tmp_path / "aside")
    assert "needs one barcodes.tsv" in refusal(matrix, tmp_path, capsys)
    barcodes.write_bytes(gzip.compress(b"barcode\n") + aside.read_bytes())
    assert "400 genes and 201 barcodes" in refusal(matrix, tmp_path, capsys)
    aside.replace(barcodes)
    assert_result_of(read(reported / "clean.h5ad"), imputed(matrix, tmp_path))


def lines(path, names):
    path.write_text("".join(f"{name}\n" for name in names))


SQUARE = cell_types((60, 30, 30))  # so that the shape does not tell where the cells are
IDS = [f"ENSG{at}" for at in range(SQUARE.n_vars)]


@pytest.mark.parametrize("parts", [[""], [".mature", ".nascent", ".total"]])
def test_kallisto(parts, tmp_path):
    (folder := tmp_path / "run" / "counts_unfiltered").mkdir(parents=True)
    for part in parts:
        scipy.io.mmwrite(folder / f"cells_x_genes{part}.mtx", SQUARE.X * (1 if part == parts[-1] else 2))
    lines(folder / "cells_x_genes.barcodes.txt", SQUARE.obs_names)
    lines(folder / "cells_x_genes.genes.txt", SQUARE.var_names)
    assert_result_of(SQUARE, imputed(folder.parent, tmp_path))
    lines(folder / "cells_x_genes.genes.txt", ["gene0", *IDS[1:]])
    lines(folder / "cells_x_genes.genes.names.txt", ["", *SQUARE.var_names[1:]])
    assert_result_of(SQUARE, result := imputed(folder, tmp_path))
    assert list(result.var["gene_ids"][1:]) == IDS[1:]


@pytest.mark.parametrize(("matrix", "genes"), [("count_matrix.mtx", "all_genes.csv"), ("DGE.mtx", "genes.csv")])
def test_parse(matrix, genes, tmp_path):
    (folder := tmp_path / "run" / "all-sample" / "DGE_filtered").mkdir(parents=True)
    scipy.io.mmwrite(folder / matrix, SQUARE.X.astype(int))
    var = {"gene_id": ["gene0", *IDS[1:]], "gene_name": ["", *SQUARE.var_names[1:]], "genome": "hg38"}
    pd.DataFrame(var).to_csv(folder / genes, index=False)
    obs = {"bc_wells": SQUARE.obs_names, "sample": "01", "tscp_count": 7}
    pd.DataFrame(obs).to_csv(folder / "cell_metadata.csv", index=False)
    assert_result_of(SQUARE, result := imputed(tmp_path / "run", tmp_path))
    assert result.obs[["sample", "tscp_count"]].to_numpy().tolist() == [["01", 7]] * SQUARE.n_obs


@pytest.mark.parametrize("below", ["count", "."])
def test_cellranger_multi(below, tmp_path, capsys):
    samples = tmp_path / "run" / "outs" / "per_sample_outs"
    (folder := samples / "a" / below / "sample_filtered_feature_bc_matrix").mkdir(parents=True)
    scipy.io.mmwrite(folder / "matrix.mtx", SQUARE.X.T)
    lines(folder / "barcodes.tsv", SQUARE.obs_names)
    lines(folder / "features.tsv", [f"id\t{name}\tGene Expression" for name in SQUARE.var_names])
    shutil.copytree(folder, samples.parent / "multi" / "count" / "raw_feature_bc_matrix")
    assert_result_of(SQUARE, imputed(tmp_path / "run", tmp_path))
    shutil.copytree(samples / "a", samples / "b")
    (tmp_path / "out.h5ad").unlink()
    assert f"Give one of them: '{samples / 'a'}" in refusal(samples.parent, tmp_path, capsys)
    assert_result_of(SQUARE, imputed(samples / "b", tmp_path))


def container(path, group, tables):
    """As MuData and SpatialData lay out their files."""
    root = zarr.open_group(path, mode="w") if path.suffix == ".zarr" else h5py.File(path, "w")
    with ad.settings.override(allow_write_nullable_strings=True):
        ad.io.write_elem(root, group, tables)
        for axis in ("obs", "var") if group == "mod" else ():
            ad.io.write_elem(root, axis, pd.DataFrame())
    return path


@pytest.mark.slow
@pytest.mark.parametrize(("name", "group"), [("a.h5mu", "mod"), ("a.zarr", "mod"), ("a.zarr", "tables")])
def test_mudata_and_spatialdata(name, group, tmp_path, capsys):
    clean, other = (ad.AnnData(cell_types(seed=seed).X) for seed in (0, 1))
    clean.uns["spatialdata_attrs"] = {"region": "cells"}
    source = container(tmp_path / name, group, {"ADT": other, "RNA": clean} if group == "mod" else {"table": clean})
    assert_result_of(clean, result := imputed(source, tmp_path))
    assert result.uns["spatialdata_attrs"] == {"region": "cells"}
    (tmp_path / "out.h5ad").unlink()
    container(source, group, {"one": other, "two": clean})
    assert repr(str(source / group / "two")) in refusal(source, tmp_path, capsys)
    assert_result_of(clean, imputed(source / group / "two", tmp_path))
    before = contents(tmp_path)
    assert command("impute", source / group / "two", source, "--force") == 1
    assert command("impute", tmp_path / "out.h5ad", source, "--force") == 1
    assert contents(tmp_path) == before


def test_one_modality_never_replaces_mudata_that_is_named_h5ad(tmp_path, capsys):
    source = container(tmp_path / "out.h5ad", "mod", {"rna": cell_types(), "adt": cell_types(seed=1)})
    assert "lies inside the other" in refusal(source, tmp_path, capsys, "--force")


def test_an_entry_that_is_not_needed_is_not_opened(tmp_path):
    source = write(cell_types(), tmp_path / "in.h5ad")
    with h5py.File(source, "a") as file:
        file["uns/image"] = h5py.ExternalLink("moved.h5", "/image")
    assert command("impute", source, tmp_path / "out.h5ad", "--method", "baseline") == 0
    with h5py.File(tmp_path / "out.h5ad") as file:
        assert "baseline" in file["layers"]
        assert file["uns"].get("image", getlink=True).filename == "moved.h5"


def test_a_table_from_one_modality_replaces_an_earlier_one(tmp_path):
    source, output = container(tmp_path / "a.h5mu", "mod", {"rna": cell_types()}), tmp_path / "out.csv"
    output.write_text("earlier")
    assert command("impute", source, output, "--method", "baseline", "--genes", "gene0", "--force") == 0
    assert list(pd.read_csv(output)) == ["cell", "gene0"]


@pytest.mark.skipif(not hasattr(ad, "WriteCompat"), reason="needs anndata 0.14")
def test_a_network_in_the_opt_in_encodings(tmp_path):
    attach_ring(known := cell_types())
    known.write_h5ad(tmp_path / "network.h5ad", compat="0.14")
    sit.tl.add_network(adata := cell_types(), tmp_path / "network.h5ad")
    assert adata.varp["gene_network"].nnz == known.varp["gene_network"].nnz > 0


def test_a_store_without_a_table(tmp_path, capsys):
    assert "holds none" in refusal(container(tmp_path / "a.zarr", "shapes", {}), tmp_path, capsys)


def after_advice(source, folder, capsys, monkeypatch):
    """The result, once the code in the error has been run as it stands."""
    code = refusal(source, folder, capsys).partition("in Python: ")[2]
    monkeypatch.chdir(folder)
    exec(code, {})
    return imputed(folder / "converted.h5ad", folder)


@pytest.mark.slow
def test_the_advice_for_loom(tmp_path, capsys, monkeypatch):
    loompy, clean = pytest.importorskip("loompy"), cell_types()
    names = {"Gene": np.array(clean.var_names, str)}, {"CellID": np.array(clean.obs_names, str)}
    loompy.create(str(tmp_path / "it's.loom"), dense(clean.X).T, *names)
    assert_result_of(clean, after_advice(tmp_path / "it's.loom", tmp_path, capsys, monkeypatch))


def test_several_genomes(formats, tmp_path, capsys):
    with h5py.File(source := shutil.copyfile(formats / "10x_v2.h5", tmp_path / "mixed.h5"), "a") as file:
        file.copy("GRCh38", "mm10")
    assert repr(str(source / "mm10")) in refusal(source, tmp_path, capsys)
    assert "There is no hg19 in" in refusal(source / "hg19", tmp_path, capsys)
    assert imputed(source / "mm10", tmp_path).shape == (100, 100)


@pytest.mark.slow
def test_zstd(tmp_path):
    plugin, clean = pytest.importorskip("hdf5plugin"), cell_types()
    clean.write_h5ad(tmp_path / "in.h5ad", compression=plugin.FILTERS["zstd"])

    def run(preparation):  # in a new process, where nothing has loaded the plugin
        script = f"import sys; {preparation}; from scimpute_tools.cli import main; sys.exit(main())"
        words = ["impute", "in.h5ad", "out.h5ad", "--method", "baseline"]
        words[1:3] = [tmp_path / name for name in words[1:3]]
        return subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)

    assert run("sys.modules['hdf5plugin'] = None").stderr.endswith("pip install hdf5plugin\n")
    assert run("pass").returncode == 0
    assert_result_of(clean, read(tmp_path / "out.h5ad"))


@pytest.mark.parametrize("element", ["/", "X", "obs", "var", "layers", "layers/truth", "uns", "obs/label"])
def test_an_unknown_encoding_is_refused(element, tmp_path, capsys):
    with h5py.File(source := write(cell_types(), tmp_path / "in.h5ad"), "a") as file:
        file[element].attrs["encoding-version"] = "9.0.0"
    assert "9.0.0" in refusal(source, tmp_path, capsys, "--batch-key", "label")


@pytest.mark.skipif(hasattr(ad, "WriteCompat"), reason="this anndata reads them")
def test_newer_encodings_ask_for_a_newer_anndata(tmp_path, capsys):
    with h5py.File(source := write(cell_types(), tmp_path / "in.h5ad"), "a") as file:
        file["layers"].attrs["encoding-version"] = "0.2.0"
    assert "needs anndata 0.14" in refusal(source, tmp_path, capsys)


@pytest.mark.skipif(not hasattr(ad, "WriteCompat"), reason="needs anndata 0.14")
@pytest.mark.parametrize(("given", "suffix"), [(a, b) for a in ("h5ad", "zarr") for b in ("h5ad", "zarr")])
@pytest.mark.parametrize("method", ["baseline", "scrabble"])
def test_opt_in_encodings(given, suffix, method, tmp_path):
    clean, source = cell_types(), tmp_path / f"in.{given}"
    clean.obs["a/b"], clean.layers["keys"], clean.uns["c/d"] = "one", clean.X, 3
    with ad.settings.override(write_csr_csc_indices_with_min_possible_dtype=True):
        getattr(clean, f"write_{given}")(source, compat="0.14")
    words = ["--layer", "keys", "--batch-key", "a/b", "--method", method, "--key-added", "item_0"]
    imputed(source, tmp_path, *words, suffix=suffix)
    result = imputed(tmp_path / f"out.{suffix}", tmp_path, suffix=suffix)
    assert_result_of(clean, result)
    assert (set(result.layers) - {None}, result.uns["c/d"]) == ({"truth", "keys", "item_0", "baseline"}, 3)
    assert (dense(result.layers["item_0"]) > dense(clean.X)).any()


def in_small_chunks(adata, path):
    group = zarr.open_group(write(adata, path), mode="a", use_consolidated=False)["X"]
    for name in ("data", "indices", "indptr"):
        group.create_array(name, data=group[name][:], chunks=(10 if name == "indptr" else 500,), overwrite=True)
    return path


def test_a_zarr_matrix_that_stores_zeros(tmp_path):
    adata = cell_types()
    adata.X.data[700:2300] = 0
    adata.X = sp.vstack([sp.csr_matrix((25, adata.n_vars), dtype=np.float32), adata.X[25:]], format="csr")
    source = in_small_chunks(adata, tmp_path / "in.zarr")
    for array in (zarr.open_array(source / "X" / name) for name in ("data", "indptr")):
        assert array.nchunks_initialized < array.nchunks
    assert_result_of(adata, imputed(source, tmp_path))


@pytest.mark.slow
def test_a_missing_chunk_of_a_dense_matrix_is_reported(tmp_path, capsys):
    adata = cell_types()
    adata.X = adata.X.toarray()
    source = write(adata, tmp_path / "in.zarr")
    assert command("impute", source, tmp_path / "whole.h5ad") == 0
    assert "chunks" not in capsys.readouterr().err
    group = zarr.open_group(source, use_consolidated=False)
    attributes = dict(group["X"].attrs)
    group.create_array("X", data=adata.X, chunks=(50, adata.n_vars), attributes=attributes, overwrite=True)
    zarr.consolidate_metadata(source)
    sorted(path for path in (source / "X").rglob("*") if path.is_file() and path.name[0].isdigit())[1].unlink()
    assert command("impute", source, tmp_path / "out.h5ad") == 0
    assert "1 of the 3 chunks of /X" in capsys.readouterr().err


@pytest.mark.slow
def test_zeros_that_look_like_a_lost_chunk(tmp_path, capsys):
    adata = cell_types()
    adata.X.data[500:1000] = 0
    assert "eliminate_zeros()" in refusal(in_small_chunks(adata, tmp_path / "in.zarr"), tmp_path, capsys)
    adata.X.eliminate_zeros()
    assert_result_of(adata, imputed(in_small_chunks(adata, tmp_path / "in.zarr"), tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["data", "indices", "indptr"])
def test_a_lost_chunk_in_the_middle(name, tmp_path, capsys):
    source = in_small_chunks(cell_types(), tmp_path / "in.zarr")
    next((source / "X" / name).rglob("3")).unlink()
    assert f"part of its {name} is missing" in refusal(source, tmp_path, capsys)


def test_assess_reads_a_table(reported, capsys):
    printed = []
    for name in ("clean.h5ad", "r_write_table.tsv"):
        assert command("assess", reported / name, "--methods", "baseline") == 0
        printed.append(capsys.readouterr().out.replace(name, "IN"))  # the advice names the file
    assert printed[0] == printed[1]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("method", ["baseline", "scrabble"])
def test_a_file_without_x(suffix, method, tmp_path, capsys):
    clean = cell_types()
    source = write(ad.AnnData(obs=clean.obs, var=clean.var, layers={"counts": clean.X}), tmp_path / f"in.{suffix}")
    assert "Name a layer: 'counts'" in refusal(source, tmp_path, capsys, "--method", method)
    assert imputed(source, tmp_path, "--layer", "counts", "--method", method).uns[method]["n_filled"] > 0
