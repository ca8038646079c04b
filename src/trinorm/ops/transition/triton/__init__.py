"""The portable kernels."""
