"""The pair-weighted average, which mixes the tokens of each sequence of an alignment."""
