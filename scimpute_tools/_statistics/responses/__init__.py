"""The test of changes between conditions, on each sample's totals. It needs no factor model."""
