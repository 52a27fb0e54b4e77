"""Tests, shares and trends: what counts say of groups of cells and of donors. A model enters only as arrays."""
