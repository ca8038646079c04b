"""The public function, its weights, and the checks of its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.attention.problem import WIDEST_HEAD
from trinorm.ops.triangle_attention.cases import CASES, weight_shapes
from trinorm.ops.triangle_attention.reference import Options, keep, oriented, reference
from trinorm.runtime.arithmetic import choose_arithmetic, operand_dtype
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie


@arguments.weights_class
@dataclass(frozen=True, kw_only=True, eq=False)
class TriangleAttentionWeights:
    """The parameters of `triangle_attention`, for C channels and H heads of size D, in `nn.Linear`'s layout.

    `norm` is `[C]`. `query`, `key`, `value` and `gate` are `[H * D, C]`, a head after the other. `pair` is `[H, C]`,
    and `out` is `[C, H * D]`.
    """

    norm_weight: Tensor
    norm_bias: Tensor | None = None
    query_weight: Tensor
    query_bias: Tensor | None = None
    key_weight: Tensor
    key_bias: Tensor | None = None
    value_weight: Tensor
    value_bias: Tensor | None = None
    pair_weight: Tensor
    pair_bias: Tensor | None = None
    gate_weight: Tensor
    gate_bias: Tensor | None = None
    out_weight: Tensor
    out_bias: Tensor | None = None


_WEIGHTS = arguments.field_names(TriangleAttentionWeights)


def triangle_attention(
    x: Tensor,
    weights: TriangleAttentionWeights,
    mask: Tensor | None = None,
    *,
    node: str = "starting",
    transpose_bias: bool = False,
    eps: float = 1e-5,
    add_input: bool = False,
    update_scale: Tensor | None = None,
    inplace: bool = False,
    precision: str | None = None,
    memory: str | None = None,
) -> Tensor:
    """AlphaFold's triangle attention over the pair representation `x`, of shape `[..., N, N, C]`.

    With `z = LayerNorm(x)`, the pair `[i, j]` attends to the pairs `[i, k]`, with the bias `pair(z)[j, k]`. The result
    is gated and projected.

    Args:
        mask: `[..., N, N]`, in which true or nonzero keeps a key. Leading dimensions broadcast.
        node: "starting", or "ending" for the same on the transposed `x` and mask, with the result transposed back.
        transpose_bias: use the bias `pair(z)[k, j]`, as OpenFold 3's ending node does.
        add_input: return `x` plus the update.
        update_scale: multiplies the update, as a dropout mask does. It broadcasts to `x`.
        inplace: write the result over `x`, and return `x`. Refused where a gradient is needed.
        precision: the products' arithmetic: "ieee", "tf32", "bfloat16" or "float16". By default autocast's dtype,
            else `x`'s, where float32 follows PyTorch's TF32 setting.
        memory: "low" trades some time for memory.

    The result has autocast's dtype, else `x`'s; with `add_input` or `inplace`, always `x`'s.

    `x` may be a DTensor whose rows are sharded over a one-dimensional mesh, and so is the result then.
    """
    tensors = (x, mask, update_scale, None, *arguments.flatten(weights, TriangleAttentionWeights, _WEIGHTS))
    settings = (node, transpose_bias, eps, add_input, inplace, precision, memory)
    return _run(tensors, settings, bool(inplace))[0]  # type: ignore[no-any-return]


def check_options(node: str, eps: float, precision: str | None, memory: str | None) -> None:
    arguments.check_choice("node", node, ("starting", "ending"))
    arguments.check_eps(eps)
    arguments.check_precision(precision)
    arguments.check_memory(memory)


def _check(inputs: Tensors, autocast: torch.dtype | None, *settings: Any) -> Options:
    x, (node, transpose_bias, eps, add_input, inplace, precision, memory) = inputs["x"], settings
    check_options(node, eps, precision, memory)
    arguments.check_pairs(x)
    width, heads = x.shape[-1], arguments.rows_of(inputs, "pair_weight", "H")
    hidden = arguments.rows_of(inputs, "query_weight", "H * D")
    if hidden % heads or hidden > heads * WIDEST_HEAD:
        raise ValueError(
            f"query_weight has shape {tuple(inputs['query_weight'].shape)}, expected (H * D, {width}) "
            f"for H = {heads} (from pair_weight) and a whole D of at most {WIDEST_HEAD}"
        )
    sizes = f"C = {width} (from x), H = {heads} (from pair_weight) and H * D = {hidden} (from query_weight)"
    arguments.check_weights(inputs, weight_shapes(width, heads, hidden), sizes)
    arguments.check_factor("mask", inputs["mask"], x.shape[:-1], x, whole=2)
    arguments.check_factor("update_scale", inputs["update_scale"], x.shape, x)
    dtype = autocast or x.dtype
    return Options(
        heads=heads,
        ending=node == "ending",
        transpose_bias=bool(transpose_bias),
        eps=float(eps),
        add_input=bool(add_input),
        arithmetic=choose_arithmetic(dtype, precision),
        out_dtype=x.dtype if add_input or inplace else dtype,
        low_memory=memory == "low",
    )


def _shapes(inputs: Tensors, options: Options) -> dict[str, Shape | None]:
    *batch, rows, length, _ = oriented(inputs["x"], options).shape
    hidden, dtype = inputs["query_weight"].shape[0], operand_dtype(options.arithmetic)
    pair = Shape((*batch, options.heads, length, length + -length % 16), dtype)
    kept = {
        "qkv": Shape((*batch, rows, length, 3 * hidden), dtype),
        "pair": pair if inputs["bias"] is None else None,
        "attended": Shape((*batch, rows, length, hidden), dtype),
        "statistics": Shape((*batch, rows, options.heads, 2, length), torch.float32),
    }
    return {"y": Shape(inputs["x"].shape, options.out_dtype), **(dict.fromkeys(kept) if options.low_memory else kept)}


def _sharded(*call: Any) -> Sequence[Tensor]:
    from trinorm.ops.triangle_attention.sharded import attend_sharded

    return [attend_sharded(*call)]


TRIANGLE_ATTENTION = Operation(
    name="triangle_attention",
    # A rank passes some of the rows as `x`, and in place of the pair weights the `bias` of all, `[..., H, N, N]`.
    inputs=("x", "mask", "update_scale", "bias", *_WEIGHTS),
    options=Options,
    check=_check,
    shapes=_shapes,
    reference=reference,
    planners="trinorm.ops.triangle_attention.plan",
    cases=CASES,
    kept=("qkv", "pair", "attended", "statistics"),
    keep=keep,
    constants=("mask", "update_scale"),
    overwrites={"y": "x"},
    sharded=_sharded,
    remedy='Try memory="low", and inplace=True where no gradient is needed.',
)
_run = tie(TRIANGLE_ATTENTION)
