"""Attention with a bias that rows share, which never stores its logits."""
