"""Gene networks: learning, matching by name, and scoring."""
