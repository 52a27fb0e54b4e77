"""The AnnData boundary: checks and scales input, stores results, and is the one home of key names."""
