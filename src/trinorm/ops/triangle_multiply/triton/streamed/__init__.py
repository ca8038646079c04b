"""The backward stages for any width and arithmetic: each step is a kernel, and its results pass through memory."""
