"""The portable kernel."""
