"""What each method needs to run on the contract test's small data."""

from network_helpers import attach_ring

#: Per method: options beyond the defaults.
OPTIONS = {"scisr": {"force": True}}

#: Per method: a function that adds to an AnnData, in place, what the method needs (a network, say).
PREPARE = {"network": attach_ring}
