"""Gene networks: the yardstick's scores, and prediction in held-out cohorts."""

from __future__ import annotations

import pandas as pd
import yardstick
from common import Folder, run_steps, write_table
from learning import some_genes

import scimpute_tools as sit

FORMS = {"defaults": {}, "published": {"published": True}}


def imputing(folder: Folder) -> None:
    trial = yardstick.deal(folder.read("pbmc3k"))
    sit.tl.add_network(trial.seen, folder.published_network)
    rows = []
    for method in ("network", "baseline"):
        for form, options in FORMS.items():
            scores = yardstick.score(trial, getattr(sit.pp, method)(trial.seen, copy=True, **options).layers[method])
            shown = {name: scores[name] for name in ("bias", "on_filled", "off_kept", "ari")}
            rows.append({"Method": f"`pp.{method}`", "Form": form, **shown})
    write_table("network_imputing", rows)


def held_out(folder: Folder, n_genes: int = 4000) -> None:
    """Ours is learned among `n_genes` alone, while the published network keeps all its predictors."""
    bulk = folder.read("bulk_gtex_tcga")
    tested = bulk.obs["label"].isin(sorted(set(bulk.obs["label"]))[::3])
    rows = []
    for centring, batch_key in {"overall": None, "within cohorts": "label"}.items():
        learned = sit.tl.learn_network(some_genes(bulk[~tested], n_genes), batch_key=batch_key, copy=True)
        scores = {}
        for name, network in {"learned": learned, "published": folder.published_network}.items():
            data = sit.tl.add_network(bulk[tested], network, copy=True)
            sit.tl.score_network(data, batch_key=batch_key)
            scores[name] = data.var.loc[learned.var_names].rename(columns=lambda c: c.removeprefix("network_score_"))
        both = pd.concat([table["correlation"] for table in scores.values()], axis=1).dropna().index
        for name, table in scores.items():
            medians = table.loc[both, ["correlation", "mse", "random_correlation"]].median()
            counts = {"Genes predicted": table["correlation"].count(), "Genes compared": len(both)}
            rows.append({"Centred": centring, "Network": name, **counts, **medians})
    write_table("network_held_out", rows)


def main(folder: Folder) -> None:
    run_steps([imputing, held_out], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
