"""What every operation shares: the tie to PyTorch, plans, the choice of back end, and the launcher."""
