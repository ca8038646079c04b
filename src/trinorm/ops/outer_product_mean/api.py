"""The public function, its weights and its checks."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.outer_product_mean import reference
from trinorm.ops.outer_product_mean.cases import CASES, weight_shapes
from trinorm.ops.outer_product_mean.reference import Options
from trinorm.runtime.arithmetic import choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie


@arguments.weights_class
@dataclass(frozen=True, kw_only=True, eq=False)
class OuterProductMeanWeights:
    """The parameters of `outer_product_mean`, for C channels, H hidden ones and O of pairs, in `nn.Linear`'s layout.

    `norm` is `[C]`, `left` and `right` are `[H, C]`, and `out` is `[O, H * H]`, with column `H * left + right`.
    """

    norm_weight: Tensor
    norm_bias: Tensor | None = None
    left_weight: Tensor
    left_bias: Tensor | None = None
    right_weight: Tensor
    right_bias: Tensor | None = None
    out_weight: Tensor
    out_bias: Tensor | None = None


_WEIGHTS = arguments.field_names(OuterProductMeanWeights)


def outer_product_mean(
    m: Tensor,
    weights: OuterProductMeanWeights,
    mask: Tensor | None = None,
    *,
    eps: float = 1e-5,
    count_offset: float = 0.0,
    min_count: float = 1.0,
    divide_bias: bool = False,
    residual: Tensor | None = None,
    inplace: bool = False,
    precision: str | None = None,
    memory: str | None = None,
) -> Tensor:
    """AlphaFold's outer product mean, from the alignment `m` of shape `[..., S, N, C]` to pairs `[..., N, N, O]`.

    With `n = LayerNorm(m)`, the pair `[i, j]` sums `(mask * left(n))[s, i] ⊗ (mask * right(n))[s, j]` over the
    sequences `s`. That is divided by `max(count + count_offset, min_count)`, where `count` sums
    `mask[s, i] * mask[s, j]`, and projected by `out`.

    Args:
        mask: broadcasts to `[..., S, N]`; bool, integer or floating, and not negative.
        divide_bias: divide `out`'s bias by the same, as AlphaFold does.
        residual: pairs to which the update is added.
        inplace: write the sum over `residual`, and return that. Refused where a gradient is needed.
        precision: the products' arithmetic: "ieee", "tf32", "bfloat16" or "float16". By default autocast's dtype,
            else `m`'s, where float32 follows PyTorch's TF32 setting.
        memory: "low" trades some time for memory.

    The result has the dtype of `residual`, else autocast's, else `m`'s.
    """
    tensors = (m, mask, residual, *arguments.flatten(weights, OuterProductMeanWeights, _WEIGHTS))
    y: Tensor = _run(tensors, (eps, count_offset, min_count, divide_bias, inplace, precision, memory), bool(inplace))[0]
    return y


def check_options(eps: float, count_offset: float, min_count: float, precision: str | None, memory: str | None) -> None:
    arguments.check_eps(eps)
    arguments.check_finite_size("count_offset", count_offset)
    arguments.check_finite_size("min_count", min_count)
    if count_offset == min_count == 0:
        raise ValueError("min_count and count_offset are both 0, expected one above it, since a count can be 0")
    arguments.check_precision(precision)
    arguments.check_memory(memory)


def _check(inputs: Tensors, autocast: torch.dtype | None, *settings: Any) -> Options:
    eps, count_offset, min_count, divide_bias, inplace, precision, memory = settings
    check_options(eps, count_offset, min_count, precision, memory)
    m, residual, out = inputs["m"], inputs["residual"], inputs["out_weight"]
    arguments.check_alignment(m)
    arguments.check_factor("mask", inputs["mask"], m.shape[:-1], m, owner="m")
    width, hidden = m.shape[-1], arguments.rows_of(inputs, "left_weight", "H", "m")
    arguments.check_float_tensor("out_weight", out)
    if out.dim() != 2 or out.shape[0] == 0:
        raise ValueError(f"out_weight has shape {tuple(out.shape)}, expected (O, {hidden**2}) with O at least 1")
    sizes = f"C = {width} (from m) and H = {hidden} (from left_weight)"
    arguments.check_weights(inputs, weight_shapes(width, hidden, out.shape[0]), sizes, "m")
    if residual is not None:
        arguments.check_float_tensor("residual", residual)
        if tuple(residual.shape) != (expected := _result_shape(inputs)):
            raise ValueError(f"residual has shape {tuple(residual.shape)}, expected {expected} from m and out_weight")
        arguments.check_device("residual", residual, m, "m")
    elif inplace:
        raise ValueError("residual is None, expected the pairs that inplace=True is to overwrite")
    dtype = autocast or m.dtype
    return Options(
        eps=float(eps),
        count_offset=float(count_offset),
        min_count=float(min_count),
        divide_bias=bool(divide_bias),
        arithmetic=choose_arithmetic(dtype, precision),
        out_dtype=dtype if residual is None else residual.dtype,
        low_memory=memory == "low",
    )


def _result_shape(inputs: Tensors) -> tuple[int, ...]:
    *batch, _, length, _ = inputs["m"].shape
    return *batch, length, length, inputs["out_weight"].shape[0]


OUTER_PRODUCT_MEAN = Operation(
    name="outer_product_mean",
    inputs=("m", "mask", "residual", *_WEIGHTS),
    options=Options,
    check=_check,
    shapes=lambda inputs, options: {"y": Shape(_result_shape(inputs), options.out_dtype)},
    reference=reference.outer_product_mean,
    planners="trinorm.ops.outer_product_mean.plan",
    cases=CASES,
    constants=("mask",),
    overwrites={"y": "residual"},
    remedy="Give a residual and inplace=True where no gradient is needed.",
)
_run = tie(OUTER_PRODUCT_MEAN)
