"""The operations that a layer consists of, and their calls. A part's input NAME is the layer's "PART_NAME"."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.ops.pair_bias_attention.api import PAIR_BIAS_ATTENTION
from trinorm.ops.transition.api import TRANSITION
from trinorm.ops.triangle_attention.api import TRIANGLE_ATTENTION
from trinorm.ops.triangle_multiply.api import TRIANGLE_MULTIPLY
from trinorm.runtime.plan.record import Tensors

PAIR_PARTS = {
    **dict.fromkeys(("outgoing", "incoming"), TRIANGLE_MULTIPLY),
    **dict.fromkeys(("starting", "ending"), TRIANGLE_ATTENTION),
    "transition": TRANSITION,
}
PARTS = {**PAIR_PARTS, "single_attention": PAIR_BIAS_ATTENTION, "single_transition": TRANSITION}
MASKS = tuple(f"{part}_mask" for part in PARTS)
# By part, in the order of the layer's inputs.
ROLES = {part: [name for name in each.inputs if name.endswith(("_weight", "_bias"))] for part, each in PARTS.items()}
WEIGHTS = tuple(f"{part}_{role}" for part, roles in ROLES.items() for role in roles)


class Options(NamedTuple):
    eps: float
    transpose_bias: bool  # of the ending node
    single_heads: int
    arithmetic: str
    single_arithmetic: str
    low_memory: bool


def part_call(part: str, inputs: Tensors, options: Options, z: Tensor, s: Any = None) -> tuple[Tensors, Any]:
    """Its inputs and its options, which are checked."""
    operation, eps, is_single = PARTS[part], options.eps, part not in PAIR_PARTS
    own = {name: inputs.get(f"{part}_{name}") for name in operation.inputs} | {"x": s if is_single else z}
    memory = "low" if options.low_memory else None
    if operation is TRIANGLE_MULTIPLY:
        settings: tuple[Any, ...] = (part, "after", eps, True, False, None, memory)
    elif operation is TRIANGLE_ATTENTION:
        settings = (part, options.transpose_bias and part == "ending", eps, True, False, None, memory)
    elif operation is TRANSITION:
        settings = ("silu", eps, True, False, None)
    else:
        own["pair"], settings = z, (options.single_heads, eps, None)
    try:
        checked = operation.check(own, None, *settings)
    except (TypeError, ValueError) as error:
        name, _, rest = str(error).partition(" ")
        error.args = (f"{ {'x': 'zs'[is_single], 'pair': 'z'}.get(name, f'{part}_{name}') } {rest}",)
        raise
    arithmetic = options.single_arithmetic if is_single and z.dtype != torch.float64 else options.arithmetic
    return own, checked._replace(arithmetic=arithmetic)
