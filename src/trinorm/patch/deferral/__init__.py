"""Runs a model's own row-wise operations in blocks of rows, so that their large temporaries never exist as a whole.

No formula of trinorm's takes the place of the model's code, so there is nothing to prove: the same operations run on
the same values, later and in parts. `rules` says which operations allow that, `steps` computes them, and `mode` stands
between them and the model.
"""
