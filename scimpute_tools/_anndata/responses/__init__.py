"""From an AnnData to the tables of `tl.responses`."""
