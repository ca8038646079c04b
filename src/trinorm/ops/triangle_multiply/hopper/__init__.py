"""Gluon kernels for the H100 and H200."""
