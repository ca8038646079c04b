"""Building blocks of the portable kernels."""
