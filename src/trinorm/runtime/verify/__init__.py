"""Passes on random tensors, by which kernels are checked and timed."""
