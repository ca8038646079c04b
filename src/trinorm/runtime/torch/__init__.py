"""The tie to PyTorch: operators, autograd, tracing and DTensors."""
