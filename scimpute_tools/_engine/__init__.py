"""Sampling, blocks, threads, dask and progress. Sees arrays only."""
