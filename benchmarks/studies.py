"""All methods and the peers, through the studies of the scISR and ADImpute papers. Nothing here is timed."""

from __future__ import annotations

import studies_cells as cells
import studies_genes as genes
from common import Folder, run_steps
from studies_data import capped, halved, imputed

import scimpute_tools as sit

UMI = ("pbmc3k", "zheng_sorted", "kang_celltypes", "cellbench_celseq2_5cl")
READS = ("goolam", "yan", "pollen", "ipsc_cardio")
SIMULATED_SHAPE = (300, 1000)


def simulated(folder: Folder) -> None:
    cases = {}
    for name in ("uniform_dropout", "normal_dropout", "correlated_groups", "counts"):
        adata = getattr(sit.datasets, f"simulate_{name}")(*SIMULATED_SHAPE)
        cases[name.replace("_", " ")] = imputed(folder, adata, is_logged=name != "counts", has_network=False)
    genes.simulations(cases)


def labelled(folder: Folder) -> None:
    umi = {name: halved(folder, name) for name in UMI}
    run_steps([genes.recovery, genes.markers, genes.kinds_of_gene], umi)
    reads = {name: imputed(folder, capped(folder.read(name))) for name in READS}
    chu = imputed(folder, folder.read("chu_time_100_genes"), is_logged=True, has_network=False)
    cells.clustering(umi | reads)
    cells.pseudotime({"ipsc_cardio": reads["ipsc_cardio"], "chu_time_100_genes": chu})
    cells.embeddings({name: reads[name] for name in ("yan", "pollen")})


def protein(folder: Folder) -> None:
    genes.protein(imputed(folder, capped(folder.read("cite_malt"), tuple(genes.GENES.values()))))


def main(folder: Folder) -> None:
    run_steps([labelled, protein, simulated], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
