"""The factor model in an AnnData: fitting it, storing it, and using a stored one."""
