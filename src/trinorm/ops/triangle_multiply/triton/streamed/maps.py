"""A map and its gate, applied to operands."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import add_linear, has_fast_sigmoid, start_sum
from trinorm.blocks.triton.operands import add_product
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.triton.streamed.slots import Block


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


def map_arguments(
    block: Block, value: Map | None, gate: Map | None, factor: Tensor | None
) -> tuple[list[Tensor | None], dict[str, Any]]:
    """The six leading pointers and the settings of a kernel that applies these maps, and a mask or `update_scale`."""
    is_side = value is not None and gate is not None and value.operand is gate.operand
    pointers: list[Tensor | None] = [*(value or [None] * 3), *(gate or [None] * 3)]
    if is_side:
        pointers[0] = None
    return pointers, {
        **block.settings(),
        **named_strides("factor", factor),
        "VALUE_DEPTH": None if value is None else value.operand.shape[1],
        "GATE_DEPTH": None if gate is None else gate.operand.shape[1],
        "SCALE_STEP": 0 if factor is None or is_side else factor.stride(3),
        "FAST_SIGMOID": has_fast_sigmoid(block.arithmetic, block.plan.facts),
    }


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
