"""What names and feature types say: which axis holds the cells, which columns are genes, and which genes match."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd
from anndata import AnnData

from .._problems import check_choice, listing, warn
from .arguments import places_by_name

# In lower case, with _ for a space. Alternatives start with a fixed character, which is quick to rule out.
ANNOTATIONS = r"""
    __[a-z_]+ | no_feature | ambiguous | too_low_aqual | not_aligned | alignment_not_unique  # HTSeq
    | n_(unmapped|multimapping|nofeature|ambiguous)  # STAR
    | n_?(count|gene|feature|umi|read)s?(_[a-z_]+)? | n_cells(_by_counts)? | mean_counts | log1p_\w+
    | total_(counts|features|umis|reads)\w* | totals?:? | grand_total | sum | lib(rary)?[._]?size | size[._]?factors?
    | percent[._][a-z]+ | pct[._](counts_\w+|mt|mito|ribo|dropout_by_counts)
    | unnamed:_[\d.]+ | \.\.\.\d+ | index | level_0  # row numbers, as pandas and readr name them
    | fov | cell([_.]?(id|index|type))? | entityid | volume | cell_area | nucleus_area
    | center_?[xy](_\w+_px)? | x_centroid | y_centroid
    | batch | sample(_id)? | donor | cluster | leiden | louvain | seurat_clusters
"""
#: The negative controls of MERSCOPE, CosMx, GeoMx and Xenium, and BD Rhapsody's antibodies.
PROBES = r"""
    blank[-_.]?\d+ | neg(prb|ative)\d+ | neg(control|probe)\S* | systemcontrol\d+ | falsecode\d+
    | unassignedcodeword_\d+ | deprecatedcodeword_\d+ | intergenic_region_\d+ | .*+(?<=\|pabo)
"""

BARCODE = re.compile(r"(?<![A-Za-z])[ACGT]{12,}(?![A-Za-z])")
#: Besides barcodes: the cells of MERSCOPE, CosMx, Parse and Xenium, archives' accessions, and plain numbering.
_CELL = re.compile(r"\d{11,}|(c_)?\d+_\d+_\d+|[a-p]{8}-\d|(gsm|[sed]rr|cell|sample|spot)[ _.-]?\d", re.IGNORECASE)
_GENE = re.compile(r"ens[a-z]*g\d|fbgn\d|wbgene\d|at\dg\d|gene[ _.-]?\d", re.IGNORECASE)
#: Large families of genes. One of them could name cells too, as in CD4_1, but hardly three.
_FAMILY = re.compile(r"(rp[ls]|cd|slc|z[nf][fp]|col|krt|c[cx]c?[lr]|il|sox|tmem|s100a|fox[a-p]|hox[a-d]|wnt|fgf)\d")
_GENES = ["geneexpression", "gex", "rna", "gene"]
#: For a missing type. CellBender writes NA if its input had none, and pandas and R have their own spellings.
_UNTYPED = ["", "na", "nan", "none", "null", "unknown"]
#: The other kinds of feature that Cell Ranger writes, and their usual short names.
_OTHERS = r"antibody.*|antigen.*|crispr.*|multiplexing.*|custom|peaks?|proteinexpression|protein|adt|hto|atac"


def matching(pattern: str, names: Iterable[object]) -> np.ndarray:
    """Per name: does the whole of it match. One search through all names is several times as fast as one for each."""
    text = "\n".join(["", *(str(name).replace("\n", " ") for name in names), ""]).lower().replace(" ", "_")
    found = np.zeros(text.count("\n") - 1, bool)
    row = position = 0
    for match in re.finditer(rf"\n(?:{pattern})(?=\n)", text, re.VERBOSE):
        row += text.count("\n", position, match.start())
        position = match.start()
        found[row] = True
    return found


def seem_barcodes(names: pd.Index) -> bool:
    return _most([BARCODE.search(str(name)) for name in names[:200]])


def seem_cells(names: pd.Index) -> bool:
    return seem_barcodes(names) or _most([_CELL.match(name) for name in names[:200]])


def seem_genes(names: pd.Index) -> bool:
    families = {found[1] for name in names if (found := _FAMILY.match(name.lower()))}
    return len(families) >= 3 or _most([_GENE.match(name) for name in names[:200]])


def _most(matches: list[re.Match[str] | None]) -> bool:
    return 2 * sum(map(bool, matches)) > len(matches)


def warn_if_transposed(adata: AnnData) -> None:
    if seem_barcodes(names := adata.var_names):
        warn(f"Gene names such as {names[0]!r} look like cell barcodes: the matrix seems transposed. Try adata.T.")


def expression_columns(adata: AnnData) -> np.ndarray:
    """Per column: is it gene expression, rather than an antibody, a guide, a peak, a control probe or a total."""
    found = np.ones(adata.n_vars, bool)
    for column in ("feature_types", "feature_type"):
        if column in adata.var:
            found &= _are_genes(adata.var[column], column)
    genes = found & ~matching(f"{ANNOTATIONS}|{PROBES}", adata.var_names.tolist())
    return genes if genes.any() else found


def _are_genes(types: pd.Series, column: str) -> np.ndarray:
    names = _letters(types)
    if column == "feature_types":
        found = np.array(names.isin(_GENES + _UNTYPED), bool)
    else:
        # CellBender's name for the column is also CELLxGENE's for biotypes, which are many, and all genes.
        found = ~np.array(names.str.fullmatch(_OTHERS), bool)
    if not found.any():
        raise ValueError(
            f"var[{column!r}] has no 'Gene Expression', only {listing(types.unique())}. "
            "If these are all genes, rename or delete that column."
        )
    return found


def _letters(types: pd.Series) -> pd.Series:
    """In lower case, letters only. Read straight from HDF5, the names are bytes."""
    texts = pd.Series([name.decode() if isinstance(name, bytes) else str(name) for name in types], types.index, object)
    return texts.str.lower().str.replace("[^a-z]", "", regex=True)


#: The columns in which scanpy, CELLxGENE, loom and Bioconductor keep a gene's other names.
_NAME_COLUMN = re.compile(r"(gene|feature|ensembl|hgnc|mgi|name|symbol|id|accession|s|[ ._])+", re.IGNORECASE)
#: An Ensembl identifier's version, and the identifier that CELLxGENE appends to a symbol. AL627309.1 has no version.
_SUFFIX = re.compile(r"^(ENS[A-Z]*\d{11})\.\d+$|_ENS[A-Z]*\d{11}$")
#: With this many detections expected, chance leaves under 1% of the genes without one.
_SURELY_DETECTED = 5


@dataclass(frozen=True)
class GeneMatch:
    places: np.ndarray  # per gene of the sample: its place in the reference, or -1
    absent: np.ndarray  # per gene of the sample: the reference has it, but its column is only padding
    names: pd.Index  # of the sample's genes, as they were matched
    reference_names: pd.Index

    def without_padding(self, detections: np.ndarray, abundance: np.ndarray) -> GeneMatch:
        """Both are per gene of the sample. The closer `abundance` is to its own types', the fewer zeros look odd."""
        shared = self.places >= 0
        absent = self.absent.copy()
        absent[shared] = _are_padding(detections[shared], abundance[shared].astype(np.float64))
        return replace(self, places=np.where(absent, -1, self.places), absent=absent)

    @property
    def advice(self) -> str:
        """For an error about too few shared genes."""
        padding = f"Another {self.absent.sum():,} are zero in every cell. " if self.absent.any() else ""
        ours, theirs = (set(names.str.upper()) - {""} for names in (self.names, self.reference_names))
        in_other_case = len(ours & theirs) > 2 * self.names.isin(self.reference_names).sum()
        cure = (
            "Many differ only in letter case, as between mouse and human. To map across species, rename the genes to "
            "their orthologues."
            if in_other_case
            else "gene_symbols can name another column to match by, and use_raw reads all genes."
        )
        return (
            f"{padding}The reference's genes are like {listing(self.reference_names[:3])}, and the data's like "
            f"{listing(self.names[:3])}. {cure}"
        )


def match_genes(
    var: pd.DataFrame,
    reference_var: pd.DataFrame,
    detections: np.ndarray,
    abundance: np.ndarray | None,
    gene_symbols: str | None = None,
) -> GeneMatch:
    """Pair genes by the two kinds of name that agree most often: each table's index, or a column of its names.

    `detections` counts the sample's cells that detect each gene, and is negative for columns that are not genes.
    `abundance` is proportional to each gene's mean expression in the reference; without it, no gene is taken for
    padding. `gene_symbols` may be a column of either table.
    """
    if gene_symbols is not None:
        check_choice("var column for gene_symbols", gene_symbols, dict.fromkeys([*var, *reference_var]))
    ours = [_plain(var[gene_symbols])] if gene_symbols in var else _spellings(var)
    ours = [names.where(detections >= 0, "") for names in ours]
    pairs = list(product(ours, _spellings(reference_var, gene_symbols)))
    names, theirs = pairs[0] if len(pairs) == 1 else max(pairs, key=lambda pair: _agreement(*pair))
    places = np.where(names == "", -1, places_by_name(names, theirs))
    found = GeneMatch(places, np.zeros(len(var), bool), names, theirs)
    return found if abundance is None else found.without_padding(detections, np.asarray(abundance)[places])


def _spellings(var: pd.DataFrame, named: str | None = None) -> list[pd.Index]:
    columns = [name for name in var if name == named or _NAME_COLUMN.fullmatch(str(name))]
    return [_plain(var.index), *(_plain(var[name]) for name in columns)]


def _plain(names: pd.Index | pd.Series) -> pd.Index:
    """Without versions. A missing name is empty."""
    texts = np.where(pd.isna(names), "", names).tolist()
    if set(map(type, texts)) != {str}:
        texts = [name.decode() if isinstance(name, bytes) else str(name) for name in texts]
    return pd.Index([_SUFFIX.sub(r"\1", text) if "ENS" in text else text for text in texts], dtype=object)


def _agreement(names: pd.Index, others: pd.Index) -> tuple[int, int]:
    """Numbers only break ties, since they may be row numbers, as in the index of a table from the CELLxGENE Census."""
    shared = (set(names) & set(others)) - {""}
    return len(shared) - sum(map(str.isdigit, shared)), len(shared)


def _are_padding(detections: np.ndarray, abundance: np.ndarray) -> np.ndarray:
    """Genes without a detection that are more probably unmeasured than missed by chance.

    The prior share of unmeasured genes is that of the undetected among those that chance cannot miss. So the many
    zeros of a small sample stay measurements, while a panel that was padded to the whole genome loses all of its own.
    """
    undetected = detections == 0
    expected = abundance * detections.sum() / max(abundance[~undetected].sum(), 1e-30)
    sure = expected >= _SURELY_DETECTED
    prior = undetected[sure].mean() if sure.any() else 0.0
    return undetected & (prior > (1 - prior) * np.exp(-expected))
