"""How the stages' kernels lay out their partial sums for the weights' gradients."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.packing import padded_widths
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.ops.triangle_multiply.weights import NAMES, expected_shapes

# Gradients by the names of `TriangleWeights`' fields.
Sums = dict[str, Tensor]


class Part(NamedTuple):
    name: str
    shape: tuple[int, ...]
    padded_shape: tuple[int, ...]
    is_written: bool


class SumsLayout(NamedTuple):
    """Two matrices, a norm's weight and bias, and the matrices' biases if any map has one; all at padded widths."""

    parts: Sequence[Part]
    is_wanted: bool
    dtype: torch.dtype  # of the totals

    @property
    def lengths(self) -> list[int]:
        return [math.prod(part.padded_shape) for part in self.parts]


def finish_layout(spec: Spec, is_wanted: bool = True, dtype: torch.dtype = torch.float32) -> SumsLayout:
    return SumsLayout(_parts(spec, ("out", "out_gate"), "norm_out", True), is_wanted, dtype)


def project_layout(
    spec: Spec, side: str, is_last: bool, is_wanted: bool = True, dtype: torch.dtype = torch.float32
) -> SumsLayout:
    """Only the last side writes the norm's parts."""
    return SumsLayout(_parts(spec, (side, f"{side}_gate"), "norm_in", is_last), is_wanted, dtype)


def _parts(spec: Spec, maps: Sequence[str], norm: str, writes_norm: bool) -> list[Part]:
    names = [f"{layer}_weight" for layer in (*maps, norm)] + [f"{norm}_bias"]
    names += [f"{layer}_bias" for layer in maps if spec.has_bias]
    real, padded = (
        dict(zip(NAMES, expected_shapes(width, hidden, spec.gate_before), strict=True))
        for width, hidden, *_ in (spec, padded_widths(spec))
    )
    return [Part(name, real[name], padded[name], writes_norm or not name.startswith(norm)) for name in names]
