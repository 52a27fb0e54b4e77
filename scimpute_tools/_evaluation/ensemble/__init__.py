"""Choosing a method for each gene, on values that the methods did not see."""
