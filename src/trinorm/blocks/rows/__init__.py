"""The one portable kit of norm, linear and gate."""
