"""scImpute's mixture model of dropouts (Li & Li 2018)."""
