"""Device code that operations share."""
