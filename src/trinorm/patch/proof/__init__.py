"""Shows that trinorm computes what a module's own code does in a call. `prove.py` has the steps."""
