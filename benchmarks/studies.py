"""All methods and MAGIC, through the studies of the scISR and ADImpute papers. Nothing here is timed."""

from __future__ import annotations

import studies_cells as cells
import studies_genes as genes
from common import Folder
from studies_data import Case, capped, halved, imputed

import scimpute_tools as sit

UMI = ("pbmc3k", "zheng_sorted", "kang_celltypes", "cellbench_celseq2_5cl")
READS = ("goolam", "yan", "pollen", "ipsc_cardio")
SIMULATED_SHAPE = (300, 1000)


def simulated(folder: Folder) -> dict[str, Case]:
    cases = {}
    for name in ("uniform_dropout", "normal_dropout", "correlated_groups", "counts"):
        adata = getattr(sit.datasets, f"simulate_{name}")(*SIMULATED_SHAPE)
        cases[name.replace("_", " ")] = imputed(folder, adata, is_logged=name != "counts", has_network=False)
    return cases


def main(folder: Folder) -> None:
    umi = {name: halved(folder, name) for name in UMI}
    genes.recovery(folder, umi)
    genes.markers(umi)
    genes.kinds_of_gene(umi)
    genes.protein(imputed(folder, capped(folder.read("cite_malt"), tuple(genes.GENES.values()))))
    genes.randomised_network(folder, "pbmc3k")
    genes.simulations(simulated(folder))

    reads = {name: imputed(folder, capped(folder.read(name))) for name in READS}
    chu = imputed(folder, folder.read("chu_time_100_genes"), is_logged=True, has_network=False)
    cells.clustering(umi | reads)
    cells.pseudotime({"ipsc_cardio": reads["ipsc_cardio"], "chu_time_100_genes": chu})
    cells.embeddings({name: reads[name] for name in ("goolam", "yan", "pollen")})


if __name__ == "__main__":
    main(Folder.from_command_line())
