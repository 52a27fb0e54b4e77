"""Gene networks in an AnnData: the attached one, the files that hold one, and the data to learn one from."""
