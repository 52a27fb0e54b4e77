"""scISR (Tran et al. 2022)."""
