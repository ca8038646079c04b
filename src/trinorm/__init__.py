"""Fused normalization and triangle-multiplication kernels for PyTorch."""
