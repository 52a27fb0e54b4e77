"""Names under which results are stored. Users' files depend on them."""

#: The layout of what is stored, as docs/format.md describes it.
FORMAT = 1


def of(key_added: str, name: str) -> str:
    """The key of something that accompanies the result `key_added`."""
    return f"{key_added}_{name}"


def status(key_added: str) -> str:
    return of(key_added, "status")
