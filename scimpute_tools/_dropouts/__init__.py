"""Which zeros are dropouts. Any detector combines with any estimator through `guarded`."""
