"""AlphaFold's triangle multiplicative update."""
