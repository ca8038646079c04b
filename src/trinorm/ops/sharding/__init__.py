"""Pair tensors whose rows are sharded over a one-dimensional mesh. Import it only once a DTensor has been seen."""
