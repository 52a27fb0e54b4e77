"""The factor model: a few dozen numbers for each cell and each gene, from which every expected count follows."""
