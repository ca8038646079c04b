"""A map and its gate, applied to operands."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import add_linear, start_sum
from trinorm.blocks.triton.operands import add_product
from trinorm.ops.triangle_multiply.packing import Packed


class Map(NamedTuple):
    operand: Tensor
    weights: Tensor
    bias: Tensor | None


def side_maps(packed: Packed, z: Tensor, side: int) -> tuple[Map, Map]:
    """`left` (side 0) or `right`, and its gate. Their weights alternate, and kernels know them by their one operand."""
    first = 2 * side * packed.padded[1]
    return _input_map(packed, z, first), _input_map(packed, z, first + 64)


def output_gate(packed: Packed, z: Tensor) -> Map:
    return _input_map(packed, z, 4 * packed.padded[1])


def _input_map(packed: Packed, z: Tensor, row: int) -> Map:
    biases = packed.split_vectors()[3]
    return Map(z, packed.inputs[row:], None if biases is None else biases[row:])


@triton.jit
def apply_one(Operand, Weights, Bias, slot, unit, DEPTH: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr):
    total = start_sum(Bias, unit, slot.shape[0], Bias is not None)
    return add_product(total, Operand, Weights, slot, unit, DEPTH, STEP, PRECISION)


@triton.jit
def apply_both(
    V, ValueWeights, ValueBias, Z, GateWeights, GateBias, slot, unit,
    VALUE_DEPTH: tl.constexpr, GATE_DEPTH: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The value and the gate. Without V, the maps are a side's."""
    if V is None:
        row = unit + unit // 64 * 64
        value = start_sum(ValueBias, row, slot.shape[0], ValueBias is not None)
        gate = start_sum(GateBias, row, slot.shape[0], GateBias is not None)
        for start in range(0, GATE_DEPTH, STEP):
            channel = start + tl.arange(0, STEP)
            z = tl.load(Z + slot[:, None] * GATE_DEPTH + channel[None, :])
            value = add_linear(value, z, ValueWeights, row, channel, GATE_DEPTH, PRECISION)
            gate = add_linear(gate, z, GateWeights, row, channel, GATE_DEPTH, PRECISION)
    else:
        value = apply_one(V, ValueWeights, ValueBias, slot, unit, VALUE_DEPTH, STEP, PRECISION)
        gate = apply_one(Z, GateWeights, GateBias, slot, unit, GATE_DEPTH, STEP, PRECISION)
    return value, gate
