"""The outer product mean, from an alignment to an update of the pairs."""
