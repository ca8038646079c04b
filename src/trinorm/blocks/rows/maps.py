"""A linear map applied to an operand, and a pair of them as a value and its gate."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.views import View
from trinorm.blocks.triton.linear import add_linear, has_fast_sigmoid, sigmoid, start_sum


class Map(NamedTuple):
    """`x @ weights.T + bias`. The weights are an operand too, and the bias is fp32 and padded like them."""

    x: Tensor
    weights: Tensor
    bias: Tensor | None = None
    alternates: bool = False  # whether a value's and its gate's rows do, in groups of 64


def gate_arguments(
    rows: Rows, value: Map | View | Tensor | None, gate: Map, activation: str
) -> tuple[list[Tensor | None], dict[str, Any]]:
    """The six leading pointers of a kernel that calls `value_and_gate`, and the settings for that and `activated`."""
    view = value if isinstance(value, View) else None
    x = value.tensor if isinstance(value, View) else value.x if isinstance(value, Map) else value
    weights, bias = value[1:3] if isinstance(value, Map) else (None, None)
    return [None if x is gate.x else x, weights, bias, *gate[:3]], {
        "value_strides": view and view.strides,
        "VALUE_DEPTH": view.width if view else None if x is None else x.shape[1],
        "GATE_DEPTH": gate.x.shape[1],
        "ALTERNATES": gate.alternates,
        "ACTIVATION": activation,
        "FAST": has_fast_sigmoid(rows.arithmetic, rows.plan.facts),
    }


@triton.jit
def locate_tile(COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """This program's first row, its rows and its columns. Neighbours share their rows, through L2."""
    start = (tl.program_id(0) // (COLUMNS // BLOCK_COLUMNS)).to(tl.int64) * BLOCK_ROWS
    column = tl.program_id(0) % (COLUMNS // BLOCK_COLUMNS) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return start, start + tl.arange(0, BLOCK_ROWS), column


@triton.jit
def product(X, Weights, Bias, row, column, DEPTH: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr):
    total = start_sum(Bias, column, row.shape[0], Bias is not None)
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        total = add_linear(total, tl.load(X + row[:, None] * DEPTH + k[None, :]), Weights, column, k, DEPTH, PRECISION)
    return total


@triton.jit
def value_and_gate(
    V, ValueWeights, ValueBias, Z, GateWeights, GateBias, row, unit, VALUE_DEPTH: tl.constexpr,
    GATE_DEPTH: tl.constexpr, ALTERNATES: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Without weights, the value is V itself, or one. Without V, its map reads Z."""
    if ValueWeights is None:
        gate, value = product(Z, GateWeights, GateBias, row, unit, GATE_DEPTH, STEP, PRECISION), 1.0
        if V is not None:
            value = tl.load(V + row[:, None] * VALUE_DEPTH + unit[None, :]).to(tl.float32)
            tl.debug_barrier()  # it may be the result, and no thread may overwrite what another has yet to read
    elif V is None:
        if ALTERNATES:
            unit += unit // 64 * 64
        value = start_sum(ValueBias, unit, row.shape[0], ValueBias is not None)
        gate = start_sum(GateBias, unit, row.shape[0], GateBias is not None)
        for start in range(0, GATE_DEPTH, STEP):
            k = start + tl.arange(0, STEP)
            z = tl.load(Z + row[:, None] * GATE_DEPTH + k[None, :])
            value = add_linear(value, z, ValueWeights, unit, k, GATE_DEPTH, PRECISION)
            gate = add_linear(gate, z, GateWeights, unit, k, GATE_DEPTH, PRECISION)
    else:
        value = product(V, ValueWeights, ValueBias, row, unit, VALUE_DEPTH, STEP, PRECISION)
        gate = product(Z, GateWeights, GateBias, row, unit, GATE_DEPTH, STEP, PRECISION)
    return value, gate


@triton.jit
def activated(x, ACTIVATION: tl.constexpr, FAST: tl.constexpr):
    """The value and the slope of "sigmoid", "silu" or "relu"."""
    if ACTIVATION == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "silu":
        opening = sigmoid(x, FAST)
        value = x * opening
        slope = opening + value * (1 - opening)
    else:
        value = sigmoid(x, FAST)
        slope = value * (1 - value)
    return value, slope
