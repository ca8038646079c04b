"""The Hopper kernels, for bf16 and a bias that many rows share."""
