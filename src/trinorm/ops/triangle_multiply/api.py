"""The public function, and the operation behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.triangle_multiply import reference
from trinorm.ops.triangle_multiply.cases import CASES
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.planes import planes_shape
from trinorm.ops.triangle_multiply.weights import NAMES, TriangleWeights, weight_shapes
from trinorm.runtime.arithmetic import choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie


def triangle_multiply(
    x: Tensor,
    weights: TriangleWeights,
    mask: Tensor | None = None,
    *,
    direction: str = "outgoing",
    gate: str = "after",
    eps: float = 1e-5,
    add_input: bool = False,
    update_scale: Tensor | None = None,
    inplace: bool = False,
    precision: str | None = None,
    memory: str | None = None,
) -> Tensor:
    """AlphaFold's triangle multiplicative update of the pair representation `x`, of shape `[..., N, N, C]`.

    Args:
        mask: multiplies both projections; `[..., N, N]`, bool, integer or floating. Leading dimensions broadcast.
        direction: "outgoing" sums `a[i, k] * b[j, k]` over k, "incoming" sums `a[k, i] * b[k, j]`.
        gate: whether the output gate comes "after" the output projection, as in AlphaFold, or "before" it.
        add_input: return `x` plus the update.
        update_scale: multiplies the update before that sum, as a dropout mask does. It broadcasts to `x`.
        inplace: write the result over `x`, and return `x`. Refused where a gradient is needed.
        precision: the products' arithmetic: "ieee", "tf32", "bfloat16" or "float16". By default autocast's dtype,
            else `x`'s, where float32 follows PyTorch's TF32 setting.
        memory: "low" trades some time for memory.

    The result has autocast's dtype, else `x`'s; with `add_input` or `inplace`, always `x`'s.

    `x` may be a DTensor whose rows are sharded over a one-dimensional mesh, and so is the result then.
    """
    tensors = (x, mask, *arguments.flatten(weights, TriangleWeights, NAMES), update_scale)
    return _run(tensors, (direction, gate, eps, add_input, inplace, precision, memory), inplace)[0]  # type: ignore[no-any-return]


def check_options(direction: str, gate: str, eps: float, precision: str | None, memory: str | None) -> None:
    arguments.check_choice("direction", direction, ("outgoing", "incoming"))
    arguments.check_choice("gate", gate, ("after", "before"))
    arguments.check_precision(precision)
    arguments.check_memory(memory)
    arguments.check_eps(eps)


def _check(
    inputs: Tensors,
    autocast: torch.dtype | None,
    direction: str,
    gate: str,
    eps: float,
    add_input: bool,
    inplace: bool,
    precision: str | None,
    memory: str | None,
) -> Options:
    check_options(direction, gate, eps, precision, memory)
    arguments.check_pairs(x := inputs["x"])
    width, hidden = x.shape[-1], arguments.rows_of(inputs, "left_weight", "H")
    sizes = f"C = {width} (from x), H = {hidden} (from left_weight) and gate={gate!r}"
    arguments.check_weights(inputs, weight_shapes(width, hidden, gate == "before"), sizes)
    arguments.check_factor("mask", inputs["mask"], x.shape[:-1], x, whole=2)
    arguments.check_factor("update_scale", inputs["update_scale"], x.shape, x)
    dtype = autocast or x.dtype
    return Options(
        incoming=direction == "incoming",
        gate_before=gate == "before",
        eps=float(eps),
        add_input=bool(add_input),
        arithmetic=choose_arithmetic(dtype, precision),
        out_dtype=x.dtype if add_input or inplace else dtype,
        low_memory=memory == "low",
    )


def _shapes(inputs: Tensors, options: Options) -> dict[str, Shape | None]:
    shape, hidden = inputs["x"].shape, inputs["left_weight"].shape[0]
    planes = {
        name: None if options.low_memory else Shape(planes_shape(channels, shape), options.dtype)
        for name, channels in (("ab", 2 * hidden), ("t", hidden))
    }
    return {"y": Shape(shape, options.out_dtype), **planes}


def _sharded(_: Any, inputs: Tensors, options: Options, inplace: bool) -> Sequence[Tensor]:
    from trinorm.ops.triangle_multiply.sharded.update import update

    return [update(TRIANGLE_MULTIPLY, inputs, options, inplace)]


TRIANGLE_MULTIPLY = Operation(
    name="triangle_multiply",
    inputs=("x", "mask", *NAMES, "update_scale"),
    options=Options,
    check=_check,
    shapes=_shapes,
    reference=reference.triangle_multiply,
    planners="trinorm.ops.triangle_multiply.plan",
    cases=CASES,
    kept=("ab", "t"),
    keep=reference.planes,
    constants=("mask", "update_scale"),
    overwrites={"y": "x"},
    sharded=_sharded,
    remedy='memory="low" needs less, and with inplace=True least of all.',
)
_run = tie(TRIANGLE_MULTIPLY)
