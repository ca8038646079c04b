"""The public function, its weights and its checks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.transition import reference
from trinorm.ops.transition.cases import CASES
from trinorm.ops.transition.reference import ACTIVATIONS, Options
from trinorm.runtime.arithmetic import choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie


@arguments.weights_class
@dataclass(frozen=True, kw_only=True, eq=False)
class TransitionWeights:
    """The parameters of `transition`, for C channels, H hidden units and O output channels, in `nn.Linear`'s layout.

    `norm` is `[C]`, `gate` and `up` are `[H, C]`, and `down` is `[O, H]`. Without `gate`, `up` is activated.
    """

    norm_weight: Tensor
    norm_bias: Tensor | None = None
    gate_weight: Tensor | None = None
    gate_bias: Tensor | None = None
    up_weight: Tensor
    up_bias: Tensor | None = None
    down_weight: Tensor
    down_bias: Tensor | None = None


_WEIGHTS = arguments.field_names(TransitionWeights)


def transition(
    x: Tensor,
    weights: TransitionWeights,
    mask: Tensor | None = None,
    *,
    activation: str = "silu",
    eps: float = 1e-5,
    add_input: bool = False,
    inplace: bool = False,
    precision: str | None = None,
) -> Tensor:
    """`mask * down(activation(gate(z)) * up(z))` with `z = LayerNorm(x)`, for `x` of shape `[..., C]`.

    Args:
        mask: broadcasts to `x.shape[:-1]`; bool, integer or floating.
        activation: "silu" or "relu".
        add_input: return `x` plus the update.
        inplace: write the result over `x`, and return `x`. Refused where a gradient is needed.
        precision: the products' arithmetic: "ieee", "tf32", "bfloat16" or "float16". By default autocast's dtype,
            else `x`'s, where float32 follows PyTorch's TF32 setting.

    The result has autocast's dtype, else `x`'s; with `add_input` or `inplace`, always `x`'s.

    `x` may be a DTensor that is sharded along any dimensions but the last, and so is the result then.
    """
    tensors = (x, mask, *arguments.flatten(weights, TransitionWeights, _WEIGHTS))
    y: Tensor = _run(tensors, (activation, eps, add_input, inplace, precision), inplace)[0]
    return y


def check_options(activation: str, eps: float, precision: str | None) -> None:
    arguments.check_choice("activation", activation, tuple(ACTIVATIONS))
    arguments.check_eps(eps)
    arguments.check_precision(precision)


def _check(
    inputs: Tensors,
    autocast: torch.dtype | None,
    activation: str,
    eps: float,
    add_input: bool,
    inplace: bool,
    precision: str | None,
) -> Options:
    check_options(activation, eps, precision)
    x = inputs["x"]
    arguments.check_float_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {tuple(x.shape)}, expected (..., C) with C at least 1")
    arguments.check_factor("mask", inputs["mask"], x.shape[:-1], x)
    _check_weights(inputs, "add_input" if add_input else "inplace" if inplace else None)
    dtype = autocast or x.dtype
    out_dtype = x.dtype if add_input or inplace else dtype
    return Options(activation, float(eps), bool(add_input), choose_arithmetic(dtype, precision), out_dtype)


def _check_weights(inputs: Tensors, keeping_width: str | None) -> None:
    width, hidden, down = inputs["x"].shape[-1], arguments.rows_of(inputs, "up_weight", "H"), inputs["down_weight"]
    arguments.check_float_tensor("down_weight", down)
    if down.dim() != 2 or down.shape[0] == 0:
        raise ValueError(f"down_weight has shape {tuple(down.shape)}, expected (O, {hidden}) with O at least 1")
    if keeping_width and down.shape[0] != width:
        raise ValueError(
            f"down_weight has shape {tuple(down.shape)}, expected {(width, hidden)} for {keeping_width}=True"
        )
    layers = {"norm": (width,), "up": (hidden, width), "down": (down.shape[0], hidden)}
    if inputs["gate_weight"] is not None:
        layers["gate"] = (hidden, width)
    elif inputs["gate_bias"] is not None:
        raise ValueError("gate_bias is given, expected None since gate_weight is None")
    arguments.check_weights(
        inputs, arguments.with_biases(layers), f"C = {width} (from x) and H = {hidden} (from up_weight)"
    )


def _shapes(inputs: Tensors, options: Options) -> dict[str, Shape]:
    return {"y": Shape((*inputs["x"].shape[:-1], inputs["down_weight"].shape[0]), options.out_dtype)}


def _sharded(*call: Any) -> Any:
    from trinorm.ops.transition.sharded import sharded

    return sharded(*call)


TRANSITION = Operation(
    name="transition",
    inputs=("x", "mask", *_WEIGHTS),
    options=Options,
    check=_check,
    shapes=_shapes,
    reference=reference.transition,
    planners="trinorm.ops.transition.plan",
    cases=CASES,
    constants=("mask",),
    overwrites={"y": "x"},
    sharded=_sharded,
    remedy="Try inplace=True, or fewer rows in a call.",
)
_run = tie(TRANSITION)
