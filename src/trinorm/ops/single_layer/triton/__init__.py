"""The portable kernels of a single layer."""
