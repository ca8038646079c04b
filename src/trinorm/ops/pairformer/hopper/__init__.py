"""The Hopper kernels."""
