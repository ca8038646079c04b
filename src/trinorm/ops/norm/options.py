"""The description of one norm, with every default settled."""

from collections.abc import Sequence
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


class Options(NamedTuple):
    """What a call computes. The normalized dimensions start at `input_axis`, and move to `output_axis`."""

    dims: int  # how many dimensions are normalized; one where they are not the trailing ones
    input_axis: int
    output_axis: int
    center: bool  # LayerNorm subtracts the mean, RMSNorm does not
    eps: float
    weight_offset: float
    out_dtype: torch.dtype
    sum_dtype: torch.dtype | None  # None where the call writes no sum
    gating: str = ""  # "first" or "last": whether the gate multiplies the input or the result
    gate_activation: str = "silu"
    grouped: bool = False  # the weight and bias also span the dimension before the normalized ones

    @property
    def rows_name(self) -> str:
        """The tensor that is normalized, and that the backward pass reads."""
        return "input" if self.sum_dtype is None else "sum"

    @property
    def saved_names(self) -> tuple[str, ...]:
        for_gate = {"": (), "first": ("gate",), "last": ("gate", "bias")}[self.gating]
        return self.rows_name, "weight", *for_gate

    def output_shape(self, input_shape: Sequence[int]) -> list[int]:
        shape = list(input_shape)
        shape.insert(self.output_axis, shape.pop(self.input_axis))
        return shape

    def normalized_shape(self, input_shape: Sequence[int]) -> Sequence[int]:
        return input_shape[self.input_axis : self.input_axis + self.dims]

    def weight_shape(self, input_shape: Sequence[int]) -> Sequence[int]:
        return input_shape[self.input_axis - self.grouped : self.input_axis + self.dims]

    def statistics_shape(self, input_shape: Sequence[int]) -> tuple[int, int]:
        """Each row's reciprocal deviation and then, for LayerNorm, each row's mean."""
        row_count = 1
        for size in (*input_shape[: self.input_axis], *input_shape[self.input_axis + self.dims :]):
            row_count *= size
        return 2 if self.center else 1, row_count
