"""The public function, its weights and its checks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.pair_weighted_average import reference
from trinorm.ops.pair_weighted_average.cases import CASES, weight_shapes
from trinorm.ops.pair_weighted_average.reference import Options
from trinorm.runtime.arithmetic import choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie


@arguments.weights_class
@dataclass(frozen=True, kw_only=True, eq=False)
class PairWeightedAverageWeights:
    """The parameters of `pair_weighted_average`, for C channels, P of pairs, and H heads of size D.

    In `nn.Linear`'s layout, `norm` is `[C]`, and `value` and `gate` are `[H * D, C]`, a head after the other.
    `pair_norm` is `[P]`, `pair` is `[H, P]`, and `out` is `[C, H * D]`.
    """

    norm_weight: Tensor
    norm_bias: Tensor | None = None
    value_weight: Tensor
    value_bias: Tensor | None = None
    gate_weight: Tensor
    gate_bias: Tensor | None = None
    pair_norm_weight: Tensor
    pair_norm_bias: Tensor | None = None
    pair_weight: Tensor
    pair_bias: Tensor | None = None
    out_weight: Tensor
    out_bias: Tensor | None = None


_WEIGHTS = arguments.field_names(PairWeightedAverageWeights)


def pair_weighted_average(
    m: Tensor,
    z: Tensor,
    weights: PairWeightedAverageWeights,
    mask: Tensor | None = None,
    *,
    eps: float = 1e-5,
    mask_penalty: float | None = None,
    add_input: bool = False,
    update_scale: Tensor | None = None,
    inplace: bool = False,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    memory: str | None = None,
) -> Tensor:
    """AlphaFold 3's pair-weighted averaging of the alignment `m`, `[..., S, N, C]`, by the pairs `z`, `[..., N, N, P]`.

    With `n = LayerNorm(m)`, each head gives token `i` of a sequence the average of its `value(n)[j]`, weighted by the
    softmax over `j` of `pair(LayerNorm(z))[i, j]`. The result is gated and projected.

    Args:
        mask: broadcasts to `[..., N, N]`. True or nonzero keeps a pair, and a row that keeps none weighs all alike.
        mask_penalty: instead, add `(mask - 1) * mask_penalty` to the logits, in fp32.
        add_input: return `m` plus the update.
        update_scale: multiplies the update, as a dropout mask does. It broadcasts to `m`.
        inplace: write the result over `m`, and return `m`. Refused where a gradient is needed.
        out_dtype: the result's. By default autocast's dtype, else `m`'s; with `add_input` or `inplace`, `m`'s.
        precision: the products' arithmetic: "ieee", "tf32", "bfloat16" or "float16". By default autocast's dtype,
            else `m`'s, where float32 follows PyTorch's TF32 setting.
        memory: "low" trades some time for memory.
    """
    tensors = (m, z, mask, update_scale, *arguments.flatten(weights, PairWeightedAverageWeights, _WEIGHTS))
    y: Tensor = _run(tensors, (eps, mask_penalty, add_input, inplace, out_dtype, precision, memory), bool(inplace))[0]
    return y


def check_options(eps: float, mask_penalty: float | None, precision: str | None, memory: str | None) -> None:
    arguments.check_eps(eps)
    if mask_penalty is not None:
        arguments.check_finite_size("mask_penalty", mask_penalty)
    arguments.check_precision(precision)
    arguments.check_memory(memory)


def _check(inputs: Tensors, autocast: torch.dtype | None, *settings: Any) -> Options:
    m, z, (eps, mask_penalty, add_input, inplace, out_dtype, precision, memory) = inputs["m"], inputs["z"], settings
    check_options(eps, mask_penalty, precision, memory)
    arguments.check_alignment(m)
    arguments.check_float_tensor("z", z)
    *batch, _, length, width = m.shape
    if tuple(z.shape[:-1]) != (*batch, length, length) or z.shape[-1] == 0:
        expected = ", ".join(map(str, (*batch, length, length)))
        raise ValueError(f"z has shape {tuple(z.shape)}, expected ({expected}, P) to match m, with P at least 1")
    arguments.check_device("z", z, m, "m")
    heads = arguments.rows_of(inputs, "pair_weight", "H", "z")
    hidden = arguments.rows_of(inputs, "value_weight", "H * D", "m")
    if hidden % heads:
        raise ValueError(
            f"value_weight has shape {tuple(inputs['value_weight'].shape)}, expected (H * D, {width}) "
            f"for H = {heads} (from pair_weight) and a whole D"
        )
    sizes = f"C = {width} (from m), P = {z.shape[-1]} (from z) and H * D = {hidden} (from value_weight)"
    arguments.check_weights(inputs, weight_shapes(width, z.shape[-1], heads, hidden), sizes, "m")
    arguments.check_factor("mask", inputs["mask"], z.shape[:-1], m, owner="m")
    arguments.check_factor("update_scale", inputs["update_scale"], m.shape, m, owner="m")
    if out_dtype is not None and out_dtype not in ((m.dtype,) if inplace else arguments.FLOAT_DTYPES):
        raise ValueError(f"out_dtype is {out_dtype!r}, expected a floating dtype, and with inplace, that of m")
    dtype = autocast or m.dtype
    return Options(
        eps=float(eps),
        mask_penalty=None if mask_penalty is None else float(mask_penalty),
        add_input=bool(add_input),
        arithmetic=choose_arithmetic(dtype, precision),
        out_dtype=out_dtype or (m.dtype if add_input or inplace else dtype),
        low_memory=memory == "low",
    )


PAIR_WEIGHTED_AVERAGE = Operation(
    name="pair_weighted_average",
    inputs=("m", "z", "mask", "update_scale", *_WEIGHTS),
    options=Options,
    check=_check,
    shapes=lambda inputs, options: {"y": Shape(inputs["m"].shape, options.out_dtype)},
    reference=reference.pair_weighted_average,
    planners="trinorm.ops.pair_weighted_average.plan",
    cases=CASES,
    constants=("mask", "update_scale"),
    overwrites={"y": "m"},
    remedy="Try inplace=True where no gradient is needed, or fewer sequences in a call.",
)
_run = tie(PAIR_WEIGHTED_AVERAGE)
