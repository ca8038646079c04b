"""Device code that operations share, with the host code that launches it."""
