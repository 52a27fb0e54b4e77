"""Which zeros are dropouts. Any detector combines with any estimator through a `FillRule`."""
