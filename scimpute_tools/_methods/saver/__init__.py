"""SAVER (Huang et al. 2018)."""
