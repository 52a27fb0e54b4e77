"""What a pipeline or a MuData keeps beside the matrix about its cells: their samples, positions and annotations."""

import logging
import re
from itertools import dropwhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .._anndata.arguments import places_by_name
from .._problems import warn
from .elements import elements, read_index, read_slot
from .errors import text_file
from .quotes import LineStream, mend_quotes

logger = logging.getLogger(__name__)

#: From the name of a matrix, or of its folder, to the path of its table of cells. Prefixes and suffixes stay.
_CELL_TABLES = (
    (r"cell_feature_matrix.*", "cells.csv"),  # Xenium
    (r"cell_by_gene", "cell_metadata"),  # MERSCOPE
    (r"exprMat_file", "metadata_file"),  # CosMx
    (r"RSEC_MolsPerCell", "Sample_Tag_Calls"),  # BD Rhapsody
    (r"(filtered|raw)_feature_bc_matrix.*", "spatial/tissue_positions.csv"),  # Visium
    (r"(filtered|raw)_feature_bc_matrix.*", "spatial/tissue_positions_list.csv"),
)
#: Space Ranger wrote no header before version 2.
_VISIUM_HEADER = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
_POSITIONS = (
    ["x_centroid", "y_centroid"],
    ["center_x", "center_y"],
    ["CenterX_global_px", "CenterY_global_px"],
    ["pxl_col_in_fullres", "pxl_row_in_fullres"],
)
_COSMX_KEY = ["fov", "cell_ID"]


def annotate(matrix: Path, obs: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """`obs` with the columns of the tables beside this matrix, and `obsm` with the cells' positions."""
    if path := _cell_table(matrix):
        obs = _joined(obs, path)
    elif _has_only_parquet(matrix):
        warn("The cells' positions are left out, since they are read from cells.csv.gz and not from cells.parquet.")
    if path := _aggregation_table(matrix):
        obs = _with_aggregated_samples(obs, path)
    for columns in _POSITIONS:
        if set(columns) <= set(obs):
            return obs, {"spatial": obs[columns].apply(pd.to_numeric, errors="coerce").to_numpy(np.float64)}
    return obs, {}


def tables_beside(matrix: Path) -> list[Path]:
    """The files that `annotate` reads."""
    return [path for path in (_cell_table(matrix), _aggregation_table(matrix)) if path]


def shared_slots(mudata: Any, modality: str) -> dict[str, dict[str, Any]]:
    """What a MuData holds in its own `obs` and `obsm` for the cells of one modality, and the modality lacks."""
    if "obs" not in mudata:
        return {}
    inner = mudata["mod"][modality]
    rows = places_by_name(read_index(inner["obs"]), read_index(mudata["obs"]))
    if (rows < 0).any():
        return {}  # the modality was renamed or replaced, and the MuData not updated

    def lacking(slot: str) -> dict[str, Any]:
        # MuData repeats a modality's columns with its name as a prefix, and marks its cells in obsm under that name.
        known = {*elements(inner, slot), *(mudata["mod"] if slot == "obsm" else ())}
        return read_slot(mudata, slot, lambda names: [n for n in names if n.removeprefix(f"{modality}:") not in known])

    return {
        "obs": {name: column[rows] for name, column in lacking("obs").items()},
        "obsm": {name: array[rows] for name, array in lacking("obsm").items() if isinstance(array, np.ndarray)},
    }


def _bundle(matrix: Path) -> Path:
    """The matrix as its pipeline names it: the file, or the folder of a matrix.mtx."""
    return matrix.absolute().parent if matrix.name.lower().startswith("matrix.mtx") else matrix.absolute()


def _cell_table(matrix: Path) -> Path | None:
    bundle = _bundle(matrix)
    for pattern, replacement in _CELL_TABLES:
        name, is_known = re.subn(pattern, replacement, bundle.name.removesuffix(".gz"))
        for path in (bundle.parent / name, bundle.parent / f"{name}.gz"):
            if is_known and path.is_file():
                return path
    return None


def _has_only_parquet(matrix: Path) -> bool:
    name, is_xenium = re.subn(r"cell_feature_matrix.*", "cells.parquet*", _bundle(matrix).name)
    return bool(is_xenium) and any(_bundle(matrix).parent.glob(name))


def _joined(obs: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The table's rows are found by name, since MERSCOPE's are in another order than its matrix."""
    table = _read(path, _VISIUM_HEADER if "positions_list" in path.name else None)
    if set(_COSMX_KEY) <= set(obs) & set(table):
        cells, listed = (
            pd.Index(frame["fov"].astype(str) + "_" + frame["cell_ID"].astype(str)) for frame in (obs, table)
        )
    else:
        cells = obs.index
        listed = pd.Index(table.pop(table.columns[0]))
    rows = places_by_name(cells, listed)
    if (unlisted := rows < 0).any():
        outcome = "It is left out" if unlisted.all() else "They get no position or annotation from it"
        warn(f"{path.name} lacks {unlisted.sum():,} of the cells, such as {obs.index[unlisted][0]!r}. {outcome}.")
    if unlisted.all():
        return obs
    logger.info("Reading the cells' annotations from %s", path)
    added = table.drop(columns=obs.columns, errors="ignore").reindex(rows).set_axis(obs.index)
    return pd.concat([obs, added], axis=1)


def _aggregation_table(matrix: Path) -> Path | None:
    """That of `cellranger aggr`, whose matrix is in outs/count, or in outs before version 5."""
    bundle = _bundle(matrix)
    outs = bundle.parent.parent if bundle.parent.name == "count" else bundle.parent
    path = outs / "aggregation.csv"
    return path if "feature_bc_matrix" in bundle.name and path.is_file() else None


def _with_aggregated_samples(obs: pd.DataFrame, path: Path) -> pd.DataFrame:
    """A barcode ends in the number of its sample's row."""
    samples = _read(path).drop(columns=["molecule_h5", "sample_outs", *obs], errors="ignore")
    numbers = pd.Index([str(row + 1) for row in range(len(samples))])
    rows = numbers.get_indexer(obs.index.str.replace(r".*-", "", regex=True))
    if (rows < 0).any():
        warn(f"{path.name} is left out, since it has no row for the sample of {obs.index[rows < 0][0]!r}.")
        return obs
    logger.info("Reading the cells' samples from %s", path)
    return pd.concat([obs, samples.iloc[rows].set_axis(obs.index)], axis=1)


def _read(path: Path, names: list[str] | None = None) -> pd.DataFrame:
    """The first column stays text, since MERSCOPE's identifiers are too long for any type of number."""
    with text_file(path) as file:
        lines = list(dropwhile(lambda line: line.startswith("#"), file))
    stream = LineStream(mend_quotes(lines, ",", "".join(lines[:1]).count(",") + 1))
    table = pd.read_csv(stream, names=names, dtype={0: str}, index_col=False, low_memory=False)
    return table.dropna(how="all").reset_index(drop=True)
