"""Compiles the kernels of a folding tool in the background, while its model loads."""
