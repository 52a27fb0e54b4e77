"""Numerical building blocks on plain arrays: threads, sparse operations, products, k-means, PCA, neighbours."""
