"""Gated attention over single rows, with a bias from their pairs. It is private: `patch` is the way to it."""
