"""AlphaFold's triangle attention, from its norm to its residual sum."""
