"""Tables of counts, as people save them."""

import gzip
import re
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from file_helpers import assert_result_of, imputed, refusal
from helpers import cell_types, dense

from scimpute_tools._io.formats import recognise
from scimpute_tools._io.opening import opened

CLEAN = cell_types()
CLEAN.var_names = ["NA", "007", "HLA-A", *CLEAN.var_names[3:]]
TABLE = CLEAN.to_df().T.astype(int)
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


@pytest.mark.parametrize("cells_in_rows", [True, False])
def test_barcodes_in_the_place_of_genes(cells_in_rows, tmp_path, capsys):
    clean = CLEAN.copy()
    clean.obs_names = [f"AAACATACAACCAC-{number}" for number in range(clean.n_obs)]
    source = saved((clean.to_df() if cells_in_rows else clean.to_df().T).to_csv(), tmp_path)
    message = refusal(source, tmp_path, capsys, *["--cells-in-rows"] * (not cells_in_rows))
    assert message.endswith(f"{'Pass' if cells_in_rows else 'Leave out'} --cells-in-rows.")
    assert_result_of(clean, imputed(source, tmp_path, *["--cells-in-rows"] * cells_in_rows))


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
    "'Total' seems to be a sum": TEXT + "Total" + ",9" * 150,
    "no rows of numbers": "something else",
    "not UTF-8": TEXT.encode("utf-16"),
}


@pytest.mark.parametrize(("message", "text"), BAD.items(), ids=BAD)
def test_a_bad_table_is_explained(message, text, tmp_path, capsys):
    assert message in refusal(saved(text, tmp_path), tmp_path, capsys)


def test_a_cut_download(tmp_path, capsys):
    assert "ended before" in refusal(saved(gzip.compress(TEXT.encode())[:-99], tmp_path, "a.csv.gz"), tmp_path, capsys)


def test_a_table_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("scimpute_tools._io.tables.CHUNK_FIELDS", 2**17)
    values = (np.random.default_rng(0).random((20_000, 200)) < 0.01).astype(np.int8)
    rows = (f"g{at}," + ",".join(map(str, row)) for at, row in enumerate(values.tolist()))
    source = saved("\n".join(["".join(f",c{at}" for at in range(200)), *rows]), tmp_path)
    tracemalloc.start()
    with opened(recognise(source), tmp_path, "none") as file:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert file.root["X/data"].size == values.sum()
    assert peak < 4 * values.size
