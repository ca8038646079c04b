"""The operations, a folder each."""
