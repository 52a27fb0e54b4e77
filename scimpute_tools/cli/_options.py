"""From a command's flags to a function's arguments."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anndata import AnnData

from .._anndata.arguments import gene_names
from .._anndata.batches import as_key
from .._io.genes import chosen_genes
from .._io.opening import read_model
from .._problems import check_choice

#: Flags that go to the function under their own names.
_FLAGS = (
    *("layer", "use_raw", "scale", "n_jobs", "rng"),  # of all commands
    *("key_added", "output_scale", "published", "use_rep", "reference", "empty_droplets"),  # of impute and fit
    *("methods", "groupby", "groups", "condition", "group", "sample_key", "reference_layer"),
)


def options_of(arguments: Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    """The function's keyword arguments, from the flags and from --option."""
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name, None)) is not None}
    if columns := getattr(arguments, "batch_key", None):
        options["batch_key"] = {"auto": "auto", "none": None}.get(",".join(columns).lower(), as_key(columns))
    options |= dict(arguments.option)
    available = [name for name in inspect.signature(function).parameters if name not in ("adata", "copy")]
    for name in options:
        check_choice(f"option of {function.__name__}:", name, available)
    if arguments.gene_symbols is not None and "gene_symbols" in available:
        options["gene_symbols"] = arguments.gene_symbols
    if "reference" in options and arguments.command not in ("markers", "responses"):  # where it is a group
        options["reference"] = read_model(Path(options["reference"]))
    return options


def chosen_mask(adata: AnnData, arguments: Namespace) -> dict[str, Any]:
    symbols = gene_names(adata, arguments.gene_symbols)
    return {"mask_var": chosen_genes(arguments.genes, adata.var, symbols)} if arguments.genes else {}
