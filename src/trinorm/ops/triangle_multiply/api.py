"""The public function: checks its arguments, settles the dtypes and hands over."""

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import ops
from trinorm.ops.triangle_multiply.checks import check_input, check_mask, check_options, check_weights
from trinorm.ops.triangle_multiply.spec import Options
from trinorm.ops.triangle_multiply.weights import TriangleWeights, flatten
from trinorm.runtime.subclasses import has_dtensor

_ARITHMETIC = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32", torch.float64: "float64"}


def triangle_multiply(
    x: Tensor,
    weights: TriangleWeights,
    mask: Tensor | None = None,
    *,
    direction: str = "outgoing",
    gate: str = "after",
    eps: float = 1e-5,
    add_input: bool = False,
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
        inplace: write the result over `x`, and return `x`. Refused where a gradient is needed.
        precision: the products' arithmetic: "ieee", "tf32", "bfloat16" or "float16". By default autocast's dtype,
            else `x`'s, where float32 follows PyTorch's TF32 setting.
        memory: "low" trades some time for memory.

    The result has autocast's dtype, else `x`'s; with `add_input` or `inplace`, always `x`'s.

    `x` may be a DTensor whose rows are sharded over a one-dimensional mesh, and so is the result then.
    """
    check_options(direction, gate, eps, precision, memory)
    check_input(x)
    if not isinstance(weights, TriangleWeights):
        raise TypeError(f"weights is a {type(weights).__name__}, expected a trinorm.TriangleWeights")
    flat = flatten(weights)
    check_weights(flat, x, gate)
    if mask is not None:
        check_mask(mask, x)

    dtype = _autocast_dtype(x)
    if x.dtype == torch.float64 and precision in ("ieee", "tf32"):
        precision = None
    options = Options(
        incoming=direction == "incoming",
        gate_before=gate == "before",
        eps=float(eps),
        add_input=bool(add_input),
        arithmetic=precision or _ARITHMETIC[dtype],
        out_dtype=x.dtype if add_input or inplace else dtype,
        low_memory=memory == "low",
    )
    if has_dtensor((x, mask, *flat)):
        from trinorm.ops.triangle_multiply.sharded.ops import update

        return update(x, mask, flat, options, bool(inplace))
    return (ops.update_in_place if inplace else ops.update)(x, mask, flat, options)


def _autocast_dtype(x: Tensor) -> torch.dtype:
    device_type = "cuda" if x.is_cuda else x.device.type
    if x.dtype != torch.float64 and device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype
