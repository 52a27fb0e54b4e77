"""Runs MAGIC in its own environment, as its tutorial does: python magic_peer.py IN.h5ad SOLVER [OUT.npy]

Prints the cost as JSON. OUT gets the result on the scale of the counts.
"""

import json
import sys
import time

import anndata as ad
import magic
import numpy as np
import scipy.sparse as sp
from common import peak_memory

stored = sp.csr_matrix(ad.read_h5ad(sys.argv[1]).X, dtype=np.float32)
counts = sp.csr_matrix((stored.data, stored.indices, stored.indptr), stored.shape)  # with one index type
detected = counts.getnnz(axis=0) > 0
depth = np.asarray(counts.sum(axis=1))
factor = np.median(depth) / depth
roots = sp.csr_matrix(counts[:, detected].multiply(factor)).sqrt()

wall, cpu = time.perf_counter(), time.process_time()
smoothed = magic.MAGIC(solver=sys.argv[2], n_jobs=-1, random_state=0, verbose=0).fit_transform(roots, genes="all_genes")
print(json.dumps({"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "peak": peak_memory()}))

if len(sys.argv) > 3:
    result = np.zeros(counts.shape, np.float32)
    result[:, detected] = np.maximum(np.asarray(smoothed), 0) ** 2 / factor
    np.save(sys.argv[3], result)
