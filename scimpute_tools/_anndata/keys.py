"""Names under which results are stored. Users' files depend on them."""

#: The layout of what is stored, as docs/format.md describes it.
FORMAT = 4

#: The gene network: its weights in `varp` and its record in `uns`, and what accompanies it in `varp` and `var`.
NETWORK = "gene_network"
NETWORK_FREQUENCY = "gene_network_frequency"
NETWORK_TARGET = "gene_network_target"
NETWORK_PREDICTORS = "gene_network_n_predictors"
NETWORK_COPY_NUMBER = "gene_network_copy_number"

#: The factor model: its record in `uns` and its loadings in `varm`, and the cells' factors in `obsm`.
FACTORS = "factors"
CELL_FACTORS = "X_factors"
#: The model's further entries, each under `of(FACTORS, name)`.
FACTOR_OBS = ("model", "size", "group", "unexplained", "run", "ambient", "usual_ambient")
FACTOR_VAR = (
    *("level", "ceiling", "dispersion", "off_below", "evidence", "reliability"),
    *("usual_count", "linear_factor", "ambient_below"),
)
FACTOR_VARM = ("levels", "encoder", "soup", "local", "local_encoder", "effects")
#: The cells' places in the compartments, in `obsm`.
CELL_LOCAL = "factors_local"
#: Names the model that cells and genes belong to, in `obs` and `var`.
FACTOR_MODEL = "factors_model"
#: The place that a cell or a gene had in the fit, in `obs` and `var`.
FACTOR_NUMBER = "factors_number"
#: What one count was worth in each cell, in `obs`, if the fitted values had size factors.
FACTOR_UNIT = "factors_unit"
#: With a reference, the entries above hold its model. The cells' own is under these names, which start alike.
OWN_MODEL = "own"
OWN_FACTORS = "factors_own"
#: In `varm`, the reference's share of each gene's rate: in the cells that are like it, and in the others.
REFERENCE_WEIGHTS = "factors_reference_weights"
#: The entry of a record that says how much a reference added.
REFERENCE = "reference"
#: The entry of a record that names the stored model which the call used.
STORED_MODEL = "stored_model"
#: What shows in format 3 that the values have changed since the fit, in `obs` and in `var`.
FACTOR_N_GENES = "factors_n_genes"
FACTOR_CHECKSUM = "factors_checksum"
#: Accompanies the result of `pp.remove_ambient` in `obs`, and names what a record says of ambient RNA.
AMBIENT = "ambient"
#: Accompanies a result from a reference, in `obs`.
UNEXPLAINED = "unexplained"

#: The default keys of markers in `uns`, and of each gene's partners in `varp` and `uns`.
MARKERS = "markers"
COEXPRESSION = "coexpression"
#: The default key of the changes between conditions, in `uns`.
RESPONSES = "responses"
#: Accompanies markers or responses in `obs`, if the groups were not named by text.
GROUPS = "groups"

#: What `get.predicted` writes in `uns`, `var` and `obs` of its result.
PREDICTED, RELIABILITY, UNLIKE_REFERENCE = "predicted", "reliability", "unlike_reference"

#: The layer of a simulation that holds its values before dropout.
TRUTH = "truth"

#: Accompanies `pp.saver`'s result, as a layer.
STANDARD_ERRORS = "se"
#: The default key of an assessment in `uns`, and its row for the untouched data.
ASSESSMENT = "assessment"
NOTHING = "doing nothing"

#: The default key of the best method per gene, in `var` and `uns`.
BEST_METHOD = "best_method"

#: The column of those scores that no member can be named.
CONTROL = "control"


#: What `tl.dropout_test` and `tl.score_network` say of each gene, each under `of(key_added, name)`.
DROPOUT_TEST_VAR = ("n_zeros", "n_imputable", "imputable_up_to", "trustworthy_from")
NETWORK_SCORES = ("correlation", "mse", "random_correlation", "random_mse")


def of(key_added: str, name: str) -> str:
    """The key of something that accompanies the result `key_added`."""
    return f"{key_added}_{name}"


def of_own_model(name: str) -> str:
    """From the key of an entry of the factor model to that of the cells' own model, beside a reference."""
    return name.removeprefix("X_").replace(FACTORS, OWN_FACTORS, 1)


def status(key_added: str) -> str:
    return of(key_added, "status")


def scores(key_added: str) -> str:
    return of(key_added, "scores")


def top_performers(key_added: str) -> str:
    return of(key_added, "top")


def of_protocol(key_added: str, umi: bool) -> str:
    """The choice of methods for the UMIs, or for the reads, of data that hold both."""
    return of(key_added, "umis" if umi else "reads")
