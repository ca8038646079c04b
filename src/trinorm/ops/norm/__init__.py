"""LayerNorm and RMSNorm, alone, after a residual sum, or with a change of layout."""
