"""The transition: a norm, a SwiGLU or ReLU layer, and a projection."""
