"""The description of one norm, with every default settled."""

from typing import NamedTuple

import torch

LAYOUTS = (
    "nd->nd",
    "nd->dn",
    "dn->nd",
    "bnd->bnd",
    "bnd->bdn",
    "bnd->dbn",
    "bdn->bnd",
    "dbn->bnd",
    "bijd->bijd",
    "bijd->bdij",
    "bijd->dbij",
    "bdij->bijd",
    "dbij->bijd",
)


class Formula(NamedTuple):
    """What a call computes. The normalized dimensions start at `input_axis`, and move to `output_axis`."""

    dims: int  # how many dimensions are normalized; one where they are not the trailing ones
    input_axis: int
    output_axis: int
    center: bool  # LayerNorm subtracts the mean, RMSNorm does not
    eps: float
    weight_offset: float
    out_dtype: torch.dtype
    sum_dtype: torch.dtype | None  # None where the call writes no sum
