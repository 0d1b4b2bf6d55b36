"""Whether the arms can be compared, and what hidden confounding could do."""
