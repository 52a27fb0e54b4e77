"""The factor model: a few dozen numbers for each cell and each gene, from which every expected count follows.

docs/benchmarks/default.md says which scores set its tuned constants, and how much each of them matters.
"""
