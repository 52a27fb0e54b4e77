"""Tables of counts, as people save them."""

import gzip
import re
import tracemalloc

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from file_helpers import assert_result_of, imputed, refusal
from helpers import as_adata, cell_types, dense

import scimpute_tools as sit
from scimpute_tools._anndata.features import ANNOTATIONS, matching, seem_cells, seem_genes
from scimpute_tools._io.opening import opened

CLEAN = cell_types()
CLEAN.var_names = ["NA", "007", "HLA-A", *CLEAN.var_names[3:]]
TABLE = CLEAN.to_df().T.astype(int).copy()  # in one block, or pandas warns when a column is added
TEXT = TABLE.to_csv(lineterminator="\n")

FORMS = {
    "pandas": TEXT,
    "a named corner": "Gene" + TEXT,
    "write.table": TEXT[1:].replace(",", "\t"),
    "write.table's defaults": TABLE.to_csv(sep=" ", quoting=2)[3:],
    "all quoted": TABLE.to_csv(quoting=1),
    "Excel": "\ufeffsep=;\r\n" + TEXT.replace(",", ";").replace("\n", ";;\r\n"),
    "decimal commas": TABLE.astype(float).to_csv(sep=";", decimal=","),
    "a title and empty rows": "Counts, day 3\n# by a tool\n\n" + TEXT.replace("\n", "\n\n,,,\n"),
    "spaces": TEXT.replace(",", " , "),
    "numbered rows": TABLE.rename_axis("gene").reset_index().to_csv(),
    "annotations last": TABLE.assign(gene_chr="1;1;X", gene_start=5, gene_biotype="protein coding").to_csv(),
    "annotations": pd.concat([pd.DataFrame({"Symbol": "a, b", "Length": 9}, TABLE.index), TABLE], axis=1).to_csv(),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("scimpute_tools._io.tables.CHUNK_FIELDS", 50 * 152)


def saved(text, folder, name="counts.csv"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder / name


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_result(text, tmp_path):
    assert_result_of(CLEAN, imputed(saved(text, tmp_path), tmp_path))


def test_gzipped_and_in_many_stripes(tmp_path, small_blocks):
    result = imputed(saved(gzip.compress(FORMS["annotations"].encode()), tmp_path, "GSE1.TXT.GZ"), tmp_path)
    assert_result_of(CLEAN, result)
    assert set(result.var["Symbol"]) == {"a, b"}


def test_large_counts_stay_exact(tmp_path):
    result = imputed(saved(re.sub(r"\ngene9,\d+", f"\ngene9,{2**24 + 1}", TEXT), tmp_path), tmp_path)
    assert int(dense(result.X)[0, 9]) == 2**24 + 1


CELLS = np.arange(CLEAN.n_obs)
SYMBOLS = ["CD3E", "Rps6", "SLC2A1", *(f"Q{at}" for at in range(3, CLEAN.n_vars))]
PLAIN = {"cells": [f"p{at}" for at in CELLS], "genes": [f"Q{at}" for at in range(CLEAN.n_vars)]}


def named(cells=PLAIN["cells"], genes=PLAIN["genes"]):
    clean = CLEAN.copy()
    clean.obs_names, clean.var_names = list(map(str, cells)), list(map(str, genes))
    return clean


TELLING = {
    "barcodes": named([f"AAACATACAACCAC-{at}" for at in CELLS]),
    "MERSCOPE's long numbers": named([10**37 + int(at) for at in CELLS]),
    "numbered cells, and symbols": named(CELLS, SYMBOLS),
    "any cells, and Ensembl": named(genes=[f"ENSMUSG{at:011}" for at in range(CLEAN.n_vars)]),
    "GEO's samples, and Entrez": named([f"GSM{at}" for at in CELLS], 7 * np.arange(CLEAN.n_vars) + 1),
}


@pytest.mark.parametrize("cells_in_rows", [True, False])
@pytest.mark.parametrize("clean", TELLING.values(), ids=TELLING)
def test_the_names_tell_where_the_cells_are(clean, cells_in_rows, tmp_path, capsys):
    source = saved((clean.to_df() if cells_in_rows else clean.to_df().T).to_csv(), tmp_path)
    assert_result_of(clean, imputed(source, tmp_path))
    assert f"a row for each {'cell' if cells_in_rows else 'gene'}" in capsys.readouterr().err


WELLS = named([f"P{at // 8}_{'ABCDEFGH'[at % 8]}1" for at in CELLS], [f"CG{1000 + at}" for at in range(CLEAN.n_vars)])


@pytest.mark.parametrize("corner", ["", "gene", "cell"])
@pytest.mark.parametrize("cells_in_rows", [True, False])
@pytest.mark.parametrize("clean", [WELLS, named(CELLS)], ids=["wells and fly genes", "numbered cells"])
def test_the_values_tell_where_the_cells_are(clean, cells_in_rows, corner, tmp_path):
    table = clean.to_df() if cells_in_rows else clean.to_df().T
    assert_result_of(clean, imputed(saved(table.to_csv(index_label=corner), tmp_path), tmp_path))


def test_a_table_that_tells_nothing(tmp_path, capsys):
    even = pd.DataFrame(np.random.default_rng(0).poisson(1, CLEAN.shape), PLAIN["cells"], PLAIN["genes"])
    source = saved(even.to_csv(), tmp_path)
    assert refusal(source, tmp_path, capsys).endswith("Pass --cells-in-rows or --genes-in-rows.")
    assert imputed(source, tmp_path, "--cells-in-rows").shape == CLEAN.shape
    assert imputed(source, tmp_path, "--genes-in-rows").shape == CLEAN.shape[::-1]


def test_real_values_are_never_read_transposed(shared, tmp_path):
    """Whole transcriptomes are read by their values alone. A panel or a few genes may draw the question."""
    rng = np.random.default_rng(0)
    for name in ("pollen", "paul15", "merfish_mop", "osmfish_cortex", "chu_time_100_genes"):
        adata = ad.read_h5ad(shared / "data" / f"{name}.h5ad")
        table = adata[rng.permutation(adata.n_obs)[:96], rng.permutation(adata.n_vars)[:1000]].to_df()
        table = table.set_axis(PLAIN["cells"][:96]).set_axis([f"Q{at}" for at in range(table.shape[1])], axis=1)
        for text in (table.to_csv(), table.T.to_csv()):
            try:
                with opened(saved(text, tmp_path)) as file:
                    outcome = tuple(file.root["X"].attrs["shape"])
            except OSError as error:
                outcome = "asks" if "could be cells or genes" in str(error) else error
            assert outcome == table.shape or (outcome == "asks" and adata.n_vars < 1000), name


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("place", [0, TABLE.shape[1]], ids=["first", "last"])
@pytest.mark.parametrize(
    "notes",
    [{60: '"5 prime', 70: 'a 3" b'}, {0: '"', 1: '"x', 100: '"y'}, {119: '"open'}],
    ids=["closed by another", "among the first", "never closed"],
)
def test_a_stray_quote_is_text(notes, place, separator, tmp_path):
    table = TABLE.copy()
    table.insert(place, "note", [notes.get(row, "text") for row in range(len(table))])
    result = imputed(saved(table.to_csv(sep=separator, quoting=3), tmp_path), tmp_path)
    assert_result_of(CLEAN, result)
    assert list(result.var["note"]) == list(table["note"])


@pytest.mark.parametrize("place", [0, TABLE.shape[1]], ids=["first", "last"])
def test_a_quoted_field_may_span_lines(place, tmp_path):
    table = TABLE.copy()
    table.insert(place, "note", ["one,\ntwo" if row == 60 else "text" for row in range(len(table))])
    result = imputed(saved(table.to_csv(lineterminator="\n"), tmp_path), tmp_path)
    assert_result_of(CLEAN, result)
    assert list(result.var["note"]) == list(table["note"])


def test_a_flag_that_takes_barcodes_for_genes(tmp_path, capsys):
    source = saved(TELLING["barcodes"].to_df().T.to_csv(), tmp_path)
    assert refusal(source, tmp_path, capsys, "--cells-in-rows").endswith("Leave out --cells-in-rows.")


@pytest.mark.parametrize(
    ("name", "top", "corner", "probe"),
    [
        ("cell_by_gene.csv", "", "cell", "Blank-12"),
        ("a_RSEC_MolsPerCell.csv", "####\n## BD Rhapsody, 1.9\n####\n", "Cell_Index", "CD3|CD3E|AHS0033|pAbO"),
    ],
)
def test_merscope_and_rhapsody(name, top, corner, probe, tmp_path):
    clean = named(881 * CELLS + 5)
    saved(top + clean.to_df().assign(**{probe: 900 * (CELLS % 2)}).to_csv(index_label=corner), tmp_path, name)
    result = imputed(tmp_path, tmp_path)
    assert_result_of(clean, result[:, :-1])
    assert result.var["baseline_status"][probe] == "not gene expression"


@pytest.mark.parametrize("has_names", [True, False])
def test_cosmx(has_names, tmp_path, capsys):
    places = pd.DataFrame({"fov": np.repeat([1, 2], [121, 31]), "cell_ID": np.r_[:121, :31]})
    names = [f"c_1_{fov}_{cell}" if has_names else f"{cell}_{fov}" for fov, cell in places.to_numpy()]
    clean = named(np.delete(names, [0, 121]))
    table = pd.DataFrame(np.insert(dense(clean.X), [0, 120], 5000, axis=0), columns=clean.var_names)
    table = pd.concat([places.assign(cell=names) if has_names else places, table], axis=1)
    result = imputed(saved(table.to_csv(index=False), tmp_path), tmp_path)
    assert_result_of(clean, result)
    assert result.obs[["fov", "cell_ID"]].to_numpy().tolist() == places.drop([0, 121]).to_numpy().tolist()
    assert "2 rows with cell_ID 0 are left out" in capsys.readouterr().err


@pytest.mark.parametrize("key", [["fov", "cell_ID"], ["cell_ID", "fov"]])
@pytest.mark.parametrize("numbered", [False, True])
def test_cosmx_with_one_field_of_view(key, numbered, tmp_path):
    clean = named([f"{cell + 1}_1" for cell in CELLS])
    table = pd.DataFrame(np.insert(dense(clean.X), 0, 5000, axis=0), columns=clean.var_names)
    table = pd.concat([pd.DataFrame({"fov": 1, "cell_ID": table.index})[key], table], axis=1)
    assert_result_of(clean, imputed(saved(table.to_csv(index=numbered), tmp_path), tmp_path))


@pytest.mark.parametrize("cells_in_rows", [True, False])
def test_what_is_no_gene_becomes_an_annotation(cells_in_rows, tmp_path):
    names = ["__no_feature", "N_unmapped", "N Counts", "nFeature_RNA", "percent.mt", "Unnamed: 0", "Total"]
    extra = pd.DataFrame({name: CELLS * 2**25 + at for at, name in enumerate(names)}, CLEAN.obs_names)
    table = pd.concat([extra.iloc[:, :3], TABLE.T, extra.iloc[:, 3:]], axis=1)
    result = imputed(saved((table if cells_in_rows else table.T).to_csv(), tmp_path), tmp_path)
    assert_result_of(CLEAN, result)
    assert result.X.dtype == np.float32
    np.testing.assert_array_equal(result.obs[names], extra)


def test_a_table_that_pandas_has_saved_twice(tmp_path):
    twice = pd.read_csv(saved(FORMS["numbered rows"], tmp_path), dtype=str, keep_default_na=False).to_csv()
    assert_result_of(CLEAN, imputed(saved(twice, tmp_path), tmp_path))


@pytest.mark.parametrize("place", [0, 1])
def test_a_row_of_labels(place, tmp_path):
    lines, labels = TEXT.split("\n"), [f"type {label}" for label in CLEAN.obs["label"]]
    lines.insert(place, ",".join(["kind", *labels]))
    result = imputed(saved("\n".join(lines), tmp_path), tmp_path)
    assert_result_of(CLEAN, result)
    assert list(result.obs["kind"]) == labels


def test_what_is_no_gene_passes_through_in_python():
    adata = as_adata(np.c_[dense(CLEAN.X), CELLS * 100, CELLS % 3])
    adata.var_names = [*CLEAN.var_names, "__no_feature", "NegPrb3"]
    sit.pp.baseline(adata)
    assert_result_of(CLEAN, adata[:, :-2])
    np.testing.assert_array_equal(adata.layers["baseline"][:, -2:], adata.X[:, -2:])


def test_real_names_are_read_rightly(shared):
    for path in sorted((shared / "data").glob("*.h5ad")):
        with h5py.File(path) as file:
            cells, genes = (ad.io.read_elem(file[axis]).index for axis in ("obs", "var"))
        assert (seem_genes(genes), seem_genes(cells), seem_cells(genes)) == (True, False, False), path
        assert not matching(ANNOTATIONS, [*cells, *genes]).any(), path


def with_row(gene, change):
    return re.sub(rf"(?m)^{gene},.*", lambda row: change(row[0]), TEXT)


BAD = {
    "'gene70' has 'NA' in the column 'cell149'": with_row("gene70", lambda row: row.rpartition(",")[0] + ",NA"),
    "'gene4' has 'high' in the column 'cell0'": re.sub(r"\ngene4,\d+", "\ngene4,high", TEXT),
    "'gene119' has no value": TEXT[:-21],
    "has more fields than the header": with_row("gene50", lambda row: row + ",1,2,3"),  # the first of a chunk
    "'gene60' has more fields": with_row("gene60", lambda row: row + ",1"),
    "row 71 below the header has no name": TEXT.replace("gene70", ""),
    "column 'gene'. Make that the first": TABLE.assign(gene=TABLE.index).to_csv(index=False),
    "no header": TEXT.partition("\n")[2],
    "must hold the names": TABLE.to_csv(index=False),
    "'1,234' may separate thousands": re.sub(r"\ngene4;\d+", "\ngene4;1,234", TEXT.replace(",", ";")),
    "no rows of numbers": "something else",
    "not UTF-8": TEXT.encode("utf-16"),
}


@pytest.mark.parametrize(("message", "text"), BAD.items(), ids=BAD)
def test_a_bad_table_is_explained(message, text, tmp_path, capsys):
    assert message in refusal(saved(text, tmp_path), tmp_path, capsys)


def test_a_cut_download(tmp_path, capsys):
    assert "ended before" in refusal(saved(gzip.compress(TEXT.encode())[:-99], tmp_path, "a.csv.gz"), tmp_path, capsys)


@pytest.mark.slow
def test_a_table_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("scimpute_tools._io.tables.CHUNK_FIELDS", 2**17)
    values = (np.random.default_rng(0).random((20_000, 200)) < 0.01).astype(np.int8)
    rows = (f"g{at}," + ",".join(map(str, row)) for at, row in enumerate(values.tolist()))
    source = saved("\n".join(["".join(f",c{at}" for at in range(200)), *rows]), tmp_path)
    tracemalloc.start()
    with opened(source, tmp_path, "none") as file:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert file.root["X/data"].size == values.sum()
    assert peak < 4 * values.size
