"""Ambient RNA: count ~ own[cell, gene] + dose[cell] × soup[gene, run].

The factor model describes what a sequencer counts. This package finds how much of that is soup: `floors` picks the
markers that show it, `spill` fits how much each kind of cell has lost to it, and `fit` joins the steps.
"""
