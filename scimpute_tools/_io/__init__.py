"""Users' files in, and results safely out."""
