"""scImpute (Li & Li 2018)."""
