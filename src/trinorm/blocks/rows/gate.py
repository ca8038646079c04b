"""Values times their activated gate, from stored sums to an operand."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.maps import activated
from trinorm.blocks.rows.operands import (
    Operand,
    by_whole_rows,
    depth_of,
    load_rows,
    new_operand,
    own_rows,
    pointers,
    store_operand,
)
from trinorm.blocks.rows.rows import Rows


def gate(rows: Rows, gates: Tensor, *values: Tensor, activation: str = "sigmoid") -> Operand:
    """Each is `[row, channel]`, with dense channels. The values have the same strides."""
    width = gates.shape[1]
    result, (programs, tiling) = new_operand(rows, width), by_whole_rows(rows, width)
    rows.plan.launch(
        gate_kernel,
        (programs,),
        *(gates, values, *pointers(result)),
        count=rows.count,
        GATE_STEP=gates.stride(0),
        VALUE_STEP=values[0].stride(0),
        WIDTH=width,
        DEPTH=depth_of(result),
        ACTIVATION=activation,
        PRECISION=rows.precision,
        **tiling,
    )
    return result


@triton.jit(do_not_specialize=["count"])
def gate_kernel(
    Gates, Values, Parts, Units, count, GATE_STEP: tl.constexpr, VALUE_STEP: tl.constexpr, WIDTH: tl.constexpr,
    DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, inside = own_rows(count, BLOCK)
    channel = tl.arange(0, SPAN)
    result = activated(load_rows(Gates, row, inside, channel, GATE_STEP, WIDTH), ACTIVATION, False)[0]
    for index in tl.static_range(len(Values)):
        result *= load_rows(Values[index], row, inside, channel, VALUE_STEP, WIDTH)
    store_operand(Parts, Units, row, channel, result, DEPTH, PRECISION)
