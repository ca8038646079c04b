"""The layout in which kernels read the weights, and the key under which they are tuned."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.triton.pack import Piece, pack
from trinorm.ops.triangle_multiply.options import Options
from trinorm.runtime.arithmetic import dtype_name
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import round_up

# The first side that `project` writes, and how many.
SIDES = {"left": (0, 1), "right": (1, 1), "both": (0, 2)}
_MAPS = ("left", "left_gate", "right", "right_gate", "out_gate", "out")


@dataclass(frozen=True)
class Key:
    width: int  # both widths are rounded up to a multiple of 64
    hidden: int
    gate_before: bool
    dtype: str  # of x
    out_dtype: str  # of what the stage writes
    arithmetic: str
    large: bool  # whether there are more than 512² pairs


class Offsets(NamedTuple):
    """Where each part of `Packed.vectors` starts."""

    norm_in: int  # a weight and then a bias, as is the next
    norm_out: int
    out_bias: int
    biases: int  # one for each row of `Packed.inputs`
    gate_bias: int  # the output gate's, among those
    counter: int  # of the Hopper kernels' tiles. It is zero between launches
    halves: int  # from here on all of that comes again, halved, which saves their sigmoid two multiplications

    @classmethod
    def of(cls, width: int, hidden: int, rows: int) -> "Offsets":
        out_bias = 2 * width + 2 * hidden
        biases = out_bias + width
        # The Hopper kernels read the output gate's biases in pairs of 64, so there is room for one more group.
        halves = biases + rows + 64
        return cls(0, 2 * width, out_bias, biases, biases + 4 * hidden, halves - 1, halves)


class Packed(NamedTuple):
    """All widths are padded with zeros to a multiple of 64. Missing biases are zeros.

    `inputs` holds every linear map of the normalized input, `[4H + G, C]`. For each 64 channels of `left`, then of
    `right`, come their 64 rows and then their gate's 64 rows, so one product gives both. `out_gate`'s G rows follow.
    """

    inputs: Tensor
    output: Tensor  # `out`, [C, H]
    vectors: Tensor  # in fp32
    offsets: Offsets
    width: int
    hidden: int
    has_bias: bool  # whether any linear map has one
    options: Options

    @property
    def gate_width(self) -> int:
        return self.hidden if self.options.gate_before else self.width

    @property
    def padded(self) -> tuple[int, int, int]:
        """C, H and the output gate's width G."""
        return round_up(self.width, 64), round_up(self.hidden, 64), round_up(self.gate_width, 64)

    def split_vectors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The input norm, the output norm, the output's bias and the input maps' biases."""
        norm_in, norm_out, out_bias, biases = _parts(self.vectors, self.offsets)
        return (norm_in, norm_out, out_bias, biases) if self.has_bias else (norm_in, norm_out, None, None)

    def key(self, x: Tensor, written: Tensor) -> Key:
        names = dtype_name(x.dtype), dtype_name(written.dtype), self.options.arithmetic
        return Key(*self.padded[:2], self.options.gate_before, *names, x.numel() // self.width > 512**2)


def pack_weights(plan: Plan, given: Tensors, options: Options) -> Packed:
    """Whatever writes x must be planned before this, because the first Hopper kernel waits only for the weights."""
    real_hidden, real_width = given["left_weight"].shape
    width, hidden = round_up(real_width, 64), round_up(real_hidden, 64)
    rows = 4 * hidden + (hidden if options.gate_before else width)
    inputs, output = plan.new((rows, width), options.dtype), plan.new((width, hidden), options.dtype)
    offsets = Offsets.of(width, hidden, rows)
    vectors = plan.new((2 * offsets.halves,), torch.float32)

    def by_map(stacked: Tensor) -> list[Tensor]:
        sides = stacked[: 4 * hidden].unflatten(0, (2, hidden // 64, 2, 64))
        return [*(sides[side, :, is_gate] for side in (0, 1) for is_gate in (0, 1)), stacked[4 * hidden :]]

    pieces = [Piece(given[f"{name}_weight"], to) for name, to in zip(_MAPS, (*by_map(inputs), output), strict=True)]
    names = ["norm_in_weight", "norm_in_bias", "norm_out_weight", "norm_out_bias", *(f"{name}_bias" for name in _MAPS)]
    for half, factor in zip(vectors.chunk(2), (1.0, 0.5), strict=True):
        norm_in, norm_out, out_bias, biases = _parts(half, offsets)
        targets = (*norm_in.chunk(2), *norm_out.chunk(2), *by_map(biases), out_bias)
        pieces += [Piece(given[name], target, factor) for name, target in zip(names, targets, strict=True)]
    pack(plan, [*pieces, Piece(None, vectors[offsets.halves - 64 : offsets.halves])], options.arithmetic)
    has_bias = any(given[f"{name}_bias"] is not None for name in _MAPS)
    return Packed(inputs, output, vectors, offsets, real_width, real_hidden, has_bias, options)


def _parts(vectors: Tensor, offsets: Offsets) -> tuple[Tensor, ...]:
    return vectors[: offsets.halves - 64].tensor_split([offsets.norm_out, offsets.out_bias, offsets.biases])
